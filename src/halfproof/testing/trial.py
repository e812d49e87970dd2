"""What a test receives as `trial`."""

import shlex
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
import torch

from halfproof.backends.plan import Plan
from halfproof.case import Case
from halfproof.checks.accuracy import run_accuracy
from halfproof.checks.reproduce import AnyResult, with_reproduction
from halfproof.checks.speed import DEFAULT_BUDGET, run_speed
from halfproof.diagnosis.diagnose import DEFAULT_EXPERIMENTS, can_diagnose, run_diagnosis
from halfproof.judge.limits import Limit
from halfproof.judge.verdicts import DIAGNOSABLE, Cause, Verdict
from halfproof.ops.budget import DEFAULT_GIGABYTES, DEFAULT_SECONDS
from halfproof.ops.check import Op, check_op
from halfproof.ops.result import OpResult
from halfproof.results import AccuracyResult, SpeedResult
from halfproof.testing.benchmarks import publish
from halfproof.testing.rows import record, settings_of
from halfproof.testing.scopes import speed_limit
from halfproof.text import printable
from halfproof.variant import Variant


class Trial:
    """One case, run one way. Its assertions record a row, then pass, fail or skip the test."""

    def __init__(self, case: Case, variant: Variant, item: pytest.Item) -> None:
        self.case = case
        self.precision, self.mode = variant.precision, variant.mode
        self.backend, self.device, self.threads = variant.backend, variant.device, variant.threads
        self._variant, self._item = variant, item

    def __repr__(self) -> str:
        return f"<Trial of {self.case.name} at {self.precision}>"

    def assert_accuracy(
        self, max_drop: Limit = 0.01, *, plan: Plan | None = None
    ) -> AccuracyResult:
        __tracebackhide__ = True
        options, variant = self._item.config.option, self._with(plan)
        max_drop = options.halfproof_max_drop or self._setting("max-drop") or max_drop
        result = run_accuracy(self.case, variant, max_drop)
        if options.halfproof_diagnose and result.cause in DIAGNOSABLE and can_diagnose(variant):
            diagnosis = run_diagnosis(self.case, variant, max_drop, DEFAULT_EXPERIMENTS, False)
            result = replace(result, diagnosis=diagnosis.to_dict())
        return _settle(with_reproduction(result, self.case, max_drop=max_drop), self._item)

    def assert_speedup(
        self,
        benchmark: Any,
        min_speedup: float = 1.0,
        *,
        plan: Plan | None = None,
        budget: float = DEFAULT_BUDGET,
    ) -> SpeedResult:
        __tracebackhide__ = True
        override = speed_limit(self._item.config.option, self._variant.names(self.case.name))
        min_speedup = override or self._setting("min-speedup") or min_speedup
        timed = benchmark.enabled
        result = run_speed(self.case, self._with(plan), min_speedup, budget, timed=timed)
        result = with_reproduction(result, self.case, min_speedup=min_speedup, budget=budget)
        if result.samples or not timed:
            publish(benchmark, result.to_dict())
        return _settle(result, self._item)

    def _setting(self, name: str) -> Any:
        return settings_of(self._item.config).limit(name, self._variant.names(self.case.name))

    def _with(self, plan: Plan | None) -> Variant:
        if plan is None:
            return self._variant
        mode = None if self.mode == "autocast" else self.mode  # the default gives way to the plan
        return Variant.of(self.precision, mode, self.backend, self.device, self.threads, plan)


class OpTrial:
    """One operator at one precision. Its assertions work as a `Trial`'s do."""

    def __init__(self, op: Op, variant: Variant, item: pytest.Item) -> None:
        self.op, self.precision = op, variant.precision
        self.backend, self.device, self.threads = variant.backend, variant.device, variant.threads
        self._variant, self._item = variant, item
        self._check = partial(
            check_op, op, self.precision, device=self.device, threads=self.threads
        )

    def __repr__(self) -> str:
        return f"<Trial of {self.op.name} at {self.precision}>"

    def assert_accuracy(
        self, *, budget: float = DEFAULT_SECONDS, memory: float = DEFAULT_GIGABYTES
    ) -> OpResult:
        __tracebackhide__ = True
        return _settle(self._check(budget=budget, memory=memory), self._item)

    def assert_speedup(
        self,
        benchmark: Any,
        min_speedup: float | None = None,
        *,
        budget: float = DEFAULT_SECONDS,
        memory: float = DEFAULT_GIGABYTES,
    ) -> OpResult:
        """Asserts that it is right, then times it. With no `min_speedup`, that is not judged."""
        __tracebackhide__ = True
        settings, trial = settings_of(self._item.config), self._variant.names(self.op.name)
        # A limit that is meant for models would be wrong for most shapes.
        min_speedup = settings.limit("min-speedup", trial, by_name_only=True) or min_speedup
        if benchmark.enabled:
            result = self._check(timed=True, min_speedup=min_speedup, budget=budget, memory=memory)
        else:
            result = replace(self._check(budget=budget, memory=memory), mode="speed")
            if result.verdict == Verdict.PASS:
                reason = f"{result.reason} Timing is off."
                # As a timed night's row has them, so that the two pair up.
                threads = self.threads or torch.get_num_threads()
                result = replace(
                    result,
                    verdict=Verdict.SKIPPED,
                    cause=Cause.NOT_TIMED,
                    reason=reason,
                    threads=threads,
                )
        if result.samples or not benchmark.enabled:
            publish(benchmark, result.to_dict())
        return _settle(result, self._item)


def _settle(result: AnyResult, item: pytest.Item) -> AnyResult:
    __tracebackhide__ = True
    if not (result.reproduce or "").startswith("halfproof "):
        result = replace(result, reproduce=shlex.join(["pytest", item.nodeid]))
    result = replace(result, waiver=settings_of(item.config).waiver(result.to_dict()))
    record(item, result.to_dict())
    if result.verdict == Verdict.SKIPPED:
        pytest.skip(printable(f"{result.cause}: {result.reason}"))
    allowed = item.config.getoption("halfproof_allow_inconclusive")
    if result.waiver or (result.verdict == Verdict.INCONCLUSIVE and allowed):
        pytest.xfail(str(result))
    if result.verdict != Verdict.PASS:
        pytest.fail(str(result), pytrace=False)
    return result
