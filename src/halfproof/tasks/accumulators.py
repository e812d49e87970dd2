"""What is kept of each example once both precisions have run it. No torch.

A *pair* is one example at both precisions. Its `harm` is positive when low precision did worse.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfproof.stats.paired import Counts
from halfproof.tasks.errors import ErrorAccumulator, ErrorPair

Labelling = Mapping[Any, str]  # place -> label
Confusion = Counter[tuple[str | None, str | None]]  # (gold, predicted) -> places
Scores = dict[str, float]

CHUNK_METRICS = ("f1", "precision", "recall")
_MOST_PLACES_SEEN = 1000


@dataclass(frozen=True, slots=True)
class MatchPair:
    gold: Labelling
    fp32: Labelling
    low: Labelling
    places: int | None = 1  # how many places a label could have gone, if the task knows

    @property
    def changed(self) -> bool:
        return self.fp32 != self.low

    @property
    def harm(self) -> float:
        gold = self.gold.items()
        return len(gold ^ self.low.items()) - len(gold ^ self.fp32.items())

    def describe(self) -> str:
        places = [p for p in {**self.fp32, **self.low} if self.fp32.get(p) != self.low.get(p)]
        changes = [
            f"{'' if place is None else f'at {place}, '}{self.fp32.get(place, 'nothing')} became "
            f"{self.low.get(place, 'nothing')} (gold: {self.gold.get(place, 'nothing')})"
            for place in places[:2]
        ]
        return "; ".join(changes + [f"{len(places) - 2} more"] * (len(places) > 2))


class MatchAccumulator:
    """How many examples had each pair of counts, so memory does not grow with the data."""

    def __init__(
        self,
        gated: tuple[str, ...] = CHUNK_METRICS,
        shown: Collection[str] = (),
        max_class_drop: float = 0.05,
    ) -> None:
        self.gated, self.shown, self.max_class_drop = gated, shown, max_class_drop
        self.counts: Counter[tuple[Counts, Counts]] = Counter()
        self.class_counts: dict[str, Counter[tuple[Counts, Counts]]] = defaultdict(Counter)
        self._confusions: tuple[Confusion, Confusion] = Counter(), Counter()
        self._places = self.examples = 0
        self._places_seen: dict[str, set[Any]] = defaultdict(set)  # where the task does not say

    def add(self, pair: MatchPair) -> None:
        gold = pair.gold
        hits = []
        for predicted, confusion in zip((pair.fp32, pair.low), self._confusions, strict=True):
            confusion.update((gold.get(at), predicted.get(at)) for at in {**gold, **predicted})
            hits.append([label for _, label in gold.items() & predicted.items()])
        fp32, low = hits
        self.counts[
            (len(fp32), len(pair.fp32), len(gold)), (len(low), len(pair.low), len(gold))
        ] += 1
        for label, total in Counter(gold.values()).items():
            # Only recall is gated by class, and it needs no count of predictions.
            self.class_counts[label][
                (fp32.count(label), 0, total), (low.count(label), 0, total)
            ] += 1
        self.examples += 1
        self._places += pair.places or 0
        if pair.places is None:
            for place, label in (*gold.items(), *pair.fp32.items()):
                if len(self._places_seen[label]) < _MOST_PLACES_SEEN:
                    self._places_seen[label].add(place)

    def merge(self, other: "MatchAccumulator") -> None:
        self.counts.update(other.counts)
        for label, counts in other.class_counts.items():
            self.class_counts[label].update(counts)
        for ours, theirs in zip(self._confusions, other._confusions, strict=True):
            ours.update(theirs)
        self._places += other._places
        self.examples += other.examples
        for label, places in other._places_seen.items():
            self._places_seen[label] |= places

    def totals(self) -> tuple[Counts, Counts]:
        """Summed counts for FP32 and for the low precision."""
        summed = np.zeros((2, 3), dtype=np.int64)
        for pair, examples in self.counts.items():
            summed += np.array(pair) * examples
        fp32, low = summed.tolist()
        return (fp32[0], fp32[1], fp32[2]), (low[0], low[1], low[2])

    def scores(self) -> tuple[Scores, Scores]:
        """Scores for FP32 and for the low precision, from scikit-learn."""
        fp32, low = (self._overall(confusion) for confusion in self._confusions)
        return fp32, low

    def class_scores(self) -> dict[str, tuple[int, Scores, Scores]]:
        """Each class's gold count, and its scores for FP32 and for the low precision."""
        labels = _labels(self._confusions[0] + self._confusions[1])
        if not labels:
            return {}
        fp32, low = (_sklearn_scores(confusion, labels, None) for confusion in self._confusions)
        return {
            label: (int(fp32[3][at]), _named([s[at] for s in fp32]), _named([s[at] for s in low]))
            for at, label in enumerate(labels)
        }

    def only_class(self) -> str | None:
        """The gold label, if every place has the same one."""
        label, *others = self.class_counts or [None]
        filled = label is not None and self.totals()[0][2] >= self._places_for(label)
        return label if filled and not others else None

    def no_better_than_chance(self) -> bool:
        """Whether FP32's own predictions, put in random places, would do about as well."""
        gold: Counter[str | None] = Counter()
        predicted: Counter[str | None] = Counter()
        for (gold_label, predicted_label), places in self._confusions[0].items():
            gold[gold_label] += places
            predicted[predicted_label] += places
        lucky = variance = 0.0
        for label in sorted(self.class_counts):
            places = self._places_for(label)
            wanted, found = gold[label] / places, predicted[label] / places
            lucky += places * wanted * found
            # Twice the sum of the labels' own variances bounds that of their total.
            variance += 2 * places * wanted * (1 - wanted) * found * (1 - found)
        correct, found, wanted = self.totals()[0]
        skill, most = correct - lucky, (found + wanted) / 2 - lucky  # Cohen's kappa is their ratio
        return skill <= max(0.02 * most, min(3 * math.sqrt(max(variance, 0)), 0.5 * most)) + 1e-9

    def _places_for(self, label: str) -> int:
        return self._places or self.examples * len(self._places_seen[label])

    def _overall(self, confusion: Confusion) -> Scores:
        labels = _labels(confusion)
        micro = _named(_sklearn_scores(confusion, labels, "micro") if labels else [0.0] * 3)
        if "accuracy" not in self.gated:
            return micro
        # With one label an example, all three micro averages are just the accuracy.
        return {"accuracy": micro["recall"], **_named(_sklearn_scores(confusion, labels, "macro"))}


