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

_MASK_CONSTANTS = torch.tensor([-(10.0**power) for power in range(4, 31)], device="cpu")


class Outputs(Task):
    """Fails when any example's relative L2 error is over `max_error`.

    Each output tensor is judged alone, so that a large one cannot hide a small one.
    """

    def __init__(self, max_error: float = 0.02) -> None:
        require_positive("max_error", max_error)
        self.max_error = max_error

    def read(self, outputs: Any, batch: Batch) -> Reading:
        reading = [_by_example(t.cpu(), batch.size) for t in tensors_in(outputs) if t.numel()]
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
    """Each row's relative L2 error. Mask constants are left out, or they would swamp the norm."""
    masked = torch.isin(fp32, _MASK_CONSTANTS.to(fp32.dtype)) | (fp32.abs() > 1e30)
    fp32, low = fp32.double(), low.double()
    masked &= low.isclose(fp32, rtol=0.01)
    difference = (low - fp32).masked_fill(masked, 0).norm(dim=1)
    size = fp32.masked_fill(masked, 0).norm(dim=1)
    return (difference / size).masked_fill(difference == 0, 0).nan_to_num(torch.inf, torch.inf)


def _by_example(tensor: Tensor, examples: int) -> Tensor:
    """One row for each example. Pooling the batch would let the good ones hide a bad one."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.float64, copy=True)
    if examples in tensor.shape:
        return tensor.movedim(tensor.shape.index(examples), 0).reshape(examples, -1)
    flattened = tensor.dim() > 0 and len(tensor) % examples == 0
    return tensor.reshape(examples if flattened else 1, -1)
