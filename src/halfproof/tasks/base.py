"""`Task`, which turns a model's outputs into scores, and helpers for reading those outputs.

For each batch, a check calls `run` on the FP32 side and on the low-precision side, and gives both
results to `compare`. That returns a pair for each example, which goes into the task's accumulator.
After the last batch, the accumulator gives the verdict.

To gate on a new metric, write a `Metric` (stats/metric.py) and list it in the `metrics` of a direct
subclass of `Task`. The built-in tasks each keep only what their own metrics need, so they refuse
any other. ARCHITECTURE.md says where theirs are.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from halfproof.arrays import from_numpy
from halfproof.errors import UsageError
from halfproof.stats.metric import Metric
from halfproof.tasks.accumulator import Accumulator, Pair
from halfproof.tasks.batch import Batch
from halfproof.tasks.examples import by_example, describe_change, peaks
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.runner import ModelCall, ModelRunner
from halfproof.tasks.slices import SliceNames, length_slices
from halfproof.tasks.statistics import (
    HarmScale,
    StatisticsAccumulator,
    compare_statistics,
    judge_metrics,
)
from halfproof.tensors import map_tensors, tensors_in

IGNORED = -100  # the target of one that is left out, as in PyTorch's cross_entropy
UNLABELLED = -1  # the target of a real example or token whose label is not known


@dataclass(frozen=True, eq=False)
class MetricPredictions(Predictions):
    """Each example's prediction and target, and each metric's statistics for them."""

    predicted: list[Any]
    targets: list[Any]
    statistics: list[Tensor]  # for each metric, `[examples, statistics]`


class Task:
    """Subclass this to judge by your own `metrics`, each of which is held to the limit.

    Override `predictions` if the model does not return one for each example, and `describe` to
    word a changed example. An example whose target is None is left out. Data whose targets are
    None is scored against FP32's own predictions.

    A task that keeps something else of each example overrides `read` and `compare`, and
    `new_accumulator` if it has its own rule for the verdict. One that needs more than a single
    call of the model overrides `run`.
    """

    metrics: Sequence[Metric] = ()
    unit = "examples"  # what its speed is counted in
    quotes_text = True  # whether `describe` may quote the data, which a passing row leaves out
    takes_max_drop = True  # False for a task that has a limit of its own
    fails_on_one_example = False  # True if the worst example decides, and not a mean
    caveats: Sequence[str] = ()  # uses of the model that it does not judge, for rows and ship.py
    # What one wholly failed example adds to the sum of the examples' scores, if that is known
    # before any has run. It says how many examples a limit takes.
    failure_cost: float | None = None
    _harm_scales: Sequence[HarmScale] | None = None  # set by `fitted_to`

    def predictions(self, outputs: Any, batch: Batch) -> Any:
        """A list or a tensor, with an item for each example. `outputs` has no 16-bit floats."""
        if isinstance(outputs, list) and len(outputs) == batch.size:
            return outputs
        has_scores = hasattr(outputs, "logits") or list(tensors_in(outputs))
        return logits(outputs) if has_scores else outputs

    def describe(self, fp32: Any, low: Any, target: Any) -> str:
        """One changed example, for the list of the worst."""
        return describe_change(fp32, low, target)

    # The steps of an accuracy check, in order. A task that overrides `read` and `compare`, as most
    # built-in ones do, does not use `metrics`, `predictions` or `describe` unless it says so.

    def run(self, model: ModelRunner, batch: Batch) -> Predictions:
        """Runs one side's model on a batch."""
        return self.read(model.outputs(batch), batch)

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        """Keeps the part of one side's outputs that is scored."""
        outputs = map_tensors(_widened, from_numpy(outputs))
        # Kept only so that a NaN in the outputs is seen, even if `predictions` hides it.
        largest = peaks(from_numpy(getattr(outputs, "logits", outputs)), batch.size)
        predicted = by_example(self.predictions(outputs, batch), batch.size, "predictions")
        targets = predicted
        if batch.targets is not None:
            targets = by_example(batch.targets, batch.size, "targets")
        statistics = [_statistics(metric, predicted, targets) for metric in self.metrics]
        return MetricPredictions([largest, *statistics], predicted, targets, statistics)

    def compare(self, fp32: Any, low: Any, batch: Batch) -> Sequence[Pair | None]:
        """Pairs what `run` gave on the two sides. An example that has no target gets None."""
        scored = [at for at, target in enumerate(fp32.targets) if target is not None]
        if not scored:
            return [None] * batch.size
        describers = [
            partial(self.describe, fp32.predicted[at], low.predicted[at], fp32.targets[at])
            for at in scored
        ]
        pairs = compare_statistics(
            self.metrics,
            [table[scored].numpy() for table in fp32.statistics],
            [table[scored].numpy() for table in low.statistics],
            describers,
            self._harm_scales,
        )
        by_position = dict(zip(scored, pairs, strict=True))
        return [by_position.get(at) for at in range(batch.size)]

    def new_accumulator(self) -> Accumulator[Any]:
        """What collects the pairs of one pass over the data, and gives the verdict."""
        metrics = self.metrics if isinstance(self.metrics, list | tuple) else ()
        names = {metric.name for metric in metrics if isinstance(metric, Metric)}
        if not names or len(names) < len(metrics):
            raise UsageError(
                f"{type(self).__name__}.metrics must list one hp.Metric or more, with different "
                "names."
            )
        return StatisticsAccumulator(partial(judge_metrics, metrics))

    def slices(self, batch: Batch) -> list[SliceNames]:
        """The ways in which the data is sliced without being asked."""
        targets = batch.targets
        marks_padding = isinstance(targets, Tensor) and bool((targets == IGNORED).any())
        return [length_slices(batch, targets != IGNORED if marks_padding else None)]

    # For data that has no targets.

    @property
    def mixes_unlabelled(self) -> bool:
        """Whether it can judge data of which only a part has targets."""
        return False

    def has_targets(self, batch: Batch) -> bool | None:
        """Whether the batch has targets, or None if all its examples are left out."""
        return batch.targets is not None

    def labelled(self, batch: Batch, fp32: Predictions) -> Batch:
        """The batch with the targets that later runs are scored on: FP32's answers, if need be."""
        if batch.targets is None and isinstance(fp32, MetricPredictions):
            return replace(batch, targets=fp32.predicted)
        return batch

    # For diagnosis, the audit and the speed check.

    def fitted_to(self, accumulator: Accumulator[Any]) -> Self:
        """A copy of the task that has learnt the scale of the data, such as FP32's mean error.

        Diagnosis runs only a few examples, and must weigh their harm as the whole check did.
        """
        if not self.metrics or not isinstance(accumulator, StatisticsAccumulator):
            return self
        scales = []
        if accumulator.examples:
            for metric in self.metrics:
                fp32, _ = np.hsplit(accumulator.samples[metric.name].rows(), 2)
                scales.append(HarmScale.of(metric, fp32))
        task = copy(self)
        vars(task)["_harm_scales"] = scales  # a user's task may be a frozen dataclass
        return task

    def other_batches(self) -> Iterable[Batch]:
        """Batches that `run` gives the model besides the case's data, such as documents.

        The data's fingerprint covers all of them, and the audit runs a sample of the first.
        """
        return ()

    def fp32_batches(self) -> Iterable[Batch]:
        """Further batches that `run` gives FP32 alone. Only the data's fingerprint covers them."""
        return ()

    def watched_call(self, call: ModelCall | None) -> ModelCall | None:
        """The call that is audited and profiled, given the case's."""
        return call

    def timed_call(self, call: ModelCall | None) -> ModelCall | None:
        """The call that a speed check times, given the case's."""
        return call

    def with_half_the_work(self) -> Self | None:
        """A copy whose timed call does half as much for each example, if there can be one."""
        return None

    def units_in(self, batch: Batch) -> int:
        """How many of `unit` the timed call produces from this batch."""
        return batch.size


