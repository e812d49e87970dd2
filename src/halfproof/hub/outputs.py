"""Picks out the tensors that a transformers model, or an export of one, returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from halfproof.arrays import from_numpy
from halfproof.errors import UsageError
from halfproof.tensors import tensors_in


def named_outputs(outputs: Any, *names: str) -> list[Tensor]:
    """Those outputs, on the CPU. If they have no names, they are the first ones, in that order."""
    outputs = from_numpy(outputs)
    if isinstance(outputs, Mapping):
        found = [outputs[name] for name in names if name in outputs]
    else:
        found = list(tensors_in(outputs))[: len(names)]
    if len(found) < len(names):
        raise UsageError(f"The model must return {' and '.join(names)}.")
    return [tensor.cpu() for tensor in found]
