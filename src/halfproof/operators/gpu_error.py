"""What correct arithmetic on a GPU adds to a sum's error. docs/operators.md derives each part."""

import math
import re

import torch
from torch import Tensor

from halfproof.operators.shapes import Convolution, Matmul
from halfproof.operators.sums import MOST_ERROR, Sums

_FP32_ROUNDING, _FP16_ROUNDING = 2.0**-24, 2.0**-11
_PRODUCTS_A_STEP = 4  # the fewest that a tensor core adds before it truncates
# How much larger Winograd's transformed terms are than the plain ones, by L2 norm, at the worst
# output of a tile. The keys are the tile's outputs and the filter's taps, along one axis.
WINOGRAD_GAINS = {(2, 3): 1.7, (4, 3): 32.0, (9, 5): 22_000.0}
_WINOGRAD_ROUNDINGS, _FFT_ROUNDINGS = 12, 48  # on the way through three transforms
_STORED_TRANSFORMS = 3
# Half the margin of a plain sum, since the scale is already that of the worst output.
_MARGIN = 4


def gpu_error(sums: Sums, op: Matmul, dtype: torch.dtype, kernels: str) -> Tensor:
    """`kernels` has the pinned algorithm's name, and those in the profile."""
    error = torch.zeros_like(sums.exact)
    if dtype != torch.float32:
        error += _truncation(sums)
    if isinstance(op, Convolution):
        if re.search("winograd", kernels, re.I):
            error += _winograd(sums, op, dtype, is_fused="nonfused" not in kernels.lower())
        elif re.search("fft", kernels, re.I):
            error += _spread(sums, 1, _FP32_ROUNDING * math.sqrt(sums.terms + _FFT_ROUNDINGS))
    return error


def _truncation(sums: Sums) -> Tensor:
    """Tensor cores cut towards zero, so their errors add up, where roundings would cancel.

    Each step cuts the total. It also cuts each product, which cancels only if their signs do.
    """
    cuts = sums.terms / (_PRODUCTS_A_STEP if sums.signs_balance else 1)
    return min(cuts * _FP32_ROUNDING, MOST_ERROR) * (sums.norm + sums.exact.abs())


def _winograd(sums: Sums, op: Convolution, dtype: torch.dtype, is_fused: bool) -> Tensor:
    tile = (2, 3) if is_fused else (9, 5) if max(op.filter[2:]) > 3 else (4, 3)
    error = _FP32_ROUNDING * math.sqrt(sums.terms / tile[1] ** 2 + _WINOGRAD_ROUNDINGS)
    if tile == (4, 3) and dtype != torch.float32:  # its transformed tensors may be FP16 or TF32
        error += _FP16_ROUNDING * math.sqrt(_STORED_TRANSFORMS)
    return _spread(sums, WINOGRAD_GAINS[tile], error)


def _spread(sums: Sums, gain: float, error: float) -> Tensor:
    """A transform shares its error among all outputs, even those that see only padding."""
    norm, size = sums.norm.max(), sums.exact.abs()
    return (_MARGIN * error * (gain * norm + size.max())).minimum(MOST_ERROR * (norm + size))
