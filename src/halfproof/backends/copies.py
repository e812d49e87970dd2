"""Copies of a user's model."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from halfproof.errors import UsageError


def inference_copy(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected an nn.Module, not a {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise UsageError(
                f"The model must be FP32, but {name} is {parameter.dtype}. Load it in FP32; "
                "halfproof makes the low-precision copy."
            )
    # Pruning and weight norm leave computed tensors on a module, which deepcopy refuses.
    computed: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        with torch.inference_mode(False):
            return deepcopy(model, computed).eval()
    except Exception as error:
        raise UsageError(f"halfproof works on a copy, but copy.deepcopy fails: {error}") from error
