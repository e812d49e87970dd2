"""What a pass really computed, in multiply-adds by precision."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class WeightKind(NamedTuple):
    """A kind of weight tensor."""

    precision: str
    shape: tuple[int, ...]


@dataclass
class Audit:
    # By the precision that it was computed in, and that in which its weights are stored, if lower.
    work: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    kept: int = 0  # of that work, inside the modules that a plan keeps in FP32
    # Of that work, attention, where a quantiser finds no weights to store.
    weightless: Counter[str] = field(default_factory=Counter)
    layers: dict[str, set[str]] = field(default_factory=dict)  # both precisions, of each layer
    unknown: set[str] = field(default_factory=set)  # operators that have no formula
    # An estimate of the FP32 work in each place that cannot be seen into. It may be 0.
    uncounted: Counter[str] = field(default_factory=Counter)
    missing: int = 0  # what a candidate's count and estimates lack of FP32's, if work may be unseen
    weight_bytes: Counter[WeightKind] = field(
        default_factory=Counter
    )  # of the weights that were read
    went_outside: bool = False  # whether floats left PyTorch, or came from outside it
    runtimes: set[str] = field(default_factory=set)  # other runtimes that they may have gone to
    libraries: set[str] = field(default_factory=set)  # that define the modules and the weights
    used_threads: bool = False  # whether operators ran on another thread than the caller's
    # How its outputs compare with FP32's, if the audit cannot tell its precision.
    outputs: Counter[str] = field(default_factory=Counter)

    def add(
        self, count: int, computed: str, stored: str | None = None, layer: str | None = None
    ) -> None:
        """Give `layer` for work that has weights, so that a quantiser's skips can be named."""
        self.work[computed, stored] += count
        if layer is not None:
            self.layers.setdefault(layer, set()).update(filter(None, (computed, stored)))

    def add_attention(self, count: int, computed: str) -> None:
        """Or any other product of two activations."""
        self.add(count, computed)
        self.weightless[computed] += count

    def merge(self, other: "Audit") -> None:
        self.work.update(other.work)
        self.kept += other.kept
        self.weightless.update(other.weightless)
        for layer, precisions in other.layers.items():
            self.layers.setdefault(layer, set()).update(precisions)
        self.unknown |= other.unknown
        self.uncounted.update(other.uncounted)
        self.missing += other.missing
        self.weight_bytes |= other.weight_bytes
        self.went_outside |= other.went_outside
        self.runtimes |= other.runtimes
        self.libraries |= other.libraries
        self.used_threads |= other.used_threads
        self.outputs.update(other.outputs)

    @property
    def multiply_adds(self) -> Counter[str]:
        """By the precision that they were computed in."""
        computed: Counter[str] = Counter()
        for (precision, _), count in self.work.items():
            computed[precision] += count
        return computed

    def share(self, precision: str) -> float:
        """Of all the work that there may be, how much was computed in that precision."""
        return self.multiply_adds[precision] / self._most

    def stored_share(self, precision: str) -> float:
        return sum(n for (_, stored), n in self.work.items() if stored == precision) / self._most

    @property
    def hidden(self) -> int:
        """The multiply-adds that may have run where they could not be counted."""
        return self.uncounted.total() + self.missing

    @property
    def bytes_by_precision(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for stored, size in self.weight_bytes.items():
            sizes[stored.precision] += size
        return sizes

    @property
    def _most(self) -> int:
        return max(self.work.total() + self.hidden, 1)
