"""Whether a timed row got slower on the same hardware. docs/reference/results.md has the rules."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from halfproof.record.formatting import interval, rate
from halfproof.record.measurements import Figure

# A ratio cancels a shared machine's drift. Throughput does not, so it is given more room.
_THROUGHPUT_BAND = 0.5
_SPEEDUPS = {"speedup": "the speed-up", "stock_speedup": "the speed-up over stock FP32"}


@dataclass(frozen=True)
class Bands:
    """The share by which a timed figure may fall between runs of the same code."""

    models: float = 0.10
    operators: float = 0.40


def slowdowns(
    old: Mapping[str, Figure], new: Mapping[str, Figure], kind: str, bands: Bands
) -> Iterator[tuple[str, str]]:
    """The name of each flag, and its evidence. `kind` is the row's."""
    band = bands.operators if kind == "op" else bands.models
    both = {name: (old[name], new[name]) for name in old.keys() & new.keys()}
    fallen = {name for name, (then, now) in both.items() if _fell(then, now, band)}

    for name, words in _SPEEDUPS.items():
        if name in fallen:
            ends = (f"{end.value:.2f}x ({interval(end, '.2f')})" for end in both[name])
            yield "speed-up", f"{words} fell from {' to '.join(ends)}"
    # Efficiency also falls when the peak rises, and GFLOP/s when the whole machine is slower.
    if {"efficiency", "gflops"} <= fallen:
        ends = (f"{end.value:.0%}" for end in both["efficiency"])
        yield "efficiency", f"the efficiency fell from {' to '.join(ends)} of the peak"
    elif "throughput" in both:
        then, now = (end.value for end in both["throughput"])
        least = then * (1 - max(band, _THROUGHPUT_BAND))
        if now < least or math.isclose(now, least):
            unit = "calls" if kind == "op" else "examples"
            moved = f"{rate(then)} to {rate(now)} {unit} a second"
            yield "throughput", f"the throughput fell from {moved}"


def _fell(then: Figure, now: Figure, band: float) -> bool:
    """Whether it fell by more than the band and past both intervals, which it must have."""
    if then.lower is None or now.upper is None:
        return False
    return now.upper < then.lower and now.value < then.value * (1 - band)
