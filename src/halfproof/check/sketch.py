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
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from halfproof.arrays import from_numpy
from halfproof.check.folding import WIDTH, Folded, fold, random_numbers
from halfproof.identity.digests import digest_of
from halfproof.identity.inputs import input_keys
from halfproof.record.sketch import PROJECTIONS, Sketch, SketchedOutput, packed
from halfproof.record.sources import Workload
from halfproof.tasks.base import MetricPredictions
from halfproof.tasks.batch import Batch
from halfproof.tasks.fingerprint import Fingerprint, example_digests
from halfproof.tasks.outputs.values import OutputValues, padding_for
from halfproof.tasks.predictions import Predictions

_SAMPLE_SIZE = 40
_KEYS_IN_A_SECRET = 4


@dataclass(frozen=True)
class _Sampled:
    rank: tuple[bytes, int]  # of an input's copies, the lowest is kept, in whatever order they come
    position: int
    layout: bytes  # a digest of what, besides its input and the model, may change its outputs
    fp32: Folded
    low: Folded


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
        lowest = set(sorted({*self._sample, *(known[row] for row, _ in scored)})[:_SAMPLE_SIZE])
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
                before, after = fold(own), fold(_outputs_of(low, row, examples))
            else:  # the model gives one answer for the whole batch
                before, after = fold(fp32.tensors), fold(low.tensors)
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
        keys = sorted(self._sample)[:_SAMPLE_SIZE]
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
    """`audited` is the batch whose work was counted, and `measured` those of the peak memory.

    It goes by which examples they hold. More padding on the same ones is more work to be flagged.
    """
    parts = []
    for batch in audited, *measured:
        keys = input_keys(batch)
        unlabelled = example_digests(Batch(from_numpy(batch.inputs), torch.zeros(batch.size)))
        known = (key or digest for key, digest in zip(keys, unlabelled, strict=True))
        parts.append(_digest(*sorted(known)))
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


def _sketched(name: str, sample: Sequence[_Sampled], secrets: Sequence[bytes]) -> SketchedOutput:
    absent = np.zeros(WIDTH)
    fp32 = np.array([each.fp32.outputs.get(name, absent) for each in sample])
    low = np.array([each.low.outputs.get(name, absent) for each in sample])
    errors = np.linalg.norm(low - fp32, axis=1)
    spread = np.linalg.norm(fp32 - fp32.mean(0), axis=1).mean()

    projections = []
    for values, secret in zip(fp32, secrets, strict=True):
        directions = random_numbers(secret + name.encode(), PROJECTIONS * WIDTH)
        projections += list(directions.reshape(PROJECTIONS, WIDTH) @ values / PROJECTIONS**0.5)
    return SketchedOutput(
        is_discrete=not any(name in each.fp32.fractional for each in sample),
        spread=_roughly(spread),
        fp32=packed(projections),
        errors=packed(list(map(_roughly, errors))),
    )


def _roughly(distance: float) -> float:
    return 2.0 ** round(math.log2(distance)) if distance else 0.0


def _digest(*parts: bytes) -> bytes:
    return sha256(b"".join(parts)).digest()
