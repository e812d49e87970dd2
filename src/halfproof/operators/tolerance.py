"""How far a GEMM's or a convolution's outputs may be from float64, and why.

Each output is a sum of K products, its terms. With `norm` the L2 norm of those terms, the running
total is about `norm + |exact|` at most, and FP32 rounds it K times. So an output may be off by

    half an ulp  +  8 sqrt(K) 2^-24 (norm + |exact|)

The first part is the one rounding of the output, and the second is the accumulation. The tests show
that this catches 16-bit accumulation (even in two halves), truncation, a dropped tap, an unflipped
filter, and TF32 passed off as FP32.

Correct GPU arithmetic misses that tolerance, so on CUDA `gpu_error` is added to it.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from halfproof.operators.shapes import Convolution, Matmul
from halfproof.record.rows import Worst
from halfproof.record.verdicts import Cause, Outcome

_FP32_ROUNDING = 2.0**-24
_FP16_ROUNDING = 2.0**-11
# A kernel computes in FP32 and rounds once, which costs half an ulp. Its approximations of exp
# and erf may lose the last 8 of FP32's 24 bits, which is at most 1/32 ulp of FP16.
FP32_ERROR = 2.0**-16

# Independent roundings grow as the root of their number. This many times that is out of chance's
# reach, and still a thousand times under what 16-bit accumulation does.
_MARGIN = 8
# Half of that, for FFT and Winograd, whose scale is already that of the worst output.
_TRANSFORM_MARGIN = 4
# Many 16-bit roundings would excuse anything, even zeros. So no part of the tolerance may pass this
# fraction of `norm + |exact|`.
_MOST_ERROR = 1 / 8

# A tensor core adds 4 to 16 products before it truncates. The fewest gives the most truncations.
_PRODUCTS_PER_STEP = 4

# How much larger Winograd's transformed terms are than the plain ones, by L2 norm, at the worst
# output of a tile. The keys are the tile's outputs and the filter's taps, along one axis.
#
# For y = A'((G w)(B' x)) with r taps, the gain is the largest, over the outputs j, of
#
#     sum_i A[i, j]^2 |G[i]|^2 |B'[i]|^2 / r
#
# The tile sizes are from cuDNN's kernel names. Its interpolation points are not known, so the gains
# are for 0, +-1, +-2, +-1/2, +-3/4, +-4/3, 4 and infinity.
WINOGRAD_GAINS = {(2, 3): 1.7, (4, 3): 32.0, (9, 5): 22_000.0}
# The roundings on the way through the three transforms: of the input, the filter and the output.
_WINOGRAD_ROUNDINGS = 12
_FFT_ROUNDINGS = 48
_STORED_TRANSFORMS = 3


def ulp(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """One unit in the last place: the gap between the dtype's values around each float64 value."""
    limits = torch.finfo(dtype)
    _, exponent = torch.frexp(exact.abs().clamp(limits.tiny, limits.max))
    return torch.exp2(exponent.double() - 1) * limits.eps


@dataclass(frozen=True)
class OutputSample:
    """Some of an operator's outputs beside their float64 values, from the same rounded inputs."""

    found: Tensor
    exact: Tensor
    norm: Tensor  # the L2 norm of each output's terms, which its partial sums wander by
    terms: int  # how many products each output adds up
    indices: Sequence[Tensor | None]  # those sampled on each leading axis, or None for all of them
    axes: str  # the axes' names, for messages
    equal_terms: bool = False  # then the roundings are not independent, and may all add up
    signs_balance: bool = True  # whether a term is as likely to be negative as positive
    total_dtype: torch.dtype = torch.float32  # of the running total
    blend_error: Tensor | float = 0.0  # from rounding the sum before alpha and beta apply

    def accumulation_error(self, dtype: torch.dtype, roundings: int) -> Tensor:
        """What each output may lose if its running total is rounded to `dtype` this many times."""
        growth = _MARGIN * math.sqrt(roundings)
        if self.equal_terms:
            growth += roundings / 2
        relative = min(growth * torch.finfo(dtype).eps / 2, _MOST_ERROR)
        return relative * (self.norm + self.exact.abs())

    def where(self, flat: int) -> str:
        """The position in the whole result of the sample's output with this flat index."""
        position = [int(i) for i in torch.unravel_index(torch.tensor(flat), self.exact.shape)]
        for axis, indices in enumerate(self.indices):
            if indices is not None:
                position[axis] = int(indices[position[axis]])
        return f"[{self.axes}] = {position}"


