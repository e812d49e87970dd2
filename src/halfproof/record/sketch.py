"""A few numbers for each of a few examples, which show whether a model's outputs have changed.

check/sketch.py makes them, and says why they give away no input or output.
"""

import math
import struct
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from halfproof.record.fields import About, Boolean, Count, Finite

PROJECTIONS = 4  # of each output of each example
HASHED = "hashed"  # the name of the output that stands for all ids and text
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class SketchedOutput:
    """One of the model's outputs. Its numbers are little-endian FP32, in base64."""

    is_discrete: Annotated[Boolean, About("Whether it is labels, ids or text.")]
    spread: Annotated[Finite, About("Roughly how far FP32's outputs lie from their mean.")]
    fp32: Annotated[str, About("For each example, four random projections of FP32's output.")]
    errors: Annotated[str, About("For each example, roughly how far the candidate's is from that.")]

    def projections(self) -> list[Sequence[float]]:
        numbers = unpacked(self.fp32)
        return [numbers[at : at + PROJECTIONS] for at in range(0, len(numbers), PROJECTIONS)]


@dataclass(frozen=True)
class Sketch:
    """The outputs on a sample of the examples, which does not depend on their order."""

    batches: Annotated[str, About("A digest of the batches, in any order.")]
    indices: Annotated[tuple[Count, ...], About("Each example's position in the data, from 0.")]
    tags: Annotated[str, About("A word for each example, which finds it in another run.")]
    layouts: Annotated[str, About("A word for each, which changes with its padding or target.")]
    outputs: dict[str, SketchedOutput]

    def __post_init__(self) -> None:
        counts = {len(self.indices), len(self.tags.split()), len(self.layouts.split())}
        for output in self.outputs.values():
            counts.add(len(unpacked(output.errors)))
            counts.add(math.ceil(len(unpacked(output.fp32)) / PROJECTIONS))
            counts.add(len(unpacked(output.fp32)) // PROJECTIONS)
        if len(counts) > 1:
            raise ValueError("its parts have different numbers of examples")


def packed(numbers: Sequence[float]) -> str:
    return b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


def unpacked(text: str) -> tuple[float, ...]:
    data = b64decode(text, validate=True)
    count, spare = divmod(len(data), _FLOAT_BYTES)
    numbers = () if spare else struct.unpack(f"<{count}f", data)
    if spare or not all(map(math.isfinite, numbers)):
        raise ValueError("it holds something other than finite FP32 numbers")
    return numbers
