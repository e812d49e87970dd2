"""Keeps page faults out of an activation's time, with the allocator in recycler.cpp.

glibc returns a large freed block to the system, or does not, as the heap's history happens to lie.
Faulting it in again can cost fifty times the arithmetic, and on one side of a race only.
mallopt cannot fix that: with trimming off, aligned blocks fragment the heap without bound.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from halfproof.engine.build import library_problem

SOURCES = Path(__file__).with_name("csrc")


@contextmanager
def memory_recycled(device: torch.device) -> Iterator[tuple[str, ...]]:
    """Yields a warning if it cannot be. CUDA's own allocator already does this."""
    if device.type != "cpu":
        yield ()
    elif problem := library_problem(SOURCES):
        yield (f"page faults may outweigh its arithmetic, since {problem}",)
    else:
        torch.ops.halfproof.start_recycling()
        try:
            yield ()
        finally:
            torch.ops.halfproof.stop_recycling()
