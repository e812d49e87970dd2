"""Keeps the errors of predicted numbers by column, and judges them.

MAE and RMSE themselves are in stats/regression.py.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from halfproof.record.limits import Limit, as_share
from halfproof.record.rows import Score
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.metric import Floats, Metric
from halfproof.stats.paired import Interval
from halfproof.stats.regression import FAILURE, MAE, POWERS, RMSE, Residuals
from halfproof.stats.related import Origin, Sample, widened_by_repeats
from halfproof.stats.slices import SliceMetric
from halfproof.tasks.accumulator import Accumulator, Judgement
from halfproof.tasks.judging import judge_metric, most_serious, nothing_to_lose

Dimension = tuple[int, int]  # a dimension, counted from the end, and its length
_POOLED: Dimension = (0, 1)  # stands for all the values together, as a single column
_BLOCK = 1 << 14  # values that are summed at a time
# Examples are ranked against each column's MAE, which moves as they arrive. So more of the worst
# are kept than will be listed.
_KEPT = 20
_POOL_THEM = "If the columns share a unit, hp.Regression(by_column=False) pools them."


@dataclass(frozen=True, slots=True)
class RegressionPair:
    """One example. `values` stacks its targets, FP32's numbers and the low precision's."""

    values: Floats
    changed: bool
    harm: float  # how much its error rose, over FP32's MAE, in its worst column
    column: tuple[int, int]  # that column's dimension, and its place there

    @property
    def damage(self) -> float:
        return self.harm / FAILURE

    def describe(self) -> str:
        gold, fp32, low = self.values
        rises = np.where(np.isnan(gold), -np.inf, abs(low - gold) - abs(fp32 - gold))
        dim, at = self.column
        if dim:
            rises = np.where(np.indices(gold.shape)[dim] == at, rises, -np.inf)
        place = np.unravel_index(rises.argmax(), gold.shape)
        where = f"at {list(map(int, place))}, " if gold.size > 1 else ""
        return f"{where}{fp32[place]:.7g} became {low[place]:.7g} (gold: {gold[place]:.7g})"


def _by_column(values: Floats, dim: int) -> Floats:
    """`[3, examples, ...]` as `[3, examples, values, columns]`."""
    moved = np.moveaxis(values, dim, -1) if dim else values[..., None]
    return moved.reshape(*values.shape[:2], -1, moved.shape[-1])


@dataclass(frozen=True)
class Columns:
    """The errors, split into columns along each dimension, since any of them may mix units.

    A dimension whose length differs between examples, as time may, is dropped when they are added.
    """

    along: dict[Dimension, Residuals]

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, values: Floats, by_column: bool, positions: Sequence[int] = ()) -> Self:
        dims = range(-1, 1 - values.ndim, -1) if by_column else ()
        axes = [(dim, values.shape[dim]) for dim in dims if values.shape[dim] > 1]
        along = {}
        for axis in [*axes, _POOLED]:
            gold, fp32, low = _by_column(values, axis[0])
            along[axis] = Residuals.of(gold, fp32, low, positions)
        return cls(along)

    @np.errstate(all="ignore")
    def __add__(self, other: Self) -> Self:
        shared = [axis for axis in self.along if axis in other.along]
        return type(self)({axis: self.along[axis] + other.along[axis] for axis in shared})

    @property
    def judged(self) -> dict[Dimension, Residuals]:
        """The errors by column, or the pooled ones if there are no columns."""
        return {axis: each for axis, each in self.along.items() if axis != _POOLED} or self.along

    @np.errstate(all="ignore")
    def pairs(self, values: Floats) -> list[RegressionPair]:
        """Pairs each example of `[3, examples, ...]`, which stacks targets, FP32 and low."""
        harms = []
        moves = []
        columns: list[tuple[int, int]] = []
        for (dim, length), residuals in self.judged.items():
            gold, fp32, low = _by_column(values, dim)
            known = ~np.isnan(gold)
            rises = np.where(known, abs(low - gold) - abs(fp32 - gold), 0).sum(1)
            scale = residuals.score(MAE) * known.sum(1)
            harm = np.nan_to_num(np.where(rises == 0, 0, rises / scale), nan=np.inf, posinf=np.inf)
            harms.append(np.where(known.any(1), harm, -np.inf))
            moves.append(abs(harm).max(1))
            columns += [(dim, at) for at in range(length)]
        table = np.hstack(harms)
        changed = np.max(moves, 0) > 0.01  # numbers always move a little
        rows = zip(changed.tolist(), table.max(1).tolist(), table.argmax(1).tolist(), strict=True)
        return [
            RegressionPair(values[:, row], moved, harm, columns[worst])
            for row, (moved, harm, worst) in enumerate(rows)
        ]


class RegressionAccumulator(Accumulator[RegressionPair]):
    """Sums for each column, the worst few examples, and each example's MAE for its slices."""

    def __init__(self, by_column: bool = True) -> None:
        self._by_column = by_column
        self._columns: Columns | None = None
        self._distinct: Columns | None = None  # the same sums, without repeated inputs
        self._ranked_at = 0  # how many examples there were when the worst were last ranked
        self._changed = 0
        self._errors = Sample()
        self._waiting: list[tuple[Origin, RegressionPair]] = []  # to be summed as one block
        self._worst: list[tuple[int, RegressionPair]] = []

    def _add(self, pair: RegressionPair, origin: Origin) -> None:
        if self._waiting and (
            self._waiting[0][1].values.shape != pair.values.shape
            or len(self._waiting) * pair.values.size > _BLOCK
        ):
            self._flush()
        self._waiting.append((origin, pair))
        self._changed += pair.changed

    def _merge(self, other: Self) -> None:
        self._changed += other._changed
        self._columns = _joined(self.columns(), other.columns())
        self._distinct = _joined(self._distinct, other._distinct)
        self._worst += other._worst
        self._errors.merge(other._errors)

    def columns(self) -> Columns | None:
        """The sums over every example so far."""
        self._flush()
        return self._columns

    def _flush(self) -> None:
        """Adds the waiting examples to the sums, and keeps the worst of them."""
        if not self._waiting:
            return
        origins, pairs = zip(*self._waiting, strict=True)
        values = np.stack([pair.values for pair in pairs], 1)
        self._waiting = []
        columns = self._add_to_sums(values, origins)
        for statistics, origin in zip(_mae_statistics(values).tolist(), origins, strict=True):
            self._errors.add(statistics, origin)
        positions = (origin.position for origin in origins)
        found = _worst_of(zip(positions, columns.pairs(values), strict=True))
        # A view would keep the whole block in memory.
        copies = [(at, replace(pair, values=pair.values.copy())) for at, pair in found]
        self._worst = _worst_of(self._worst + copies)
        if self.examples >= 2 * self._ranked_at:
            self._rerank()

    def _add_to_sums(self, values: Floats, origins: Sequence[Origin]) -> Columns:
        more = Columns.of(values, self._by_column, [origin.position for origin in origins])
        self._columns = self._columns + more if self._columns else more
        firsts = [row for row, origin in enumerate(origins) if not origin.is_repeat]
        if 0 < len(firsts) < len(origins):
            positions = [origins[row].position for row in firsts]
            more = Columns.of(values[:, firsts], self._by_column, positions)
        if firsts:
            self._distinct = _joined(self._distinct, more)
        return self._columns

    def _rerank(self) -> None:
        """Ranks the worst examples again, by the columns' latest MAE."""
        columns = self._columns
        if columns:
            worst = ((at, columns.pairs(pair.values[:, None])[0]) for at, pair in self._worst)
            self._worst = _worst_of(worst)
            self._ranked_at = self.examples

    def ranked(self, most: int) -> tuple[int, list[tuple[float, int, str]]]:
        self._flush()
        self._rerank()
        worst = [(pair.harm, at, pair.describe()) for at, pair in self._worst[:most]]
        return self._changed, worst

    @np.errstate(all="ignore")  # non-finite scores have a cause of their own
    def judge(self, limit: Limit) -> Judgement:
        columns = self.columns()
        assert columns
        bounds = _Bounds(columns, self._distinct)
        last = next((axis for axis in columns.along if axis[0] == -1), _POOLED)
        whole = columns.along[last]
        mae, on_mae = _judge_mean(MAE, bounds, last, limit)
        rmse, on_rmse = _judge_mean(RMSE, bounds, last, limit)
        scores = {MAE.name: mae, RMSE.name: rmse}
        # If MAE is inconclusive, RMSE is reported first, since it needs the more examples.
        order = [on_rmse, on_mae] if on_mae.cause == Cause.TOO_FEW_EXAMPLES else [on_mae, on_rmse]
        outcomes = [*_at_chance(columns, limit), *order]
        examples = int(columns.along[_POOLED].counts[0, 0])
        outcome = most_serious(outcomes, examples)
        # Columns with a large unit dominate the mean, so the worst single column is judged too.
        worst_column = max(_columns_over(bounds, limit), key=_severity, default=None)
        if worst_column:
            name, score, own = worst_column
            if most_serious([outcome, own], examples) is not outcome:
                scores[name] = score
                outcome = replace(own, reason=f"{own.reason}\n{_POOL_THEM}")
        if outcome.cause == Cause.TOO_FEW_EXAMPLES and 2 * whole.values.min() < whole.values.max():
            sparse = f"Column {whole.values.argmin()} has only {whole.values.min():,.0f} targets."
            outcome = replace(outcome, reason=f"{outcome.reason}\n{sparse}")
        return Judgement(outcome, scores, slice_metrics=[SliceMetric.of(MAE, self._errors)])


