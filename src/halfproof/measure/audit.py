"""Counts multiply-adds by operand dtype. An output's dtype says nothing of how it was computed."""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from halfproof.backends.copies import parts_of
from halfproof.backends.forwards import inside_kept_module
from halfproof.backends.references import Found, is_a, reachable
from halfproof.batch import Batch
from halfproof.measure.isolation import every_module_called
from halfproof.measure.products import FORMULAS, may_hide_products
from halfproof.measure.provenance import Provenance, Trail
from halfproof.measure.runner import Runner
from halfproof.measure.threads import on_every_thread
from halfproof.measure.unseen import UnseenTime, multiply_adds_a_second, synchronize
from halfproof.tensors import DTYPES, tensors_in

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# A first call or a busy machine only ever adds time, so the least of several passes is taken.
_MOST_PASSES = 5
_NEGLIGIBLE = 0.01


@dataclass
class Audit:
    multiply_adds: Counter[str] = field(default_factory=Counter)  # by precision
    kept: int = 0  # those of them inside the modules that a plan keeps in FP32
    unknown: set[str] = field(default_factory=set)  # operators that have no formula
    uncounted: Counter[str] = field(default_factory=Counter)  # the most that each place could hold

    def share(self, precision: str) -> float:
        """The least that it can be."""
        total = self.multiply_adds.total() + self.uncounted.total()
        return self.multiply_adds[precision] / max(total, 1)

    def merge(self, other: "Audit") -> None:
        self.multiply_adds.update(other.multiply_adds)
        self.kept += other.kept
        self.unknown |= other.unknown
        self.uncounted.update(other.uncounted)


class Auditor:
    """Watching changes what runs, so `runner` is a copy that is neither scored nor timed."""

    def __init__(self, runner: Runner, provenance: Provenance) -> None:
        self.runner = runner
        self.trail = Trail(provenance, _of_kind(parts_of(runner.model), Tensor))

    def audit(self, batch: Batch) -> Audit:
        audit, seconds = self.watch(batch)
        rate = multiply_adds_a_second(self.runner.device) if seconds else 0
        for _ in range(_MOST_PASSES - 1):
            if rate * sum(seconds.values()) <= _NEGLIGIBLE * audit.multiply_adds.total():
                break
            again = self.watch(batch)[1]
            seconds = {name: min(seconds[name], again[name]) for name in seconds if name in again}
        audit.uncounted.update({name: round(rate * spent) for name, spent in seconds.items()})
        return audit

    def watch(self, batch: Batch) -> tuple[Audit, dict[str, float]]:
        """What one pass did, and the seconds that went on work which cannot be counted."""
        runner = self.runner
        args, kwargs = batch.arguments(runner.device)
        self.trail.own(_of_kind(reachable((args, kwargs), ""), Tensor))
        counting = _Counting(self.trail, runner.device)
        # Compiled code is opaque, but its products have the dtypes of the eager code's.
        with (
            runner.running(),
            torch.compiler.set_stance("force_eager"),
            every_module_called(),
            on_every_thread(counting, runner.model),
        ):
            counting.unseen = UnseenTime()
            outputs = runner.model(*args, **kwargs)
            with counting.unseen.paused():
                parts = reachable(outputs, "")
        counting.arrived(self.trail.finish(_of_kind(parts, Tensor)))
        if _of_kind(parts, np.ndarray):
            counting.unseen.suspect()
        return counting.audit, counting.unseen.seconds()


class _Counting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trail: Trail, device: torch.device) -> None:
        super().__init__()
        self.audit, self.unseen = Audit(), UnseenTime()
        self._trail, self._device, self._lock = trail, device, threading.RLock()

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        is_operator = isinstance(func, torch._ops.OpOverload)
        name, kwargs = func._schema.name if is_operator else func.name(), kwargs or {}
        if is_operator and name not in FORMULAS and func._can_decompose():
            # Inference mode hands over composite operators whole. Look inside them.
            with self:
                return func.decompose(*args, **kwargs)
        is_unknown = name not in FORMULAS and may_hide_products(name)
        with self.unseen.paused(inside=name if is_unknown else None):
            self._trail.before(func, args, kwargs)
            result = self._open(name, func, args, kwargs) if is_unknown else func(*args, **kwargs)
            with self._lock:
                self.arrived(self._trail.after(func, args, kwargs, result))
                if name in FORMULAS:
                    dtype, count = FORMULAS[name](args, result)
                    precision = _NAMES.get(dtype, str(dtype).removeprefix("torch."))
                    self.audit.multiply_adds[precision] += count
                    self.audit.kept += count * (inside_kept_module() and dtype.itemsize > 2)
        return result

    def arrived(self, tensors: Iterable[Tensor]) -> None:
        """These were made where the audit cannot see."""
        if any(t.is_floating_point() and not _is_16_bit(t) and t.numel() > 1 for t in tensors):
            self.unseen.suspect()

    def _open(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an unknown operator, counts the known ones that it calls, and times the rest."""
        self.audit.unknown.add(name)
        operands = list(tensors_in((args, kwargs)))
        floats = [tensor for tensor in operands if tensor.is_floating_point()]
        if not (floats and all(map(_is_16_bit, floats))) and not inside_kept_module():
            self.unseen.suspect()
        is_custom = isinstance(func, torch._ops.OpOverload) and func.namespace != "aten"
        synchronize(self._device)
        if is_custom and operands and all(map(_is_plain, operands)):
            key = "CPU" if all(tensor.is_cpu for tensor in operands) else "CUDA"
            kernel = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
            with (
                enable_reentrant_dispatch(),
                self,
                self.unseen.running(),
            ):  # with autocast as it was
                result = func.redispatch(kernel, *args, **kwargs)
                synchronize(self._device)
        else:
            with self.unseen.running():
                result = func(*args, **kwargs)
                synchronize(self._device)
        return result


def _of_kind(found: Found, kind: type) -> list[Any]:
    return [part for _, part in found.values() if is_a(part, kind)]


def _is_16_bit(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense
