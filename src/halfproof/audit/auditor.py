"""Counts multiply-adds by operand dtype. An output's dtype says nothing of how it was computed."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from halfproof.audit.broadcasts import Broadcasts
from halfproof.audit.coverage import is_unverified
from halfproof.audit.estimates import by_name, shape_of
from halfproof.audit.exits import on_exit
from halfproof.audit.matmuls import FORMULAS, Work, is_attention, may_hide_matmuls
from halfproof.audit.rounding import compared_with_fp32, is_settled
from halfproof.audit.threads import on_every_thread
from halfproof.audit.unseen import Reach, Unseen
from halfproof.audit.weights import Weights, inner_tensors
from halfproof.candidates.audit import Audit
from halfproof.candidates.export.calls import StandIn, function_of
from halfproof.casting.copies import parts_of
from halfproof.casting.references import Found, is_a, reachable
from halfproof.casting.runtime.forwards import inside_kept_module
from halfproof.hardware.precision import FP32, Precision
from halfproof.hardware.switches import every_module_called
from halfproof.isolation.provenance import Provenance, Trail
from halfproof.isolation.runner import CandidateError, Runner
from halfproof.tasks.batch import Batch
from halfproof.tensors import is_plain, tensors_in

_SAMPLED_EXAMPLES = 32


class Auditor:
    """Runs batches under a dispatch mode, and counts their multiply-adds.

    Watching changes what runs, so `runner` is a copy that is neither scored nor timed.
    """

    def __init__(
        self, runner: Runner, provenance: Provenance, fp32: "Auditor | None" = None
    ) -> None:
        """`fp32` audits the baseline. Give it for a user's candidate, which may hide its work."""
        self.runner, self._fp32 = runner, fp32
        self.trail = Trail(provenance, _of_kind(parts_of(runner.model), Tensor))
        parts = reachable((runner.model, runner.prepared.forward), "")
        modules = _of_kind(parts, nn.Module)
        self._modules = set(modules)
        held = (*modules, *_of_kind(parts, Tensor))
        self._libraries = {type(each).__module__.partition(".")[0] for each in held}
        self._weights = Weights(_of_kind(parts, Tensor), modules, runner.candidate.precision)
        self._reach = Reach(
            runner.model, (runner.prepared.forward, runner.case_call), self._weights
        )

    def audit(self, batch: Batch) -> Audit:
        """Counts one batch's work, and for a user's candidate how much of FP32's is missing."""
        tell = self.runner.prepared.audit
        audit = self._ask_runtime(batch, tell) if tell else self.watch(batch)
        audit.libraries |= self._libraries
        if self._fp32 is None:
            return audit
        audit.libraries |= self._fp32._libraries

        # Integers that the FP32 model holds too are masks or indices, and not quantised weights.
        not_weights = self._fp32._weights.integer_shapes()
        for stored in list(audit.weight_bytes):
            if stored.shape in not_weights and stored.precision.startswith("int"):
                del audit.weight_bytes[stored]

        if audit.uncounted or audit.went_outside:
            fp32 = self._fp32.watch(batch)
            missing = max(fp32.work.total() + fp32.hidden - audit.work.total() - audit.hidden, 0)
            if tell and audit.unknown == set(audit.uncounted):
                # A runtime names every node that it ran, and only FP32 ones went uncounted.
                share = missing // len(audit.uncounted)
                audit.uncounted.update(dict.fromkeys(audit.uncounted, share))
            else:
                audit.missing = missing
        return audit

    def audit_by_sample(self, batch: Batch) -> Audit:
        """Audits a few of a large batch's examples, and gives them the weight of all.

        One batch of documents may be the whole corpus, which is most of what a search check costs.
        """
        parts = math.ceil(batch.size / _SAMPLED_EXAMPLES)
        sample = batch.take(range(round(batch.size / parts)))
        try:
            found = self.audit(sample)
        except CandidateError:  # it may take only whole batches
            return self.audit(batch)
        audit = Audit()
        for _ in range(round(batch.size / sample.size)):
            audit.merge(found)
        return audit

    def compare_outputs(self, batches: Iterable[Batch], audit: Audit) -> None:
        """If `audit` cannot tell the precision, adds what those batches' outputs show of it."""
        candidate = self.runner.candidate
        if self._fp32 is None or candidate.precision == FP32 or not is_unverified(candidate, audit):
            return
        for batch in batches:
            if is_settled(audit.outputs):
                return
            fp32 = self._fp32.runner.outputs(batch)
            audit.outputs.update(compared_with_fp32(fp32, self.runner.outputs(batch)))

    def _ask_runtime(self, batch: Batch, tell: Callable[..., Audit]) -> Audit:
        """The audit of an exported file, whose runtime reports on each call that it gets."""
        runner, audit, call = self.runner, Audit(), batch.call or self.runner.default_call
        method = runner.prepared.method

        def telling(*args: Any, **kwargs: Any) -> Any:
            audit.merge(tell(*args, **kwargs))
            return function_of(runner.prepared.forward, method)(*args, **kwargs)

        if call:
            runner.outputs(batch)  # if the call is wrong, the runtime has the clearer error
        args, kwargs = batch.arguments(runner.device, runner.on_cpu)
        with runner.running():
            if call is None:
                return tell(*args, **kwargs)
            call(StandIn(telling, method), *args, **kwargs)
        return audit

    def watch(self, batch: Batch) -> Audit:
        """The audit of one pass of PyTorch code."""
        runner = self.runner
        args, kwargs = batch.arguments(runner.device, runner.on_cpu)
        call = runner.prepared.bind(batch.call or runner.default_call)
        given = reachable((args, kwargs), "")
        inputs, arrays = _of_kind(given, Tensor), _of_kind(given, np.ndarray)
        self.trail.own(inputs)
        self._weights.start_pass(inputs)
        shapes = [*map(shape_of, inputs), *map(np.shape, arrays)]
        examples = next((shape[0] for shape in shapes if shape), 1)
        unseen = Unseen(self._weights, self._reach, examples)
        counting = _Counting(self.trail, self._weights, unseen, runner.candidate.precision)
        # Compiled code is opaque, but its products have the dtypes of the eager code's.
        with (
            runner.running(),
            torch.compiler.set_stance("force_eager"),
            every_module_called(),
            on_every_thread(counting, self._modules),
            on_exit(unseen.left),
        ):
            unseen.take_inputs(arrays)
            outputs = reachable(call(*args, **kwargs), "")
        tensors, audit = _of_kind(outputs, Tensor), counting.audit
        unseen.appeared(self.trail.finish(tensors))
        estimates = unseen.estimates()
        audit.uncounted.update(estimates)
        if estimates:
            audit.runtimes |= self._reach.runtimes
        if runner.candidate.precision.stored or not audit.work:
            audit.weight_bytes = self._weights.bytes_read()
        returns_only_tensors = tensors and not _of_kind(outputs, np.ndarray)
        audit.went_outside = unseen.went_outside or not returns_only_tensors
        return audit


class _Counting(TorchDispatchMode):
    """Sees every operator of one pass, and adds its multiply-adds to `audit`."""

    supports_higher_order_operators = True

    def __init__(
        self, trail: Trail, weights: Weights, unseen: Unseen, precision: Precision
    ) -> None:
        super().__init__()
        self.audit = Audit()
        self._trail, self._unseen, self._precision = trail, unseen, precision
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
        self._trail.before(func, args, kwargs)
        with self._unseen.inside(name if is_unknown else None):
            result = self._open(name, func, args, kwargs) if is_unknown else func(*args, **kwargs)
        with self._lock:
            self.audit.used_threads |= threading.get_ident() != self._caller
            from_nowhere = self._trail.after(func, args, kwargs, result)
            if name != "aten::lift_fresh":
                self._unseen.appeared(from_nowhere)
            elif result.numel() > 1:
                self._unseen.arrived(result)
                self._weights.take_inputs(from_nowhere)
            if not getattr(func, "is_view", False):
                work = self._broadcasts.follow(func, name, operands, result)
                if name in FORMULAS:
                    work = FORMULAS[name](args, result)
                if work:
                    self._count(name, work)
                results = list(tensors_in(result))
                self._weights.follow(name, operands, results, bool(work) or is_unknown)
                if name.startswith("quantized::"):
                    self._weights.read_packed(args)
        return result

    def _count(self, name: str, work: Work) -> None:
        count, origin = work.multiply_adds, self._weights.among(work.operands)
        computed = self._precision.name_of_work(name, work.dtype)
        if origin:
            self.audit.add(count, computed, work.stored or origin.stored, origin.layer)
        elif is_attention(name) and not work.stored:
            self.audit.add_attention(count, computed)
        else:
            self.audit.add(count, computed, work.stored)
        if inside_kept_module() and work.dtype.itemsize > 2:
            self.audit.kept += count

    def _open(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an unknown operator, counts the known ones that it calls, and estimates the rest."""
        self.audit.unknown.add(name)
        operands = list(tensors_in((args, kwargs)))
        floats = [each for each in operands if each.is_floating_point() or each.is_complex()]
        activations = [each for each in floats if not self._weights.is_fixed(each)]
        weights = [(w, self._weights.reads(w)) for w in floats if self._weights.is_fixed(w)]
        counted_before = self.audit.work.total()

        is_custom = isinstance(func, torch._ops.OpOverload) and func.namespace != "aten"
        if is_custom and operands and all(map(_is_unquantised, operands)):
            key = "CPU" if all(tensor.is_cpu for tensor in operands) else "CUDA"
            kernel = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
            with enable_reentrant_dispatch(), self:  # with autocast as it was
                result = func.redispatch(kernel, *args, **kwargs)
        else:
            result = func(*args, **kwargs)

        if inside_kept_module() or (floats and all(map(_is_16_bit, floats))):
            return result
        was_counted = self.audit.work.total() > counted_before
        estimate = 0 if was_counted else by_name(name, args, result)
        if not estimate:
            unread = [each for each, reads in weights if self._weights.reads(each) == reads]
            estimate = self._unseen.estimate_kernel(activations, unread)
        with self._lock:
            self.audit.uncounted[name] += estimate
        return result


def _of_kind(found: Found, kind: Any) -> list[Any]:
    return [part for _, part in found.values() if is_a(part, kind)]


def _is_16_bit(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _is_unquantised(tensor: Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_quantized