@np.errstate(all="ignore")
def _mae_statistics(values: Floats) -> Floats:
    """From `[3, examples, ...]`, each example's summed error and count on each side."""
    gold, fp32, low = values.reshape(*values.shape[:2], -1)
    known = ~np.isnan(gold)
    before, after = (np.where(known, abs(side - gold), 0).sum(1) for side in (fp32, low))
    return np.stack([before, known.sum(1), after, known.sum(1)], 1)


@dataclass(frozen=True)
class _Bounds:
    """Gives intervals that hold both for all the examples and for the distinct inputs."""

    columns: Columns
    distinct: Columns | None

    def interval(
        self, metric: Metric, axis: Dimension, columns: list[int], comparisons: int = 1
    ) -> Interval:
        """Bounds on those columns' mean rise. Averaging their bounds lets them break together."""
        every = self.columns.along[axis]
        interval = _mean([every.interval(metric, at, comparisons) for at in columns])
        if self.distinct is None:
            return interval
        distinct = self.distinct.along[axis]
        columns = [at for at in columns if distinct.values[at]]
        if all(distinct.values[at] == every.values[at] for at in columns):
            return interval
        once = _mean([distinct.interval(metric, at, comparisons) for at in columns])
        # The limit is a share of the error over all the data, so the rise is put in that.
        whole, part = (float(each.score(metric)[columns].sum()) for each in (every, distinct))
        return widened_by_repeats(interval, once.scaled(whole / part if part else 1.0))


