"""Whether a candidate that cannot be audited is only FP32 under another name."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfproof.lowering.references import is_a, reachable

# FP32 sums in another order differ by about 1e-6, and one rounding to FP16 by 2e-4.
_FP32_ROUNDING = 2e-5


def equals_fp32(fp32: Any, candidate: Any) -> bool:
    """Whether all its floats agree as two FP32 runs would. Equal ids would prove nothing."""
    exact, others = _floats(fp32), _floats(candidate)
    return bool(others) and all(
        any(_agree(each, other) for each in exact if each.shape == other.shape) for other in others
    )


def _floats(outputs: Any) -> list[Tensor]:
    found = (part for _, part in reachable(outputs, "").values())
    arrays = (part for part in found if is_a(part, (Tensor, np.ndarray)))
    tensors = (each if is_a(each, Tensor) else _from_array(each) for each in arrays)
    return [tensor.detach().cpu().double() for tensor in tensors if tensor.is_floating_point()]


def _from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(
        array.astype(np.float64) if array.dtype.kind == "f" else np.zeros(0, int)
    )


def _agree(exact: Tensor, other: Tensor) -> bool:
    for dtype in (torch.bfloat16, torch.float16):  # computed in FP32, and rounded once at the end
        if exact.numel() >= 100 and (exact.to(dtype) == other).double().mean() > 0.99:
            return True
    real = exact.abs() < 1e4  # masks would swamp the norm
    return any(
        bool((one - two)[real].norm() <= _FP32_ROUNDING * one[real].norm())
        for one, two in _as_served(exact, other)
    )


def _as_served(exact: Tensor, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A wrapper may return probabilities. Near 0 and 1 any would agree, so compare logs."""
    yield exact, other
    if exact.dim() and exact.shape[-1] > 1:
        yield exact.log_softmax(-1), other
        yield exact.log_softmax(-1), other.log()
    yield torch.nn.functional.logsigmoid(exact), other.log()
