"""Groups examples of like length, and puts first the few batches that stand for them all."""

import random
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from halfproof.hub.encoder import Encoded
from halfproof.tasks.base import IGNORED

BATCH_TOKENS = 256
# A speed check makes at least 20 passes over this many, so a BERT-base takes under a minute.
TIMED_TOKENS = 768

Group = list[Encoded]


def group_by_length(examples: Iterable[Encoded], batch_size: int | None) -> list[Group]:
    """An example of several windows is a batch by itself, so that its rows can be rejoined."""
    groups: list[Group] = []
    for example in sorted(examples, key=lambda example: example.tokens):
        size = batch_size or BATCH_TOKENS // example.tokens
        if groups and len(example.windows) == 1 and len(groups[-1]) < size:
            groups[-1].append(example)
        else:
            groups.append([example])
    return groups


def timed_first(groups: list[Group]) -> tuple[list[Group], int]:
    """The groups reordered, and how many to time. Those are spread evenly from short to long."""
    tokens = sum(len(group) * group[-1].tokens for group in groups)
    count = min(max(TIMED_TOKENS * len(groups) // tokens, 1), len(groups))
    timed = [(2 * at + 1) * len(groups) // (2 * count) for at in range(count)]
    rest = [group for at, group in enumerate(groups) if at not in timed]
    random.Random(0).shuffle(rest)  # so that progress is steady, and audits see varied lengths
    return [groups[at] for at in timed] + rest, count


def collate(group: Group, pad_id: int, side: str) -> tuple[dict[str, Tensor], Tensor]:
    rows = [torch.tensor(window) for example in group for window in example.windows]
    masks = [torch.ones_like(row) for row in rows]
    targets = [torch.tensor(example.targets) for example in group]

    def padded(tensors: list[Tensor], value: int) -> Tensor:
        return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

    inputs = {"input_ids": padded(rows, pad_id), "attention_mask": padded(masks, 0)}
    return inputs, padded(targets, IGNORED)
