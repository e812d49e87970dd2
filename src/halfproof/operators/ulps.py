"""Units in the last place."""

import torch
from torch import Tensor


def ulp(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between the dtype's values around each float64 value."""
    limits = torch.finfo(dtype)
    _, exponent = torch.frexp(exact.abs().clamp(limits.tiny, limits.max))
    return torch.exp2(exponent.double() - 1) * limits.eps