def _labels(confusion: Confusion) -> list[str]:
    return sorted({label for pair in confusion for label in pair if label is not None})


def _sklearn_scores(
    confusion: Confusion, labels: list[str], average: str | None
) -> list[np.ndarray]:
    from sklearn.metrics import precision_recall_fscore_support  # a second to import

    index: dict[str | None, int] = {None: -1, **{label: at for at, label in enumerate(labels)}}
    cells = [(index[gold], index[found], places) for (gold, found), places in confusion.items()]
    gold, predicted, weights = zip(*cells, (-1, -1, 1), strict=True)  # never empty
    return list(
        precision_recall_fscore_support(
            gold,
            predicted,
            labels=range(len(labels)),
            average=average,
            sample_weight=weights,
            zero_division=0,
        )
    )


def _named(values: list[np.ndarray] | list[float]) -> Scores:
    return dict(zip(("precision", "recall", "f1"), map(float, values[:3]), strict=True))


@dataclass(frozen=True, slots=True)
class LossPair:
    """Negative log-likelihoods, summed over the example's tokens."""

    fp32: float
    low: float
    guessing: float
    tokens: int

    @property
    def changed(self) -> bool:
        """Every loss moves a little. This is a move of over 1% in the example's perplexity."""
        return not abs(self.harm) <= 0.01

    @property
    def harm(self) -> float:
        return (self.low - self.fp32) / self.tokens

    def describe(self) -> str:
        return f"loss per token {self.fp32 / self.tokens:.4f} became {self.low / self.tokens:.4f}"


class LossAccumulator:
    def __init__(self) -> None:
        self.fp32, self.low, self.tokens = array("d"), array("d"), array("d")
        self._guessing = 0.0

    def add(self, pair: LossPair) -> None:
        self.fp32.append(pair.fp32)
        self.low.append(pair.low)
        self.tokens.append(pair.tokens)
        self._guessing += pair.guessing

    def merge(self, other: "LossAccumulator") -> None:
        self.fp32 += other.fp32
        self.low += other.low
        self.tokens += other.tokens
        self._guessing += other._guessing

    def no_better_than_chance(self) -> bool:
        return sum(self.fp32) >= 0.98 * self._guessing


Pair = MatchPair | LossPair | ErrorPair
Accumulator = MatchAccumulator | LossAccumulator | ErrorAccumulator
