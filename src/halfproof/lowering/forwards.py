"""Stand-ins for a module's methods. Unlike closures, they survive copying and pickling."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from inspect import getattr_static
from itertools import chain
from types import FunctionType, GeneratorType, MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from halfproof.tensors import cast_floats, map_tensors, tensors_in

Change = Callable[[Tensor], Tensor]
AutocastState = tuple[torch.dtype | None, bool]  # its dtype, and whether it is on

_KEPT = "kept"
_thread = threading.local()  # `inside` is the lowered copy that it is running, or _KEPT


def inside_kept_module() -> bool:
    return getattr(_thread, "inside", None) is _KEPT


def defined_methods(module: nn.Module) -> dict[str, FunctionType]:
    """The plain methods that its class has, inherited ones too, beyond what nn.Module gives it."""
    bases = [base for base in type(module).__mro__ if base not in (nn.Module, object)]
    found = {name: value for base in reversed(bases) for name, value in vars(base).items()}
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, FunctionType)
        and (name == "forward" or not (name.startswith("__") or hasattr(nn.Module, name)))
    }


def method_names(module: nn.Module) -> list[str]:
    """The ways to run a module: `forward`, and its methods but for PyTorch's own helpers."""
    own = (name for name, method in defined_methods(module).items() if not is_stock(method))
    given = (
        name
        for name, value in vars(module).items()
        if isinstance(value, Method) or (type(value) is MethodType and value.__self__ is module)
    )
    return list(dict.fromkeys(["forward", *own, *given]))


def is_stock(function: FunctionType) -> bool:
    return str(function.__module__).startswith(("torch.", "halfproof.engine."))


def runs_as_defined(module: nn.Module, name: str = "forward") -> bool:
    """Whether, inside a lowered call, that method does just what its class says."""
    method = vars(module).get(name)
    while isinstance(method, Method) and method.is_transparent:
        method = method.replaced
    return method is None


class Method:
    is_transparent = False  # whether it leaves a call from inside a lowered call as it is

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        # A plain method is looked up on each call, in case the class is patched or swapped.
        is_plain = type(getattr_static(module, name)) is FunctionType and name not in vars(module)
        self.replaced: Any = None if is_plain else getattr(module, name)

    def install(self) -> Self:
        vars(self.module)[self.name] = self
        return self

    def remove(self) -> None:
        if self.replaced is None:
            del vars(self.module)[self.name]
        else:
            vars(self.module)[self.name] = self.replaced

    def call_wrapped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        # Not as a bound method: after a graph break, torch.compile would look that up by name.
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """inspect.signature follows this."""
        if self.replaced is not None:
            return self.replaced
        return MethodType(getattr(type(self.module), self.name), self.module)

    def __getattr__(self, name: str) -> Any:
        """torch.export and transformers read these."""
        if name in ("__code__", "__func__", "__name__", "__qualname__", "__self__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


class Lowered(Method):
    """Sets the precision for a call from outside. `copy` is shared by one copy's methods.

    A call from inside is left alone, so that code which switches autocast off keeps it off.
    """

    is_transparent = True

    def __init__(self, module: nn.Module, name: str, dtype: torch.dtype, copy: object) -> None:
        super().__init__(module, name)
        self.dtype, self.copy = dtype, copy

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inside = getattr(_thread, "inside", None)
        if inside is _KEPT or (inside is self.copy and self.is_transparent):
            return self.call_wrapped(args, kwargs)
        first = next(chain(self.module.parameters(), tensors_in((args, kwargs))), None)
        device = "cpu" if first is None else first.device.type
        with self._inside(device, self.autocast()):
            outputs = self.run(args, kwargs)
        if isinstance(outputs, GeneratorType):
            return self._stepped(outputs, device)
        return self.convert_outputs(outputs)

    def autocast(self) -> AutocastState | None:
        """None leaves it as the caller has it."""
        return None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call_wrapped(args, kwargs)

    def convert_outputs(self, outputs: Any) -> Any:
        return outputs

    def identity(self) -> object:
        return self.copy

    @contextmanager
    def _inside(self, device: str, autocast: AutocastState | None) -> Iterator[None]:
        # Another method may change weights between passes, which autocast's cache would miss.
        cached = None if self.name == "forward" or torch.is_autocast_enabled(device) else False
        before, _thread.inside = getattr(_thread, "inside", None), self.identity()
        try:
            with torch.autocast(device, *autocast, cached) if autocast else nullcontext():
                yield
        finally:
            _thread.inside = before

    def _stepped(self, steps: Generator[Any, Any, Any], device: str) -> Generator[Any, Any, Any]:
        """Lowers each step of a generator, but not the caller's code between them."""
        autocast, resume = self.autocast(), partial(steps.send, None)
        while True:
            with self._inside(device, autocast):
                try:
                    step = resume()
                except StopIteration as stop:
                    return self.convert_outputs(stop.value)
                if autocast:  # it may have paused where it has autocast off
                    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            try:
                resume = partial(steps.send, (yield self.convert_outputs(step)))
            except BaseException as error:
                resume = partial(steps.throw, error)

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
        outputs = self.call_wrapped(new_args, new_kwargs)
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


class Autocast(Lowered):
    def autocast(self) -> AutocastState:
        return self.dtype, True


class CastInputs(Lowered):
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lower = partial(cast_floats, dtype=self.dtype)
        return self.call_converted(args, kwargs, lower, lambda tensor: tensor)


class KeptInFp32(Lowered):
    """`dtype` is what its floating outputs become."""

    is_transparent = False

    def identity(self) -> object:
        return _KEPT

    def autocast(self) -> AutocastState:
        return None, False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call_converted(args, kwargs, _upcast, self.convert_outputs)

    def convert_outputs(self, outputs: Any) -> Any:
        return outputs if self.dtype == torch.float32 else cast_floats(outputs, self.dtype)


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
