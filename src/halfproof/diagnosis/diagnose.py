"""From a failing verdict to a confirmed plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from halfproof.candidates.variant import Variant
from halfproof.check.session import open_session, reason_to_skip_case, result_fields
from halfproof.check.speed import DEFAULT_BUDGET, run_speed
from halfproof.diagnosis.experiments import NOTHING, Experiments
from halfproof.diagnosis.findings import Diagnosis
from halfproof.diagnosis.probes import Probe, Sample
from halfproof.diagnosis.search import Choice, OutOfBudget, Search
from halfproof.diagnosis.tree import ROOT
from halfproof.errors import UsageError, require_one_of
from halfproof.lowering.plan import PLANNED_PRECISIONS, Plan
from halfproof.progress import progress_bar
from halfproof.record.limits import Limit, as_share, require_fraction, require_positive
from halfproof.record.rows import AccuracyResult
from halfproof.record.verdicts import DIAGNOSABLE, Cause, Verdict
from halfproof.tasks.case import Case
from halfproof.tasks.judging import below_reference
from halfproof.tasks.outputs import Outputs

DEFAULT_EXPERIMENTS = 200
# Fixing one fault can uncover another, so a plan that fails on all the data starts a new round.
_MOST_ROUNDS = 6
# Trying a plan without one of its modules takes a whole check.
_MOST_TRIMMED = 8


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
    variant = Variant.of(precision, mode, backend, device, plan=plan)
    diagnosis = run_diagnosis(case, variant, max_drop, max_experiments, progress)
    if speed and diagnosis.plan:
        planned = variant.with_plan(diagnosis.plan)
        return replace(diagnosis, speed=run_speed(case, planned, 1.0, DEFAULT_BUDGET))
    return diagnosis


def run_diagnosis(
    case: Case,
    variant: Variant,
    max_drop: Limit,
    max_experiments: int = DEFAULT_EXPERIMENTS,
    progress: bool = False,
) -> Diagnosis:
    require_one_of("precision to diagnose", variant.precision, PLANNED_PRECISIONS)
    if not variant.can_be_diagnosed:
        raise UsageError(
            f"{variant.candidate.name} cannot be diagnosed. Use the native or onednn backend."
        )
    require_fraction("max_drop", as_share(max_drop))
    require_positive("max_experiments", max_experiments)
    if skipped := reason_to_skip_case(case, variant):
        result = AccuracyResult(**result_fields(case, variant, skipped))
        return Diagnosis(result=result, summary=f"Nothing ran: {skipped.reason}")

    with open_session(case, variant) as session:
        experiments = Experiments(case, session, max_drop, progress)
        result, samples = experiments.check(NOTHING)
        if result.verdict != Verdict.FAIL:
            modules = experiments.profile([experiments.first_batch]).modules.values()
            summary = "No module needs FP32." if result else "No fault shows, nor is one ruled out."
            plan = experiments.plan(NOTHING)
            return Diagnosis(result=result, summary=summary, plan=plan, modules=tuple(modules))
        if experiments.needs_other_remedy or _beyond_any_plan(case, result, max_drop):
            return Diagnosis(result=result, summary=f"No plan helps: {result.reason}")
        return _Rounds(experiments, max_experiments, progress).run(result, samples)


def _beyond_any_plan(case: Case, result: AccuracyResult, max_drop: Limit) -> bool:
    damaged = result.metrics and below_reference(result.metrics, max_drop, case.reference)
    return result.cause not in DIAGNOSABLE or bool(damaged)


@dataclass
class _Rounds:
    experiments: Experiments
    budget: int
    progress: bool
    tried: int = 0

    def run(self, result: AccuracyResult, samples: list[Sample]) -> Diagnosis:
        experiments, latest = self.experiments, result
        probes: list[Probe] = []
        found = Diagnosis(result=result, summary="No plan was found: the fault does not repeat.")
        while samples and len(probes) < _MOST_ROUNDS:
            probes.insert(0, Probe(experiments.task, samples, self._tolerance(latest)))
            batches = [sample.batch for probe in probes for sample in probe.samples]
            batches = [*islice(experiments.task.other_batches(), 1), *batches]
            profile = experiments.profile(batches)
            tree = experiments.tree(profile)
            search = Search(tree, lambda choice: self._experiment(choice, probes))
            with progress_bar("Experiments", self.progress) as self._bar:
                search.run()

            choice, modules = search.best, tuple(profile.modules.values())
            if ROOT in choice.keep_fp32:
                if not found.plan:
                    found = Diagnosis(result=result, summary=self._no_plan(search), modules=modules)
                break
            latest, samples = experiments.check(choice)
            if latest:
                choice, latest = self._trimmed(choice, latest)
            if latest.verdict != Verdict.FAIL:
                found = Diagnosis(
                    result=result,
                    summary=self._summary(latest, search),
                    plan=experiments.plan(choice),
                    confirmation=latest,
                    culprits=tuple(experiments.culprits(choice, tree, batches)),
                    modules=modules,
                )
                if latest or _overshoot(latest) <= 0.5:  # all that it lacks is more examples
                    break
            elif not found.plan:
                found = Diagnosis(result=result, summary=_failed(latest), modules=modules)
            if latest.cause not in (*DIAGNOSABLE, Cause.TOO_FEW_EXAMPLES):
                break
        return replace(found, experiments=self.tried)

    def _trimmed(self, choice: Choice, passed: AccuracyResult) -> tuple[Choice, AccuracyResult]:
        """A module may be kept only for a few examples that the gate itself can spare."""
        for name in sorted(choice.keep_fp32) if len(choice.keep_fp32) <= _MOST_TRIMMED else ():
            if len(choice.keep_fp32) > 1 and (
                result := self.experiments.judge(choice.without(name))
            ):
                choice, passed = choice.without(name), result
        return choice, passed

    def _experiment(self, choice: Choice, probes: Sequence[Probe]) -> bool:
        if self.tried >= self.budget:
            raise OutOfBudget
        self.tried += 1
        self._bar.update()
        return self.experiments.fixes(choice, probes)

    def _tolerance(self, result: AccuracyResult) -> float:
        """The share of the damage that may remain: enough to land at about half the limit."""
        if isinstance(self.experiments.case.task, Outputs):
            return 0.0  # any one example fails it
        if result.cause in (Cause.ERROR, Cause.NONFINITE):
            return 0.15
        return max(0.5 / max(_overshoot(result), 1), 0.15)

    def _no_plan(self, search: Search) -> str:
        if not search.finished:
            return f"No plan was found within the budget of {self.budget} experiments."
        return (
            "No plan short of the whole model in FP32 helps. The fault is in the model's own "
            "forward, or in rounding its inputs. Move the code at fault into a submodule."
        )

    def _summary(self, confirmation: AccuracyResult, search: Search) -> str:
        plan = confirmation.plan or {}
        summary = f"Keep in FP32: {', '.join(plan['keep_fp32'])}."
        if plan["fp32_output"]:
            summary += f" Leave in FP32 the output of {', '.join(plan['fp32_output'])}."
        share, precision = confirmation.low_precision_share, confirmation.precision.upper()
        summary += f" That leaves {share:.1%} of the work in {precision}."
        if not search.finished:
            summary += f" The budget of {self.budget} experiments ran out, so less may do."
        return summary if confirmation else f"{summary} There are too few examples to confirm it."


def _failed(confirmation: AccuracyResult) -> str:
    if confirmation.cause == Cause.NOT_LOW_PRECISION:
        return f"No plan short of the whole model in FP32 helps: {confirmation.reason}"
    kept = ", ".join((confirmation.plan or {})["keep_fp32"])
    return f"No plan was found. With {kept} in FP32 it still fails: {confirmation.reason}"


def _overshoot(result: AccuracyResult) -> float:
    """The worst gated score's loss, as a multiple of its limit."""
    return max(
        (
            (score.fp32 - score.value) / (score.limit if score.higher_is_better else -score.limit)
            for score in result.metrics.values()
            if score.limit
        ),
        default=0.0,
    )
