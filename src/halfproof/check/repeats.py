"""Whether FP32 gave the same twice."""

import torch

from halfproof.tasks.base import Predictions


def repeats(first: Predictions, second: Predictions) -> bool:
    """Whether two FP32 runs agree, but for the rounding that a changed order of sums brings."""
    if _shapes(first) != _shapes(second):
        return False
    for one, other in zip(first, second, strict=True):
        if not one.is_floating_point():
            if not torch.equal(one, other):
                return False
            continue
        finite = one.isfinite()
        moved = one[finite & (one != other)]
        # The spread alone would be swamped by one mask constant, and the size by a shared offset.
        scale = min(one[finite].std(correction=0), moved.abs().median()) if len(moved) else 0
        if not torch.allclose(one, other, rtol=1e-5, atol=1e-4 * float(scale), equal_nan=True):
            return False
    return True


def _shapes(reading: Predictions) -> list[list[int]]:
    return [list(tensor.shape) for tensor in reading]
