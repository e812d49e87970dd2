"""Stand-ins for a module's `forward`. Unlike closures, they survive copying and pickling."""

import threading
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from halfproof.tensors import cast_floats, map_tensors, tensors_in

_thread = threading.local()


def inside_kept_module() -> bool:
    return getattr(_thread, "inside_kept_module", False)


class Forward:
    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.module, self.dtype = module, dtype
        self.replaced_another = "forward" in vars(module)
        self.__wrapped__: Callable[..., Any] = module.forward  # inspect.signature follows this

    @classmethod
    def wrap(cls, module: nn.Module, dtype: torch.dtype = torch.float32) -> Self:
        module.forward = wrapper = cls(module, dtype)
        return wrapper

    def unwrap(self) -> None:
        if self.replaced_another:
            self.module.forward = self.__wrapped__
        else:
            del self.module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if inside_kept_module():
            return self.__wrapped__(*args, **kwargs)
        return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def device_type(self, inputs: Any) -> str:
        first = next(chain(self.module.parameters(), tensors_in(inputs)), None)
        return "cpu" if first is None else first.device.type


class Autocast(Forward):
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.autocast(self.device_type((args, kwargs)), self.dtype):
            return self.__wrapped__(*args, **kwargs)


class CastInputs(Forward):
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = cast_floats((args, kwargs), self.dtype)
        return self.__wrapped__(*args, **kwargs)


class WithoutGradients(Forward):
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad():
            return self.__wrapped__(*args, **kwargs)


class KeptInFp32(Forward):
    """`dtype` is what its floating outputs become."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_tensors(_upcast, (args, kwargs))
        _thread.inside_kept_module = True
        try:
            with torch.autocast(self.device_type((args, kwargs)), enabled=False):
                outputs = self.__wrapped__(*args, **kwargs)
        finally:
            _thread.inside_kept_module = False
        return outputs if self.dtype == torch.float32 else cast_floats(outputs, self.dtype)


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
