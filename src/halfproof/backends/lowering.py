"""Makes a copy of a model run in low precision, keeping its class, names and attributes."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from halfproof.errors import UsageError
from halfproof.tensors import DTYPES, cast_floats, tensors_in


def inference_copy(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected an nn.Module, not a {type(model).__name__}.")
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


def lower(model: nn.Module, precision: str, mode: str) -> nn.Module:
    """Changes `model` in place, and returns it."""
    dtype = DTYPES[precision]
    if dtype == torch.float32:
        return model
    if mode == "cast":
        _cast_state(model, dtype)
        _CastInputs.wrap(model, dtype)
    else:
        _Autocast.wrap(model, dtype)
    return model


def _cast_state(model: nn.Module, dtype: torch.dtype) -> None:
    converted: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for module in model.modules():
        for name, tensor in own_floats(module).items():
            if tensor not in converted:
                low = tensor.detach().to(dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                converted[tensor] = nn.Parameter(low, tensor.requires_grad) if is_parameter else low
            setattr(module, name, converted[tensor])
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def own_floats(module: nn.Module) -> dict[str, Tensor]:
    """The floating-point parameters and buffers that belong to this module, not its children."""
    state = (
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    )
    return {name: tensor for name, tensor in state if tensor.is_floating_point()}


class Forward:
    """Stands in for one module's `forward`. Unlike a closure, it survives copying and pickling."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.module, self.dtype = module, dtype
        self.__wrapped__: Callable[..., Any] = module.forward

    @classmethod
    def wrap(cls, module: nn.Module, dtype: torch.dtype = torch.float32) -> None:
        module.forward = cls(module, dtype)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def device_type(self, inputs: Any) -> str:
        tensors = self.module.parameters()
        first = next(tensors, None)
        first = next(tensors_in(inputs), None) if first is None else first
        return "cpu" if first is None else first.device.type


class _Autocast(Forward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device_type((args, kwargs)), self.dtype):
            return self.__wrapped__(*args, **kwargs)


class _CastInputs(Forward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast_floats((args, kwargs), self.dtype)
        return self.__wrapped__(*args, **kwargs)
