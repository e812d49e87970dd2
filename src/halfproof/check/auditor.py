"""Counts multiply-adds by operand dtype. An output's dtype says nothing of how it was computed."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from halfproof.candidates.audit import Audit
from halfproof.check.matmuls import FORMULAS, may_hide_matmuls
from halfproof.check.provenance import Provenance, Trail
from halfproof.check.runner import Runner
from halfproof.check.share import is_unverified
from halfproof.check.threads import on_every_thread
from halfproof.check.unseen import UnseenTime, multiply_adds_a_second
from halfproof.hardware.devices import device_of
from halfproof.hardware.precision import Precision
from halfproof.hardware.switches import every_module_called
from halfproof.lowering.copies import parts_of
from halfproof.lowering.forwards import inside_kept_module
from halfproof.lowering.references import Found, is_a, reachable
from halfproof.tasks.batch import Batch
from halfproof.tensors import tensors_in

# A first call or a busy machine only ever adds time, so the least of several passes is taken.
_MOST_PASSES = 5
_NEGLIGIBLE = 0.01
# FP32 sums in another order differ by about 1e-6, and one rounding to FP16 by 2e-4.
_FP32_ROUNDING = 2e-5


class Auditor:
    """Watching changes what runs, so `runner` is a copy that is neither scored nor timed."""

    def __init__(self, runner: Runner, provenance: Provenance, fp32: Runner | None = None) -> None:
        self.runner, self._fp32 = runner, fp32
        self.trail = Trail(provenance, _of_kind(parts_of(runner.model), Tensor))
        self._modules = set(_of_kind(reachable(runner.prepared.call, ""), nn.Module))

    def audit(self, batch: Batch) -> Audit:
        runner = self.runner
        if runner.prepared.audit:
            args, kwargs = batch.arguments(runner.device)
            with runner.running():
                audit = runner.prepared.audit(*args, **kwargs)
            for name, spent in audit.unseen_seconds.items():
                audit.uncounted[name] = round(multiply_adds_a_second(runner.device) * spent)
        else:
            audit = self._weighed(batch)
        if self._fp32 and is_unverified(runner.candidate, audit):
            audit.equals_fp32 = _equal_to_rounding(self._fp32.outputs(batch), runner.outputs(batch))
        return audit

    def _weighed(self, batch: Batch) -> Audit:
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
        counting = _Counting(self.trail, runner.candidate.precision, runner.device)
        # Compiled code is opaque, but its products have the dtypes of the eager code's.
        with (
            runner.running(),
            torch.compiler.set_stance("force_eager"),
            every_module_called(),
            on_every_thread(counting, self._modules),
        ):
            counting.unseen = UnseenTime()
            outputs = runner.prepared.call(*args, **kwargs)
            with counting.unseen.paused():
                parts = reachable(outputs, "")
        counting.arrived(self.trail.finish(_of_kind(parts, Tensor)))
        if _of_kind(parts, np.ndarray):
            counting.unseen.suspect()
        return counting.audit, counting.unseen.seconds()


class _Counting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trail: Trail, precision: Precision, device: torch.device) -> None:
        super().__init__()
        self.audit, self.unseen = Audit(), UnseenTime()
        self._trail, self._precision, self._device = trail, precision, device_of(device)
        self._lock = threading.RLock()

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
        is_unknown = name not in FORMULAS and may_hide_matmuls(name)
        with self.unseen.paused(inside=name if is_unknown else None):
            self._trail.before(func, args, kwargs)
            result = self._open(name, func, args, kwargs) if is_unknown else func(*args, **kwargs)
            with self._lock:
                self.arrived(self._trail.after(func, args, kwargs, result))
                if name in FORMULAS:
                    dtype, count = FORMULAS[name](args, result)
                    self.audit.add(count, self._precision.name_of_work(name, dtype))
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
        self._device.synchronize()
        if is_custom and operands and all(map(_is_plain, operands)):
            key = "CPU" if all(tensor.is_cpu for tensor in operands) else "CUDA"
            kernel = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
            with (
                enable_reentrant_dispatch(),
                self,
                self.unseen.running(),
            ):  # with autocast as it was
                result = func.redispatch(kernel, *args, **kwargs)
                self._device.synchronize()
        else:
            with self.unseen.running():
                result = func(*args, **kwargs)
                self._device.synchronize()
        return result


def _equal_to_rounding(fp32: Any, low: Any) -> bool:
    """Whether all the floats agree as two FP32 runs would. Equal ids would prove nothing."""

    def floats(outputs: Any) -> list[Tensor]:
        found = _of_kind(reachable(outputs, ""), (Tensor, np.ndarray))
        tensors = (each if is_a(each, Tensor) else torch.tensor(each.copy()) for each in found)
        return [tensor.detach().cpu().double() for tensor in tensors if tensor.is_floating_point()]

    def agree(exact: Tensor, other: Tensor) -> bool:
        if exact.shape != other.shape:
            return False
        real = exact.abs() < 1e4  # masks would swamp the norm
        return bool((exact - other)[real].norm() <= _FP32_ROUNDING * exact[real].norm())

    exact, others = floats(fp32), floats(low)
    return bool(others) and all(any(agree(each, other) for each in exact) for other in others)


def _of_kind(found: Found, kind: Any) -> list[Any]:
    return [part for _, part in found.values() if is_a(part, kind)]


def _is_16_bit(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense
