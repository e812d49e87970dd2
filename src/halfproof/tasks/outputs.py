"""No labels: the low precision's outputs against FP32's."""

from typing import Any

import torch
from torch import Tensor

from halfproof.batch import Batch
from halfproof.errors import UsageError
from halfproof.judge.limits import require_positive
from halfproof.tasks.base import Reading, Task
from halfproof.tasks.tallies import ErrorPair, ErrorTally
from halfproof.tensors import tensors_in


class Outputs(Task):
    """Fails when any example's relative L2 error is over `max_error`.

    Each output tensor is judged alone, so that a large one cannot hide a small one.
    """

    def __init__(self, max_error: float = 0.02) -> None:
        require_positive("max_error", max_error)
        self.max_error = max_error

    def read(self, outputs: Any, batch: Batch) -> Reading:
        size = batch.size
        reading = [
            _real(tensor.cpu()).reshape(size if tensor.shape[:1] == (size,) else 1, -1)
            for tensor in tensors_in(outputs)
            if tensor.numel()
        ]
        if not reading:
            raise UsageError(f"The model returns a {type(outputs).__name__} with no values in it.")
        return reading

    def pair(self, fp32: Reading, low: Reading, batch: Batch) -> list[ErrorPair]:
        worst = torch.zeros(batch.size, dtype=torch.float64)
        for before, after in zip(fp32, low, strict=True):
            worst = worst.maximum(relative_errors(before, after))
        return [ErrorPair(error, error > self.max_error) for error in worst.tolist()]

    def new_tally(self) -> ErrorTally:
        return ErrorTally(self.max_error)


def relative_errors(fp32: Tensor, low: Tensor) -> Tensor:
    """Each row's relative L2 error. Infinities that both sides share count for nothing."""
    fp32, low = fp32.double(), low.double()
    difference = (low - fp32).masked_fill(low == fp32, 0).norm(dim=1)
    size = fp32.masked_fill(fp32.isinf(), 0).norm(dim=1)
    return (difference / size).masked_fill(difference == 0, 0).nan_to_num(torch.inf, torch.inf)


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.to(torch.float32 if tensor.is_floating_point() else torch.float64, copy=True)
