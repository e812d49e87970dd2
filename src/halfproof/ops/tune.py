"""Finds the fastest correct way to run one size of GEMM."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch
from torch import Tensor

from halfproof.judge.speed import LOOKS, Pair, Speedup, judge_speed
from halfproof.judge.verdicts import Cause, Ruling
from halfproof.kernels.linear import untuned_way
from halfproof.measure import machine
from halfproof.ops.budget import Budget
from halfproof.ops.check import judge_output, pinned, reason_to_skip_op
from halfproof.ops.gemm import GemmRun
from halfproof.ops.peak import bound, peak
from halfproof.ops.racing import best_times, race, stopwatch, unjudged
from halfproof.ops.shapes import Gemm
from halfproof.ops.ways import WAYS, Multiply, Way, on_threads
from halfproof.tensors import DTYPES
from halfproof.variant import Variant

MIN_GAIN = 1.03  # a smaller one may not outlast the process that measured it
_SHORTEST_RACE = 2.0  # seconds
_LONGEST_RACE = 50  # pairs, of a size for which those take longer than that


@dataclass(frozen=True, kw_only=True)
class Tuned:
    """One entry of the tuning file. Rates are in GFLOP/s.

    `way` is the winner; or the listed way, if none is faster; or None, if that stayed open.
    `applies` says that it also beat an untuned `hp.optimize`, which will therefore run it.
    """

    m: int
    n: int
    k: int
    batch: int
    transpose: str
    precision: str
    device: str

    outcome: str  # "faster", "no gain", "unproven" or "skipped"
    reason: str
    way: str | None = None
    threads: int | None = None  # if fewer were faster
    applies: bool = False
    over_untuned: Speedup | None = None
    before: float | None = None
    after: float | None = None
    speedup: Speedup | None = None
    peak: float | None = None
    efficiency: float | None = None
    bound: str | None = None
    wrong: tuple[str, ...] = ()  # the ways that failed the check against float64


@dataclass(frozen=True)
class _Entrant:
    way: str
    multiply: Multiply
    x: Tensor
    threads: int | None = None

    def __call__(self) -> Tensor:
        return self.multiply(self.x)

    def on(self, threads: int) -> "_Entrant":
        return replace(self, multiply=on_threads(self.multiply, threads), threads=threads)


def tune_size(op: Gemm, variant: Variant, budget: Budget) -> Tuned:
    """Tunes the product alone: a linear layer has no alpha or beta."""
    op = replace(op, alpha=1.0, beta=0.0)
    entry = partial(
        Tuned,
        m=op.m,
        n=op.n,
        k=op.k,
        batch=op.batch,
        transpose=op.transpose,
        precision=variant.precision,
        device=variant.device_type,
    )
    skipped = reason_to_skip_op(op, variant)
    if skipped is None:
        with pinned(variant):
            if (skipped := _refusal(op, variant, budget)) is None:
                run = GemmRun(op, DTYPES[variant.precision], torch.device(variant.device))
                return _tune(run, variant.precision, budget, entry)
    return entry(outcome="skipped", reason=f"{skipped.cause}: {skipped.reason}")


def _refusal(op: Gemm, variant: Variant, budget: Budget) -> Ruling | None:
    device = torch.device(variant.device)
    if not machine.is_native(variant.precision, device):
        return Ruling(Cause.NO_HARDWARE, f"this {device.type} only emulates {variant.precision}.")
    ways = len(WAYS[device.type])
    weights = (ways + 2) * op.batch * op.m * op.k * DTYPES[variant.precision].itemsize
    # Each way is checked, warmed up and timed, and then the best needs pairs for an interval.
    runs = 3 * ways + 2 * min(LOOKS)
    return budget.refusal(op, variant.precision, device, runs=runs, extra_bytes=weights)


def _tune(run: GemmRun, precision: str, budget: Budget, entry: Callable[..., Tuned]) -> Tuned:
    listed = "blas" if run.op.transpose[0] == "T" else "blas-transposed"
    entrants = {entrant.way: entrant for entrant in _entrants(run)}
    wrong = tuple(way for way, entrant in entrants.items() if not _is_right(entrant, run))
    baseline = entrants[listed]
    challengers = [entrant for way, entrant in entrants.items() if way not in (listed, *wrong)]
    if not challengers:
        return entry(outcome="skipped", reason="no other way is correct.", wrong=wrong)

    best = _fastest(challengers, run.device, budget.left / 5)
    fewer = [
        each.on(threads) for each in (best, baseline) for threads in _fewer_threads(run.device)
    ]
    if fewer := [entrant for entrant in fewer if _is_right(entrant, run)]:
        best = _fastest([best, *fewer], run.device, budget.left / 8)
    ruling, speedup, pairs = _final(baseline, best, run.device, 0.6 * budget.left)

    before = run.op.flops / median(seconds for seconds, _ in pairs) / 1e9
    gained = ruling.cause is None
    chosen = best if gained else baseline
    # Interleaved with the peak's own product, so that a busy spell slows both alike.
    top = peak(precision, run.device)
    ratio, _ = unjudged(race(top.call, chosen, run.device, budget.left / 2))

    way = None if ruling.cause == Cause.NOISY or chosen.way in wrong else chosen.way
    applies, over_untuned = False, None
    untuned = entrants.get(untuned_way(run.op.m, run.op.k, run.dtype), entrants["blas"])
    if way and _is_linear_layer(run) and chosen is not untuned:
        layers = _with_bias(untuned, run), _with_bias(chosen, run)
        beaten, over_untuned, _ = _final(*layers, run.device, budget.left)
        applies = beaten.cause is None
    return entry(
        outcome={None: "faster", Cause.SLOW: "no gain"}.get(ruling.cause, "unproven"),
        reason=f"{best.way}: {ruling.reason}",
        way=way,
        threads=chosen.threads,
        applies=applies,
        over_untuned=over_untuned,
        before=before,
        after=before * speedup.value if gained else before,
        speedup=speedup,
        peak=top.rate / 1e9,
        efficiency=ratio.value * run.op.flops / top.flops,
        bound=bound(run.op, precision, run.device),
        wrong=wrong,
    )


def _final(
    holder: _Entrant, challenger: _Entrant, device: torch.device, most_seconds: float
) -> tuple[Ruling, Speedup, list[Pair]]:
    """Fresh samples decide, since the heats' winner is also the one that noise favoured."""
    pair = sum(stopwatch(entrant, device).sample() for entrant in (holder, challenger))
    seconds = min(max(_LONGEST_RACE * pair, _SHORTEST_RACE), most_seconds)
    return judge_speed(race(holder, challenger, device, seconds), MIN_GAIN)


