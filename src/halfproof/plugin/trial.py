"""What a test receives as `trial`."""

import shlex
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pytest
import torch

from halfproof.candidates.candidate import Candidate
from halfproof.candidates.configuration import Configuration
from halfproof.casting.plan import Plan
from halfproof.check.fp32_cache import Fp32Cache
from halfproof.check.gate import (
    DEFAULT_MAX_DROP,
    DEFAULT_MIN_SPEEDUP,
    Policy,
    gate_accuracy,
    gate_speed,
)
from halfproof.check.speed import DEFAULT_BUDGET
from halfproof.diagnosis.diagnose import run_diagnosis
from halfproof.errors import UsageError
from halfproof.identity.digests import state_digest
from halfproof.operators.budget import DEFAULT_GIGABYTES, DEFAULT_SECONDS
from halfproof.operators.check import Op, check_op
from halfproof.plugin.benchmarks import publish
from halfproof.plugin.rows import TERMINAL_WIDTH, record, settings_of
from halfproof.plugin.scopes import speed_limit
from halfproof.record.limits import Limit, MemoryLimit, TrainingLimits
from halfproof.record.rows import AccuracyResult, OpResult, SpeedResult, TrainingResult
from halfproof.record.verdicts import Cause, Verdict
from halfproof.tasks.case import Case
from halfproof.text import printable
from halfproof.training.gate import gate_training
from halfproof.training.loop import Training

AnyResult = TypeVar("AnyResult", AccuracyResult, SpeedResult, TrainingResult, OpResult)

_FP32_CACHE = pytest.StashKey[Fp32Cache]()
_RECIPES = pytest.StashKey[dict[tuple[str, ...], object]]()


class Trial:
    """One case in one configuration. An assertion records its result and passes, fails or skips."""

    def __init__(self, case: Case, configuration: Configuration, item: pytest.Item) -> None:
        self.case = case
        self.candidate = configuration.candidate
        self.precision = configuration.precision
        self.mode = self.candidate.mode
        self.backend = self.candidate.name
        self.device = configuration.device
        self.threads = configuration.threads
        self._configuration = configuration
        self._item = item

    def __repr__(self) -> str:
        return f"<Trial of {self.case.name} at {self.precision}>"

    def assert_accuracy(
        self, max_drop: Limit = DEFAULT_MAX_DROP, *, plan: Plan | None = None
    ) -> AccuracyResult:
        """Asserts that the score is proven to be within `max_drop` of stock FP32's."""
        __tracebackhide__ = True
        configuration = self._configuration_with(plan)
        result = gate_accuracy(self.case, configuration, self._policy(configuration), max_drop)
        return _conclude(result, self._item)

    def assert_speedup(
        self,
        benchmark: Any,
        min_speedup: float = DEFAULT_MIN_SPEEDUP,
        *,
        plan: Plan | None = None,
        budget: float = DEFAULT_BUDGET,
        max_memory: MemoryLimit | str | None = None,
    ) -> SpeedResult:
        """Asserts a speed-up over FP32. `benchmark` is pytest-benchmark's fixture."""
        __tracebackhide__ = True
        configuration = self._configuration_with(plan)
        result = gate_speed(
            self.case,
            configuration,
            self._policy(configuration),
            min_speedup,
            budget=budget,
            timed=benchmark.enabled,
            max_memory=max_memory,
        )
        if result.samples or not benchmark.enabled:
            publish(benchmark, result)
        return _conclude(result, self._item)

    def _configuration_with(self, plan: Plan | None) -> Configuration:
        configuration = self._configuration
        if plan is not None:
            # Autocast is only the default, so the plan's own mode replaces it.
            mode = None if self.mode == "autocast" else self.mode
            subject = (
                self.candidate if self.candidate.is_user_supplied else self.candidate.precision
            )
            configuration = Configuration.of(
                subject, mode, self.backend, self.device, self.threads, plan
            )
        if configuration.candidate.is_user_supplied:
            _require_own_name(self._item.config, self.case, configuration.candidate)
        return configuration

    def _policy(self, configuration: Configuration) -> Policy:
        config = self._item.config
        return replace(
            _policy(self._item),
            max_drop=config.option.halfproof_max_drop,
            min_speedup=speed_limit(config.option, configuration.names(self.case.name)),
            fp32_cache=config.stash.setdefault(_FP32_CACHE, Fp32Cache()),
            diagnose=run_diagnosis if config.option.halfproof_diagnose else None,
        )


