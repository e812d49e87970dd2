"""Finds the copies that a loop keeps of its weights, such as an EMA, and how far they have moved.

A copy is known by its values, so it may be in a module, a list or anything else.
"""

import gc
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from halfproof.tensors import is_plain
from halfproof.training.audit import SIXTEEN_BITS
from halfproof.training.history import ParameterHistory, local, sample_of

_DTYPES = (torch.float64, torch.float32, *SIXTEEN_BITS)
_FEWEST_ELEMENTS = 16  # for a likeness not to be chance
_FARTHEST = 0.5  # that a copy may be from its weight, as a share of the weight's norm


@dataclass(frozen=True)
class _Copy:
    """Samples of a copy's values, and of its weight at the start and now."""

    weight: ParameterHistory
    dtype: torch.dtype
    values: Tensor
    start: Tensor
    now: Tensor

    def share_moved_from(self, origin: Tensor) -> float:
        """Of the elements that have moved in the weight, the share that left `origin` here."""
        has_moved = self.now != self.start
        has_followed = has_moved & (self.values != origin.to(self.dtype))
        return int(has_followed.sum()) / max(int(has_moved.sum()), 1)


class CopySearch:
    """Make it before the loop starts. Tensors from before then are not the loop's own."""

    def __init__(self) -> None:
        self._older = WeakIdKeyDictionary(dict.fromkeys(_live_tensors()))
        # For each weight, a sample of the first lagging copy that was seen away from the start.
        self._first_seen: dict[ParameterHistory, Tensor] = {}

    def shares_moved(self, weights: Mapping[Tensor, ParameterHistory]) -> list[float]:
        """For each copy that lags behind its weight, the share of its elements that have moved."""
        by_shape: dict[torch.Size, dict[Tensor, ParameterHistory]] = defaultdict(dict)
        for parameter, tracked in weights.items():
            if _is_recognisable(tracked.start):
                by_shape[tracked.start.shape][parameter] = tracked
        groups = {shape: _Weights(alike) for shape, alike in by_shape.items()}
        ours = {id(each) for tracked in weights.values() for each in vars(tracked).values()}

        copies = [
            groups[tensor.shape].lagging_copy(tensor)
            for tensor in _live_tensors()
            if tensor.shape in groups and tensor not in self._older and id(tensor) not in ours
        ]
        lagging = [copy for copy in copies if copy]
        shares = [self._share_moved(copy) for copy in lagging]
        for copy in lagging:
            if copy.weight not in self._first_seen and copy.share_moved_from(copy.start):
                self._first_seen[copy.weight] = copy.values
                self._older[copy.values] = None  # or the next search would take it for a copy
        return shares

    def _share_moved(self, copy: _Copy) -> float:
        # An average may jump once and then stand still: AveragedModel's first update is a copy.
        origins = (copy.start, self._first_seen.get(copy.weight, copy.start))
        return min(map(copy.share_moved_from, origins))


class _Weights:
    """Samples of the trained tensors of one shape, with a row for each."""

    def __init__(self, weights: Mapping[Tensor, ParameterHistory]) -> None:
        self._tracked = list(weights.values())
        self._start = torch.stack([sample_of(each.start) for each in weights.values()])
        self._stepped = torch.stack([sample_of(each.update) for each in weights.values()])
        self._now = torch.stack([sample_of(local(parameter)) for parameter in weights])

    def lagging_copy(self, tensor: Tensor) -> _Copy | None:
        """None if the tensor is no copy of any of them, or does not lag."""
        values = _readable_sample(tensor)
        if values is None:
            return None
        distances = [(values - each).norm(dim=1) for each in (self._start, self._now)]
        distance, row = (torch.minimum(*distances) / self._start.norm(dim=1)).min(dim=0)
        if not distance < _FARTHEST:
            return None
        # A working copy of master weights is as close to them as its dtype allows.
        if any((values == each[row].to(tensor.dtype)).all() for each in (self._stepped, self._now)):
            return None
        return _Copy(self._tracked[row], tensor.dtype, values, self._start[row], self._now[row])


def _is_recognisable(weight: Tensor) -> bool:
    """False for one that is nearly constant, as a norm's is. Many tensors look like that."""
    values = sample_of(weight)
    return len(values) >= _FEWEST_ELEMENTS and bool(values.std() > values.mean().abs())


def _live_tensors() -> list[Tensor]:
    kinds = {Tensor, nn.Parameter}
    tensors = [each for each in gc.get_objects() if type(each) in kinds]
    return [each for each in tensors if is_plain(each) and each.dtype in _DTYPES]


def _readable_sample(tensor: Tensor) -> Tensor | None:
    """None if it has no memory, as when FSDP has freed it or the compiler made it for tracing."""
    with suppress(RuntimeError):
        if tensor.untyped_storage().data_ptr():
            return sample_of(tensor)
    return None
