"""Bounds on a rate that was seen in a sample."""


def proportion_bounds(hits: int, count: int) -> tuple[float, float]:
    """Clopper and Pearson's lower and upper bounds, each one-sided at 95%."""
    from scipy.special import betaincinv

    misses = count - hits
    lower = float(betaincinv(hits, misses + 1, 0.05)) if hits else 0.0
    upper = float(betaincinv(hits + 1, misses, 0.95)) if misses else 1.0
    return lower, upper
