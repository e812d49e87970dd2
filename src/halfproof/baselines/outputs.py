"""Whether a model's outputs moved by more than rounding, going by two runs' sketches."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from halfproof.record.sketch import HASHED, PROJECTIONS, Sketch, SketchedOutput, packed, unpacked

# FP32's rounding may move an output by this share of how much outputs differ between examples,
# and by this share of its own size. benchmarks/other_cpu.py measures how much room that leaves.
_OF_THE_SPREAD = 1e-3
_OF_THE_SIZE = 1e-4
# Hashed ids move by the root of the share of them that changed, so this is about 1 in 1,000.
_OF_THE_HASHES = 0.05
# Rounding can tip a near tie, and so change a label or a text, but seldom in two examples at once.
_FEWEST_DISCRETE_CHANGES = 2
# A candidate rounds anew on another CPU, so what is compared is how many of its errors are large.
_LARGE_ERROR = 3  # times the baseline's median. Errors are stored as powers of two.
_ODDS_OF_LUCK = 1e-4

_Pair = tuple[int, int]  # an example's place in the old sample, and in the new


class _Output(NamedTuple):
    old: SketchedOutput
    new: SketchedOutput
    rounding: Sequence[float]  # for each example of the old sample, how far that may move it


@dataclass(frozen=True)
class Movement:
    compared: int  # how many examples are in both samples
    examples: Sequence[int] = ()  # the positions of those that moved, the furthest first
    is_beyond_rounding: bool = False
    is_in_fp32: bool = True  # if not, only the candidate's outputs moved


def movement(old: Sketch, new: Sketch) -> Movement | None:
    """None if no example can be compared, as when the data is new."""
    distances = distances_in_fp32(old, new)
    # Other padding or another target may be what moved an example, which then proves nothing.
    alike = _laid_out_alike(old, new)
    pairs = [pair for pair, distance in distances.items() if pair in alike or distance <= 1]
    if not pairs or (not alike and len(pairs) < len(distances)):
        return None

    def positions(furthest: Mapping[_Pair, float]) -> list[int]:
        return [new.indices[now] for _, now in sorted(furthest, key=lambda pair: -furthest[pair])]

    moved = {pair: distances[pair] for pair in pairs if distances[pair] > 1}
    if moved and _is_more_than_a_tie(old, new, list(moved), len(alike)):
        return Movement(len(pairs), positions(moved), is_beyond_rounding=True)
    for output in _outputs(old, new):
        errors = _errors_that_grew(output, pairs)
        if errors:
            worst = positions(errors)
            return Movement(len(pairs), worst, is_beyond_rounding=True, is_in_fp32=False)
    return Movement(len(pairs), positions(moved))


def distances_in_fp32(old: Sketch, new: Sketch) -> dict[_Pair, float]:
    """How far each example of both samples moved, as a multiple of what rounding may do."""
    pairs = _pairs(old, new)
    by_output = [_distances(output, pairs) for output in _outputs(old, new)]
    return {pair: max((each[pair] for each in by_output), default=0) for pair in pairs}


def _pairs(old: Sketch, new: Sketch) -> list[_Pair]:
    places = {tag: place for place, tag in enumerate(old.tags.split())}
    return [(places[tag], place) for place, tag in enumerate(new.tags.split()) if tag in places]


def _outputs(old: Sketch, new: Sketch) -> list[_Output]:
    """Each output in the two runs. One that no example of a sample has is all zeros there."""

    def of(sketch: Sketch, name: str) -> SketchedOutput:
        zeros = [0.0] * len(sketch.indices)
        absent = SketchedOutput(True, 0, packed(zeros * PROJECTIONS), packed(zeros))
        return sketch.outputs.get(name, absent)

    names = old.outputs | new.outputs
    return [_Output(of(old, name), of(new, name), _rounding(name, of(old, name))) for name in names]


def _laid_out_alike(old: Sketch, new: Sketch) -> set[_Pair]:
    pairs = _pairs(old, new)
    if old.batches == new.batches:
        return set(pairs)
    before, after = old.layouts.split(), new.layouts.split()
    return {(then, now) for then, now in pairs if before[then] == after[now]}


def _rounding(name: str, output: SketchedOutput) -> list[float]:
    sizes = (math.hypot(*each) for each in output.projections())
    if name == HASHED:
        return [_OF_THE_HASHES * size for size in sizes]
    return [_OF_THE_SPREAD * output.spread + _OF_THE_SIZE * size for size in sizes]


def _distances(output: _Output, pairs: Iterable[_Pair]) -> dict[_Pair, float]:
    old, new, rounding = output
    before, after = old.projections(), new.projections()
    return {
        (then, now): math.dist(before[then], after[now]) / (rounding[then] or sys.float_info.min)
        for then, now in pairs
    }


def _is_more_than_a_tie(old: Sketch, new: Sketch, moved: Sequence[_Pair], examples: int) -> bool:
    if len(moved) >= min(_FEWEST_DISCRETE_CHANGES, examples):
        return True
    return any(
        max(_distances(output, moved).values()) > 1
        for output in _outputs(old, new)
        if not (output.old.is_discrete and output.new.is_discrete)
    )


def _errors_that_grew(output: _Output, pairs: Sequence[_Pair]) -> dict[_Pair, float]:
    """The candidate's large errors, if there are too many more of them to be luck."""
    old, new, rounding = output
    before, after = unpacked(old.errors), unpacked(new.errors)
    large = _LARGE_ERROR * median(before[then] for then, _ in pairs)
    count_before = sum(before[then] > large + rounding[then] for then, _ in pairs)
    errors = {(then, now): after[now] for then, now in pairs if after[now] > large + rounding[then]}
    return errors if _odds(count_before, len(errors), len(pairs)) < _ODDS_OF_LUCK else {}


def _odds(before: int, after: int, examples: int) -> float:
    """Fisher's exact test: the chance that `after` or more of all these fall in the new run."""
    total = before + after
    ways = sum(
        math.comb(examples, count) * math.comb(examples, total - count)
        for count in range(after, total + 1)
    )
    return ways / math.comb(2 * examples, total)
