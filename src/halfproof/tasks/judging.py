"""A task's accumulator to scores and an outcome."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from halfproof.errors import UsageError
from halfproof.record.limits import Limit, allowed_drop, as_share
from halfproof.record.rows import ClassScore, Score
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.classes import Classes
from halfproof.stats.paired import METRICS, Interval, count_interval, mean_interval
from halfproof.tasks.accumulators import Accumulator, LossAccumulator, MatchAccumulator
from halfproof.tasks.errors import ErrorAccumulator

MIN_LOSS_EXAMPLES = 10
# On fewer examples a good model can look like a guess, and it is the data that is lacking.
_ENOUGH_TO_BEAT_CHANCE = 100


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    metrics: dict[str, Score]
    classes: dict[str, ClassScore] = field(default_factory=dict)


def judge_accuracy(
    accumulator: Accumulator, limit: Limit, reference: Mapping[str, float] | None = None
) -> Judgement:
    match accumulator:
        case MatchAccumulator():
            finding = _judge_matches(accumulator, limit)
        case LossAccumulator():
            finding = _judge_losses(accumulator, as_share(limit))
        case ErrorAccumulator():
            finding = _judge_errors(accumulator)
    return replace(
        finding, outcome=below_reference(finding.metrics, limit, reference) or finding.outcome
    )


def _judge_matches(accumulator: MatchAccumulator, limit: Limit) -> Judgement:
    fp32, low = accumulator.scores()
    metrics = {name: Score(fp32[name], low[name], fp32[name] - low[name]) for name in fp32}
    outcomes = []
    for name in accumulator.gated:
        interval = count_interval(accumulator.counts, METRICS[name])
        allowed = allowed_drop(limit, fp32[name])
        metrics[name] = replace(_bounded(metrics[name], interval), limit=allowed)
        if interval is None:
            outcomes.append(_at_chance("FP32 gets nothing right here"))
            continue
        if not math.isclose(interval.drop, fp32[name] - low[name], abs_tol=1e-9):
            raise RuntimeError(f"The counts and scikit-learn disagree on {name}.")
        evidence = (
            f"{name} {'fell' if interval.drop > 0 else 'went'} from {fp32[name]:.4f} to "
            f"{low[name]:.4f}.\nThe drop is {_span(interval)}; the limit is {allowed:.3g}."
        )
        outcomes.append(_against(interval, allowed, evidence))

    classes, broken = _judge_classes(accumulator, max(accumulator.max_class_drop, as_share(limit)))
    if (only := accumulator.only_class()) is not None:
        reason = (
            f"every gold label is {only}, so a model that ignores its input would score as well."
            "\nAdd examples of the other classes."
        )
        outcomes.append(Outcome(Cause.AT_CHANCE, reason))
    elif accumulator.no_better_than_chance():
        name = accumulator.gated[0]
        outcomes.append(_at_chance(f"FP32's {name} of {fp32[name]:.4f} is no better than chance"))
    return Judgement(_most_serious(outcomes + broken, accumulator.examples), metrics, classes)


def _judge_classes(
    accumulator: MatchAccumulator, limit: float
) -> tuple[dict[str, ClassScore], list[Outcome]]:
    """Thin evidence on a class decides nothing, unless the class is all but gone."""
    classes, outcomes, evidence = {}, [], Classes(accumulator.class_counts)
    for name, (gold, fp32, low) in accumulator.class_scores().items():
        metrics = {key: Score(fp32[key], low[key], fp32[key] - low[key]) for key in fp32}
        interval, outcome = evidence.recall_drop(name), None
        metrics["recall"] = replace(_bounded(metrics["recall"], interval), limit=limit)
        if interval and interval.drop > limit:
            reason = (
                f"the recall of class {name} fell from {fp32['recall']:.4f} to {low['recall']:.4f}."
                f"\nThe drop is {_span(interval)}; the limit for one class is {limit:g}."
            )
            if interval.lower > limit:
                outcome = Outcome(Cause.ACCURACY, reason)
            elif evidence.is_wiped_out(name):
                reason += (
                    " The other classes flip too rarely to explain it. Add examples of this "
                    f"class, which has {interval.examples:,}."
                )
                outcome = Outcome(Cause.TOO_FEW_EXAMPLES, reason)
        outcomes += [outcome] if outcome else []
        classes[name] = ClassScore(gold, metrics, bool(outcome) or name in accumulator.shown)
    return classes, outcomes


def _judge_losses(accumulator: LossAccumulator, share: float) -> Judgement:
    columns = np.array([accumulator.fp32, accumulator.low, accumulator.tokens])
    fp32, low, tokens = columns[:, np.lexsort(columns)]  # the sums round alike in any order
    before, after = _exp(fp32.sum() / tokens.sum()), _exp(low.sum() / tokens.sum())
    score = Score(before, after, before - after, limit=share * before, higher_is_better=False)
    evidence = f"perplexity went from {before:.4f} to {after:.4f}."
    if len(tokens) < MIN_LOSS_EXAMPLES:
        reason = f"{evidence} An interval needs {MIN_LOSS_EXAMPLES} examples, not {len(tokens)}."
        return Judgement(Outcome(Cause.TOO_FEW_EXAMPLES, reason), {"perplexity": score})

    with np.errstate(invalid="ignore"):  # non-finite losses have a cause of their own
        interval = mean_interval(low - fp32, tokens)
    rise, least, most = (_exp(x) - 1 for x in (interval.drop, interval.lower, interval.upper))
    score = replace(score, lower=-most * before, upper=-least * before)
    span = f"{rise:z.2%} ({least:z.2%} to {most:z.2%})"
    evidence += f"\nThe rise is {span}; the limit is {share:.2%}."
    outcomes = [_against(interval, math.log1p(share), evidence)]
    if accumulator.no_better_than_chance():
        outcomes.append(_at_chance(f"FP32's perplexity of {before:.4f} is no better than chance"))
    return Judgement(_most_serious(outcomes, len(tokens)), {"perplexity": score})


def _judge_errors(accumulator: ErrorAccumulator) -> Judgement:
    if accumulator.is_empty:
        raise UsageError("The model's outputs have no values in them.")
    examples, (over, [(error, _, what)]) = len(accumulator.positions), accumulator.ranked(1)
    score = Score(0.0, error, None, limit=accumulator.max_error, higher_is_better=False)
    subject = f"the worst of {examples:,} examples" if examples > 1 else "the only example"
    if math.isfinite(error):
        reason = f"{subject} has a {what}; the limit is {accumulator.max_error:g}."
    else:
        reason = f"in {subject}, {what}."
    return Judgement(Outcome(Cause.ACCURACY if over else None, reason), {"relative_error": score})


def below_reference(
    metrics: Mapping[str, Score], limit: Limit, reference: Mapping[str, float] | None
) -> Outcome | None:
    """Damaged weights are equally bad at both precisions, so only a stored score shows them."""
    for name, expected in (reference or {}).items():
        if name not in metrics:
            raise UsageError(
                f"The reference names {name!r}, but this task reports {', '.join(metrics)}."
            )
        score = metrics[name]
        if score.higher_is_better:
            shortfall, allowed = expected - score.fp32, allowed_drop(limit, expected)
        else:
            shortfall, allowed = score.fp32 - expected, as_share(limit) * expected
        if not shortfall <= allowed:
            return Outcome(
                Cause.ACCURACY,
                f"FP32 itself has {name} {score.fp32:.4f}, against a reference of {expected:.4f} "
                f"and a limit of {allowed:.3g}.\nThe weights or the data changed; precision is "
                "not to blame.",
            )
    return None


def _against(interval: Interval, limit: float, evidence: str) -> Outcome:
    if interval.upper <= limit:
        return Outcome(None, evidence)
    if interval.lower > limit or not math.isfinite(interval.upper):
        return Outcome(Cause.ACCURACY, evidence)
    needed = interval.examples_needed(limit)
    remedy = (
        f"About {needed:,} examples would settle it; there are {interval.examples:,}."
        if needed
        else "That is the limit itself, which more examples may never settle."
    )
    return Outcome(Cause.TOO_FEW_EXAMPLES, f"{evidence} {remedy}")


def _at_chance(evidence: str) -> Outcome:
    return Outcome(
        Cause.AT_CHANCE,
        f"{evidence}, so it has no accuracy to lose.\nCheck the weights, and that the targets use "
        "the model's label ids. hp.Outputs() judges a model without labels.",
    )


def _most_serious(outcomes: list[Outcome], examples: int) -> Outcome:
    doubts = [Cause.AT_CHANCE, Cause.TOO_FEW_EXAMPLES]
    order = (
        Cause.ACCURACY,
        *(doubts if examples >= _ENOUGH_TO_BEAT_CHANCE else doubts[::-1]),
        None,
    )
    return min(outcomes, key=lambda outcome: order.index(outcome.cause))


def _bounded(score: Score, interval: Interval | None) -> Score:
    return replace(score, lower=interval.lower, upper=interval.upper) if interval else score


def _span(interval: Interval) -> str:
    return f"{interval.drop:z.4f} ({interval.lower:z.4f} to {interval.upper:z.4f})"


def _exp(exponent: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(exponent))
