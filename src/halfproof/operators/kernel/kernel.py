"""`hp.Kernel`: a function to check, its reference, and how to make its inputs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from halfproof.errors import UsageError, require_one_of
from halfproof.operators.kernel.layouts import LAYOUTS
from halfproof.operators.kernel.variations import UPSTREAM, Operand, Variation, variations

BASELINES = ("eager", "compiled")


@dataclass(frozen=True)
class Kernel:
    """Any function of tensors, and the plain PyTorch function that it claims to be.

    reference: must work in any floating type.
    inputs: takes the sizes as keywords, and returns a tuple of FP32 tensors and other arguments.
    sizes: each is varied. One that is a list takes only those values, and is timed at the first.
    backward: False for a kernel that has no backward pass.
    in_place: the positions of the inputs that it may overwrite, and "upstream" if its backward
        pass may overwrite the gradients that it is given.
    constants: the positions of float inputs that have no gradient and are never scaled, such as
        an additive mask or a table of sines.
    scales: the other float inputs are also tried multiplied by each of these.
    timed_against: the forms of the reference that it is timed against.
    needs_onednn: it runs only on a CPU for which oneDNN has the precision.
    seed: for the inputs and the upstream gradients.
    """

    op: ClassVar[Literal["kernel"]] = "kernel"

    name: str
    function: Callable[..., Any] = field(repr=False)
    reference: Callable[..., Any] = field(repr=False)
    inputs: Callable[..., Sequence[Any]] = field(repr=False)
    sizes: Mapping[str, int | Sequence[int]]
    _: KW_ONLY
    backward: bool = True
    in_place: Collection[Operand] = ()
    constants: Collection[int] = ()
    # The first overflows an unguarded exp. At the second, a norm's epsilon matters.
    scales: Sequence[float] = (30, 0.003)
    timed_against: Sequence[str] = BASELINES
    needs_onednn: bool = False
    seed: int = 0
    variation: Variation | None = field(default=None, repr=False)  # set by `only`

    def __post_init__(self) -> None:
        if not all(map(callable, (self.function, self.reference, self.inputs))):
            raise UsageError(
                "A kernel takes a name, a function, a reference function, a function that makes "
                "the inputs, and their sizes."
            )
        if not isinstance(self.sizes, Mapping):
            raise UsageError(f'{self.name}: sizes must be a mapping, such as {{"rows": 16}}.')
        for name, size in self.sizes.items():
            values = size if isinstance(size, Sequence) else [size]
            if not values or not all(isinstance(value, int) and value >= 0 for value in values):
                raise UsageError(
                    f"{self.name}: the size {name} must be a whole number or a list of them, "
                    f"not {size!r}."
                )
        for option in ("in_place", "constants", "scales", "timed_against"):
            value = getattr(self, option)
            if isinstance(value, str) or not isinstance(value, Collection):
                raise UsageError(f"{self.name}: {option} must be a list, not {value!r}.")
        if not all(isinstance(each, int | float) and 0 < each < math.inf for each in self.scales):
            raise UsageError(f"{self.name}: scales must be positive numbers, not {self.scales!r}.")
        if not self.timed_against:
            raise UsageError(f"{self.name}: timed_against needs eager, compiled or both.")
        for baseline in self.timed_against:
            require_one_of("form of the reference", baseline, BASELINES)

    @property
    def given(self) -> Variation:
        """The sizes as they were given, with nothing varied."""
        sizes = self.sizes.items()
        return Variation({name: size if isinstance(size, int) else size[0] for name, size in sizes})

    @property
    def first(self) -> Variation:
        """The trial that must run and must be able to fail, and whose sizes are timed."""
        return self.variation or self.given

    def trials(self, dimensions: Mapping[Operand, int]) -> list[Variation]:
        """What to try it on, from the first. `dimensions` is how many each operand has."""
        if self.variation:
            return [self.variation]
        return variations(self.given, self.sizes, self.scales, dimensions)

    def only(
        self,
        sizes: Mapping[str, int],
        scale: float = 1,
        layouts: Mapping[Operand, str] | None = None,
    ) -> Self:
        """This kernel, to be checked in just one trial. A failure prints the call that repeats it.

        `layouts` gives the layout of an input by its position, or that of the upstream gradients.
        """
        for name in sizes:
            require_one_of("size", name, self.sizes)
        for layout in (layouts or {}).values():
            require_one_of("layout", layout, LAYOUTS)
        variation = Variation({**self.given.sizes, **sizes}, scale, layouts or {})
        return replace(self, variation=variation)

    def require_positions(self, inputs: int) -> None:
        """Raises if an option names an input that is not among that many."""
        positions = list(range(inputs))
        for option, choices in ("in_place", [*positions, UPSTREAM]), ("constants", positions):
            for each in getattr(self, option):
                if each not in choices:
                    raise UsageError(f"{self.name}: {option} has {each!r}. Choose from {choices}.")
