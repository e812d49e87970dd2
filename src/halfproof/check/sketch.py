"""Makes a row's `Sketch` of the outputs, during the pass over the data.

The sample is the examples with the lowest input keys, so no shuffle changes it, and a few new
examples replace only a few of it. Random projections keep the distance between two runs' outputs.

Reports get uploaded, so a sketch must not give away an input or an output. Ids and text are hashed
before they are projected. Each example's tag and projections are then drawn from a secret that is
not stored: a digest of its input and of the next three in the sample. Even with the model in hand,
a guess at one input can be tested only together with guesses at three others. The other numbers
are rounded to a power of two, which leaves too few bits to test a guess with.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256, shake_256
from numbers import Number
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfproof.arrays import from_numpy
from halfproof.identity.digests import digest_of
from halfproof.identity.inputs import input_keys
from halfproof.record.sketch import HASHED, PROJECTIONS, Sketch, SketchedOutput, packed
from halfproof.record.sources import Workload
from halfproof.stats.metric import Floats
from halfproof.tasks.base import MetricPredictions
from halfproof.tasks.batch import Batch
from halfproof.tasks.fingerprint import Fingerprint, example_digests
from halfproof.tasks.masks import masks_in
from halfproof.tasks.outputs.values import OutputValues, padding_for
from halfproof.tasks.predictions import Predictions
from halfproof.tensors import entries, is_dense

SAMPLE = 40
_KEYS_IN_A_SECRET = 4
_WIDTH = 64  # what each output of an example is folded to, until the sample is known
_MOST_FLOAT_OUTPUTS = 3  # each has its own scale, and any more share these
_MIXERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)  # from SplitMix64
_HIGHEST_MASK = -900
_LARGEST_FRACTIONAL = 2**23  # past this, FP32 has only whole numbers
_LARGEST = 1e30  # so that sums stay within FP32's range

_Name = tuple[Any, ...]  # the keys that lead to a part of the outputs


class _Folded(NamedTuple):
    """One side's outputs for one example, each as `_WIDTH` numbers."""

    outputs: dict[str, Floats]
    fractional: set[str]  # the outputs that hold more than whole numbers
    lengths: list[int]  # of the arrays that they were made of


@dataclass(frozen=True)
class _Sampled:
    rank: tuple[bytes, int]  # of an input's copies, the lowest is kept, in whatever order they come
    position: int
    layout: bytes  # a digest of what, besides its input and the model, may change its outputs
    fp32: _Folded
    low: _Folded


class Sketcher:
    def __init__(self, other_batches: Fingerprint | None = None) -> None:
        """`other_batches` covers what every example's outputs may depend on, as documents do."""
        self._shared = str(other_batches).encode()
        self._sample: dict[bytes, _Sampled] = {}
        self._batches = 0  # the sum of each batch's digest

    def add(
        self,
        batch: Batch,
        keys: Sequence[bytes | None],
        positions: Sequence[int | None],
        fp32: Predictions,
        low: Predictions,
    ) -> None:
        """Takes a batch, with its `input_keys`. An example that is not scored has no position."""
        examples = len(positions)
        known = _known_keys(batch, keys, examples)
        batch_digest = _digest(*known)
        self._batches += int.from_bytes(batch_digest)

        scored = [(row, at) for row, at in enumerate(positions[: len(known)]) if at is not None]
        lowest = set(sorted({*self._sample, *(known[row] for row, _ in scored)})[:SAMPLE])
        sampled = [(row, at) for row, at in scored if known[row] in lowest]
        if not sampled:
            return
        padded = _padded_digests(batch)
        if len(padded) != examples:
            padded = [batch_digest] * examples
        for row, position in sampled:
            rank = padded[row] + batch_digest, position
            if known[row] in self._sample and self._sample[known[row]].rank < rank:
                continue
            layout = [self._shared, padded[row]]
            own = _outputs_of(fp32, row, examples)
            if own:
                before, after = _folded(own), _folded(_outputs_of(low, row, examples))
            else:  # the model gives one answer for the whole batch
                before, after = _folded(fp32.tensors), _folded(low.tensors)
                layout.append(batch_digest)
            # In a batch of one, what belongs to the batch cannot be told from the example's own.
            layout.append(repr((before.lengths, examples == 1)).encode())
            self._sample[known[row]] = _Sampled(rank, position, _digest(*layout), before, after)
        self._sample = {key: self._sample[key] for key in lowest}

    def merge(self, other: Self) -> None:
        """Takes in another part of the same data."""
        self._batches += other._batches
        for key, theirs in other._sample.items():
            ours = self._sample.get(key, theirs)
            self._sample[key] = min(ours, theirs, key=lambda each: each.rank)

    def sketch(self, data: Fingerprint) -> Sketch | None:
        """None if no example's input could be read, as a sparse tensor cannot."""
        keys = sorted(self._sample)[:SAMPLE]
        if not keys:
            return None
        sample = [self._sample[key] for key in keys]
        ring = keys * _KEYS_IN_A_SECRET
        secrets = [_digest(*ring[at : at + _KEYS_IN_A_SECRET]) for at in range(len(keys))]
        layouts = map(_digest, secrets, (each.layout for each in sample))
        names = sorted({name for each in sample for name in each.fp32.outputs})
        return Sketch(
            batches=_digest(f"{self._batches} {data}".encode())[:4].hex(),
            indices=tuple(each.position for each in sample),
            tags=" ".join(_digest(secret)[:4].hex() for secret in secrets),
            layouts=" ".join(layout[:3].hex() for layout in layouts),
            outputs={name: _sketched(name, sample, secrets) for name in names},
        )


