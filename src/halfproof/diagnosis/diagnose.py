"""From a failing verdict to a confirmed plan.

1. Check all the data, and hold on to a few examples that broke (probes.py).
2. Measure each module's own error on them, to rank the suspects (profile.py, tree.py).
3. Search for the fewest modules that fix those examples when kept in FP32 (search.py).
4. Confirm that plan on all the data. If it still fails, repeat with the new failures as well.
5. Say why each module is kept (explain.py).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from halfproof.candidates.configuration import Configuration
from halfproof.casting.plan import PLANNED_PRECISIONS, Plan
from halfproof.check.rows import result_fields
from halfproof.check.session import open_session
from halfproof.check.skips import reason_to_skip_case
from halfproof.check.speed import DEFAULT_BUDGET, run_speed
from halfproof.diagnosis.experiments import NO_MODULES, Experiments
from halfproof.diagnosis.explain import Culprit
from halfproof.diagnosis.findings import Diagnosis
from halfproof.diagnosis.probes import FailingBatch, Probe
from halfproof.diagnosis.search import Choice, ModuleSearch, OutOfBudget
from halfproof.diagnosis.tree import ROOT, ModuleTree
from halfproof.errors import UsageError, require_one_of
from halfproof.progress import progress_bar
from halfproof.record.limits import Limit, as_share, require_fraction, require_positive
from halfproof.record.rows import AccuracyResult
from halfproof.record.verdicts import DIAGNOSABLE, Cause, Verdict
from halfproof.tasks.case import Case
from halfproof.tasks.judging import below_reference

DEFAULT_EXPERIMENTS = 200
# Fixing one fault can uncover another, so a plan that fails on all the data starts a new round.
_MOST_ROUNDS = 6
# Trying a plan without one of its modules takes a whole check.
_MOST_TRIMMED = 8
# The share of the damage that a fix may always leave, since some examples flip on any rounding.
_LEAST_TOLERANCE = 0.15
_OR_DISABLE_NESTING = " Or build the encoder with enable_nested_tensor=False."


def diagnose(
    case: Case,
    precision: str,
    *,
    mode: str | None = None,
    backend: str = "native",
    device: str = "cpu",
    max_drop: Limit = 0.01,
    plan: Plan | None = None,
    max_experiments: int = DEFAULT_EXPERIMENTS,
    speed: bool = False,
    progress: bool = False,
) -> Diagnosis:
    """Finds a minimal set of modules to keep in FP32, says why, and confirms it on all the data.

    A given `plan` is extended. `speed` also times the plan. An experiment runs a few dozen of the
    examples that broke.
    """
    configuration = Configuration.of(precision, mode, backend, device, plan=plan)
    diagnosis = run_diagnosis(case, configuration, max_drop, max_experiments, progress)
    if speed and diagnosis.plan:
        planned = configuration.with_plan(diagnosis.plan)
        return replace(diagnosis, speed=run_speed(case, planned, 1.0, DEFAULT_BUDGET))
    return diagnosis


def run_diagnosis(
    case: Case,
    configuration: Configuration,
    max_drop: Limit,
    max_experiments: int = DEFAULT_EXPERIMENTS,
    progress: bool = False,
) -> Diagnosis:
    require_one_of("precision to diagnose", configuration.precision, PLANNED_PRECISIONS)
    if not configuration.can_be_diagnosed:
        raise UsageError(
            f"{configuration.candidate.name} cannot be diagnosed. Use the native or onednn backend."
        )
    require_fraction("max_drop", as_share(max_drop))
    require_positive("max_experiments", max_experiments)
    skipped = reason_to_skip_case(case, configuration)
    if skipped:
        result = AccuracyResult(**result_fields(case, configuration, skipped))
        return Diagnosis(result=result, summary=f"Nothing ran: {skipped.reason}")

    with open_session(case, configuration) as session:
        experiments = Experiments(case, session, max_drop, progress)
        result, failing = experiments.check_and_collect(NO_MODULES)
        if result.verdict != Verdict.FAIL:
            profile = experiments.profile([experiments.first_batch])
            summary = _summary_without_failure(result, profile.broken())
            plan = experiments.plan(NO_MODULES)
            modules = tuple(profile.modules.values())
            return Diagnosis(result=result, summary=summary, plan=plan, modules=modules)

        latest = result
        culprits: tuple[Culprit, ...] = ()
        nesting = experiments.avoid_nested_tensors()
        if nesting:
            culprits = (nesting,)
            latest, failing = experiments.check_and_collect(NO_MODULES)
        if latest.verdict != Verdict.FAIL:
            plan = experiments.plan(NO_MODULES)
            summary = _summary_of_plan(latest, _OR_DISABLE_NESTING)
            found = Diagnosis(result=result, summary=summary, plan=plan, confirmation=latest)
        elif experiments.has_nan_in_fp32 or _beyond_any_plan(case, latest, max_drop):
            found = Diagnosis(result=result, summary=f"No plan helps: {latest.reason}")
        else:
            found = _Rounds(experiments, max_experiments, progress).run(latest, failing)
        culprits = culprits + found.culprits if found.plan else ()
        return replace(found, result=result, culprits=culprits)


def _summary_without_failure(result: AccuracyResult, broken: Sequence[str]) -> str:
    """`broken` names the modules that raise or overflow when the model runs without any plan."""
    has_plan = bool(result.plan and result.plan["keep_fp32"])
    passed = "No further module needs FP32." if has_plan else "No module needs FP32."
    if not broken:
        if result.cause == Cause.TOO_FEW_LABELS:
            return (
                f"It takes more labels to tell whether there is a fault: {result.reason}\n"
                "With no labels at all, a diagnosis goes by agreement with FP32."
            )
        return passed if result else "No fault shows, nor is one ruled out."
    fault = f"{result.precision.upper()} breaks {broken[0]}"
    if len(broken) > 1:
        fault += f" and {len(broken) - 1} more"
    if has_plan:
        verdict = passed if result else "The plan is neither confirmed nor ruled out."
        return f"{verdict} Without the plan, {fault}."
    if result:
        return f"It passes, though {fault}. Other data may show that."
    return f"{fault}, though these examples are too few to show the harm. Diagnose it on more."


def _beyond_any_plan(case: Case, result: AccuracyResult, max_drop: Limit) -> bool:
    """Whether precision is not the cause, as when FP32 itself is below the case's reference."""
    # With only some labels, FP32's accuracy is an estimate, which proves no damage.
    is_known = result.metrics and result.labelled is None
    damaged = is_known and below_reference(result.metrics, max_drop, case.reference)
    return result.cause not in DIAGNOSABLE or bool(damaged)


