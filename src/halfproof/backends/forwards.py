"""Stand-ins for a module's `forward`. Unlike closures, they survive copying and pickling."""

import threading
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from halfproof.tensors import cast_floats, map_tensors, tensors_in

Change = Callable[[Tensor], Tensor]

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

    @property
    def __code__(self) -> Any:
        """torch.export reads this."""
        return self.__wrapped__.__code__

    def call_converted(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], convert: Change, convert_back: Change
    ) -> Any:
        """The module may change a list or dict that it is given, so keep the caller's in step."""
        originals: list[tuple[Tensor, Tensor]] = []

        def converted(tensor: Tensor) -> Tensor:
            originals.append((convert(tensor), tensor))
            return originals[-1][0]

        def restored(tensor: Tensor) -> Tensor:
            found = [original for given, original in originals if given is tensor]
            return found[0] if found else convert_back(tensor)

        new_args, new_kwargs = map_tensors(converted, (args, kwargs))
        outputs = self.__wrapped__(*new_args, **new_kwargs)
        for own, given in zip(
            (*args, *kwargs.values()), (*new_args, *new_kwargs.values()), strict=True
        ):
            if type(own) is list:
                own[:] = map_tensors(restored, given)
            elif type(own) is dict:
                latest = dict(map_tensors(restored, given))
                for key in own.keys() - latest.keys():
                    del own[key]
                own.update(latest)
        return outputs

    def device_type(self, inputs: Any) -> str:
        first = next(chain(self.module.parameters(), tensors_in(inputs)), None)
        return "cpu" if first is None else first.device.type


class Autocast(Forward):
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.autocast(self.device_type((args, kwargs)), self.dtype):
            return self.__wrapped__(*args, **kwargs)


class CastInputs(Forward):
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lower = partial(cast_floats, dtype=self.dtype)
        return self.call_converted(args, kwargs, lower, lambda tensor: tensor)


class KeptInFp32(Forward):
    """`dtype` is what its floating outputs become."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _thread.inside_kept_module = True
        try:
            with torch.autocast(self.device_type((args, kwargs)), enabled=False):
                outputs = self.call_converted(args, kwargs, _upcast, self._cast_back)
        finally:
            _thread.inside_kept_module = False
        return self._cast_back(outputs)

    def _cast_back(self, outputs: Any) -> Any:
        return outputs if self.dtype == torch.float32 else cast_floats(outputs, self.dtype)


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
