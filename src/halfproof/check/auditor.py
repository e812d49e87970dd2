"""Counts multiply-adds by operand dtype. An output's dtype says nothing of how it was computed."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from halfproof.candidates.audit import Audit
from halfproof.check.broadcasts import Broadcasts
from halfproof.check.exits import on_exit
from halfproof.check.matmuls import FORMULAS, Work, is_attention, may_hide_matmuls
from halfproof.check.provenance import Provenance, Trail
from halfproof.check.rounding import equals_fp32
from halfproof.check.runner import Runner
from halfproof.check.share import is_unverified
from halfproof.check.threads import on_every_thread
from halfproof.check.unseen import OUTSIDE, UnseenTime, multiply_adds_a_second
from halfproof.check.weights import Weights, inner_tensors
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


class Auditor:
    """Watching changes what runs, so `runner` is a copy that is neither scored nor timed."""

    def __init__(
        self, runner: Runner, provenance: Provenance, fp32: "Auditor | None" = None
    ) -> None:
        """`fp32` is for a candidate that was brought, and so may run out of sight."""
        self.runner, self._fp32 = runner, fp32
        self.trail = Trail(provenance, _of_kind(parts_of(runner.model), Tensor))
        parts = reachable((runner.model, runner.prepared.call), "")
        modules = _of_kind(parts, nn.Module)
        self._modules = set(modules)
        self._weights = Weights(_of_kind(parts, Tensor), modules, runner.candidate.precision)

    def audit(self, batch: Batch) -> Audit:
        runner = self.runner
        if runner.prepared.audit:
            audit = self._told(batch, runner.prepared.audit)
            for name, spent in audit.unseen_seconds.items():
                audit.uncounted[name] = round(multiply_adds_a_second(runner.device) * spent)
        else:
            audit = self._weighed(batch)
        if self._fp32 and is_unverified(runner.candidate, audit):
            audit.equals_fp32 = equals_fp32(self._fp32.runner.outputs(batch), runner.outputs(batch))
        return audit

    def _told(self, batch: Batch, tell: Callable[..., Audit]) -> Audit:
        """What a runtime says of each call that it gets."""
        runner, audit, call = self.runner, Audit(), batch.call or self.runner.call

        def telling(*args: Any, **kwargs: Any) -> Any:
            audit.merge(tell(*args, **kwargs))
            return runner.prepared.call(*args, **kwargs)

        if call:
            runner.outputs(batch)  # the runtime itself has the better error for a call that misfits
        args, kwargs = batch.arguments(runner.device, runner.on_cpu)
        with runner.running():
            if call is None:
                return tell(*args, **kwargs)
            call(telling, *args, **kwargs)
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
        if self._fp32 and audit.went_outside:
            # A runtime may be too quick to time, but what is missing of FP32's work is known.
            missing = self._fp32.watch(batch)[0].work.total() - audit.work.total()
            audit.uncounted |= Counter({OUTSIDE: missing})
        return audit

    def watch(self, batch: Batch) -> tuple[Audit, dict[str, float]]:
        """What one pass did, and the seconds that went on work which cannot be counted."""
        runner = self.runner
        args, kwargs = batch.arguments(runner.device, runner.on_cpu)
        call = runner.prepared.through(batch.call or runner.call)
        inputs = _of_kind(reachable((args, kwargs), ""), Tensor)
        self.trail.own(inputs)
        self._weights.take_inputs(inputs)
        counting = _Counting(self.trail, self._weights, runner.candidate.precision, runner.device)
        # Compiled code is opaque, but its products have the dtypes of the eager code's.
        with (
            runner.running(),
            torch.compiler.set_stance("force_eager"),
            every_module_called(),
            on_every_thread(counting, self._modules),
            on_exit(counting.left),
        ):
            counting.unseen = UnseenTime()
            outputs = call(*args, **kwargs)
            with counting.unseen.paused():
                parts = reachable(outputs, "")
        tensors = _of_kind(parts, Tensor)
        counting.appeared(self.trail.finish(tensors))
        if _of_kind(parts, np.ndarray) or not tensors:
            texts = outputs if isinstance(outputs, list | tuple) else [outputs]
            # Making text of ids is a tokenizer's work, unless floats had left.
            counting.unseen.arrived(as_wide_floats=not all(isinstance(x, str) for x in texts))
            counting.unseen.went_outside = True
        counting.audit.went_outside = counting.unseen.went_outside
        return counting.audit, counting.unseen.seconds()


class _Counting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, trail: Trail, weights: Weights, precision: Precision, device: torch.device
    ) -> None:
        super().__init__()
        self.audit, self.unseen = Audit(), UnseenTime()
        self._trail, self._precision, self._device = trail, precision, device_of(device)
        self._weights, self._broadcasts = weights, Broadcasts(weights)
        self._lock, self._caller = threading.RLock(), threading.get_ident()

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        is_operator = isinstance(func, torch._ops.OpOverload)
        name, kwargs = func._schema.name if is_operator else func.name(), kwargs or {}
        operands = list(tensors_in((args, kwargs)))
        if any(type(tensor) in types and inner_tensors(tensor) for tensor in operands):
            return NotImplemented  # the subclass goes first, and what it runs comes back here
        if is_operator and name not in FORMULAS and func._can_decompose():
            # Inference mode hands over composite operators whole. Look inside them.
            with self:
                return func.decompose(*args, **kwargs)
        is_unknown = name not in FORMULAS and may_hide_matmuls(name)
        with self.unseen.paused(inside=name if is_unknown else None):
            self._trail.before(func, args, kwargs)
            result = self._open(name, func, args, kwargs) if is_unknown else func(*args, **kwargs)
            with self._lock:
                self.audit.used_threads |= threading.get_ident() != self._caller
                unseen = self._trail.after(func, args, kwargs, result)
                if name != "aten::lift_fresh":
                    self.appeared(unseen)
                elif result.numel() > 1:  # torch.tensor or from_numpy has just made it
                    self.unseen.arrived(as_wide_floats=_is_wide(result))
                    self._weights.take_inputs(unseen)
                if not getattr(func, "is_view", False):
                    work = self._broadcasts.follow(func, name, operands, result)
                    if work := FORMULAS[name](args, result) if name in FORMULAS else work:
                        self._count(name, work)
                    results = list(tensors_in(result))
                    self._weights.follow(name, operands, results, bool(work) or is_unknown)
        return result

    def appeared(self, tensors: Iterable[Tensor]) -> None:
        """These were made where the audit cannot see, at any time until now."""
        if any(map(_is_wide, tensors)):
            self.unseen.suspect_all()

    def left(self, tensor: Tensor, array: np.ndarray | None) -> None:
        if self.unseen.is_paused or inside_kept_module():
            return
        if not self._weights.has_seen(tensor):
            with self.unseen.paused():
                self.appeared([tensor])
                self._weights.take_inputs([tensor])
        if array is None:  # a kernel's weights and scratch space say nothing of its operands
            if _is_wide(tensor) and not self._weights.is_fixed(tensor):
                self.unseen.left(None)
        elif tensor.is_floating_point() and array.size > 1:  # NumPy has no 16-bit arithmetic
            self.unseen.left(array)

    def _count(self, name: str, work: Work) -> None:
        count, origin = work.multiply_adds, self._weights.among(work.operands)
        computed = self._precision.name_of_work(name, work.dtype)
        if origin:
            self.audit.add(count, computed, work.stored or origin.stored, origin.layer)
        elif is_attention(name) and not work.stored:
            self.audit.add_attention(count, computed)
        else:
            self.audit.add(count, computed, work.stored)
        self.audit.kept += count * (inside_kept_module() and work.dtype.itemsize > 2)

    def _open(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an unknown operator, counts the known ones that it calls, and times the rest."""
        self.audit.unknown.add(name)
        operands, start = list(tensors_in((args, kwargs))), self.unseen.mark()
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
        floats = [tensor for tensor in operands if tensor.is_floating_point()]
        if not (floats and all(map(_is_16_bit, floats))) and not inside_kept_module():
            self.unseen.suspect_all(since=start)
        return result


def _of_kind(found: Found, kind: Any) -> list[Any]:
    return [part for _, part in found.values() if is_a(part, kind)]


def _is_16_bit(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _is_wide(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize > 2 and tensor.numel() > 1


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense
