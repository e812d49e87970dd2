"""What every check starts from: the case's model, ready to run in a pinned process."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from halfproof.backends import BACKENDS, prepare
from halfproof.backends.copies import parts_of
from halfproof.backends.lowering import Lowering
from halfproof.backends.references import is_a
from halfproof.batch import Batch
from halfproof.case import Case
from halfproof.errors import UsageError
from halfproof.judge.precision import judge_precision
from halfproof.judge.verdicts import Cause, Ruling
from halfproof.measure import machine
from halfproof.measure.audit import Audit, Auditor
from halfproof.measure.caches import Caches, filled_caches
from halfproof.measure.instances import Instances
from halfproof.measure.isolation import pin_true_fp32, state_preserved
from halfproof.measure.provenance import Provenance
from halfproof.measure.runner import Runner
from halfproof.measure.shared_state import Side
from halfproof.variant import Variant

# A full collection takes over 0.1 s, which is longer than a small model's whole check.
_WEIGHTS_WORTH_COLLECTING = 10_000_000


class Bench:
    """Every runner has a model of its own, and its own version of what models share."""

    def __init__(self, case: Case, variant: Variant) -> None:
        self.variant, self._device = variant, torch.device(variant.device)
        self.fallbacks: dict[str, None] = {}  # an ordered set
        self._instances = Instances(case, self._device)
        self._places = self._instances.shared_places
        self._provenance = Provenance(self._originals())
        self._caches = Caches()

    def lowering(self, variant: Variant) -> Lowering:
        # A lowered copy and its `forward` refer to each other, so only a collection frees them.
        # Python schedules those by counting objects, not bytes, and would let gigabytes pile up.
        if self._instances.size >= _WEIGHTS_WORTH_COLLECTING:
            gc.collect()
        model = self._instances.fresh()
        self._caches.empty(model)
        prepared = prepare(model, variant)
        self.fallbacks.update(dict.fromkeys(prepared.fallbacks))
        return prepared.lowering

    def runner(self, variant: Variant) -> Runner:
        is_reference = (variant.precision, variant.backend) == ("fp32", "native")
        return self.runner_of(self.lowering(variant), is_reference)

    def runner_of(self, lowering: Lowering, is_reference: bool = False) -> Runner:
        side = Side(self._places, self._caches.shared)
        return Runner(lowering.model, self._device, is_reference, side)

    def auditor(self, variant: Variant) -> Auditor:
        return Auditor(self.runner(variant), self._provenance)

    def reference(self, first: Batch) -> Runner:
        """Native FP32, shown on the first batch to run, and to be FP32. Ask for it first."""
        fp32 = Variant("fp32", device=self.variant.device)
        self._examine(self.auditor(fp32), first)
        return self.runner(fp32)

    def _examine(self, auditor: Auditor, first: Batch) -> None:
        audit, _ = auditor.watch(first)
        if (share := audit.share("bf16") + audit.share("fp16")) > 0:
            raise UsageError(
                f"The baseline must be true FP32, but the model runs {share:.0%} of its "
                "multiply-adds in 16 bits by itself. Remove its own autocast or casts."
            )
        has_run = self._instances.original is not None
        self._caches = filled_caches(auditor, first, self._places, has_run)

    def _originals(self) -> dict[str, Tensor]:
        """A global constant is free to read, even if the model holds it too."""
        if self._instances.original is None:
            return {}
        named = (place.read().values() for place in self._places if place.names is not None)
        constants = {id(value) for values in named for value in values if type(value) is Tensor}
        return {
            re.sub(r"\._(?:modules|parameters|buffers)\['(.*?)'\]", r".\1", path): part
            for key, (path, part) in parts_of(self._instances.original).items()
            if is_a(part, Tensor) and not is_lazy(part) and key not in constants
        }


@contextmanager
def open_bench(case: Case, variant: Variant) -> Iterator[Bench]:
    with state_preserved(torch.device(variant.device)):
        bench = Bench(case, variant)
        pin_true_fp32(variant.threads)
        yield bench


def reason_to_skip(variant: Variant) -> Ruling | None:
    if variant.device_type not in BACKENDS[variant.backend].devices:
        return Ruling(Cause.UNAVAILABLE, f"{variant.backend} does not run on {variant.device}.")
    if obstacle := BACKENDS[variant.backend].obstacle():
        return Ruling(Cause.UNAVAILABLE, obstacle)
    if not machine.has_device(torch.device(variant.device)):
        return Ruling(Cause.NO_HARDWARE, f"this machine has no {variant.device} device.")
    return None


def reason_to_skip_case(case: Case, variant: Variant) -> Ruling | None:
    if not isinstance(case, Case):
        raise UsageError(f"Expected an hp.Case, not a {type(case).__name__}.")
    if skipped := reason_to_skip(variant):
        return skipped
    needs_hardware = case.skip_emulated or not BACKENDS[variant.backend].emulates
    if needs_hardware and not machine.is_native(variant.precision, torch.device(variant.device)):
        return Ruling(
            Cause.NO_HARDWARE, f"this {variant.device} only emulates {variant.precision}."
        )
    return None


def judge_audit(variant: Variant, audit: Audit) -> Ruling | None:
    return judge_precision(variant.precision, audit.multiply_adds, audit.kept, audit.uncounted)


def result_fields(
    case: Case, variant: Variant, ruling: Ruling, audit: Audit | None = None
) -> dict[str, Any]:
    """The fields that results of every kind have."""
    fields: dict[str, Any] = {
        "case": case.name,
        "precision": variant.precision,
        "mode": BACKENDS[variant.backend].own_mode or variant.mode,
        "backend": variant.backend,
        "device": variant.device,
        "threads": variant.threads,
        "plan": variant.plan.to_dict() if variant.plan else None,
        "verdict": ruling.verdict,
        "cause": ruling.cause,
        "reason": ruling.reason,
    }
    if audit:
        low = variant.precision != "fp32"
        fields["low_precision_share"] = audit.share(variant.precision) if low else 0.0
        fields["audit"] = {
            "multiply_adds": dict(audit.multiply_adds),
            "kept_in_fp32": audit.kept,
            "unknown_operators": sorted(audit.unknown),
            "uncounted": dict(audit.uncounted),
        }
    return fields
