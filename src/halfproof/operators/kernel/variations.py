"""The sizes, scales and layouts at which a kernel is tried."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from halfproof.operators.kernel.layouts import LAYOUTS

UPSTREAM = "upstream"  # the gradients of the outputs, which the backward pass is given
Operand = int | str  # an input's position, or UPSTREAM


@dataclass(frozen=True)
class Variation:
    """What one trial runs on. An operand with no entry in `layouts` is laid out as it was made."""

    sizes: Mapping[str, int]
    scale: float = 1
    layouts: Mapping[Operand, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.apart_from(Variation({}))

    def apart_from(self, other: "Variation") -> str:
        """In words, without the sizes that it shares with `other`."""
        sizes = self.sizes.items()
        parts = [f"{name}={size}" for name, size in sizes if other.sizes.get(name) != size]
        if self.scale != 1:
            parts.append(f"values times {self.scale:g}")
        for layout in dict.fromkeys(self.layouts.values()):
            names = [operand_name(each) for each, own in self.layouts.items() if own == layout]
            listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
            parts.append(f"{listed} {layout}")
        return ", ".join(parts) or "the given sizes"

    @property
    def volume(self) -> int:
        return math.prod(self.sizes.values())

    def resized(self, **sizes: int) -> "Variation":
        return replace(self, sizes={**self.sizes, **sizes})

    def as_arguments(self) -> str:
        """The arguments of `Kernel.only` that select it, as code."""
        arguments = [repr(dict(self.sizes))]
        if self.scale != 1:
            arguments.append(f"scale={self.scale!r}")
        if self.layouts:
            arguments.append(f"layouts={dict(self.layouts)!r}")
        return ", ".join(arguments)


def operand_name(operand: Operand) -> str:
    return "the upstream gradient" if operand == UPSTREAM else f"input {operand}"


def values_of(size: int | Sequence[int]) -> list[int]:
    """The values that a size takes, from the least: 1, and either side of itself and of each tile.

    A tile is any power of two that it can hold.
    """
    if not isinstance(size, int):
        return sorted(set(size))
    edges = [size]
    tile = 2
    while tile < size:
        edges.append(tile)
        tile *= 2
    values = {edge + step for edge in edges for step in (-1, 0, 1)}
    return sorted(value for value in values | {1} if value > 0 or value == size)


def variations(
    given: Variation,
    sizes: Mapping[str, int | Sequence[int]],
    scales: Sequence[float],
    dimensions: Mapping[Operand, int],
) -> list[Variation]:
    """Every variation to try, from `given` on. `dimensions` is how many each operand has."""
    found = [given]
    for each in _other_sizes(given, sizes):
        if each not in found:
            found.append(each)
    found += [replace(given, scale=scale) for scale in scales if scale != 1]
    for layout, fewest in LAYOUTS.items():
        # Alone, for a kernel that takes one operand's strides for another's. Together, for one
        # that has a fast path where they all agree.
        operands = [operand for operand, count in dimensions.items() if count >= fewest]
        found += [replace(given, layouts={operand: layout}) for operand in operands]
        if len(operands) > 1:
            found.append(replace(given, layouts=dict.fromkeys(operands, layout)))
    return found


def _other_sizes(given: Variation, sizes: Mapping[str, int | Sequence[int]]) -> Iterator[Variation]:
    """Each size alone, and then all at their least, and all one over, where ragged tiles meet."""
    for name, size in sizes.items():
        for value in values_of(size):
            yield given.resized(**{name: value})
    yield given.resized(**{name: values_of(size)[0] for name, size in sizes.items()})
    yield given.resized(**{name: size + 1 for name, size in sizes.items() if isinstance(size, int)})
