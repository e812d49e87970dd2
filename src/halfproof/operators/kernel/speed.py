"""Times a kernel that has been shown to be right against its reference, in the same precision."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from halfproof.candidates.compile import NotCompiledError, graphs_so_far
from halfproof.candidates.configuration import Configuration
from halfproof.hardware.machine import DTYPES
from halfproof.operators.caching_allocator import caching_allocator
from halfproof.operators.compiling import always_compiled
from halfproof.operators.kernel.calls import Inputs, named_outputs
from halfproof.operators.kernel.kernel import Kernel
from halfproof.operators.kernel.variations import UPSTREAM
from halfproof.operators.speed import OpOutcome, judge_pairs, unless_emulated
from halfproof.operators.timing import benchmark_kernels
from halfproof.record.verdicts import Cause, Outcome, worst
from halfproof.tensors import map_tensors, tensors_in
from halfproof.timing.benchmark import Call


def time_kernel(
    kernel: Kernel, configuration: Configuration, seconds: float, min_speedup: float | None
) -> OpOutcome:
    """Benchmarks it at the given sizes. `min_speedup` must hold in every one of the benchmarks."""
    device = torch.device(configuration.device)
    inputs = Inputs.make(kernel, kernel.first, DTYPES[configuration.precision], device)
    passes = {"forward": False}
    if inputs.call_reference(inputs.dtype).gradients:
        passes["forward and backward"] = True
    seconds /= len(passes) * len(kernel.timed_against)

    benchmarks: dict[str, OpOutcome] = {}
    untimed = {}
    with caching_allocator(device) as warnings:
        for form, (name, backward) in product(kernel.timed_against, passes.items()):
            with always_compiled(), torch.set_grad_enabled(backward):
                try:
                    baseline = _baseline_call(form, inputs, backward)
                except Exception as error:  # as when there is no C++ compiler
                    cause = str(error).strip().partition("\n")[0]
                    untimed[form] = f"the {form} reference is not timed: {cause}"
                    continue
                candidate = _timed_call(kernel.function, inputs, backward)
                pairs = benchmark_kernels(baseline, candidate, device, seconds)
                benchmarks[f"{name} over {form}"] = judge_pairs(pairs, min_speedup)

    speedups = {name: evidence["speedup"] for name, (_, evidence) in benchmarks.items()}
    evidence = {"speedups": speedups, "warnings": (*warnings, *untimed.values())}
    if benchmarks:
        _, first = next(iter(benchmarks.values()))
        evidence |= first | {"speedup": min(speedups.values(), key=lambda each: each.value)}
    outcome = _outcome(benchmarks, list(untimed), min_speedup)
    return unless_emulated(outcome, configuration), evidence


def _outcome(
    benchmarks: dict[str, OpOutcome], untimed: list[str], min_speedup: float | None
) -> Outcome:
    """The worst of the benchmarks' outcomes, and of those the one with the lowest speed-up."""
    outcomes = {name: outcome for name, (outcome, _) in benchmarks.items()}
    is_slow = any(outcome.cause == Cause.SLOW for outcome in outcomes.values())
    if untimed and not is_slow and (min_speedup is not None or not benchmarks):
        reason = f"it could not be timed against the {untimed[0]} reference. See timed_against."
        return Outcome(Cause.UNMEASURED, reason)
    if min_speedup is None:
        return Outcome(None, "its speed is not judged.")
    verdict = worst(outcome.verdict for outcome in outcomes.values())
    deciding = [name for name, outcome in outcomes.items() if outcome.verdict == verdict]
    name = min(deciding, key=lambda each: benchmarks[each][1]["speedup"].value)
    return replace(outcomes[name], reason=f"for {name}, {outcomes[name].reason}")


def _baseline_call(form: str, inputs: Inputs, backward: bool) -> Call:
    reference = inputs.kernel.reference
    if form == "eager":
        return _timed_call(reference, inputs, backward)
    graphs_before = graphs_so_far()
    call = _timed_call(torch.compile(reference), inputs, backward)
    if graphs_so_far() == graphs_before:
        raise NotCompiledError("torch.compile compiled nothing, and ran it eagerly.")
    return call


def _timed_call(function: Callable[..., Any], inputs: Inputs, backward: bool) -> Call:
    """A call that can be repeated, and has been made once.

    What may be overwritten is copied inside it, for the kernel and the reference alike.
    """
    in_place = inputs.kernel.in_place
    leaves = map_tensors(Tensor.clone, inputs.arguments)
    leaves = replace(inputs, arguments=leaves).leaves(inputs.dtype, backward)
    overwritten = [position for position in range(len(leaves)) if position in in_place]

    def forward() -> Any:
        arguments = list(leaves)
        for position in overwritten:
            arguments[position] = map_tensors(Tensor.clone, arguments[position])
        return function(*arguments)

    outputs = named_outputs(forward())
    if not backward:
        return forward
    wanted = [leaf for leaf in tensors_in(leaves) if leaf.requires_grad]
    upstream = [inputs.upstream(name, each) for name, each in outputs.items() if each.requires_grad]

    def forward_and_backward() -> object:
        roots = [output for output in tensors_in(forward()) if output.requires_grad]
        given = map_tensors(Tensor.clone, upstream) if UPSTREAM in in_place else upstream
        return torch.autograd.grad(roots, wanted, given, allow_unused=True)

    forward_and_backward()
    return forward_and_backward