@dataclass
class _Rounds:
    """Searches and confirms in turn, until a plan holds or nothing more can be tried."""

    experiments: Experiments
    budget: int
    progress: bool
    tried: int = 0

    def run(self, result: AccuracyResult, failing: list[FailingBatch]) -> Diagnosis:
        """Starts from a failed check, and a few of the examples that broke in it."""
        experiments = self.experiments
        latest = result
        probes: list[Probe] = []
        found = Diagnosis(result=result, summary="No plan was found: the fault does not repeat.")
        while failing and len(probes) < _MOST_ROUNDS:
            probes.insert(0, Probe(experiments.task, failing, self._tolerance(latest)))
            batches = [each.batch for probe in probes for each in probe.failing]
            batches = [*islice(experiments.task.other_batches(), 1), *batches]
            profile = experiments.profile(batches)
            tree = experiments.tree(profile)
            search = self._search(tree, probes)

            modules = tuple(profile.modules.values())
            if ROOT in search.best.keep_fp32:
                if not found.plan:
                    found = Diagnosis(result=result, summary=self._no_plan(search), modules=modules)
                break
            choice, latest, failing = self._confirm(search)
            if latest.verdict != Verdict.FAIL:
                found = Diagnosis(
                    result=result,
                    summary=_summary_of_plan(latest, "" if search.finished else self._ran_out()),
                    plan=experiments.plan(choice),
                    confirmation=latest,
                    culprits=tuple(experiments.culprits(choice, tree, batches)),
                    modules=modules,
                )
                # Within half the limit, an inconclusive plan lacks only more examples.
                if latest.verdict == Verdict.PASS or _multiple_of_limit(latest) <= 0.5:
                    break
            elif not found.plan:
                found = Diagnosis(
                    result=result, summary=_summary_of_failure(latest), modules=modules
                )
            if latest.cause not in (*DIAGNOSABLE, Cause.TOO_FEW_EXAMPLES, Cause.TOO_FEW_LABELS):
                break
        return replace(found, experiments=self.tried)

    def _search(self, tree: ModuleTree, probes: Sequence[Probe]) -> ModuleSearch:
        """Runs a search until it ends, or the budget that all rounds share runs out."""
        with progress_bar("Experiments", self.progress) as bar:

            def fixes(choice: Choice) -> bool:
                if self.tried >= self.budget:
                    raise OutOfBudget
                self.tried += 1
                bar.update()
                return self.experiments.fixes(choice, probes)

            search = ModuleSearch(tree, fixes)
            search.run()
        return search

    def _confirm(self, search: ModuleSearch) -> tuple[Choice, AccuracyResult, list[FailingBatch]]:
        """Checks the search's answer on all the data. The choice that it returns may differ."""
        experiments = self.experiments
        choice = search.best
        result, failing = experiments.check_and_collect(choice)
        if result.cause == Cause.NOT_LOW_PRECISION:
            # FP32 outputs can carry a parent's own matmuls into FP32. Then a coarser choice,
            # which names that parent, is the true account of what is kept.
            for coarser in reversed(search.refinements[1:-1]):
                if experiments.is_low_precision(coarser):
                    choice = coarser
                    result, failing = experiments.check_and_collect(choice)
                    break
        if result.verdict == Verdict.PASS:
            choice, result = self._trimmed(choice, result)
        return choice, result, failing

    def _trimmed(self, choice: Choice, passed: AccuracyResult) -> tuple[Choice, AccuracyResult]:
        """Drops each group of modules without which the whole check still passes."""
        experiments = self.experiments
        if experiments.case.task.fails_on_one_example or len(choice.groups) > _MOST_TRIMMED:
            return choice, passed
        for group in sorted(choice.groups):
            less = choice.without(group)
            if not less.groups or experiments.fails_on_first_batch(less):
                continue
            result = experiments.check(less)
            if result.verdict == Verdict.PASS:
                choice, passed = less, result
        return choice, passed

    def _tolerance(self, result: AccuracyResult) -> float:
        """The share of the damage that may remain: enough to land at about half the limit."""
        if self.experiments.case.task.fails_on_one_example:
            return 0.0
        a_slice_failed = any(each.cause == Cause.ACCURACY for each in result.slices)
        if result.cause in (Cause.ERROR, Cause.NONFINITE) or a_slice_failed:
            return _LEAST_TOLERANCE
        return max(0.5 / max(_multiple_of_limit(result), 1), _LEAST_TOLERANCE)

    def _no_plan(self, search: ModuleSearch) -> str:
        if not search.finished:
            return f"No plan was found within the budget of {self.budget} experiments."
        return (
            "No plan short of the whole model in FP32 helps. The fault is in the model's own "
            "forward, or in rounding its inputs. Move the code at fault into a submodule."
        )

    def _ran_out(self) -> str:
        return f" The budget of {self.budget} experiments ran out, so less may do."


