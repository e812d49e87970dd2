"""The search for the fastest configuration that is proven safe. `Search.run` is the whole method.

1. Make each configuration, and time it briefly.
2. From the fastest down, check its accuracy, run it as a server would, and time it in earnest.
   Stop at the first that passes all three.
3. If time is left, do the same for the compilers, which are slow to start.
4. If the answer is in FP32, look for a configuration that would at least save memory.

This file decides what is tried next. steps.py does the trying.
"""

from collections.abc import Sequence
from dataclasses import replace

from halfproof.candidates.configuration import Configuration
from halfproof.casting.plan import PLANNED_PRECISIONS
from halfproof.check.fp32_baseline import Fp32Itself
from halfproof.errors import UsageError
from halfproof.recommendation.attempt import Attempt
from halfproof.recommendation.steps import Steps, as_a_loss
from halfproof.record.rows import AccuracyResult, SpeedResult
from halfproof.record.shipping import TIE_RATIO, preferred
from halfproof.record.verdicts import Cause, Verdict

# A compiler fuses operators and removes Python's overhead, but does the same arithmetic. It is
# tried only where this gain over the fastest of its precision would make it the winner.
_LIKELY_GAIN_FROM_COMPILING = 1.5


class Search:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._budget = steps.budget
        self.fp32 = Attempt(replace(steps.stock, candidate=Fp32Itself()))
        self.attempts: list[Attempt] = []
        self.winner: Attempt | None = None

    @property
    def rows(self) -> list[AccuracyResult | SpeedResult]:
        """The result of every accuracy check, and of every final timing."""
        timed = [each.speed_row for each in self.attempts if each.speed_row is not None]
        return [*self._steps.accuracy_rows, *timed]

    def run(self, configurations: Sequence[Configuration]) -> None:
        self.attempts = [Attempt(each) for each in configurations if not each.candidate.runs_alone]
        self._steps.screen(self.attempts, self._budget.screening_ends)
        self._prove_from_fastest()

        for configuration in configurations:
            if configuration.candidate.runs_alone and self._is_worth_compiling(configuration):
                compiled = Attempt(configuration)
                self.attempts.append(compiled)
                self._steps.screen([compiled], self._budget.accuracy_ends)
                self._prove_from_fastest()

        if self.winner is None:
            self._check_fp32()
            if not self.fp32.is_safe:
                return
        if (self.winner or self.fp32).configuration.precision == "fp32":
            self._find_memory_saver()
        self._steps.measure_memory(self.fp32)

    def _prove_from_fastest(self) -> None:
        while contenders := self._contenders():
            attempt = preferred(contenders, lambda each: each.speed, lambda each: each.effort)
            try:
                if attempt.awaits_plan:
                    self._look_for_plan(attempt)
                else:
                    self._prove(attempt)
            except UsageError as refusal:
                attempt.why_out = as_a_loss(refusal, attempt)

    def _contenders(self) -> list[Attempt]:
        """Those that are not settled yet, and look fast enough to become the answer."""
        if self.is_fp32_at_fault():
            return []
        return [each for each in self.attempts if each.is_open and self._would_win(each)]

    def _would_win(self, attempt: Attempt) -> bool:
        if self.winner is None:
            return attempt.speed > self._steps.min_speedup
        return attempt.speed > self.winner.speed * TIE_RATIO

    def _prove(self, attempt: Attempt) -> None:
        proof = self._steps.check_accuracy(attempt, self._budget.accuracy_ends)
        if not proof.is_safe:
            attempt.why_out = proof.outcome
            attempt.awaits_plan = proof.needs_a_plan and not attempt.has_plan
            self._check_fp32()  # if FP32 is to blame, there is no point in trying the others
            return
        attempt.why_out = self._steps.check_serving(attempt) or self._steps.confirm_speed(attempt)
        if attempt.why_out is None and self._would_win(attempt):
            assert attempt.speed_row is not None
            self.winner = attempt
            self.fp32.memory = attempt.speed_row.fp32_memory

    def _look_for_plan(self, failed: Attempt) -> None:
        failed.awaits_plan = False
        planned = self._steps.find_plan(failed)
        if planned:
            self.attempts.append(planned)
            self._steps.screen([planned])

    def _check_fp32(self) -> None:
        """Finds out if the model and the data can prove anything, from FP32's cached outputs."""
        self._steps.check_accuracy(self.fp32, self._budget.ends)

    def is_fp32_at_fault(self) -> bool:
        proof = self.fp32.proof
        return self.fp32.has_failed or (
            proof is not None and proof.outcome.cause == Cause.AT_CHANCE
        )

    def _is_worth_compiling(self, configuration: Configuration) -> bool:
        compiler = configuration.candidate
        if self.is_fp32_at_fault() or compiler.why_unavailable():
            return False
        precision = configuration.precision
        alike = [each for each in self.attempts if each.configuration.precision == precision]
        for each in alike:
            tried = each.configuration.candidate
            if tried.reported_mode == compiler.reported_mode and each.has_failed:
                return False  # compiling does not mend a mode that fails
            if tried.name == compiler.name and each.speedup and each.is_only_slow:
                return False  # one mode that works is enough
        fastest = max([1.0, *(each.speed for each in alike)])
        return self.winner is None or fastest * _LIKELY_GAIN_FROM_COMPILING > self.winner.speed

    def _find_memory_saver(self) -> None:
        """Finds one 16-bit configuration that passes. They all save the same memory."""
        deadline = self._budget.for_an_extra()  # emulation could take all the time that there is
        for attempt in self.attempts:
            configuration = attempt.configuration
            is_cast = configuration.candidate.reported_mode in ("cast", "pretrained")
            if not (is_cast and configuration.precision in PLANNED_PRECISIONS):
                continue
            if not attempt.is_only_slow or self._steps.reason_to_skip(attempt):
                continue
            proof = self._steps.check_accuracy(attempt, deadline)
            if proof.is_safe:
                self._steps.measure_memory(attempt)
                return
            if proof.outcome.verdict == Verdict.FAIL:
                attempt.why_out = proof.outcome
