"""Whether a model's outputs moved by more than rounding, going by two runs' sketches."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from halfproof.record.sketch import PROJECTIONS, Sketch, SketchedOutput, packed, unpacked

# FP32's rounding may move an output by this share of how much outputs differ between examples,
# and by this share of its own size. benchmarks/other_cpu.py measures how much room that leaves.
_OF_THE_SPREAD = 1e-3
_OF_THE_SIZE = 1e-4
# Rounding can tip a near tie, and so change a label or a text, but seldom in two examples at once.
_FEWEST_DISCRETE_CHANGES = 2
# A candidate rounds anew on another CPU, so what is compared is how many of its errors are large.
_LARGE_ERROR = 4  # times the baseline's median
_ODDS_OF_LUCK = 1e-4

_Pair = tuple[int, int]  # an example's place in the old sample, and in the new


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
    for before, after in _outputs(old, new):
        errors = _errors_that_grew(before, after, pairs)
        if errors:
            worst = positions(errors)
            return Movement(len(pairs), worst, is_beyond_rounding=True, is_in_fp32=False)
    return Movement(len(pairs), positions(moved))


def distances_in_fp32(old: Sketch, new: Sketch) -> dict[_Pair, float]:
    """How far each example of both samples moved, as a multiple of what rounding may do."""
    pairs = _pairs(old, new)
    by_output = [_distances(before, after, pairs) for before, after in _outputs(old, new)]
    return {pair: max((each[pair] for each in by_output), default=0) for pair in pairs}


def _pairs(old: Sketch, new: Sketch) -> list[_Pair]:
    places = {tag: place for place, tag in enumerate(old.tags.split())}
    return [(places[tag], place) for place, tag in enumerate(new.tags.split()) if tag in places]


def _outputs(old: Sketch, new: Sketch) -> list[tuple[SketchedOutput, SketchedOutput]]:
    """Each output in the two runs. One that no example of a sample has is all zeros there."""

    def output(sketch: Sketch, name: str) -> SketchedOutput:
        zeros = [0.0] * len(sketch.indices)
        absent = SketchedOutput(True, 0, packed(zeros * PROJECTIONS), packed(zeros))
        return sketch.outputs.get(name, absent)

    return [(output(old, name), output(new, name)) for name in old.outputs | new.outputs]


def _laid_out_alike(old: Sketch, new: Sketch) -> set[_Pair]:
    pairs = _pairs(old, new)
    if old.batches == new.batches:
        return set(pairs)
    before, after = old.layouts.split(), new.layouts.split()
    return {(then, now) for then, now in pairs if before[then] == after[now]}


def _rounding(output: SketchedOutput) -> list[float]:
    """For each example, how far FP32's rounding may move it."""
    sizes = (math.hypot(*each) for each in output.projections())
    return [_OF_THE_SPREAD * output.spread + _OF_THE_SIZE * size for size in sizes]


def _distances(
    old: SketchedOutput, new: SketchedOutput, pairs: Iterable[_Pair]
) -> dict[_Pair, float]:
    before, after, rounding = old.projections(), new.projections(), _rounding(old)
    return {
        (then, now): math.dist(before[then], after[now]) / (rounding[then] or sys.float_info.min)
        for then, now in pairs
    }


def _is_more_than_a_tie(old: Sketch, new: Sketch, moved: Sequence[_Pair], examples: int) -> bool:
    if len(moved) >= min(_FEWEST_DISCRETE_CHANGES, examples):
        return True
    return any(
        max(_distances(before, after, moved).values()) > 1
        for before, after in _outputs(old, new)
        if not (before.is_discrete and after.is_discrete)
    )


def _errors_that_grew(
    old: SketchedOutput, new: SketchedOutput, pairs: Sequence[_Pair]
) -> dict[_Pair, float]:
    """The candidate's large errors, if there are too many more of them to be luck."""
    before, after, rounding = unpacked(old.errors), unpacked(new.errors), _rounding(old)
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
