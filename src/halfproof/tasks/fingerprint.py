"""A short digest of a case's data, to tell a changed data set from a changed model."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

import torch

from halfproof.tasks.batch import Batch
from halfproof.tensors import entries, is_dense, tensors_in

_BYTES = 8


class Fingerprint:
    """Covers each example's tensors and texts, and its target where that is a number or a label."""

    def __init__(self) -> None:
        self._sum = 0
        self.order = b""  # unlike the fingerprint, this changes with a shuffle

    def add(self, batch: Batch) -> None:
        digests = list(example_digests(batch))
        self._sum += sum(map(int.from_bytes, digests))
        self.order = sha256(b"".join([self.order, *digests])).digest()

    def __str__(self) -> str:
        return (self._sum % 256**_BYTES).to_bytes(_BYTES).hex()


def example_digests(batch: Batch) -> Iterator[bytes]:
    """Each covers the example's target and its padding, unlike its input key."""
    size = batch.size
    digests = [sha256() for _ in range(size)]
    for tensor in tensors_in((batch.inputs, batch.targets)):
        if not is_dense(tensor):
            continue
        data = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        raw = data.view(torch.uint8).numpy()
        by_example = tensor.dim() and len(tensor) == size
        parts: Any
        if by_example:
            parts = raw.reshape(size, len(raw) // size)
        else:
            parts = [sha256(raw.data).digest()] * size
        for digest, part in zip(digests, parts, strict=True):
            digest.update(part)
    for column in _listed(batch):
        for digest, value in zip(digests, column, strict=False):
            if isinstance(value, int | str | list | tuple) or _is_by_index(value):
                digest.update(ascii(value).encode())
    return (digest.digest()[:_BYTES] for digest in digests)


def _listed(batch: Batch) -> Iterator[list[Any]]:
    """The lists that hold an item for each example: targets, and texts among the inputs."""
    targets = batch.targets.values() if isinstance(batch.targets, Mapping) else [batch.targets]
    yield from (part for part in targets if isinstance(part, list))
    for _, part in entries(batch.inputs):
        if isinstance(part, list) and all(isinstance(each, str) for each in part):
            yield part


def _is_by_index(value: Any) -> bool:
    """Whether it is a set of indices, or maps indices to values, as relevances do."""
    return isinstance(value, dict | set) and all(isinstance(key, int) for key in value)
