"""One way to run a model."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from halfproof.choices import BACKENDS, DEVICES, MODES, PRECISIONS, require_one_of
from halfproof.errors import UsageError

if TYPE_CHECKING:
    from halfproof.backends.plan import Plan


@dataclass(frozen=True)
class Variant:
    precision: str
    mode: str = "autocast"
    backend: str = "native"
    device: str = "cpu"
    threads: int | None = None
    plan: Plan | None = None

    def __post_init__(self) -> None:
        require_one_of("precision", self.precision, PRECISIONS)
        require_one_of("mode", self.mode, MODES)
        require_one_of("backend", self.backend, BACKENDS)
        require_one_of("device", self.device_type, DEVICES)
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise UsageError(f"threads must be 1 or more, not {self.threads!r}.")
        if self.plan and (self.plan.precision, self.plan.mode) != (self.precision, self.mode):
            raise UsageError(
                f"The plan is for {self.plan.precision} in {self.plan.mode} mode, not "
                f"{self.precision} in {self.mode} mode."
            )

    @classmethod
    def of(
        cls,
        precision: str,
        mode: str | None = None,
        backend: str = "native",
        device: object = "cpu",
        threads: int | None = None,
        plan: Plan | None = None,
    ) -> Self:
        """From a user's arguments, where the mode may be left to the plan."""
        if plan is not None and not hasattr(plan, "keep_fp32"):
            raise UsageError(f"plan must be an hp.Plan, not {plan!r}. hp.Plan.load reads a file.")
        mode = mode or (plan.mode if plan else "autocast")
        return cls(precision, mode, backend, str(device), threads, plan)

    def names(self, case: str) -> dict[str, str]:
        """What a setting can select a trial by."""
        return {
            "case": case,
            "precision": self.precision,
            "backend": self.backend,
            "device": self.device,
        }

    @property
    def device_type(self) -> str:
        return re.sub(r":\d+$", "", self.device)
