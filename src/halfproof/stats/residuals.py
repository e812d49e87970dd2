"""The metrics of a predicted number."""

import numpy as np

from halfproof.stats.metric import Metric

# A number can be off by any amount, which no sample bounds. An example counts as wholly failed
# when its error has grown by this many times FP32's mean error, or its square by the square.
_FAILURE = 3

MAE = Metric(
    "mae",
    statistics=lambda predicted, gold: (abs(predicted - gold), 1),
    score=lambda error, count: error / count,
    failed=lambda error, count: (error + _FAILURE * error.mean(), count),
    higher_is_better=False,
    relative=True,
)

RMSE = Metric(
    "rmse",
    statistics=lambda predicted, gold: (np.square(predicted - gold), 1, gold, np.square(gold)),
    score=lambda square, count, *_: np.sqrt(square / count),
    failed=lambda square, *rest: (square + _FAILURE**2 * square.mean(), *rest),
    higher_is_better=False,
    relative=True,
    # Always answering the mean scores the targets' standard deviation.
    chance=lambda _, count, gold, squares: np.sqrt(max(squares / count - (gold / count) ** 2, 0)),
)
