"""The stand-ins that set a call's precision."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn

from halfproof.lowering.arguments import Loan
from halfproof.lowering.methods import Method
from halfproof.tensors import tensors_in

AutocastState = tuple[torch.dtype | None, bool]  # its dtype, and whether it is on

_KEPT = "kept"
# `inside` is the lowered copy that it is running, or _KEPT. ship.py.jinja keeps the same.
this_thread = threading.local()


def inside_kept_module() -> bool:
    return getattr(this_thread, "inside", None) is _KEPT


class Lowered(Method):
    """Sets the precision for a call from outside. `copy` is shared by one copy's methods.

    A call from inside is left alone, so that code which switches autocast off keeps it off.
    """

    is_transparent = True

    def __init__(self, module: nn.Module, name: str, dtype: torch.dtype, copy: object) -> None:
        super().__init__(module, name)
        self.dtype, self.copy = dtype, copy

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inside = getattr(this_thread, "inside", None)
        if inside is _KEPT or (inside is self.copy and self.is_transparent):
            return self.call_wrapped(args, kwargs)
        first = next(chain(self.module.parameters(), tensors_in((args, kwargs))), None)
        device = "cpu" if first is None else first.device.type
        with self._inside(device, self.autocast()):
            if loan := self.lend(args, kwargs):
                outputs = loan.returned(loan.run(self.call_wrapped, *loan.arguments))
            else:
                outputs = self.call_wrapped(args, kwargs)
        if isinstance(outputs, GeneratorType):
            return self._stepped(outputs, device, loan)
        return outputs

    def autocast(self) -> AutocastState | None:
        """None leaves it as the caller has it."""
        return None

    def lend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Loan | None:
        """None hands over the caller's own arguments."""
        return None

    def identity(self) -> object:
        return self.copy

    @contextmanager
    def _inside(self, device: str, autocast: AutocastState | None) -> Iterator[None]:
        # Another method may change weights between passes, which autocast's cache would miss.
        cached = None if self.name == "forward" or torch.is_autocast_enabled(device) else False
        before, this_thread.inside = getattr(this_thread, "inside", None), self.identity()
        try:
            with torch.autocast(device, *autocast, cached) if autocast else nullcontext():
                yield
        finally:
            this_thread.inside = before

    def _stepped(
        self, steps: Generator[Any, Any, Any], device: str, loan: Loan | None
    ) -> Generator[Any, Any, Any]:
        """Lowers each step of a generator, but not the caller's code between them."""
        autocast = self.autocast()
        resume: Callable[[], Any] = partial(steps.send, None)
        while True:
            with self._inside(device, autocast):
                try:
                    step = loan.returned(loan.renew().run(resume)) if loan else resume()
                except StopIteration as stop:
                    return loan.returned(stop.value) if loan else stop.value
                if autocast:  # it may have paused where it has autocast off
                    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            try:
                resume = partial(steps.send, (yield step))
            except BaseException as error:
                resume = partial(steps.throw, error)


class Autocast(Lowered):
    def autocast(self) -> AutocastState:
        return self.dtype, True


class CastInputs(Lowered):
    def lend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Loan:
        return Loan(args, kwargs, self.dtype, lambda tensor: tensor)


class KeptInFp32(Lowered):
    """`dtype` is what its floating outputs become."""

    is_transparent = False

    def identity(self) -> object:
        return _KEPT

    def autocast(self) -> AutocastState:
        return None, False

    def lend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Loan:
        may_be_getter = self.name != "forward" and next(tensors_in((args, kwargs)), None) is None
        return Loan(args, kwargs, torch.float32, self._unless_held if may_be_getter else self._cast)

    def _cast(self, tensor: Tensor) -> Tensor:
        is_cast = tensor.is_floating_point() and self.dtype != torch.float32
        return tensor.to(self.dtype) if is_cast else tensor

    def _unless_held(self, tensor: Tensor) -> Tensor:
        """A getter gives what reading the attribute would, so that a write to it takes effect."""
        held = tensors_in([vars(module) for module in self.module.modules()])
        return tensor if any(_is_alias(tensor, own) for own in held) else self._cast(tensor)


def _is_alias(tensor: Tensor, own: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return tensor is own or tensor._base is own
    return torch._C._is_alias_of(tensor, own)  # type: ignore[attr-defined]