def refuse_metrics(task: Task) -> None:
    """For a task that never reads `metrics`, where a subclass's would pass without being judged."""
    if task.metrics:
        raise UsageError(
            f"{type(task).__name__} sets metrics, but the task that it extends has its own. For "
            "yours, subclass hp.Task."
        )


def _statistics(metric: Metric, predicted: list[Any], targets: list[Any]) -> Tensor:
    """`[examples, statistics]`, with zeros for an example that has no target."""
    scored = [at for at, target in enumerate(targets) if target is not None]
    rows = [metric.measure(predicted[at], targets[at]) for at in scored]
    widths = {len(row) for row in rows}
    if len(widths) > 1:
        raise UsageError(f"{metric.name}: statistics must always return as many numbers.")
    table = torch.zeros(len(targets), max(widths, default=1), dtype=torch.float64)
    table[scored] = torch.tensor(rows, dtype=torch.float64).view_as(table[scored])
    return table


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def logits(outputs: Any) -> Tensor:
    """The outputs themselves, their `logits`, or their first tensor that is not a scalar loss."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        if outputs["logits"] is None:
            raise UsageError("The model's outputs have nothing for 'logits'.")
        return from_numpy(outputs["logits"])
    if isinstance(getattr(outputs, "logits", None), Tensor | np.ndarray):
        return from_numpy(outputs.logits)
    found = [tensor for tensor in tensors_in(from_numpy(outputs)) if tensor.dim()]
    if isinstance(outputs, Mapping) and len(found) > 1:
        raise UsageError(
            f"The model returns {', '.join(map(str, outputs))}. Name the scores 'logits', or "
            "return them alone."
        )
    if not found:
        raise UsageError(f"The model returns a {type(outputs).__name__} with no tensor of scores.")
    return found[0]


def target_tensor(batch: Batch) -> Tensor:
    try:
        return torch.as_tensor(batch.targets).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"The targets must be a tensor of label ids: {error}") from error


def target_ids(batch: Batch, shape: Sequence[int], classes: int | None) -> Tensor:
    """The targets as a CPU tensor, checked against the shape and classes of the outputs."""
    targets = target_tensor(batch)
    if targets.shape == (*shape, 1):
        targets = targets[..., 0]
    if targets.shape != tuple(shape):
        raise UsageError(
            f"The targets have shape {list(targets.shape)}, but the model's outputs call for "
            f"label ids of shape {list(shape)}."
        )
    ids = targets.long()
    wrong = (ids != targets) | ((ids < 0) & (ids != IGNORED))
    if classes is not None:
        wrong |= ids >= classes
    if wrong.any():
        span = "from 0" if classes is None else f"from 0 to {classes - 1}"
        raise UsageError(
            f"The target {targets[wrong][0].item()} is not a label id {span}, nor {IGNORED}, which "
            f"leaves it out. Only a classifier may mix labels with {UNLABELLED}, for no label."
        )
    return ids


def ids_as_floats(ids: Tensor) -> Tensor:
    """A decoder marks non-finite scores with -1. Turn that back into NaN, so that it is seen."""
    return ids.double().masked_fill(ids == -1, torch.nan)