def _is_linear_layer(run: GemmRun) -> bool:
    """A layer can store its weight either way round, but its input comes row by row."""
    return run.device.type == "cpu" and run.op.batch == 1 and run.op.transpose[1] == "N"


def _with_bias(entrant: _Entrant, run: GemmRun) -> _Entrant:
    """Layers have one. It is free in some ways, and costs others a pass over the result."""
    multiply = WAYS["cpu"][entrant.way](run.weight[0], run.weight.new_ones(run.op.m), run.op.n)
    return replace(entrant, multiply=on_threads(multiply, entrant.threads))


def _entrants(run: GemmRun) -> Iterator[_Entrant]:
    for name, way in WAYS[run.device.type].items():
        try:
            if run.op.batch == 1:
                entrant = _Entrant(name, way(run.weight[0], None, run.op.n), run.x[0])
            else:
                entrant = _Entrant(name, _batched(name, way, run), run.x)
            entrant()
        except RuntimeError:
            if name in ("blas", "blas-transposed"):
                raise
        else:
            yield entrant


def _batched(name: str, way: Way, run: GemmRun) -> Multiply:
    if name == "blas":
        return partial(torch.bmm, mat2=run.weight.contiguous().mT)
    if name == "blas-transposed":
        return partial(torch.bmm, mat2=run.weight.mT.contiguous())
    each = [way(weight, None, run.op.n) for weight in run.weight]
    return lambda x: torch.stack([multiply(rows) for multiply, rows in zip(each, x, strict=True)])


def _is_right(entrant: _Entrant, run: GemmRun) -> bool:
    ruling, _ = judge_output(run, entrant())
    return ruling.cause is None


def _fewer_threads(device: torch.device) -> list[int]:
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    return sorted({1, threads // 2} - {0, threads})


def _fastest(entrants: list[_Entrant], device: torch.device, seconds: float) -> _Entrant:
    times = best_times(entrants, device, seconds)
    return entrants[times.index(min(times))]
