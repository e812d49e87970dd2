"""Batches examples of similar length, and puts first the few batches that a speed check times."""

import random
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

BATCH_TOKENS = 256
# A speed check makes at least 20 passes over this many, so a BERT-base takes under a minute.
TIMED_TOKENS = 768

BatchIndices = list[int]  # the positions of the examples in a batch, from short to long


@dataclass(frozen=True)
class LazyBatches(Sequence[Any]):
    """Batches that are decoded as they are asked for, so that only one is ever in memory.

    order: each example's position in the user's data, if the groups are not in that order.
    """

    groups: Sequence[list[Any]]
    decode: Callable[[list[Any]], Any]
    order: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyBatches(self.groups[index], self.decode)
        return self.decode(self.groups[index])

    @property
    def examples(self) -> list[Any]:
        """The examples, in the user's order."""
        as_run = [example for group in self.groups for example in group]
        if not self.order:
            return as_run
        return [as_run[index] for index in sorted(range(len(as_run)), key=self.order.__getitem__)]


def group_by_length(
    lengths: Sequence[int], batch_size: int | None, alone: Container[int] = ()
) -> list[BatchIndices]:
    """Batches from short to long, of `batch_size` examples or else of about BATCH_TOKENS tokens.

    alone: the positions of examples that must start a new batch.
    """
    groups: list[BatchIndices] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        size = batch_size or BATCH_TOKENS // lengths[index]
        if groups and index not in alone and len(groups[-1]) < size:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def timed_first(
    groups: list[BatchIndices], lengths: Sequence[int]
) -> tuple[list[BatchIndices], int]:
    """Moves the batches to be timed to the front. Returns the new order, and how many those are.

    They hold about TIMED_TOKENS tokens, and are spread evenly from short to long.
    """
    tokens = sum(len(group) * lengths[group[-1]] for group in groups)
    count = min(max(TIMED_TOKENS * len(groups) // tokens, 1), len(groups))
    timed = spread_evenly(len(groups), count)
    rest = [group for index, group in enumerate(groups) if index not in timed]
    random.Random(0).shuffle(rest)  # so that progress is steady, and audits see varied lengths
    return [groups[index] for index in timed] + rest, count


def order_of(groups: Iterable[BatchIndices]) -> list[int]:
    """The position in the user's data of each example, in the order run. It is `Case.order`."""
    return [index for group in groups for index in group]


def spread_evenly(total: int, count: int) -> list[int]:
    """Picks `count` evenly spread positions out of `total`: the middle of each equal part."""
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def padded(rows: Iterable[Sequence[int]], value: int, side: str) -> Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)


def model_inputs(rows: Sequence[Sequence[int]], pad_id: int, side: str) -> dict[str, Tensor]:
    masks = ([1] * len(row) for row in rows)
    return {"input_ids": padded(rows, pad_id, side), "attention_mask": padded(masks, 0, side)}
