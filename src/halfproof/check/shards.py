"""Splits one pass over the data between torchrun's ranks, which take the batches in turn."""

import os
import random
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from halfproof.errors import UsageError
from halfproof.hardware.devices import device_of

Part = TypeVar("Part")

# A rank that stops at an error waits for the others to score all of their data.
_LONGEST_WAIT = timedelta(hours=24)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        """Under torchrun, also seeds this rank like the others, and picks its GPU."""
        rank, ranks = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
        if not (rank.isdecimal() and ranks.isdecimal() and int(ranks) > 1):
            return cls()
        if not os.environ.get("MASTER_ADDR"):
            raise UsageError("RANK and WORLD_SIZE are set, but no MASTER_ADDR. Use torchrun.")
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        if gpus := device_of("cuda").count():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        return cls(int(rank), int(ranks))

    def owns(self, batch_number: int) -> bool:
        return batch_number % self.ranks == self.rank

    def gather(self, part: Part) -> list[Part]:
        """Every rank's part, by rank.

        The group forms only now, so that the user's code cannot find it and shard the data again.
        """
        if self.ranks == 1:
            return [part]
        is_ours = not dist.is_initialized()
        if is_ours:
            dist.init_process_group("gloo", timeout=_LONGEST_WAIT)
        parts: list[Any] = [None] * self.ranks
        dist.all_gather_object(parts, part)
        if is_ours:
            dist.destroy_process_group()
        return parts


WHOLE = Shard()
