"""How a score and its interval become a verdict and its message. Every task uses these."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from halfproof.errors import UsageError
from halfproof.record.limits import Limit, Relative, as_share
from halfproof.record.rows import Score
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.counts import ACCURACY
from halfproof.stats.metric import Metric
from halfproof.stats.paired import Interval
from halfproof.tasks.accumulator import Accumulator, Judgement, PartlyKnown

# On fewer examples a good model can look like a guess, and it is the data that is lacking.
_ENOUGH_TO_BEAT_CHANCE = 100
# An example whose answers differ is nearly a tie, on which even a good model looks like a guess.
# So where few have labels, only those that agree can show that FP32 is damaged. It takes this many.
ENOUGH_TYPICAL_LABELS = 50


def judge_accuracy(
    accumulator: Accumulator[Any],
    limit: Limit,
    reference: Mapping[str, float] | None = None,
    whole: Accumulator[Any] | None = None,
) -> Judgement:
    """The accumulator's verdict, unless FP32 itself falls short of the case's `reference`.

    A reference is a score on all the data. Give `whole` if the verdict leaves some of it out.
    """
    judgement = accumulator.judge(limit)
    on_all_data = judgement if whole is None else whole.judge(limit)
    if reference and on_all_data.fp32_accuracy:
        doubt = _doubt_about_reference(on_all_data.fp32_accuracy, limit, reference)
        has_passed = judgement.outcome.cause is None
        return replace(judgement, outcome=doubt) if doubt and has_passed else judgement
    shortfall = below_reference(on_all_data.metrics, limit, reference)
    return replace(judgement, outcome=shortfall or judgement.outcome)


def _doubt_about_reference(
    fp32: PartlyKnown, limit: Limit, reference: Mapping[str, float]
) -> Outcome | None:
    """Where only some examples have labels, a shortfall is no failure: they may be the hardest."""
    at_best = {ACCURACY.name: Score(fp32.most, fp32.most, 0.0)}
    if below_reference(at_best, limit, reference):
        problem = (
            f"the labels put FP32's accuracy at about {fp32.estimate:.4f}, against a reference of "
            f"{reference[ACCURACY.name]:.4f}.\nEither the weights or the data changed, or the "
            "labelled examples are harder than the rest. Label more typical ones to tell which."
        )
    elif fp32.typical_labels < ENOUGH_TYPICAL_LABELS:
        problem = (
            f"it takes labels on {ENOUGH_TYPICAL_LABELS} typical examples, besides those whose "
            "answers differ, to hold FP32 to its reference."
        )
    else:
        return None
    return Outcome(Cause.TOO_FEW_LABELS, f"the drop is within the limit, but {problem}")


def judge_metric(
    metric: Metric, fp32: float, low: float, interval: Interval | None, limit: Limit
) -> tuple[Score, Outcome]:
    """Holds one metric to the limit. `interval` is None if FP32 got nothing right."""
    allowed = as_share(limit)
    if metric.relative or isinstance(limit, Relative):
        allowed *= abs(fp32)
    score = Score(fp32, low, fp32 - low, limit=allowed, higher_is_better=metric.sign > 0)
    score_form = ".6g" if metric.relative else ".4f"
    move = move_in_words(metric.name, fp32, low, score_form)
    if not math.isfinite(fp32 - low):
        return score, Outcome(Cause.NONFINITE, move)
    if not allowed and not metric.higher_is_better:
        raise UsageError(
            f"FP32's {metric.name} is 0, so a limit that is a share of it allows nothing. If the "
            "targets are FP32's own outputs, give true ones, or judge with hp.Outputs()."
        )
    if interval is None:
        return score, at_chance("FP32 gets nothing right here")

    noun = "drop" if metric.higher_is_better else "rise"
    if metric.relative and fp32:
        shown, form, largest = interval.scaled(1 / abs(fp32)), ".2%", math.inf
        limit_text = f"{as_share(limit):.2%}"
    else:
        is_fraction = metric.higher_is_better and 0 <= fp32 <= 1 and 0 <= low <= 1
        shown, form, largest = interval, ".4f", fp32 if is_fraction else math.inf
        limit_text = f"{allowed:.3g}"
    evidence = f"{move}\n{harm_in_words(noun, shown, form, largest)}; the limit is {limit_text}."
    proven = proven_in_words(metric.name, shown, form, largest)
    doubt = f"{proven}. {move_in_words('It', fp32, low, score_form)}"
    outcome = judge_interval(interval, allowed, evidence, doubt, limit_text)
    return with_bounds(score, interval), outcome


def proven_in_words(name: str, interval: Interval, form: str, largest: float = math.inf) -> str:
    """A clause that says how much worse the score can be, which an inconclusive verdict leads with.

    An upper bound past the `largest` harm that the score can take says nothing.
    """
    if interval.upper > largest:
        return f"there is too little data to say how much worse {name} is"
    bounds = f"at most {_figure(interval.upper, form)}"
    if interval.lower > 0:
        bounds = f"at least {_figure(interval.lower, form)} and {bounds}"
    if interval.spread == 0 and interval.examples > 1:
        unchanged = f"none of {interval.examples:,} answers got better or worse"
        return f"{unchanged}, so {name} is worse by {bounds}"
    return f"{name} is worse by {bounds}"


def move_in_words(name: str, fp32: float, low: float, form: str = ".4f") -> str:
    """A sentence that gives a score on both sides, such as "f1 fell from 0.9013 to 0.8710."."""
    before, after = format(fp32, form), format(low, form)
    if not math.isfinite(fp32 - low):
        return f"{name} is {before} in FP32 and {after} here."
    if before == after:
        return f"{name} stayed at {before}."
    verb = "fell" if low < fp32 else "rose"
    return f"{name} {verb} from {before} to {after}."


def harm_in_words(
    noun: str, interval: Interval, form: str = ".4f", largest: float = math.inf
) -> str:
    """A clause that gives the "drop" or "rise" with its bounds, such as "The drop is 0.03 (...)".

    It leaves out a bound that tells the reader nothing: a lower one that is not above zero, and
    an upper one past the `largest` harm that the score can take.
    """
    harm = format(interval.drop, form)
    lower, upper = _figure(interval.lower, form), _figure(interval.upper, form)
    has_upper = interval.upper <= largest
    if not math.isfinite(interval.drop):
        return f"The {noun} is not finite"
    if interval.drop <= 0 or harm == format(0, form):
        if interval.upper <= 0:
            return f"The examples rule out any {noun}"
        if has_upper:
            return f"The true {noun} could be up to {upper}"
        return f"The examples are too few to rule out a {noun}"
    if interval.lower > 0:
        bounds = f"{lower} to {upper}" if has_upper else f"at least {lower}"
        return f"The {noun} is {harm} ({bounds})"
    if has_upper:
        return f"The {noun} is {harm} (at most {upper})"
    return f"The {noun} is {harm}, and the examples are too few to bound it"


def _figure(value: float, form: str = ".4f") -> str:
    """Formats the value, with two significant digits if `form` would round it to zero."""
    if value == 0 or format(abs(value), form) != format(0, form):
        return format(value, form)
    return f"{100 * value:.2g}%" if form.endswith("%") else f"{value:.2g}"


def below_reference(
    metrics: Mapping[str, Score], limit: Limit, reference: Mapping[str, float] | None
) -> Outcome | None:
    """A failure if FP32 scores worse than its known score by more than the limit.

    Damaged weights are equally bad at both precisions, so only a stored score shows them.
    """
    for name, expected in (reference or {}).items():
        if name not in metrics:
            raise UsageError(
                f"The reference names {name!r}, but this task reports {', '.join(metrics)}."
            )
        score = metrics[name]
        shortfall = (expected - score.fp32) * (1 if score.higher_is_better else -1)
        # A metric with units, such as MAE, has scaled its limit even if the one given is absolute.
        is_relative = isinstance(limit, Relative) or score.limit not in (None, limit)
        allowed = as_share(limit) * (expected if is_relative else 1)
        if not shortfall <= allowed:
            return Outcome(
                Cause.ACCURACY,
                f"FP32 itself has {name} {_figure(score.fp32)}, against a reference of "
                f"{_figure(expected)} and a limit of {allowed:.3g}.\nThe weights or the data "
                "changed; precision is not to blame.",
            )
    return None


def judge_interval(
    interval: Interval, limit: float, evidence: str, doubt: str = "", limit_text: str = ""
) -> Outcome:
    """Passes if the interval is within the limit, fails if it is past it, or is inconclusive.

    `doubt` takes the place of `evidence` in an inconclusive verdict, and says what is proven.
    """
    if interval.upper <= limit:
        return Outcome(None, evidence)
    if interval.lower > limit or not math.isfinite(interval.upper):
        return Outcome(Cause.ACCURACY, evidence)
    reason = f"{doubt or evidence}\n{_remedy(interval, limit, limit_text or f'{limit:.3g}')}"
    if interval.in_runs:
        reason += (
            "\nNeighbouring examples change together, as overlapping windows or one speaker's "
            "clips do, so each counts for less. If they are unrelated and only sorted, shuffle "
            "them."
        )
    return Outcome(Cause.TOO_FEW_EXAMPLES, reason)


def _remedy(interval: Interval, limit: float, limit_text: str) -> str:
    """What would settle an interval that straddles the limit."""
    needed = interval.examples_needed(limit)
    once = interval.distinct
    if not needed:
        return (
            f"The change in these {interval.examples:,} examples is exactly the limit of "
            f"{limit_text}. Add more, to see on which side the true one lies."
        )
    goal = f"Proving the limit of {limit_text}"
    if interval.drop > limit:
        goal = f"The change seen is over the limit of {limit_text}, and proving so"
    if once is None:
        return f"{goal} takes about {needed:,} examples; there are {interval.examples:,}."
    among = f"{once.examples:,} among the {interval.examples:,} examples"
    distinct_needed = once.examples_needed(limit)
    if not distinct_needed or (once.drop > limit) != (interval.drop > limit):
        return (
            f"Whether it is within the limit of {limit_text} turns on how often a few inputs are "
            f"repeated. Remove the repeats, or add distinct inputs; there are {among}."
        )
    distinct_needed = max(distinct_needed, needed * once.examples // interval.examples)
    return f"{goal} takes about {distinct_needed:,} distinct inputs; there are {among}."


def at_chance(evidence: str) -> Outcome:
    """The outcome when FP32 does no better than a guess, so that a pass would prove nothing."""
    return Outcome(
        Cause.AT_CHANCE,
        f"{evidence}, so it has no accuracy to lose.\nCheck the weights, and that the targets use "
        "the model's label ids. hp.Outputs() judges a model without labels.",
    )


def nothing_to_lose(metric: Metric, fp32: float, chance: float) -> Outcome:
    """As `at_chance`, where the score of a model that ignores its input is known."""
    return Outcome(
        Cause.AT_CHANCE,
        f"FP32's {metric.name} is {fp32:.6g}, and a model that ignores its input would have "
        f"{chance:.6g}, so there is no accuracy to lose.\nCheck the weights, and that the targets "
        "line up with the predictions.",
    )


def one_answer(answer: str) -> Outcome:
    """As `at_chance`, for data with no targets on which FP32 always gives the same answer."""
    return Outcome(
        Cause.AT_CHANCE,
        f"FP32 answers {answer} for every example, so a model that ignores its input would agree "
        "with it.\nCheck the weights, or add examples that get other answers.",
    )


def most_serious(outcomes: list[Outcome], examples: int) -> Outcome:
    """The outcome to report. Among equals, it is the first."""
    inconclusive = [Cause.AT_CHANCE, Cause.TOO_FEW_EXAMPLES]
    if examples < _ENOUGH_TO_BEAT_CHANCE:
        inconclusive.reverse()
    order = [Cause.NONFINITE, Cause.ACCURACY, *inconclusive, Cause.TOO_FEW_LABELS, None]
    return min(outcomes, key=lambda outcome: order.index(outcome.cause))


def with_bounds(score: Score, interval: Interval | None) -> Score:
    """The score with its bounds, which are on FP32 minus low precision for every metric."""
    if interval is None:
        return score
    if score.higher_is_better:
        return replace(score, lower=interval.lower, upper=interval.upper)
    return replace(score, lower=-interval.upper, upper=-interval.lower)
