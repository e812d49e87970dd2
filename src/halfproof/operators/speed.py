"""Times an operator that has been shown to be right.

It is benchmarked against FP32 in interleaved pairs, and a convolution against its other layout too.
A large case gets fewer pairs, or none where the two sides do not fit the budget together.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from statistics import median
from typing import Any

import torch
from torch import Tensor

from halfproof.candidates.configuration import Configuration
from halfproof.hardware import machine
from halfproof.hardware.machine import DTYPES
from halfproof.operators.activation import Activation
from halfproof.operators.budget import Budget, MatmulRun, allocate, estimate_seconds, gigabytes_held
from halfproof.operators.caching_allocator import caching_allocator
from halfproof.operators.cudnn import NotSupportedError
from halfproof.operators.operands import filled
from halfproof.operators.peak import bound, peak
from halfproof.operators.pinned import PinnedRun, WorkspaceError
from halfproof.operators.shapes import Convolution, Matmul
from halfproof.operators.timing import benchmark_kernels, sample_kernels, time_baselines
from halfproof.record.rows import Speedup
from halfproof.record.verdicts import Cause, Outcome
from halfproof.stats.speed import Timings, judge_speed, until_steady
from halfproof.timing.benchmark import Call, unjudged

# An outcome, and the fields of OpResult that hold the evidence for it.
OpOutcome = tuple[Outcome, dict[str, Any]]

# Ten samples take so little time that one slow spell can move their median severalfold. So timing
# goes on to 20 and then 40 while the interval's ends are more than this factor apart.
_WIDEST_INTERVAL = 1.5
_ACTIVATION_VALUES = (-4.0, 4.0)
# 56 sequences in BERT-large's feed-forward layer, of 32 tokens on a CPU and 512 on a GPU, whose
# cache would hold the shorter ones whole.
_CPU_SHAPE = (56 * 32, 4096)
_GPU_SHAPE = (56 * 512, 4096)
# At rare distances an input and its result clash in the cache, and a call takes 2.7x as long. So an
# activation's input moves between this many addresses.
_ADDRESSES = 8
_ADDRESS_STEP = 5 * 4096 + 2560 + 128  # elements: a few pages, and a few cache lines


def time_activation(
    op: Activation, configuration: Configuration, budget: Budget, min_speedup: float | None
) -> OpOutcome:
    device = torch.device(configuration.device)
    fp32_inputs = _shifting_inputs(op, torch.float32, device)
    inputs = _shifting_inputs(op, DTYPES[configuration.precision], device)
    with caching_allocator(device) as warnings:
        # This gets the whole budget. The check is quick, unless it waited for the kernels to build.
        pairs = benchmark_kernels(
            _call_on_each(op, fp32_inputs), _call_on_each(op, inputs), device, budget.seconds
        )
        outcome, evidence = judge_pairs(pairs, min_speedup)
        if op.rivals:
            evidence |= time_baselines({"This": op.function, **op.rivals}, inputs[0])
    evidence["warnings"] = warnings + evidence.get("warnings", ())
    return unless_emulated(outcome, configuration), evidence


def unless_emulated(outcome: Outcome, configuration: Configuration) -> Outcome:
    """The outcome of a timing, or a skip if the device only emulates the precision."""
    device = torch.device(configuration.device)
    precision = configuration.precision
    if machine.is_native(precision, device):
        return outcome
    reason = f"this {device.type} only emulates {precision}, so its time is only shown."
    return Outcome(Cause.NO_HARDWARE, reason)


def _shifting_inputs(op: Activation, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Inputs at several addresses. They overlap, so they take no more of the cache than one."""
    shape = op.shape or (_CPU_SHAPE if device.type == "cpu" else _GPU_SHAPE)
    size = math.prod(shape)
    values = filled([size + _ADDRESSES * _ADDRESS_STEP], dtype, device, 0, _ACTIVATION_VALUES)
    starts = [number * _ADDRESS_STEP for number in range(_ADDRESSES)]
    return [values.narrow(0, start, size).view(shape) for start in starts]


def _call_on_each(op: Activation, inputs: list[Tensor]) -> Call:
    in_turn = cycle(inputs)
    return lambda: op.function(next(in_turn))


def time_matmul(
    run: MatmulRun,
    call_seconds: float,
    configuration: Configuration,
    budget: Budget,
    min_speedup: float | None,
) -> OpOutcome:
    """Times a GEMM or a convolution, beside FP32 and beside the machine's peak.

    `call_seconds` is how long the checked call took. It is the only sample if the budget has no
    time for another.
    """
    op = run.op
    precision = configuration.precision
    device = run.device
    if not machine.is_native(precision, device):
        reason = f"this {device.type} only emulates {precision}, so it is not timed."
        return Outcome(Cause.NO_HARDWARE, reason), {}

    with budget.paused():
        peak_gflops = peak(precision, device).rate / 1e9
        bound_by = bound(op, precision, device)
    seconds = budget.left
    if isinstance(op, Convolution):
        seconds *= 0.6  # the rest is for the other layout, and for PyTorch's own choice of kernel
    pairs = None
    if precision != "fp32":
        pairs = _pairs_with(op.unpinned, "fp32", run, call_seconds, configuration, budget, seconds)
    if pairs:
        outcome, evidence = judge_pairs(pairs, min_speedup)
        del pairs  # and with them FP32's operands
    else:
        outcome = _outcome_without_fp32(precision, min_speedup)
        spare = seconds - 3 * call_seconds  # two calls warm up, and one sample is always taken
        samples = sample_kernels(run, device, spare) if spare > 0 else [call_seconds]
        evidence = {"samples": tuple(until_steady(samples, _WIDEST_INTERVAL))}
    if isinstance(run, PinnedRun):
        evidence |= _time_unpinned(run, call_seconds, configuration, budget)
    if isinstance(op, Convolution):
        evidence["nhwc_speedup"] = _nhwc_speedup(op, run, call_seconds, configuration, budget)

    gflops = op.flops / median(evidence["samples"]) / 1e9
    # It can pass 100%, since another size or kernel may beat the peak's. A convolution's FLOPs also
    # include the taps on its padding, which a kernel may skip.
    efficiency = gflops / peak_gflops
    evidence.update(gflops=gflops, peak_gflops=peak_gflops, efficiency=efficiency, bound=bound_by)
    reason = f"it runs at {gflops:,.1f} GFLOP/s, {efficiency:.0%} of the peak"
    if evidence.get("unpinned_gflops"):
        reason += f", and PyTorch's own choice at {evidence['unpinned_gflops']:,.1f}"
    return replace(outcome, reason=f"{reason}; {outcome.reason}"), evidence


