"""Estimates what a kernel's check would take, from a run of its reference on the meta device.

Meta tensors have sizes and no values, so nothing is allocated. No clock is read either, so a kernel
that fits the budget on one night fits it on the next.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from halfproof.audit.matmuls import FORMULAS
from halfproof.operators.budget import Budget
from halfproof.operators.kernel.calls import Inputs, NoReferenceError
from halfproof.operators.kernel.kernel import Kernel
from halfproof.operators.kernel.variations import UPSTREAM, Operand, Variation
from halfproof.record.verdicts import Outcome
from halfproof.tensors import is_dense, tensors_in

# What a whole trial takes on one core of a CPU that emulates the precision, for each element that
# the reference writes in float64 and for each of its multiply-adds.
_SECONDS_AN_ELEMENT = 1.5e-8
_SECONDS_A_MULTIPLY_ADD = 1e-9
# Planning the trials and proving that the first could fail take as long as this many more.
_EXTRA_TRIALS = 3
# A trial holds the reference's working memory, and beside it the results of every other call.
_PEAKS_HELD = 2
# The layouts to try depend on the inputs, which are not made yet. These stand for them.
_TYPICAL_DIMENSIONS: dict[Operand, int] = {0: 2, 1: 2, UPSTREAM: 2}


def refusal(
    kernel: Kernel, dtype: torch.dtype, budget: Budget, device: torch.device
) -> Outcome | None:
    """Why the kernel's trials would not fit the budget, or None if they would."""
    given = kernel.given
    at_given = _count(kernel, given, dtype)
    peak_bytes = at_given.peak_bytes
    seconds = _EXTRA_TRIALS * at_given.seconds
    for trial in kernel.trials(_TYPICAL_DIMENSIONS):
        if all(size <= given.sizes[name] for name, size in trial.sizes.items()):
            seconds += at_given.seconds * trial.volume / max(given.volume, 1)
        else:
            larger = _count(kernel, trial, dtype)
            peak_bytes = max(peak_bytes, larger.peak_bytes)
            seconds += larger.seconds
    if too_large := budget.memory_refusal(_PEAKS_HELD * peak_bytes / 1e9):
        return too_large
    return budget.time_refusal(seconds) if device.type == "cpu" else None


def _count(kernel: Kernel, variation: Variation, dtype: torch.dtype) -> "_Counter":
    meta = torch.device("meta")
    # Code that reads a tensor's values stops here. What it had made by then still counts.
    with meta, _Counter() as counter, suppress(NoReferenceError):
        Inputs.make(kernel, variation, dtype, meta).call_in_float64()
    return counter


class _Counter(TorchDispatchMode):
    """Counts the work of the operators that run, and the most memory that their results hold."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = 0.0
        self.peak_bytes = 0
        self._held: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._held = weakref.WeakKeyDictionary()

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := FORMULAS.get(func._schema.name):
            self.seconds += _SECONDS_A_MULTIPLY_ADD * formula(args, result).multiply_adds
        if not func.is_view:
            for tensor in filter(is_dense, tensors_in(result)):
                self.seconds += _SECONDS_AN_ELEMENT * tensor.numel()
                self._held[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            self.peak_bytes = max(self.peak_bytes, sum(self._held.values()))
        return result
