"""What `Ranking` and `Retrieval` share: each query's top k, and the verdict on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from halfproof.errors import UsageError
from halfproof.record.limits import Limit
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.top_k import NDCG, OVERLAP, Relevances, TopK
from halfproof.tasks.accumulator import Judgement
from halfproof.tasks.base import Task, refuse_metrics
from halfproof.tasks.batch import Batch
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.statistics import Samples, StatisticsAccumulator, StatisticsPair, judge_metrics

_NOTHING_TO_LOSE = {
    NDCG.name: "no query has a relevant document, so there is no accuracy to lose.\nCheck the "
    "targets. With targets of None, the lists are judged against FP32's.",
    OVERLAP.name: "for each query FP32 scores every document alike, so there is no order to lose."
    "\nCheck the weights, and that the documents differ.",
}
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class RankedLists(Predictions):
    """Each query's top k, and its relevant documents if the data has targets."""

    lists: Sequence[TopK]
    relevances: Sequence[Relevances] | None
    # What failures call each query's documents, where the queries do not share them.
    names: Sequence[Sequence[str]] | None = None


def _judge_queries(samples: Samples, limit: Limit) -> Judgement:
    """Judges nDCG if the queries had targets, and otherwise overlap with FP32."""
    metric = NDCG if NDCG.name in samples else OVERLAP
    judgement = judge_metrics([metric], samples, limit)
    queries_that_count = samples[metric.name].rows()[:, 1].sum()
    if queries_that_count:
        return judgement
    return replace(judgement, outcome=Outcome(Cause.AT_CHANCE, _NOTHING_TO_LOSE[metric.name]))


class RankedTask(Task):
    """A task whose subclasses read a batch of queries into `RankedLists`."""

    def __init__(self, k: int) -> None:
        if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
            raise UsageError(f"k must be a whole number, 1 or more, not {k!r}.")
        self.k: int = int(k)

    def name_of(self, document: int) -> str:
        return f"document {document}"

    def compare(self, fp32: RankedLists, low: RankedLists, batch: Batch) -> list[StatisticsPair]:
        metric = OVERLAP if fp32.relevances is None else NDCG
        targets = fp32.relevances or fp32.lists
        pairs = []
        for query, target in enumerate(targets):
            fp32_list, low_list = fp32.lists[query], low.lists[query]
            name_of = fp32.names[query].__getitem__ if fp32.names else self.name_of
            before, after = metric.measure(fp32_list, target), metric.measure(low_list, target)
            drop = before[0] - after[0]
            changed = abs(drop) > _ROUNDING
            change = f"{metric.name} went from {before[0]:.2f} to {after[0]:.2f}"
            pair = StatisticsPair(
                statistics={metric.name: before + after},
                changed=changed,
                harm=drop,
                damage=drop if changed else 0.0,
                describe=partial(
                    self._describe, change, drop, fp32_list, low_list, target, name_of
                ),
            )
            pairs.append(pair)
        return pairs

    def new_accumulator(self) -> StatisticsAccumulator:
        refuse_metrics(self)
        return StatisticsAccumulator(_judge_queries)

    def _describe(
        self,
        change: str,
        drop: float,
        fp32: TopK,
        low: TopK,
        target: Any,
        name_of: Callable[[int], str],
    ) -> str:
        """The `change` in a query's score, and the document whose move counted the most."""
        gains = dict.fromkeys(fp32.ids.tolist(), 1) if target is fp32 else target
        old, new = _places(fp32), _places(low)
        if target is fp32 and len(fp32.ids) < fp32.listed:  # a move within the top k costs nothing
            gains = {each: 1 for each in gains if each not in new or new[each][-1] > self.k}

        def loss(document: int) -> float:
            fall = self._discount(old.get(document)) - self._discount(new.get(document))
            return gains.get(document, 1) * fall

        documents = gains or old
        moved = max(documents, key=loss) if drop > 0 else min(documents, key=loss)
        return (
            f"{change}: {name_of(moved)} was {self._worded(old.get(moved))}, and is "
            f"{self._worded(new.get(moved))}"
        )

    def _discount(self, places: range | None) -> float:
        if not places:
            return 0.0
        return sum(1 / math.log2(at + 1) for at in places[: self.k] if at <= self.k) / len(places)

    def _worded(self, places: range | None) -> str:
        if not places or places[0] > self.k:
            return f"outside the top {self.k}"
        return f"at {places[0]}" if len(places) == 1 else f"tied at {places[0]} to {places[-1]}"


def _places(top_k: TopK) -> dict[int, range]:
    """The places, from 1, that each document shares with those it ties with."""
    columns = (column.tolist() for column in (top_k.ids, *top_k.places()))
    return {each: range(first + 1, last + 1) for each, first, last in zip(*columns, strict=True)}


def document_index(value: Any, documents: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not 0 <= int(value) < documents
    ):
        raise UsageError(
            f"The target {value!r:.40} is not the index of a document, from 0 to {documents - 1:,}."
        )
    return int(value)


def relevant(documents: Sequence[int], grades: Any) -> Relevances:
    """The documents whose grade is above 0, with their grades."""
    try:
        grades = np.asarray(grades, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Relevances must be numbers: {error}") from error
    wrong = grades[~np.isfinite(grades) | (grades < 0)]
    if len(wrong):
        raise UsageError(f"A relevance must be 0 or more, not {wrong[0]:g}.")
    return {documents[at]: float(grades[at]) for at in np.flatnonzero(grades).tolist()}
