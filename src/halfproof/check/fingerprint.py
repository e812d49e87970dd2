"""A short digest of a case's data, to tell a changed data set from a changed model."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import torch

from halfproof.tasks.batch import Batch
from halfproof.tensors import tensors_in

_BYTES = 8


class Fingerprint:
    """Covers the tensors of each example, and its target where that is a number or a label."""

    def __init__(self) -> None:
        self._sum = 0
        self.order = b""  # unlike the fingerprint, this changes with a shuffle

    def add(self, batch: Batch) -> None:
        digests = list(_example_digests(batch))
        self._sum += sum(map(int.from_bytes, digests))
        self.order = sha256(b"".join([self.order, *digests])).digest()

    def __str__(self) -> str:
        return (self._sum % 256**_BYTES).to_bytes(_BYTES).hex()


def _example_digests(batch: Batch) -> Iterator[bytes]:
    size = batch.size
    digests = [sha256() for _ in range(size)]
    for tensor in tensors_in((batch.inputs, batch.targets)):
        if tensor.is_nested or tensor.layout != torch.strided:
            continue
        data = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        raw = data.view(torch.uint8).numpy()
        by_example = tensor.dim() and len(tensor) == size
        parts: Any = (
            raw.reshape(size, len(raw) // size)
            if by_example
            else [sha256(raw.data).digest()] * size
        )
        for digest, part in zip(digests, parts, strict=True):
            digest.update(part)
    if isinstance(batch.targets, list):
        for digest, target in zip(digests, batch.targets, strict=False):
            if isinstance(target, int | str | list | tuple):
                digest.update(ascii(target).encode())
    return (digest.digest()[:_BYTES] for digest in digests)
