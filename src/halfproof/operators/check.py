"""Is this operator right at this precision, and how fast is it?"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from halfproof.candidates.variant import Variant
from halfproof.check.session import reason_to_skip
from halfproof.errors import UsageError, require_one_of
from halfproof.hardware import machine
from halfproof.hardware.precision import DEFAULT_PRECISIONS
from halfproof.hardware.switches import pin_true_fp32, state_preserved
from halfproof.operators.activation import Activation, sweep
from halfproof.operators.budget import DEFAULT_GIGABYTES, DEFAULT_SECONDS, Budget, Run, allocate
from halfproof.operators.shapes import Convolution, Gemm, Matmul
from halfproof.operators.speed import Judged, time_activation, time_matmul
from halfproof.operators.sums import judge_sums
from halfproof.record.limits import require_positive
from halfproof.record.rows import OpResult
from halfproof.record.verdicts import Cause, Outcome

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
    require_one_of("precision for an operator", precision, DEFAULT_PRECISIONS)
    timed = timed or min_speedup is not None
    variant, spending = (
        Variant.of(precision, device=device, threads=threads),
        Budget(budget, memory),
    )
    outcome, evidence = reason_to_skip_op(op, variant), dict[str, Any]()
    if outcome is None:
        with pinned(variant):
            threads = torch.get_num_threads() if timed else None
            try:
                if isinstance(op, Activation):
                    outcome, evidence = _check_activation(op, variant, spending, timed, min_speedup)
                else:
                    outcome, evidence = _check_matmul(op, variant, spending, timed, min_speedup)
            except RuntimeError as error:
                outcome = Outcome(Cause.ERROR, f"it raised {error}")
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
        verdict=outcome.verdict,
        cause=outcome.cause,
        reason=outcome.reason,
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


def reason_to_skip_op(op: Op, variant: Variant) -> Outcome | None:
    if skipped := reason_to_skip(variant):
        return skipped
    if not isinstance(op, Activation):
        return Outcome(Cause.UNAVAILABLE, f"{op.unsupported}.") if op.unsupported else None
    if variant.precision == "fp32":
        return Outcome(Cause.UNAVAILABLE, "only a 16-bit format has few enough values to try.")
    if op.needs_onednn and variant.device_type != "cpu":
        return Outcome(Cause.UNAVAILABLE, "it runs only on the CPU.")
    if op.needs_onednn and not machine.is_native(variant.precision, torch.device("cpu")):
        return Outcome(Cause.NO_HARDWARE, f"oneDNN has no {variant.precision} on this CPU.")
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
        return Outcome(Cause.NOT_LOW_PRECISION, f"it returns {output.dtype}, not {run.dtype}."), {}
    if not all(end.isfinite() for end in (output.amin(), output.amax())):
        count = int((~output.isfinite()).sum())
        return Outcome(Cause.NONFINITE, f"{count:,} of {output.numel():,} are not finite."), {}
    sums, findings = run.sums(output), []
    outcome, worst = judge_sums(sums, run.dtype)
    if outcome.cause and (roundings := run.known_roundings(kernel)):
        outcome, _ = judge_sums(sums, run.dtype, roundings)
        if outcome.cause is None:
            findings.append(
                f"{kernel} keeps its running total in 16 bits over {roundings:,} steps, and is "
                f"off by up to {worst.ulps:.3g} ulps"
            )
    direction = run.op.direction if isinstance(run.op, Convolution) else "forward"
    return outcome, {"errors": {direction: worst}, "findings": tuple(findings)}


def _check_activation(
    op: Activation, variant: Variant, budget: Budget, timed: bool, min_speedup: float | None
) -> Judged:
    device = torch.device(variant.device)
    outcome, evidence = sweep(op, variant.precision, device)
    if outcome.cause or not timed:
        return outcome, evidence
    return _both((outcome, evidence), time_activation(op, variant, budget, min_speedup))


def _check_matmul(
    op: Matmul, variant: Variant, budget: Budget, timed: bool, min_speedup: float | None
) -> Judged:
    device = torch.device(variant.device)
    if refusal := budget.refusal(op, variant.precision, device):
        return refusal, {}
    run = allocate(op, variant.precision, device)
    start = perf_counter()
    output, kernel = run.run_and_name()
    seconds = perf_counter() - start
    outcome, evidence = judge_output(run, output, kernel)
    evidence["kernel"] = kernel
    del output
    if outcome.cause or not timed:
        return outcome, evidence
    return _both((outcome, evidence), time_matmul(run, seconds, variant, budget, min_speedup))


def _both(accuracy: Judged, speed: Judged) -> Judged:
    reason = f"{accuracy[0].reason} {speed[0].reason[:1].upper()}{speed[0].reason[1:]}"
    return replace(speed[0], reason=reason), accuracy[1] | speed[1]
