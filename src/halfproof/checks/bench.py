"""What every check starts from: the case's model, ready to run in a pinned process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from halfproof.backends import BACKENDS, prepare
from halfproof.backends.copies import inference_copy
from halfproof.backends.lowering import Lowering
from halfproof.batch import Batch
from halfproof.case import Case
from halfproof.errors import UsageError
from halfproof.judge.precision import judge_precision
from halfproof.judge.verdicts import Cause, Ruling
from halfproof.measure import machine
from halfproof.measure.audit import Audit
from halfproof.measure.isolation import pin_true_fp32, state_preserved
from halfproof.measure.runner import Runner
from halfproof.variant import Variant

# A full collection takes over 0.1 s, which is longer than a small model's whole check.
_WEIGHTS_WORTH_COLLECTING = 10_000_000


@dataclass
class Bench:
    variant: Variant
    model: nn.Module
    fallbacks: dict[str, None] = field(default_factory=dict)  # an ordered set

    def lowering(self, variant: Variant) -> Lowering:
        _free_earlier_copies(self.model)
        prepared = prepare(inference_copy(self.model), variant)
        self.fallbacks.update(dict.fromkeys(prepared.fallbacks))
        return prepared.lowering

    def runner(self, variant: Variant) -> Runner:
        is_reference = (variant.precision, variant.backend) == ("fp32", "native")
        return Runner(self.lowering(variant).model, torch.device(variant.device), is_reference)

    def reference(self, first: Batch) -> Runner:
        """Native FP32, shown on the first batch to run, and to be FP32."""
        runner = self.runner(Variant("fp32", device=self.variant.device))
        audit = runner.audit(first, Audit())
        if (share := audit.share("bf16") + audit.share("fp16")) > 0:
            raise UsageError(
                f"The baseline must be true FP32, but the model runs {share:.0%} of its "
                "multiply-adds in 16 bits by itself. Remove its own autocast or casts."
            )
        return runner


def _free_earlier_copies(model: nn.Module) -> None:
    """A lowered copy and its `forward` refer to each other, so only a collection frees them.

    Python schedules those by counting objects, not bytes, and would let gigabytes pile up.
    """
    tensors = chain(model.parameters(), model.buffers())
    if sum(t.numel() for t in tensors if not is_lazy(t)) >= _WEIGHTS_WORTH_COLLECTING:
        gc.collect()


@contextmanager
def open_bench(case: Case, variant: Variant) -> Iterator[Bench]:
    with state_preserved(torch.device(variant.device)):
        model = case.build()
        pin_true_fp32(variant.threads)
        yield Bench(variant, model)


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
    return judge_precision(variant.precision, audit.multiply_adds, audit.kept, audit.unknown)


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
        }
    return fields
