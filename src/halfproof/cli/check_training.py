"""What `halfproof check` does when it is given a training loop."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING

from halfproof.record.limits import TRAINING_LIMITS, TrainingLimits

if TYPE_CHECKING:
    from halfproof.check.gate import JobResult, Policy
    from halfproof.training.loop import Training


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "training", "limits on the relative errors from the same loop in FP32"
    )
    for option, name in TRAINING_LIMITS.items():
        default = getattr(TrainingLimits, name)
        group.add_argument(f"--{option}", type=float, metavar="LIMIT", help=f"default: {default}")


def _given_limits(args: argparse.Namespace) -> dict[str, float]:
    limits = {name: getattr(args, name) for name in TRAINING_LIMITS.values()}
    given = {name: limit for name, limit in limits.items() if limit is not None}
    TrainingLimits(**given)  # refuses a bad one before any work is done
    return given


def check_training(training: Training, args: argparse.Namespace, policy: Policy) -> JobResult:
    from halfproof.check.gate import JobResult
    from halfproof.training.gate import gate_training

    policy = replace(policy, training_limits=_given_limits(args))
    return JobResult(gate_training(training, args.precision or "bf16", TrainingLimits(), policy))