class TrainingTrial:
    """One training loop at one precision. Its assertion works as a `Trial`'s do."""

    def __init__(self, training: Training, precision: str, item: pytest.Item) -> None:
        self.training = training
        self.precision = precision
        self._item = item

    def __repr__(self) -> str:
        return f"<Trial of {self.training.name} at {self.precision}>"

    def assert_training(
        self,
        *,
        max_update_error: float = TrainingLimits.max_update_error,
        max_tensor_error: float = TrainingLimits.max_tensor_error,
        max_gradient_error: float = TrainingLimits.max_gradient_error,
    ) -> TrainingResult:
        """Asserts that the loop stays within these relative errors of its FP32 twin."""
        __tracebackhide__ = True
        limits = TrainingLimits(max_update_error, max_tensor_error, max_gradient_error)
        timed = not hasattr(self._item.config, "workerinput")  # xdist's workers share the cores
        policy = _policy(self._item)
        result = gate_training(self.training, self.precision, limits, policy, timed=timed)
        return _conclude(result, self._item)


class OpTrial:
    """One operator at one precision. Its assertions work as a `Trial`'s do."""

    def __init__(self, op: Op, configuration: Configuration, item: pytest.Item) -> None:
        self.op = op
        self.precision = configuration.precision
        self.backend = configuration.candidate.name
        self.device = configuration.device
        self.threads = configuration.threads
        self._configuration = configuration
        self._item = item
        self._check = partial(
            check_op, op, self.precision, device=self.device, threads=self.threads
        )

    def __repr__(self) -> str:
        return f"<Trial of {self.op.name} at {self.precision}>"

    def assert_accuracy(
        self, *, budget: float = DEFAULT_SECONDS, memory: float = DEFAULT_GIGABYTES
    ) -> OpResult:
        """Asserts that the operator's results are right. `memory` is a budget in gigabytes."""
        __tracebackhide__ = True
        return self._conclude(self._check(budget=budget, memory=memory))

    def assert_speedup(
        self,
        benchmark: Any,
        min_speedup: float | None = None,
        *,
        budget: float = DEFAULT_SECONDS,
        memory: float = DEFAULT_GIGABYTES,
    ) -> OpResult:
        """Asserts that it is right, then times it. Speed is judged only if it has a limit."""
        __tracebackhide__ = True
        settings = settings_of(self._item.config)
        names = self._configuration.names(self.op.name)
        # Only a limit that names this operator applies. One meant for models would suit few shapes.
        min_speedup = settings.limit("min-speedup", names, by_name_only=True) or min_speedup
        if benchmark.enabled:
            result = self._check(timed=True, min_speedup=min_speedup, budget=budget, memory=memory)
        else:
            result = replace(self._check(budget=budget, memory=memory), mode="speed")
            if result.verdict == Verdict.PASS:
                reason = f"{result.reason} Timing is off."
                # A timed run records its threads, and a baseline pairs rows by them.
                threads = self.threads or torch.get_num_threads()
                result = replace(
                    result,
                    verdict=Verdict.SKIPPED,
                    cause=Cause.NOT_TIMED,
                    reason=reason,
                    threads=threads,
                )
        if result.samples or not benchmark.enabled:
            publish(benchmark, result)
        return self._conclude(result)

    def _conclude(self, result: OpResult) -> OpResult:
        __tracebackhide__ = True
        policy = _policy(self._item)
        if result.reproduce:  # a kernel's own line goes straight to the trial that failed
            policy = replace(policy, rerun=None)
        return _conclude(policy.apply_to(result), self._item)


def _require_own_name(config: pytest.Config, case: Case, candidate: Candidate) -> None:
    """Raises if another candidate has this name.

    Results are joined by name, so one candidate's accuracy would be shown with the other's speed.
    """
    key = case.name, candidate.name, candidate.precision.name
    recipe = candidate.address or state_digest(getattr(candidate.build, "__code__", None))
    recipes = config.stash.setdefault(_RECIPES, {})
    if recipes.setdefault(key, recipe) != recipe:
        raise UsageError(
            f"Two different candidates for {case.name} are named {candidate.name}. Use one "
            "object in both tests, or give each its own name."
        )


def _policy(item: pytest.Item) -> Policy:
    return Policy(settings_of(item.config), rerun=shlex.join(["pytest", item.nodeid]))


def _conclude(result: AnyResult, item: pytest.Item) -> AnyResult:
    """Records the result, and gives the test the outcome that matches its verdict."""
    __tracebackhide__ = True
    record(item, result)
    if result.verdict == Verdict.SKIPPED:
        pytest.skip(printable(f"{result.cause}: {result.reason}"))
    allowed = item.config.getoption("halfproof_allow_inconclusive")
    if result.waiver or (result.verdict == Verdict.INCONCLUSIVE and allowed):
        pytest.xfail(str(result))
    if result.verdict != Verdict.PASS:
        pytest.fail(result.as_text(item.config.stash[TERMINAL_WIDTH]), pytrace=False)
    return result