def judge_sample(
    sample: OutputSample, dtype: torch.dtype, extra_error: Tensor | float = 0.0
) -> tuple[Outcome, Worst]:
    """Whether every output is within the tolerance plus `extra_error`, and the largest error."""
    accumulation = sample.accumulation_error(sample.total_dtype, sample.terms)
    accumulation += sample.blend_error + extra_error
    allowed = accumulation + ulp(sample.exact.abs() + accumulation, dtype) / 2
    error = (sample.found - sample.exact).abs().nan_to_num(math.inf, posinf=math.inf)
    # An output that cancels to nearly 0 is measured in the ulps of its terms' norm.
    ulps = error / ulp(torch.maximum(sample.exact.abs(), sample.norm), dtype)
    worst = Worst(float(ulps.max()), sample.where(int(ulps.argmax())), error.numel())

    wrong = int((error > allowed).sum())
    if not wrong:
        reason = f"the {worst.checked:,} outputs checked are within {worst.ulps:.2f} ulps."
        return Outcome(None, reason), worst
    index = int((error / allowed).argmax())
    found = float(sample.found.flatten()[index])
    exact = float(sample.exact.flatten()[index])
    limit = float(allowed.flatten()[index])
    reason = (
        f"{wrong:,} of the {worst.checked:,} outputs checked are wrong. "
        f"At {sample.where(index)} it gives {found:.6g}, not {exact:.6g}; "
        f"{limit:.3g} is allowed, for {sample.terms:,} terms."
    )
    return Outcome(Cause.ACCURACY, reason), worst


def gpu_error(sample: OutputSample, op: Matmul, dtype: torch.dtype, kernels: str) -> Tensor:
    """What correct arithmetic on a GPU may add to each output's error.

    `kernels` has the names of the pinned algorithm and of the kernels in the profile, which say
    whether a convolution ran through a transform.
    """
    error = torch.zeros_like(sample.exact)
    if dtype != torch.float32:
        error += _tensor_core_error(sample)
    if isinstance(op, Convolution):
        if re.search("winograd", kernels, re.I):
            error += _winograd_error(sample, op, dtype, is_fused="nonfused" not in kernels.lower())
        elif re.search("fft", kernels, re.I):
            rounding = _FP32_ROUNDING * math.sqrt(sample.terms + _FFT_ROUNDINGS)
            error += _transform_error(sample, 1, rounding)  # the FFT is unitary, so its gain is 1
    return error


def _tensor_core_error(sample: OutputSample) -> Tensor:
    """The error of tensor cores, which any 16-bit GEMM or convolution may use.

    They truncate towards zero, so their errors add up, where roundings would cancel. Each step
    truncates the total, by 2^-24 of it at most on average. It also truncates each product, which
    cancels only if the products' signs balance.

    At K = 131,072 this allows 0.24, for an output near 0 and terms of up to 1. One dropped term
    still fails there, but may not in a much longer sum.
    """
    truncations = sample.terms / (_PRODUCTS_PER_STEP if sample.signs_balance else 1)
    return min(truncations * _FP32_ROUNDING, _MOST_ERROR) * (sample.norm + sample.exact.abs())


def _winograd_error(
    sample: OutputSample, op: Convolution, dtype: torch.dtype, is_fused: bool
) -> Tensor:
    """The error of cuDNN's Winograd algorithms.

    F(9x9, 5x5), and F(4x4, 3x3) in 16 bits, are allowed 2% to 12% of the norm. They catch one
    dropped term in 400 and in 144, and little that is finer. In 16 bits F(4x4, 3x3) shows a 16-bit
    running total only from some hundreds of channels.
    """
    if is_fused:
        tile = (2, 3)
    elif max(op.filter[2:]) > 3:
        tile = (9, 5)
    else:
        tile = (4, 3)
    # In the transformed space, a sum runs over the channels and no longer over the taps.
    taps = tile[1] ** 2
    rounding = _FP32_ROUNDING * math.sqrt(sample.terms / taps + _WINOGRAD_ROUNDINGS)
    if tile == (4, 3) and dtype != torch.float32:  # its transformed tensors may be FP16 or TF32
        rounding += _FP16_ROUNDING * math.sqrt(_STORED_TRANSFORMS)
    return _transform_error(sample, WINOGRAD_GAINS[tile], rounding)


def _transform_error(sample: OutputSample, gain: float, rounding: float) -> Tensor:
    """The error of a relative `rounding` in a space whose terms are `gain` times as large.

    The inverse transform spreads it over all outputs, even those that see only padding. So it goes
    by the largest norm and the largest output, and not by each output's own.
    """
    largest_norm = sample.norm.max()
    size = sample.exact.abs()
    error = _TRANSFORM_MARGIN * rounding * (gain * largest_norm + size.max())
    return error.minimum(_MOST_ERROR * (largest_norm + size))
