"""Counts a training step's multiply-adds by precision, and notices stale casts and 16-bit RNG."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from halfproof.audit.matmuls import FORMULAS, Formula, Work, may_hide_matmuls
from halfproof.hardware.precision import type_name
from halfproof.tensors import is_plain, tensors_in
from halfproof.training.loop import pin_switches

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
FORWARD, BACKWARD, LAST_STEP = "the forward pass", "the backward pass", "the last step"


def _convolution_backward(args: Sequence[Any], result: Any) -> Work:
    gradient, x, weight = args[:3]
    is_transposed, wanted_gradients = args[7], args[10]
    multiply_adds = (x if is_transposed else gradient).numel() * prod(weight.shape[1:])
    # The input's gradient and the weight's each cost one forward pass. The bias's costs none.
    return Work(weight.dtype, multiply_adds * sum(wanted_gradients[:2]))


def _twice(forward: str, first: int) -> Formula:
    """Twice the work of `forward`, whose arguments the backward operator takes from `first` on."""

    def formula(args: Sequence[Any], result: Any) -> Work:
        work = FORMULAS[forward](args[first:], result)
        return Work(work.dtype, 2 * work.multiply_adds)

    return formula


MATMULS = {
    **FORMULAS,
    "aten::convolution_backward": _convolution_backward,
    **{f"{name}_backward": _twice(name, 1) for name in FORMULAS if "_dot_product_" in name},
    **{f"{name}_backward": _twice(name, 0) for name in FORMULAS if "dnn_rnn" in name},
}


@dataclass
class AuditLog:
    # Multiply-adds in each phase, by the precision that they were computed in.
    work: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    unknown: set[str] = field(default_factory=set)  # operators that have no formula
    stale: set[int] = field(default_factory=set)  # ids of parameters whose old casts were used
    # Operators that drew random numbers in 16 bits, where a seed gives others than in FP32.
    rng_operators: set[str] = field(default_factory=set)

    @property
    def multiply_adds(self) -> Counter[str]:
        return sum(self.work.values(), Counter())


class LoopMode(TorchDispatchMode):
    """A mode under which compiled code stays compiled, and so draws the same dropout masks.

    It does not see what the compiler fused, but it does see the matmuls that compiled code calls.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class StepAudit(LoopMode):
    """Fills an `AuditLog`. It slows every operator, so it is on for only a few steps."""

    def __init__(self, steps_of: Callable[[Tensor], int]) -> None:
        super().__init__()
        self.log = AuditLog()
        self.is_on = False
        self._steps_of = steps_of
        self._phase = ""
        # By the storage of each cast: its parameter, and how many steps that had taken.
        self._casts = WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, int]]()

    def start(self, phase: str = "") -> None:
        if not (self.is_on or _in_backward()):
            self.__enter__()
            self.is_on = True
            self._phase = phase

    def stop(self) -> None:
        # Modes come off in order, and autograd puts back those that a backward pass began with.
        if _get_current_dispatch_mode() is self and not _in_backward():
            self.__exit__(None, None, None)
            self._casts.clear()  # any of them may now be written to unseen
            self.is_on = False

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        is_operator = isinstance(func, torch._ops.OpOverload)
        name = func._schema.name if is_operator else func.name()
        phase = _current_phase()
        if phase and name in MATMULS and not self.log.work:
            pin_switches()  # again, since the loop may have switched on TF32
        result = func(*args, **(kwargs or {}))
        if is_operator and _is_16_bit_rng(func, args, result):
            self.log.rng_operators.add(name)
        if is_operator and func._schema.is_mutable:
            for written in filter(is_plain, tensors_in((args[:1], (kwargs or {}).get("out")))):
                self._casts.pop(written.untyped_storage(), None)
        if name == "aten::_to_copy" and isinstance(args[0], nn.Parameter):
            if phase and result.dtype in SIXTEEN_BITS and is_plain(result):
                self._casts[result.untyped_storage()] = args[0], self._steps_of(args[0])
        elif phase and name in MATMULS:
            work = MATMULS[name](args, result)
            self.log.work[self._phase or phase][type_name(work.dtype)] += work.multiply_adds
            if phase == FORWARD:
                self._notice_stale(work.operands)
        elif phase and may_hide_matmuls(name):
            self.log.unknown.add(name)
        return result

    def _notice_stale(self, operands: Sequence[Tensor]) -> None:
        for operand in filter(is_plain, operands):
            cast = self._casts.get(operand.untyped_storage())
            if cast:
                parameter, steps = cast
                if self._steps_of(parameter) > steps:
                    self.log.stale.add(id(parameter))


def _current_phase() -> str | None:
    """None without gradients, which is the optimizer's own arithmetic, or an evaluation."""
    if _in_backward():
        return BACKWARD
    # An autograd.Function, which compiled code is too, runs with both kinds of gradient off.
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return FORWARD if torch.is_grad_enabled() or is_in_function else None


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_16_bit_rng(func: Any, args: Sequence[Any], result: Any) -> bool:
    first = result[0] if isinstance(result, tuple) and result else result
    if torch.Tag.nondeterministic_seeded not in func.tags or not isinstance(first, Tensor):
        return False
    if "attention" in func.name():
        names = (each.name for each in func._schema.arguments)
        depends_on_dtype = bool(dict(zip(names, args, strict=False)).get("dropout_p"))
    else:  # on a CPU, dropout draws its mask alike for every dtype
        depends_on_dtype = not (first.is_cpu and "bernoulli" in func.name())
    return depends_on_dtype and first.dtype in SIXTEEN_BITS
