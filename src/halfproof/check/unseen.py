"""Times the stretches of a pass in which the audit sees no operator that it can count."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from halfproof.hardware.devices import device_of

OUTSIDE = "code outside PyTorch's operators, or on another thread"
# Python takes 20 to 100 us between two operators, and now and then more.
_OVERHEAD, _JITTER = 100e-6, 200e-6
_SIDE = 256


class UnseenTime:
    """A stretch counts only if data in another precision than 16 bits goes in or comes out of it.

    So a tokenizer, a wait or an unknown operator on BF16 operands costs a verdict nothing.
    """

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._suspects: set[str] = set()
        self._lock, self._here = threading.Lock(), threading.local()
        self._watched, self._since = 0, perf_counter()

    @property
    def _place(self) -> str:
        return getattr(self._here, "place", OUTSIDE)

    @contextmanager
    def paused(self, inside: str | None = None) -> Iterator[None]:
        """Round what is counted. Given an operator's name, it goes on under that name instead."""
        place = self._place
        self._step(+1)
        self._here.place = inside or place
        try:
            yield
        finally:
            self._here.place = place
            self._step(-1)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within `paused`."""
        self._step(-1)
        try:
            yield
        finally:
            self._step(+1)

    def suspect(self) -> None:
        self._suspects.add(self._place)

    def seconds(self) -> dict[str, float]:
        spent = {name: self._seconds[name] - _JITTER for name in self._suspects}
        return {name: seconds for name, seconds in spent.items() if seconds > 0}

    def _step(self, change: int) -> None:
        with self._lock:
            now = perf_counter()
            if not self._watched:
                self._seconds[self._place] += max(now - self._since - _OVERHEAD, 0)
            self._watched, self._since = self._watched + change, now


def multiply_adds_a_second(device: torch.device) -> float:
    """An FP32 matmul's rate, which is the most that unseen work can reach."""
    side = _SIDE if device.type == "cpu" else 16 * _SIDE
    square = torch.ones(side, side, dtype=torch.float32, device=device)

    def seconds() -> float:
        device_of(device).synchronize()
        start = perf_counter()
        square @ square
        device_of(device).synchronize()
        return perf_counter() - start

    return side**3 / min(seconds() for _ in range(10))