def workload_of(audited: Batch, measured: Sequence[Batch] = ()) -> Workload:
    """`audited` is the batch whose work was counted, and `measured` those of the peak memory."""
    parts = []
    for batch in audited, *measured:
        keys = (key or b"" for key in input_keys(batch))
        parts.append(_digest(*sorted(map(_digest, keys, _padded_digests(batch)))))
    return Workload(audited.size, int.from_bytes(_digest(*parts)[:2]))


def _padded_digests(batch: Batch) -> list[bytes]:
    return list(example_digests(Batch(from_numpy(batch.inputs), batch.targets)))


def _known_keys(batch: Batch, keys: Sequence[bytes | None], examples: int) -> list[bytes]:
    """A key for each example, or none at all if the inputs cannot be read."""
    if len(keys) == examples and None not in keys:
        return list(filter(None, keys))
    whole = digest_of(batch.inputs)
    if whole is None:
        return []
    if len(keys) != examples:  # the inputs' first dimension is not the batch
        return [_digest(whole, row.to_bytes(8)) for row in range(examples)]
    # Inputs that are only categories have no key, since their repeats are no copies.
    return [key or digest for key, digest in zip(keys, _padded_digests(batch), strict=False)]


def _outputs_of(predictions: Predictions, row: int, examples: int) -> list[Any]:
    """What the task read of one example's outputs, without what belongs to the whole batch."""
    if isinstance(predictions, MetricPredictions):  # whose tensors hold only statistics
        return [predictions.predicted[row]]
    tensors = predictions.tensors
    if isinstance(predictions, OutputValues):
        tensors = [output.rows for _, output in sorted(predictions.by_name.items())]
    own = [_unpadded(tensor[row]) for tensor in tensors if tensor.shape[:1] == (examples,)]
    return [*own, *predictions.sketched[row : row + 1]]


def _unpadded(row: Tensor) -> Tensor:
    """Without the padding that a task adds to make one tensor of rows that differ in length."""
    if row.dim() != 1 or not (row.is_floating_point() or row.dtype == torch.int64):
        return row
    real = (row != padding_for(row)).nonzero()
    return row[: int(real[-1]) + 1 if len(real) else 0]


def _folded(outputs: Sequence[Any]) -> _Folded:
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

    folded: dict[str, Floats] = defaultdict(lambda: np.zeros(_WIDTH))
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
        folded[HASHED] += _count_sketch(hashes, 0) * (_WIDTH / max(len(hashes), 1)) ** 0.5
    if texts:
        folded[HASHED] += _random_numbers(ascii(texts).encode(), _WIDTH)
    return _Folded(dict(folded), fractional, lengths)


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
    """`_WIDTH` sums of the values, with random signs. Zeros at the end make no difference."""
    values = np.pad(values, (0, -len(values) % _WIDTH))
    bits = np.frombuffer(shake_256(seed.to_bytes(8)).digest(len(values) // 8), np.uint8)
    return np.where(np.unpackbits(bits), values, -values).reshape(-1, _WIDTH).sum(0)


def _sketched(name: str, sample: Sequence[_Sampled], secrets: Sequence[bytes]) -> SketchedOutput:
    absent = np.zeros(_WIDTH)
    fp32 = np.array([each.fp32.outputs.get(name, absent) for each in sample])
    low = np.array([each.low.outputs.get(name, absent) for each in sample])
    errors = np.linalg.norm(low - fp32, axis=1)
    spread = np.linalg.norm(fp32 - fp32.mean(0), axis=1).mean()

    projections = []
    for values, secret in zip(fp32, secrets, strict=True):
        directions = _random_numbers(secret + name.encode(), PROJECTIONS * _WIDTH)
        projections += list(directions.reshape(PROJECTIONS, _WIDTH) @ values / PROJECTIONS**0.5)
    return SketchedOutput(
        is_discrete=not any(name in each.fp32.fractional for each in sample),
        spread=_roughly(spread),
        fp32=packed(projections),
        errors=packed(list(map(_roughly, errors))),
    )


def _roughly(distance: float) -> float:
    return 2.0 ** round(math.log2(distance)) if distance else 0.0


def _random_numbers(seed: bytes, count: int) -> Floats:
    """They come from a hash, since NumPy's own could change with its version."""
    return _standardised(np.frombuffer(shake_256(seed).digest(4 * count), "<u4") / 2**32)


def _standardised(uniform: Floats) -> Floats:
    """Numbers from 0 to 1, moved to a mean of 0 and a variance of 1."""
    return (uniform - 0.5) * 12**0.5


def _digest(*parts: bytes) -> bytes:
    return sha256(b"".join(parts)).digest()
