"""Which slices each example is in: the one that the user names, and those for its size."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from halfproof.errors import UsageError
from halfproof.tasks.batch import Batch
from halfproof.tasks.padding import stated_places
from halfproof.tensors import is_dense, tensors_in

MOST_SLICES = 10_000
_LARGEST_POWER = 300  # of ten, that a float holds

# A function of a batch's inputs and targets, or a name for each example of the whole data set.
Slices = Callable[[Any, Any], Sequence[Any]] | Sequence[Any]
SliceNames = list[str | None]  # for each example of a batch. None is for one that is in no slice.


class SliceMembers:
    """The positions in the data of each slice's examples."""

    def __init__(self) -> None:
        self.positions: dict[str, array[int]] = defaultdict(partial(array, "q"))

    def add(self, names: Iterable[str | None], position: int) -> None:
        for name in filter(None, names):
            self.positions[name].append(position)
        if len(self.positions) > MOST_SLICES:
            raise UsageError(
                f"There are over {MOST_SLICES:,} slices. A slice is a group of examples, such as a "
                "language, and not one example's id."
            )

    def merge(self, other: Self) -> None:
        for name, positions in other.positions.items():
            self.positions[name] += positions


def named_slices(slices: Slices, batch: Batch, positions: Sequence[int]) -> SliceNames:
    """The user's slice for each example of a batch, which lie at `positions` in the data."""
    if callable(slices):
        try:
            names = slices(batch.inputs, batch.targets)
        except Exception as error:
            raise UsageError(f"slices raised {type(error).__name__}: {error}") from error
    elif max(positions) < len(slices):
        names = [slices[position] for position in positions]
    else:
        raise UsageError(f"slices has {len(slices):,} names, but the data has more examples.")

    if hasattr(names, "tolist"):
        names = names.tolist()
    if not isinstance(names, list | tuple) or len(names) != len(positions):
        raise UsageError(
            f"slices must return a name for each of the batch's {len(positions):,} examples, not "
            f"{names!r:.80}."
        )
    return [_as_name(name) for name in names]


def _as_name(value: Any) -> str | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return None if is_missing else str(value) or None


def length_slices(batch: Batch, scored: Tensor | None = None) -> SliceNames:
    """A slice for each example by its length, such as "length 33 to 64".

    Inputs that are no sequences all get the same one or none, and so are not judged by it.
    `scored` is a mask of the places that have a target, if the targets mark padding.
    """
    lengths = _lengths(batch, scored)
    if lengths is None:
        return [None] * batch.size
    return [_length_slice(length) for length in lengths.tolist()]


def _length_slice(length: int) -> str:
    longest = max(1 << (length - 1).bit_length(), 16)
    shortest = longest // 2 + 1 if longest > 16 else 1
    return f"length {shortest:,} to {longest:,}"


def magnitude_slices(noun: str, values: Tensor) -> SliceNames:
    """The power of ten that each positive value lies in, such as "spread 0.01 to 0.1"."""
    powers = values.log10().floor().tolist()
    return [
        f"{noun} {10**power:,g} to {10 ** (power + 1):,g}" if abs(power) < _LARGEST_POWER else None
        for power in powers
    ]


def _lengths(batch: Batch, scored: Tensor | None) -> Tensor | None:
    """Each example's length along the second dimension of the first input that has one."""
    inputs = batch.inputs
    if isinstance(inputs, PackedSequence):
        return pad_packed_sequence(inputs)[1]
    sequences = (each for each in tensors_in(inputs) if is_dense(each) and each.dim() > 1)
    sequence = next(sequences, None)
    if sequence is None:
        return None

    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if batch.size == 1 and isinstance(mask, Tensor) and mask.dim() == 2:
        return mask.count_nonzero()[None]  # a long text may be several rows, one for each window
    if len(sequence) != batch.size:
        return None
    places = stated_places(inputs, sequence.shape[:2])
    if places is not None:
        return places.sum(1)
    if scored is not None and scored.shape == sequence.shape[:2]:
        return _length_to_last(scored)
    if sequence.dim() == 2 and sequence.dtype in (torch.int32, torch.int64):
        # Where nothing marks the padding of ids, it is nearly always zeros on the right.
        return _length_to_last(sequence != 0)
    return torch.full((batch.size,), sequence.shape[1])


def _length_to_last(places: Tensor) -> Tensor:
    """How far into each row of the mask its last true place lies."""
    return places.flip(1).cumsum(1).count_nonzero(1)