def _mean(intervals: Sequence[Interval]) -> Interval:
    parts = [(each.drop, each.lower, each.upper, each.spread, each.unseen) for each in intervals]
    rise, lower, upper, spread, unseen = np.mean(parts, 0).tolist()
    examples = max(each.examples for each in intervals)
    in_runs = 2 * sum(each.in_runs for each in intervals) >= len(intervals)
    return Interval(rise, lower, upper, examples, spread, unseen, in_runs)


def _joined(one: Columns | None, other: Columns | None) -> Columns | None:
    if one is None or other is None:
        return one or other
    return one + other


def _worst_of(pairs: Iterable[tuple[int, RegressionPair]]) -> list[tuple[int, RegressionPair]]:
    changed = (each for each in pairs if each[1].changed)
    return heapq.nlargest(_KEPT, changed, key=lambda each: (each[1].harm, -each[0]))


def _judge_mean(
    metric: Metric, bounds: _Bounds, axis: Dimension, limit: Limit
) -> tuple[Score, Outcome]:
    """Judges the metric's mean over the columns, which is what scikit-learn reports."""
    residuals = bounds.columns.along[axis]
    known = np.flatnonzero(residuals.values).tolist()
    interval = bounds.interval(metric, axis, known)
    fp32 = float(residuals.score(metric)[known].mean())
    return judge_metric(metric, fp32, fp32 + interval.drop, interval, limit)


def _severity(column: tuple[str, Score, Outcome]) -> tuple[bool, float]:
    _, score, outcome = column
    return outcome.cause == Cause.ACCURACY, score.value / score.fp32 if score.fp32 else np.inf


def _columns_over(bounds: _Bounds, limit: Limit) -> Iterator[tuple[str, Score, Outcome]]:
    """The columns that are not shown to be within the limit."""
    axes = {axis: each for axis, each in bounds.columns.along.items() if axis != _POOLED}
    comparisons = sum(len(each.values) for each in axes.values())
    for axis, residuals in axes.items():
        dim, _ = axis
        for metric in POWERS:
            scores = residuals.score(metric).tolist()
            for at in np.flatnonzero(residuals.values).tolist():
                interval = bounds.interval(metric, axis, [at], comparisons)
                fp32 = scores[at]
                if interval.upper <= as_share(limit) * fp32:
                    continue
                name = f"{metric.name} of column {at}"
                if dim != -1:
                    name += f" in dimension {dim}"
                low = fp32 + interval.drop
                if fp32:
                    score, outcome = judge_metric(
                        replace(metric, name=name), fp32, low, interval, limit
                    )
                else:
                    score = Score(0.0, low, -low, limit=0.0, higher_is_better=False)
                    outcome = Outcome(Cause.ACCURACY, f"{name} rose from 0 to {low:.6g}.")
                yield name, score, outcome


def _at_chance(columns: Columns, limit: Limit) -> Iterator[Outcome]:
    """An outcome wherever answering each column's mean would be within the limit."""
    for residuals in columns.judged.values():
        fp32 = residuals.score(RMSE)
        chance = residuals.deviation
        if (chance <= fp32 * (1 + as_share(limit))).all():
            known = residuals.values > 0
            yield nothing_to_lose(RMSE, fp32[known].mean(), chance[known].mean())
