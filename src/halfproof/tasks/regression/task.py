"""Numbers for each example, scored by MAE and RMSE."""

from copy import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from halfproof.arrays import from_numpy
from halfproof.errors import UsageError
from halfproof.stats.regression import FAILURE
from halfproof.tasks.accumulator import Accumulator
from halfproof.tasks.base import Task, logits, refuse_metrics
from halfproof.tasks.batch import Batch
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.regression.accumulator import Columns, RegressionAccumulator, RegressionPair
from halfproof.tasks.slices import SliceNames, magnitude_slices
from halfproof.tensors import is_dense, map_tensors, tensors_in

_ROUNDING = 1e-12  # of a mean in float64, as a share of it


class Regression(Task):
    """Takes numbers of any shape, and targets of that shape. A target of NaN is missing.

    MAE and RMSE are scikit-learn's, and the limit is a share of FP32's. Each column is held to it
    too, since columns may differ in unit. `by_column=False` pools values that share one.
    """

    quotes_text = False
    failure_cost = FAILURE**2 / 2  # to RMSE, as a share of FP32's
    _fitted: Columns | None = None

    def __init__(self, *, by_column: bool = True) -> None:
        self.by_column = by_column

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        gold = _targets(batch)
        outputs = from_numpy(outputs)
        # `squeeze()` leaves a batch of one with no dimension, which would pass for a loss.
        numbers = outputs if isinstance(outputs, Tensor) else logits(outputs)
        if numbers.is_complex() or numbers.squeeze().shape != gold.squeeze().shape:
            raise UsageError(
                f"Regression needs real outputs of the targets' shape, {list(gold.shape)}, but the "
                f"model returns {numbers.dtype} {list(numbers.shape)}."
            )
        numbers = numbers.detach().to("cpu", torch.float64).reshape(gold.shape)
        return Predictions([numbers.masked_fill(gold.isnan(), 0)])

    def compare(
        self, fp32: Predictions, low: Predictions, batch: Batch
    ) -> list[RegressionPair | None]:
        values = torch.stack([_targets(batch), fp32.tensors[0], low.tensors[0]]).numpy()
        if not values.size:
            return [None] * batch.size
        pairs = (self._fitted or Columns.of(values, self.by_column)).pairs(values)
        missing = np.isnan(values[0]).reshape(len(pairs), -1).all(1)
        return [
            None if is_missing else pair for pair, is_missing in zip(pairs, missing, strict=True)
        ]

    def slices(self, batch: Batch) -> list[SliceNames]:
        """Also by how widely each example's values vary, since large series make up most of MAE.

        The predictions play no part, or a slice would collect the examples that FP32 was lucky on.
        """
        slices = super().slices(batch)
        targets = _targets(batch).reshape(batch.size, -1)
        if targets.shape[1] == 1:
            slices.append(magnitude_slices("target size", targets[:, 0].abs()))
        else:
            slices.append(magnitude_slices("target spread", _spreads(targets)))
        for inputs in tensors_in(batch.inputs):
            if (
                inputs.is_floating_point()
                and is_dense(inputs)
                and inputs.shape[:1] == (batch.size,)
            ):
                history = inputs.detach().cpu().reshape(batch.size, -1)
                slices.append(magnitude_slices("input spread", _spreads(history)))
                break
        return slices

    def new_accumulator(self) -> RegressionAccumulator:
        refuse_metrics(self)
        return RegressionAccumulator(self.by_column)

    def fitted_to(self, accumulator: Accumulator[Any]) -> Self:
        assert isinstance(accumulator, RegressionAccumulator)
        task = copy(self)
        task._fitted = accumulator.columns()
        return task


def _spreads(rows: Tensor) -> Tensor:
    """Each row's standard deviation, leaving out NaN. It is exactly 0 for a constant row."""
    rows = rows.double()
    spreads = (rows - rows.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
    return spreads.masked_fill(spreads <= _ROUNDING * rows.abs().nanmean(1), 0)


def _targets(batch: Batch) -> Tensor:
    if batch.targets is None:
        raise UsageError(
            "Regression needs targets, since its limit is a share of FP32's error. With none, "
            "hp.Outputs() judges how far the numbers moved."
        )
    try:
        plain = map_tensors(lambda part: part.detach().cpu().double().numpy(), batch.targets)
        targets = torch.from_numpy(np.array(plain, dtype=np.float64, ndmin=1, order="C"))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The targets must be a tensor of numbers: {error}") from error
    if targets.isinf().any():
        raise UsageError("A target is infinite. Use NaN for one that is missing.")
    return targets
