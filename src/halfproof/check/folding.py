"""Folds one example's outputs, of any size and structure, into a few vectors of a fixed width.

Outputs that are near each other stay near, and the same outputs fold alike on every machine.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import shake_256
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfproof.record.sketch import HASHED
from halfproof.stats.metric import Floats
from halfproof.tasks.masks import masks_in
from halfproof.tensors import entries, is_dense

WIDTH = 64
_MOST_FLOAT_OUTPUTS = 3  # each has its own scale, and any more share these
_MIXERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)  # from SplitMix64
_HIGHEST_MASK = -900
_LARGEST_FRACTIONAL = 2**23  # past this, FP32 has only whole numbers
_LARGEST = 1e30  # so that sums stay within FP32's range

_Name = tuple[Any, ...]  # the keys that lead to a part of the outputs


class Folded(NamedTuple):
    """One side's outputs for one example, each as `WIDTH` numbers."""

    outputs: dict[str, Floats]
    fractional: set[str]  # the outputs that hold more than whole numbers
    lengths: list[int]  # of the arrays that they were made of


def fold(outputs: Sequence[Any]) -> Folded:
    floats: dict[_Name, list[NDArray[Any]]] = defaultdict(list)
    ids: dict[_Name, list[NDArray[Any]]] = defaultdict(list)
    texts = []
    lengths = []
    for name, leaf in _leaves((), tuple(outputs)):
        if isinstance(leaf, np.ndarray):
            lengths.append(leaf.size)
            (floats if leaf.dtype.kind == "f" else ids)[name].append(leaf.ravel())
        else:
            texts.append((name, leaf))

    folded: dict[str, Floats] = defaultdict(lambda: np.zeros(WIDTH))
    fractional = set()
    for rank, arrays in enumerate(floats.values()):
        values = _without_masks(np.concatenate(arrays, dtype=np.float64))
        part = str(rank % _MOST_FLOAT_OUTPUTS)
        folded[part] += _count_sketch(values, rank)
        if ((values != values.round()) | (abs(values) > _LARGEST_FRACTIONAL)).any():
            fractional.add(part)
    # Each array of ids weighs about as much as all the text, however long it is.
    for name, arrays in ids.items():
        hashes = _hashed(np.concatenate(arrays), seed=ascii(name).encode())
        folded[HASHED] += _count_sketch(hashes, 0) * (WIDTH / max(len(hashes), 1)) ** 0.5
    if texts:
        folded[HASHED] += random_numbers(ascii(texts).encode(), WIDTH)
    return Folded(dict(folded), fractional, lengths)


def _hashed(ids: NDArray[Any], seed: bytes) -> Floats:
    """A random number for each id in its place, so a mask with a few other pixels stays near."""
    drawn = np.frombuffer(shake_256(seed).digest(8 * len(ids)), "<u8")
    mixed = ids.astype(np.uint64) ^ drawn
    for multiplier in _MIXERS:
        mixed = (mixed ^ (mixed >> np.uint64(32))) * multiplier
    return _standardised(mixed / 2.0**64)


def _leaves(name: _Name, value: Any) -> Iterator[tuple[_Name, Any]]:
    """The arrays and texts in `value`, each with its name. The items of a list share one."""
    if isinstance(value, Tensor) and is_dense(value):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if isinstance(value, Number | np.generic | np.ndarray):
        array = np.asarray(value)
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag])
        if array.dtype.kind in "biuf":
            yield name, array
        elif array.ndim or array.dtype.kind in "SU":
            yield from _leaves(name, array.tolist())
    elif isinstance(value, str | bytes):
        yield name, value
    elif isinstance(value, set | frozenset):
        with suppress(TypeError):  # its items have no order
            yield from _leaves(name, sorted(value))
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves((*name, str(key)), value[key])
    else:
        for key, part in entries(value):
            yield from _leaves(name if isinstance(value, list) else (*name, key), part)


def _without_masks(values: Floats) -> Floats:
    """With 0 for each mask, such as -1e9, beside which no change in the others would show."""
    values = np.where(np.abs(values) < _LARGEST, values, 0)
    is_low = values <= _HIGHEST_MASK
    if is_low.any():
        values[is_low & masks_in(torch.from_numpy(values)[None])[0].numpy()] = 0
    return values


def _count_sketch(values: Floats, seed: int) -> Floats:
    """`WIDTH` sums of the values, with random signs. Zeros at the end make no difference."""
    values = np.pad(values, (0, -len(values) % WIDTH))
    bits = np.frombuffer(shake_256(seed.to_bytes(8)).digest(len(values) // 8), np.uint8)
    return np.where(np.unpackbits(bits), values, -values).reshape(-1, WIDTH).sum(0)


def random_numbers(seed: bytes, count: int) -> Floats:
    """They come from a hash, since NumPy's own could change with its version."""
    return _standardised(np.frombuffer(shake_256(seed).digest(4 * count), "<u4") / 2**32)


def _standardised(uniform: Floats) -> Floats:
    """Numbers from 0 to 1, moved to a mean of 0 and a variance of 1."""
    return (uniform - 0.5) * 12**0.5