def _summary_of_plan(confirmation: AccuracyResult, remark: str) -> str:
    plan = confirmation.plan or {}
    summary = f"Keep in FP32: {', '.join(plan['keep_fp32'])}."
    if plan["fp32_output"]:
        summary += f" The output of {', '.join(plan['fp32_output'])} must stay in FP32 too."
    share = confirmation.low_precision_share
    precision = confirmation.precision.upper()
    summary += f" That leaves {share:.1%} of the work in {precision}.{remark}"
    return summary if confirmation else f"{summary} There are too few examples to confirm it."


def _summary_of_failure(confirmation: AccuracyResult) -> str:
    if confirmation.cause == Cause.NOT_LOW_PRECISION:
        return f"No plan short of the whole model in FP32 helps: {confirmation.reason}"
    kept = ", ".join((confirmation.plan or {})["keep_fp32"])
    return f"No plan was found. With {kept} in FP32 it still fails: {confirmation.reason}"


def _multiple_of_limit(result: AccuracyResult) -> float:
    """The worst gated score's loss, as a multiple of its limit."""
    multiples = []
    for score in result.metrics.values():
        if score.limit:
            drop = score.fp32 - score.value
            loss = drop if score.higher_is_better else -drop
            multiples.append(loss / score.limit)
    return max(multiples, default=0.0)
