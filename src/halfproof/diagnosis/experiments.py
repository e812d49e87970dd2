"""One low-precision copy of a model, on which modules are kept in FP32 and released again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain

from torch.jit import ScriptModule

from halfproof.candidates.native import Native
from halfproof.check.accuracy import accuracy_result, scoring_progress
from halfproof.check.predictions import gather_evidence
from halfproof.check.runner import Runner
from halfproof.check.session import Session
from halfproof.diagnosis.explain import Culprit, explain
from halfproof.diagnosis.probes import BrokenBatches, Probe, Sample
from halfproof.diagnosis.profile import Profile, profile_modules
from halfproof.diagnosis.search import Choice
from halfproof.diagnosis.tree import ModuleTree
from halfproof.errors import UsageError
from halfproof.lowering.plan import Plan
from halfproof.record.limits import Limit
from halfproof.record.rows import AccuracyResult, Score
from halfproof.record.verdicts import Cause
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case

NOTHING = Choice(frozenset())


class Experiments:
    """Every choice of modules is added to the plan that the caller began with, if any."""

    def __init__(self, case: Case, session: Session, max_drop: Limit, progress: bool) -> None:
        self.case, self._session, self._max_drop, self._progress = case, session, max_drop, progress
        self._variant = variant = session.variant
        self._given = variant.candidate.plan or Plan(variant.precision, variant.candidate.mode)
        self.needs_other_remedy = False  # as of the latest check
        self.task = case.task
        batches = case.batches()
        self.first_batch = next(batches)
        self._unread: Iterator[Batch] | None = chain([self.first_batch], batches)
        self._fp32 = session.reference(self.first_batch)
        modules = dict(self._fp32.model.named_modules())
        if any(isinstance(module, ScriptModule) for module in modules.values()):
            raise UsageError("A TorchScript model cannot be diagnosed. Pass the eager model.")
        self._unplanned = session.runner(variant.with_plan(None).candidate)
        self._position = {name: at for at, name in enumerate(modules)}

    def plan(self, choice: Choice) -> Plan:
        def in_model_order(names: frozenset[str]) -> list[str]:
            return sorted(names, key=self._position.__getitem__)

        return replace(
            self._given,
            keep_fp32=[*self._given.keep_fp32, *in_model_order(choice.keep_fp32)],
            fp32_output=[*self._given.fp32_output, *in_model_order(choice.fp32_output)],
        )

    def check(self, choice: Choice) -> tuple[AccuracyResult, list[Sample]]:
        """A whole accuracy check. Unless it passes, also a few of the examples that broke."""
        broken, task = BrokenBatches(), self.task
        result = self.judge(choice, broken)
        if self.task is not task and result.cause == Cause.ACCURACY:
            self.judge(choice, broken := BrokenBatches())  # only now is it known which broke
        if classes := _only_broken_classes(result):
            # Their few examples would be lost among the ordinary flips of all the other classes.
            self.judge(choice, broken := BrokenBatches(classes))
        with self._running(choice, self._unplanned) as candidate:
            return result, [] if result else broken.samples(self.task, self._fp32, candidate)

    def judge(self, choice: Choice, observe: BrokenBatches | None = None) -> AccuracyResult:
        """On new copies, so that nothing which an experiment left in a cache takes part."""
        batches, self._unread = self._unread or self.case.batches(), None
        plan = self.plan(choice)
        variant = self._variant.with_plan(plan if plan.keep_fp32 else None)
        sides = (
            self._fp32,
            self._session.runner(variant.candidate),
            self._session.auditor(variant.candidate),
        )
        with scoring_progress(self.case, batches, self._progress) as stream:
            evidence = gather_evidence(self.task, stream, *sides, observe)
        self.needs_other_remedy = bool(
            evidence.nonfinite_in_fp32 or (evidence.error and evidence.error.advice)
        )
        if self.task is self.case.task and not evidence.error:
            self.task = self.task.fitted_to(evidence.accumulator)
        fallbacks = tuple(self._session.fallbacks)
        return accuracy_result(self.case, variant, evidence, self._max_drop, fallbacks)

    def fixes(self, choice: Choice, probes: Sequence[Probe]) -> bool:
        with self._running(choice, self._unplanned) as candidate:
            return all(probe.is_fixed(candidate) for probe in probes)

    def profile(self, batches: Sequence[Batch]) -> Profile:
        return profile_modules(self._fp32, self._stock, batches)

    def tree(self, profile: Profile) -> ModuleTree:
        return ModuleTree(self._fp32.model, profile, self._variant.candidate.precision.dtype)

    def culprits(
        self, choice: Choice, tree: ModuleTree, batches: Sequence[Batch]
    ) -> Iterator[Culprit]:
        fed_by = {fed: by for by in choice.fp32_output for fed in tree.feeds(by, choice.keep_fp32)}
        for name in sorted(choice.keep_fp32, key=self._position.__getitem__):
            if name in fed_by:
                yield Culprit(name, "chain", f"it follows {fed_by[name]}, whose output stays FP32.")
                continue
            others = choice.without(name)
            original = self._fp32.model.get_submodule(name)
            role = {"fp32_output": name in choice.fp32_output, "is_tail": tree.is_tail(name)}
            with self._running(others, self._stock) as low:
                culprit = explain(name, original, low, self._variant.precision, batches, **role)
            yield culprit

    @cached_property
    def _stock(self) -> Runner:
        """Tuned operators are opaque, so evidence comes from the stock ones that they mirror."""
        candidate = self._unplanned.candidate
        is_stock = isinstance(candidate, Native)
        return self._unplanned if is_stock else self._session.runner(Native(candidate.precision))

    @contextmanager
    def _running(self, choice: Choice, runner: Runner) -> Iterator[Runner]:
        plan, lowering = self.plan(choice), runner.prepared.lowering
        assert lowering  # since the candidate takes a plan
        with lowering.keep(plan.keep_fp32, plan.fp32_output):
            yield self._session.runner(runner.candidate, runner.prepared)


def _only_broken_classes(result: AccuracyResult) -> list[str]:
    """The classes that failed, if no overall score did."""

    def failed(score: Score) -> bool:
        return score.lower is not None and score.limit is not None and score.lower > score.limit

    if result.cause != Cause.ACCURACY or any(map(failed, result.metrics.values())):
        return []
    return [name for name, entry in result.classes.items() if failed(entry.metrics["recall"])]
