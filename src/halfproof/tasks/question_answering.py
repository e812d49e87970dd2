"""An answer for each question, scored by SQuAD's F1 and exact match."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from halfproof.errors import UsageError
from halfproof.stats.metric import Metric
from halfproof.tasks.base import MetricPredictions, Task, refuse_metrics
from halfproof.tasks.batch import Batch
from halfproof.tasks.examples import describe_change
from halfproof.tasks.statistics import StatisticsPair

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")

Words = list[str]


def answer_words(text: str) -> Words:
    """The words that SQuAD compares: in lower case, without punctuation or English articles."""
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _accepted(target: Any) -> list[Words]:
    """Each accepted answer's words. A question that has no answer accepts only the empty one."""
    texts = [target] if isinstance(target, str) else target
    if not _are_texts(texts):
        raise UsageError(
            "QuestionAnswering needs a list of accepted strings for each question, not "
            f"{target!r:.60}."
        )
    return [words for words in map(answer_words, texts) if words] or [[]]


def _are_texts(value: Any) -> bool:
    is_listed = isinstance(value, list | tuple | np.ndarray)
    return is_listed and all(isinstance(text, str) for text in value)


def _word_f1(answer: Words, gold: Words) -> float:
    if not answer or not gold:
        return float(answer == gold)
    shared = (Counter(answer) & Counter(gold)).total()
    return 2 * shared / (len(answer) + len(gold))


def _best_of_accepted(name: str, credit: Callable[[Words, Words], float]) -> Metric:
    """The mean of each answer's credit against the accepted answer that suits it best."""

    def statistics(answer: str, target: Any) -> tuple[float, bool, int]:
        accepted = _accepted(target)
        words = answer_words(answer)
        return max(credit(words, gold) for gold in accepted), accepted == [[]], 1

    return Metric(
        name,
        statistics=statistics,
        score=lambda credits, unanswerable, questions: credits / questions,
        failed=lambda credits, unanswerable, questions: (0, unanswerable, questions),
        # A model that never answers is right about every question that has no answer.
        chance=lambda credits, unanswerable, questions: unanswerable / questions,
    )


F1 = _best_of_accepted("f1", _word_f1)
EXACT_MATCH = _best_of_accepted("exact_match", lambda answer, gold: answer == gold)


class QuestionAnswering(Task):
    """Takes a string for each question, and gates on SQuAD's F1 and exact match.

    A target is the list of accepted strings. If the question has no answer, that list is empty and
    the right answer is "". With targets of None, FP32's answers are the targets.
    """

    failure_cost = 1.0

    def __init__(self) -> None:
        refuse_metrics(self)
        self.metrics = (F1, EXACT_MATCH)

    def predictions(self, outputs: Any, batch: Batch) -> list[str]:
        if isinstance(outputs, tuple) and outputs and isinstance(outputs[0], list):
            outputs = outputs[0]  # the scores follow
        answers = [outputs] if isinstance(outputs, str) else outputs
        if not _are_texts(answers):
            raise UsageError(
                "QuestionAnswering needs a list of strings, one for each question, but the model "
                f"returns {outputs!r:.60}. Decode in hp.Case(call=...)."
            )
        return list(map(str, answers))

    def describe(self, fp32: str, low: str, target: Any) -> str:
        if target is fp32:  # there is no gold answer
            return describe_change(fp32, low, None)
        return describe_change(fp32, low, target if isinstance(target, str) else [*target, ""][0])

    def compare(
        self, fp32: MetricPredictions, low: MetricPredictions, batch: Batch
    ) -> Sequence[StatisticsPair | None]:
        pairs: list[Any] = list(super().compare(fp32, low, batch))
        has_targets = fp32.targets is not fp32.predicted
        for at, (before, after) in enumerate(zip(fp32.predicted, low.predicted, strict=True)):
            if pairs[at] is not None:
                changed = answer_words(before) != answer_words(after)
                stand_in = None if has_targets else before
                pairs[at] = replace(pairs[at], changed=changed, fp32_answer=stand_in)
        return pairs