def _pairs_with(
    baseline: Matmul,
    baseline_precision: str,
    run: MatmulRun,
    call_seconds: float,
    configuration: Configuration,
    budget: Budget,
    seconds: float,
) -> Iterator[Timings] | None:
    """Pairs of the baseline's time and `run`'s, or None if the two do not fit the budget."""
    gigabytes = gigabytes_held(baseline, baseline_precision)
    gigabytes += gigabytes_held(run.op, configuration.precision)
    # It takes three pairs at least, since warming up takes up to two.
    if gigabytes > budget.gigabytes or 3 * call_seconds > seconds:
        return None
    limit = seconds / 3 - call_seconds
    pair_seconds = call_seconds + estimate_seconds(baseline, baseline_precision, run.device, limit)
    if 3 * pair_seconds > seconds:
        return None
    baseline_run = allocate(baseline, baseline_precision, run.device)
    return benchmark_kernels(baseline_run, run, run.device, seconds - 3 * pair_seconds)


def _time_unpinned(
    run: MatmulRun, call_seconds: float, configuration: Configuration, budget: Budget
) -> dict[str, Any]:
    """The result's fields for the kernel that PyTorch chooses, beside a pinned algorithm."""
    op = run.op.unpinned
    precision = configuration.precision
    pairs = _pairs_with(op, precision, run, call_seconds, configuration, budget, budget.left / 2)
    if pairs is None:
        return {}
    _, timings = unjudged(pairs)
    seconds = median(unpinned for unpinned, _ in timings)
    del pairs  # and with them the baseline's operands
    _, kernel = allocate(op, precision, run.device).run_and_name()
    return {"unpinned_kernel": kernel, "unpinned_gflops": op.flops / seconds / 1e9}


def judge_pairs(pairs: Iterator[Timings], min_speedup: float | None) -> OpOutcome:
    """The speed-up and the samples behind it. It is judged only if it has a limit."""
    if min_speedup is None:
        speedup, drawn = unjudged(pairs, _WIDEST_INTERVAL)
        outcome = Outcome(None, f"the speed-up over FP32 is {speedup.value:.2f}x, not judged.")
    else:
        outcome, speedup, drawn = judge_speed(pairs, min_speedup, _WIDEST_INTERVAL)
    baseline, samples = zip(*drawn, strict=True)
    return outcome, {"speedup": speedup, "samples": samples, "baseline_samples": baseline}


def _outcome_without_fp32(precision: str, min_speedup: float | None) -> Outcome:
    if precision == "fp32":
        return Outcome(None, "it is the baseline.")
    cause = None if min_speedup is None else Cause.NOISY
    return Outcome(cause, "FP32 does not fit the budget beside it. Give more time or memory.")


def _nhwc_speedup(
    op: Convolution,
    run: MatmulRun,
    call_seconds: float,
    configuration: Configuration,
    budget: Budget,
) -> Speedup | None:
    """The speed-up of NHWC over NCHW, whichever the case lists. None if it cannot be measured."""
    if isinstance(run, PinnedRun) and (op.filter_layout or op.output_layout):
        return None
    layout = "NCHW" if op.layout == "NHWC" else "NHWC"
    other = replace(op, layout=layout, filter_layout=None, output_layout=None)
    try:
        pairs = _pairs_with(
            other, configuration.precision, run, call_seconds, configuration, budget, budget.left
        )
    except (NotSupportedError, WorkspaceError):  # the pinned algorithm has only this layout
        return None
    if pairs is None:
        return None
    if op.layout == "NCHW":
        pairs = ((nchw, nhwc) for nhwc, nchw in pairs)
    speedup, _ = unjudged(pairs)
    return speedup


def with_speed(accuracy: OpOutcome, speed: OpOutcome) -> OpOutcome:
    """Joins a passed check and its timing. The verdict is the timing's."""
    accuracy_outcome, accuracy_evidence = accuracy
    speed_outcome, speed_evidence = speed
    sentence = speed_outcome.reason[:1].upper() + speed_outcome.reason[1:]
    outcome = replace(speed_outcome, reason=f"{accuracy_outcome.reason} {sentence}")
    warnings = accuracy_evidence.get("warnings", ()) + speed_evidence.get("warnings", ())
    return outcome, accuracy_evidence | speed_evidence | {"warnings": warnings}
