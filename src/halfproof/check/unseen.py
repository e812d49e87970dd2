"""Times the stretches of a pass in which the audit sees no operator that it can count."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter, thread_time
from weakref import ref

import numpy as np
import torch

from halfproof.hardware.devices import device_of

OUTSIDE = "code outside PyTorch's operators, or on another thread"
# Python takes 20 to 100 us between two operators, and now and then more.
_OVERHEAD, _JITTER = 100e-6, 200e-6
_WAKING = 1e-3  # a wait takes CPU time too, and leaves the caches cold
_SIDE = 256


@dataclass
class _Stretch:
    """From one operator to the next."""

    place: str
    seconds: float
    busy: float  # of those, on this thread's CPU: not waiting, nor pushed aside by other programs
    suspect: float = 0.0
    has_exit: bool = False


class UnseenTime:
    """Time counts only while floats are outside, other than in a kernel that gets them in 16 bits.

    So a tokenizer, a wait or an unknown operator on BF16 operands costs a verdict nothing.
    """

    def __init__(self) -> None:
        self.went_outside = False
        self._stretches: list[_Stretch] = []
        self._awaited: set[str] = set()  # places that floats left, with nothing back yet
        self._arrays: dict[int, ref[np.ndarray]] = {}  # that left, and are still in use
        self._freed_at = 0.0  # the last of those
        self._left_at: float | None = None  # in this stretch
        self._lock, self._here = threading.Lock(), threading.local()
        self._watched, self._since, self._here.busy = 0, perf_counter(), thread_time()

    @property
    def _place(self) -> str:
        return getattr(self._here, "place", OUTSIDE)

    @property
    def is_paused(self) -> bool:
        """On this thread."""
        return getattr(self._here, "is_paused", False)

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

    def left(self, array: np.ndarray | None) -> None:
        """Floats have just left PyTorch."""
        with self._lock:
            self.went_outside = True
            self._left_at = self._left_at or perf_counter()
            self._awaited.add(self._place)
            if array is not None:
                watched = ref(array, self._freed)
                self._arrays[id(watched)] = watched

    def arrived(self, as_wide_floats: bool) -> None:
        """The last stretch ended with data from outside. A wait made it only if some had left."""
        with self._lock:
            self.went_outside |= as_wide_floats
            if self._stretches and not (last := self._stretches[-1]).has_exit:
                if self._place in self._awaited:
                    last.suspect = last.seconds
                elif as_wide_floats:
                    last.suspect = max(last.suspect, last.busy - _WAKING)
            self._awaited.discard(self._place)

    def suspect_all(self, since: int = 0) -> None:
        """For work that may have been done in any of this place's stretches."""
        with self._lock:
            for stretch in self._stretches[since:]:
                if stretch.place == self._place:
                    stretch.suspect = stretch.seconds

    def mark(self) -> int:
        return len(self._stretches)

    def seconds(self) -> dict[str, float]:
        spent: dict[str, float] = defaultdict(lambda: -_JITTER)
        for stretch in self._stretches:
            spent[stretch.place] += max(stretch.suspect - _OVERHEAD, 0)
        return {name: seconds for name, seconds in spent.items() if seconds > 0}

    def _freed(self, array: ref[np.ndarray]) -> None:
        del self._arrays[id(array)]
        self._freed_at = perf_counter()

    def _step(self, change: int) -> None:
        with self._lock:
            now, busy = perf_counter(), thread_time()
            if not self._watched:
                self._end_stretch(now, busy - getattr(self._here, "busy", 0.0))
            self._watched, self._since = self._watched + change, now
            self._here.busy, self._here.is_paused = busy, change > 0

    def _end_stretch(self, now: float, busy: float) -> None:
        stretch = _Stretch(self._place, now - self._since, min(busy, now - self._since))
        if self._left_at is not None:
            stretch.suspect, stretch.has_exit = now - max(self._left_at, self._since), True
        else:
            until = now if self._place in self._awaited or self._arrays else self._freed_at
            stretch.suspect = min(stretch.busy, until - self._since) - _WAKING
        self._stretches.append(stretch)
        self._left_at = None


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
