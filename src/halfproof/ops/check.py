"""Is this operator right at this precision, and how fast is it?"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from halfproof.checks.bench import reason_to_skip
from halfproof.errors import UsageError
from halfproof.judge.limits import require_positive
from halfproof.judge.verdicts import Cause, Ruling
from halfproof.measure import machine
from halfproof.measure.isolation import pin_true_fp32, state_preserved
from halfproof.measure.runner import CandidateError
from halfproof.ops.activation import Activation, sweep
from halfproof.ops.budget import DEFAULT_GIGABYTES, DEFAULT_SECONDS, Budget, Run, allocate
from halfproof.ops.result import OpResult
from halfproof.ops.shapes import Convolution, Gemm, Product
from halfproof.ops.speed import Judged, time_activation, time_product
from halfproof.ops.sums import judge_sums
from halfproof.variant import Variant

Op = Activation | Gemm | Convolution


def check_op(
    op: Op,
    precision: str,
    *,
    device: str = "cpu",
    threads: int | None = None,
    timed: bool = False,
    min_speedup: float | None = None,
    budget: float = DEFAULT_SECONDS,
    memory: float = DEFAULT_GIGABYTES,
) -> OpResult:
    """Checks an operator against float64, in at most about `budget` seconds and `memory` GB.

    With `timed`, one that is right is then timed beside FP32. `min_speedup` also judges that.
    """
    if not isinstance(op, Op):
        raise UsageError(f"Expected an hp.Activation or an entry of hp.read_ops, not {op!r}.")
    if min_speedup is not None:
        require_positive("min_speedup", min_speedup)
    timed = timed or min_speedup is not None
    variant, spending = (
        Variant.of(precision, device=device, threads=threads),
        Budget(budget, memory),
    )
    ruling, evidence = reason_to_skip_op(op, variant), dict[str, Any]()
    if ruling is None:
        with pinned(variant):
            threads = torch.get_num_threads() if timed else None
            try:
                if isinstance(op, Activation):
                    ruling, evidence = _check_activation(op, variant, spending, timed, min_speedup)
                else:
                    ruling, evidence = _check_product(op, variant, spending, timed, min_speedup)
            except (RuntimeError, CandidateError) as error:
                ruling = Ruling(Cause.ERROR, f"it raised {error.__cause__ or error}")
    if not isinstance(op, Activation):
        evidence |= {"shape": op.to_dict(), "warnings": op.notes}
    return OpResult(
        op="activation" if isinstance(op, Activation) else op.op,
        case=op.name,
        precision=precision,
        mode="speed" if timed else "accuracy",
        backend="native",
        device=variant.device,
        threads=threads,
        verdict=ruling.verdict,
        cause=ruling.cause,
        reason=ruling.reason,
        **evidence,
    )


def named_apart(ops: Iterable[Op]) -> list[Op]:
    """Case files repeat labels and shapes, but each row of the results needs its own name."""
    seen, renamed = Counter[str](), list[Op]()
    for op in ops:
        seen[op.name] += 1
        if seen[op.name] > 1 and not isinstance(op, Activation):
            op = replace(op, label=f"{op.label} #{seen[op.name]}".strip())
        renamed.append(op)
    return renamed


def reason_to_skip_op(op: Op, variant: Variant) -> Ruling | None:
    if skipped := reason_to_skip(variant):
        return skipped
    if not isinstance(op, Activation):
        return Ruling(Cause.UNAVAILABLE, f"{op.unsupported}.") if op.unsupported else None
    if variant.precision == "fp32":
        return Ruling(Cause.UNAVAILABLE, "only a 16-bit format has few enough values to try.")
    if op.needs_onednn and variant.device_type != "cpu":
        return Ruling(Cause.UNAVAILABLE, "it runs only on the CPU.")
    if op.needs_onednn and not machine.is_native(variant.precision, torch.device("cpu")):
        return Ruling(Cause.NO_HARDWARE, f"oneDNN has no {variant.precision} on this CPU.")
    return None


@contextmanager
def pinned(variant: Variant) -> Iterator[None]:
    """True FP32, and FP32 sums throughout: by default cuBLAS may add partial sums in 16 bits."""
    matmul = torch.backends.cuda.matmul
    switches = [f"allow_{name}_reduced_precision_reduction" for name in ("bf16", "fp16")]
    before = {switch: getattr(matmul, switch) for switch in switches}
    with state_preserved(torch.device(variant.device)):
        pin_true_fp32(variant.threads)
        try:
            for switch in switches:
                setattr(matmul, switch, False)
            yield
        finally:
            for switch, value in before.items():
                setattr(matmul, switch, value)


def judge_output(run: Run, output: Tensor, kernel: str = "") -> Judged:
    if output.dtype != run.dtype:
        return Ruling(Cause.NOT_LOW_PRECISION, f"it returns {output.dtype}, not {run.dtype}."), {}
    if not all(end.isfinite() for end in (output.amin(), output.amax())):
        count = int((~output.isfinite()).sum())
        return Ruling(Cause.NONFINITE, f"{count:,} of {output.numel():,} are not finite."), {}
    sums, findings = run.sums(output), []
    ruling, worst = judge_sums(sums, run.dtype)
    if ruling.cause and (roundings := run.known_roundings(kernel)):
        ruling, _ = judge_sums(sums, run.dtype, roundings)
        if ruling.cause is None:
            findings.append(
                f"{kernel} keeps its running total in 16 bits over {roundings:,} steps, and is "
                f"off by up to {worst.ulps:.3g} ulps"
            )
    direction = run.op.direction if isinstance(run.op, Convolution) else "forward"
    return ruling, {"errors": {direction: worst}, "findings": tuple(findings)}


def _check_activation(
    op: Activation, variant: Variant, budget: Budget, timed: bool, min_speedup: float | None
) -> Judged:
    device = torch.device(variant.device)
    ruling, evidence = sweep(op, variant.precision, device)
    if ruling.cause or not timed:
        return ruling, evidence
    return _both((ruling, evidence), time_activation(op, variant, budget, min_speedup))


def _check_product(
    op: Product, variant: Variant, budget: Budget, timed: bool, min_speedup: float | None
) -> Judged:
    device = torch.device(variant.device)
    if refusal := budget.refusal(op, variant.precision, device):
        return refusal, {}
    run = allocate(op, variant.precision, device)
    start = perf_counter()
    output, kernel = run.run_and_name()
    seconds = perf_counter() - start
    ruling, evidence = judge_output(run, output, kernel)
    evidence["kernel"] = kernel
    del output
    if ruling.cause or not timed:
        return ruling, evidence
    return _both((ruling, evidence), time_product(run, seconds, variant, budget, min_speedup))


def _both(accuracy: Judged, speed: Judged) -> Judged:
    reason = f"{accuracy[0].reason} {speed[0].reason[:1].upper()}{speed[0].reason[1:]}"
    return replace(speed[0], reason=reason), accuracy[1] | speed[1]
