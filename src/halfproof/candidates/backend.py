"""The candidates that halfproof makes itself."""

from typing import ClassVar, Self

from halfproof.candidates.candidate import Candidate
from halfproof.errors import UsageError, require_one_of
from halfproof.hardware.precision import FP32, Precision, precision_of
from halfproof.lowering import MODES
from halfproof.lowering.plan import Plan, require_plan_for
from halfproof.text import literal


class Backend(Candidate):
    """A subclass has the name that users give as `backend`, and a `prepare`."""

    is_brought = False
    own_mode: ClassVar[str | None] = None  # what it does whatever mode is asked for

    def __init__(
        self, precision: Precision | str, mode: str | None = None, plan: Plan | None = None
    ) -> None:
        self.name, self.precision = type(self).__name__.lower(), precision_of(precision)
        if self.precision.stored:
            raise UsageError(
                f"halfproof does not quantise. Bring the {self.precision.name} model as an "
                "hp.Candidate, or with --candidate."
            )
        if plan is not None:
            require_plan_for(plan, self.precision.name, mode)
        self.mode, self.plan = mode or (plan.mode if plan else "autocast"), plan
        require_one_of("mode", self.mode, MODES)

    @property
    def baseline(self) -> Candidate | None:
        """Its own FP32, so that tuning is never credited to the precision."""
        own = type(self)(FP32)
        return None if self.precision == FP32 or own.is_reference else own

    @property
    def reported_mode(self) -> str:
        return self.own_mode or self.mode

    def code(self, device: str) -> str:
        return f"{type(self).__name__}({literal(self.precision.name)}).prepare(model, ...)"

    def with_plan(self, plan: Plan | None) -> Self:
        return type(self)(self.precision, self.mode, plan)
