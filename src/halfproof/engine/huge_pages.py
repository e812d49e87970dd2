"""Memory for large results. Faulting one in 4 KiB at a time can take as long as computing it."""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64


class Pool:
    """Buffers of one size. The last one that its user let go of is kept for the next."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._spare: deque[np.ndarray] = deque(maxlen=1)

    def take(self) -> Tensor:
        try:
            memory = self._spare.pop()
        except IndexError:  # NumPy asks Linux for huge pages, and PyTorch does not
            memory = np.empty(self._size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        aligned = memory[start : start + self._size]
        # The tensor's storage holds `aligned` for as long as any view of it lives.
        weakref.finalize(aligned, self._spare.append, memory)
        return torch.from_numpy(aligned)


_POOLS = weakref.WeakValueDictionary[int, Pool]()


def pool_of(size: int) -> Pool:
    """Shared, so that a stack of like layers keeps one spare buffer between them."""
    return _POOLS.setdefault(size, Pool(size))
