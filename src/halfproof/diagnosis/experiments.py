"""One low-precision copy of a model, on which modules are kept in FP32 and released again."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain

from torch import nn
from torch.jit import ScriptModule

from halfproof.audit.coverage import judge_share
from halfproof.candidates.configuration import Configuration
from halfproof.candidates.native import Native
from halfproof.candidates.onednn import Onednn
from halfproof.casting.plan import Plan
from halfproof.check.accuracy import accuracy_result, scoring_progress
from halfproof.check.evidence import Evidence, gather_evidence
from halfproof.check.session import Session
from halfproof.diagnosis.adjustable import Adjustable
from halfproof.diagnosis.explain import Culprit, explain, nested_tensor_culprit
from halfproof.diagnosis.patterns import pattern_for
from halfproof.diagnosis.probes import FailingBatch, Focus, Probe, WorstBatches
from halfproof.diagnosis.profile import Profile, profile_modules
from halfproof.diagnosis.search import Choice
from halfproof.diagnosis.tree import Group, ModuleTree
from halfproof.errors import UsageError
from halfproof.isolation.runner import NESTED_TENSOR_ADVICE, Runner
from halfproof.record.limits import Limit
from halfproof.record.rows import AccuracyResult, Score
from halfproof.record.verdicts import Cause, Verdict
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.tasks.matching.accumulator import LabelPair

NO_MODULES = Choice()


class Experiments:
    """Runs a case with a `Choice` of modules in FP32, on top of any plan that the caller gave."""

    def __init__(self, case: Case, session: Session, max_drop: Limit, progress: bool) -> None:
        self.case = case
        self._session = session
        self._max_drop = max_drop
        self._progress = progress
        configuration = session.configuration
        self._configuration = configuration
        self._given = configuration.candidate.plan or Plan(
            configuration.precision, configuration.candidate.mode
        )
        self.has_nan_in_fp32 = False  # as of the latest check
        self._nested_in: str | None = None  # where the latest check tripped over a nested tensor
        self.task = case.task
        batches = case.batches()
        self.first_batch = next(batches)
        # The first check goes on from here, since the data may be an iterator that reads only once.
        self._unread: Iterator[Batch] | None = chain([self.first_batch], batches)
        self._fp32 = session.reference(self.first_batch)
        modules = dict(self._fp32.model.named_modules())
        if any(isinstance(module, ScriptModule) for module in modules.values()):
            raise UsageError("A TorchScript model cannot be diagnosed. Pass the eager model.")
        self._unplanned = session.runner(Adjustable(configuration.candidate))
        self._position = {name: at for at, name in enumerate(modules)}
        every_name = dict(self._fp32.model.named_modules(remove_duplicate=False))
        self._pattern_for = cache(partial(pattern_for, modules=every_name))

    def plan(self, choice: Choice) -> Plan:
        """The caller's plan, if there was one, with the choice's modules added."""
        keep_fp32 = list(self._given.keep_fp32)
        fp32_output = list(self._given.fp32_output)
        for entry, names in self._entries(choice).items():
            keep_fp32.append(entry)
            passing = [name for name in names if name in choice.fp32_output]
            fp32_output += [entry] if len(passing) == len(names) else passing
        return replace(self._given, keep_fp32=keep_fp32, fp32_output=fp32_output)

    def _entries(self, choice: Choice) -> dict[str, Group]:
        """A pattern for each group that has one, or else its members, in the model's order."""
        entries: dict[str, Group] = {}
        for group in choice.groups:
            pattern = self._pattern_for(group) if len(group) > 1 else None
            if pattern:
                entries[pattern] = group
            else:
                entries |= {name: (name,) for name in group}

        def first_position(entry: str) -> int:
            return min(self._position[name] for name in entries[entry])

        return {entry: entries[entry] for entry in sorted(entries, key=first_position)}

    def avoid_nested_tensors(self) -> Culprit | None:
        """If a nested tensor stopped the latest check, adds a module to every later plan.

        Keeping any part of the encoder layer in FP32 stops the nesting. This keeps `norm1`, which
        has no matmul, and returns it as a culprit.
        """
        if self._nested_in is None:
            return None
        for name, module in self._fp32.model.named_modules():
            path = f"{name}." if name else ""
            is_above = f"{self._nested_in}.".startswith(path)
            if is_above and isinstance(module, nn.TransformerEncoderLayer):
                self._given = replace(
                    self._given, keep_fp32=[*self._given.keep_fp32, f"{path}norm1"]
                )
                return nested_tensor_culprit(f"{path}norm1")
        return None

    def check_and_collect(self, choice: Choice) -> tuple[AccuracyResult, list[FailingBatch]]:
        """Runs `check`, and unless it passes also collects a few of the examples that broke."""
        worst = WorstBatches()
        task = self.task
        result = self.check(choice, worst)
        if result.verdict == Verdict.PASS:
            return result, []
        # The few examples of a class or a slice would be lost among the others' ordinary flips.
        focus = _only_broken_part(result)
        held = worst.among(focus) if focus else worst
        # If this pass taught the task its scale (`Task.fitted_to`), it ranked the examples on the
        # wrong one. That does not matter where any one example fails the task.
        was_unfitted = self.task is not task and result.cause == Cause.ACCURACY
        if held and (not was_unfitted or task.fails_on_one_example):
            failing = self._cut_down(choice, held)
            if failing or not (was_unfitted or focus):
                return result, failing
        # A second pass, now that it is known which examples to look for.
        worst = WorstBatches(focus)
        self.check(choice, worst)
        return result, self._cut_down(choice, worst)

    def _cut_down(self, choice: Choice, worst: WorstBatches) -> list[FailingBatch]:
        with self._running(choice, self._unplanned) as candidate:
            return worst.cut_down(self.task, self._fp32, candidate)

    def check(self, choice: Choice, observe: WorstBatches | None = None) -> AccuracyResult:
        """An accuracy check of the choice on all the data."""
        batches = self._unread or self.case.batches()
        self._unread = None
        configuration = self._configuration_for(choice)
        with scoring_progress(self.case, batches, self._progress) as stream:
            evidence = self._evidence(configuration, stream, observe)
        error = evidence.error
        self.has_nan_in_fp32 = bool(evidence.nonfinite_in_fp32)
        self._nested_in = error.module if error and error.advice == NESTED_TENSOR_ADVICE else None
        if self.task is self.case.task and not error:
            self.task = self.task.fitted_to(evidence.accumulator)
        fallbacks = tuple(self._session.fallbacks)
        return accuracy_result(self.case, configuration, evidence, self._max_drop, fallbacks)

    def fails_on_first_batch(self, choice: Choice) -> bool:
        """Whether the first batch alone shows that it fails."""
        evidence = self._evidence(self._configuration_for(choice), [self.first_batch])
        if evidence.error or evidence.nonfinite:
            return True
        with suppress(UsageError):  # one batch may hold nothing to score
            outcome = evidence.accumulator.judge(self._max_drop).outcome
            return outcome.verdict == Verdict.FAIL
        return False

    def is_low_precision(self, choice: Choice) -> bool:
        """Whether enough of the first batch's work runs in the precision."""
        configuration = self._configuration_for(choice)
        audit = self._evidence(configuration, [self.first_batch]).audit
        return judge_share(configuration.candidate, audit) is None

    def _configuration_for(self, choice: Choice) -> Configuration:
        plan = self.plan(choice)
        return self._configuration.with_plan(plan) if plan.keep_fp32 else self._configuration

    def _evidence(
        self,
        configuration: Configuration,
        batches: Iterable[Batch],
        observe: WorstBatches | None = None,
    ) -> Evidence:
        """Runs new copies of the model, so that nothing an experiment left in a cache counts."""
        candidate = self._session.runner(configuration.candidate)
        auditor = self._session.auditor(configuration.candidate)
        return gather_evidence(
            self.task,
            batches,
            self._fp32,
            candidate,
            auditor,
            observe,
            order=self.case.order,
            slices=self.case.slices,
        )

    def fixes(self, choice: Choice, probes: Sequence[Probe]) -> bool:
        """One experiment: whether the choice fixes every probe."""
        with self._running(choice, self._unplanned) as candidate:
            return all(probe.is_fixed(candidate) for probe in probes)

    def profile(self, batches: Sequence[Batch]) -> Profile:
        return profile_modules(self._fp32, self._stock, batches)

    def tree(self, profile: Profile) -> ModuleTree:
        return ModuleTree(self._fp32.model, profile, self._configuration.candidate.precision.dtype)

    def culprits(
        self, choice: Choice, tree: ModuleTree, batches: Sequence[Batch]
    ) -> Iterator[Culprit]:
        """Why each entry of the choice's plan has to stay in FP32."""
        fed_by = {fed: by for by in choice.fp32_output for fed in tree.feeds(by, choice.keep_fp32)}
        for entry, names in self._entries(choice).items():
            name = names[0]  # the most suspect stands for its group
            if name in fed_by:
                yield Culprit(
                    entry, "chain", f"it follows {fed_by[name]}, whose output stays FP32."
                )
                continue
            others = choice.without([name])
            original = self._fp32.model.get_submodule(name)
            with self._running(others, self._stock) as low:
                culprit = explain(
                    name,
                    original,
                    low,
                    self._configuration.precision,
                    batches,
                    fp32_output=name in choice.fp32_output,
                    is_tail=tree.is_tail(name),
                )
            where = "" if name == entry else f"in {name}, "
            yield replace(culprit, module=entry, evidence=where + culprit.evidence)

    @cached_property
    def _stock(self) -> Runner:
        """The model to profile and trace. It uses stock operators, since tuned ones are opaque."""
        if not isinstance(self._configuration.candidate, Onednn):
            return self._unplanned
        return self._session.runner(Adjustable(Native(self._configuration.precision)))

    @contextmanager
    def _running(self, choice: Choice, runner: Runner) -> Iterator[Runner]:
        plan = self.plan(choice)
        candidate = runner.candidate
        assert isinstance(candidate, Adjustable)
        with candidate.casting.keep(plan.keep_fp32, plan.fp32_output):
            yield self._session.runner(runner.candidate, runner.prepared)


def _only_broken_part(result: AccuracyResult) -> Focus | None:
    """A test for the examples of the classes or slices that failed, if no overall score did."""
    if result.cause != Cause.ACCURACY or any(map(_has_failed, result.metrics.values())):
        return None
    classes = [name for name, each in result.classes.items() if _has_failed(each.metrics["recall"])]
    if classes:
        return lambda each: isinstance(each.pair, LabelPair) and each.pair.lost_any(classes)
    slices = {each.name for each in result.slices if each.cause == Cause.ACCURACY}
    if slices:
        return lambda each: not slices.isdisjoint(each.slices)
    return None


def _has_failed(score: Score) -> bool:
    if score.lower is None or score.upper is None or score.limit is None:
        return False
    least_harm = score.lower if score.higher_is_better else -score.upper
    return least_harm > score.limit
