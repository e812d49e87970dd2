"""`hp.check_op`: checks one operator at one precision against float64, and then times it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from halfproof.candidates.configuration import Configuration
from halfproof.check.skips import reason_to_skip
from halfproof.errors import UsageError, require_one_of
from halfproof.hardware import machine
from halfproof.hardware.precision import DEFAULT_PRECISIONS
from halfproof.hardware.switches import pin_true_fp32, state_preserved
from halfproof.operators.activation import Activation
from halfproof.operators.budget import DEFAULT_GIGABYTES, DEFAULT_SECONDS, Budget
from halfproof.operators.check_activation import check_activation
from halfproof.operators.check_matmul import check_matmul, check_pinned
from halfproof.operators.kernel.check import check_kernel
from halfproof.operators.kernel.kernel import Kernel
from halfproof.operators.pinned import is_pinned, warnings_for
from halfproof.operators.shapes import Convolution, Gemm, Matmul
from halfproof.operators.speed import OpOutcome
from halfproof.record.limits import require_positive
from halfproof.record.rows import OpResult
from halfproof.record.verdicts import Cause, Outcome

Op = Activation | Kernel | Gemm | Convolution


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

    With `timed`, one that is right is then timed beside FP32, or a kernel beside its reference.
    `min_speedup` also judges that.
    """
    if not isinstance(op, Op):
        raise UsageError(
            f"Expected an hp.Activation, an hp.Kernel or an entry of hp.read_ops, not {op!r}."
        )
    if min_speedup is not None:
        require_positive("min_speedup", min_speedup)
    require_one_of("precision for an operator", precision, DEFAULT_PRECISIONS)
    timed = timed or min_speedup is not None
    configuration = Configuration.of(precision, device=device, threads=threads)
    allowance = Budget(budget, memory)
    evidence: dict[str, Any] = {}
    outcome = reason_to_skip_op(op, configuration)
    if outcome is None:
        with fp32_accumulation(configuration):
            threads = torch.get_num_threads() if timed else None
            try:
                outcome, evidence = _check(op, configuration, allowance, timed, min_speedup)
            except RuntimeError as error:
                outcome = Outcome(Cause.ERROR, f"it raised {error}")
    if isinstance(op, Kernel):
        evidence["shape"] = dict(op.first.sizes)
    elif isinstance(op, Matmul):
        warnings = tuple(warnings_for(op, precision, configuration.device_type))
        evidence |= {"shape": op.to_dict(), "warnings": warnings}
    return OpResult(
        op=op.op,
        case=op.name,
        precision=precision,
        mode="speed" if timed else "accuracy",
        backend="native",
        device=configuration.device,
        threads=threads,
        verdict=outcome.verdict,
        cause=outcome.cause,
        reason=outcome.reason,
        **evidence,
    )


def named_apart(ops: Iterable[Op]) -> list[Op]:
    """The operators, with "#2" and so on added to the labels of those whose names repeat.

    Case files repeat labels and shapes, but each row of the results needs its own name.
    """
    seen: Counter[str] = Counter()
    renamed: list[Op] = []
    for op in ops:
        seen[op.name] += 1
        if seen[op.name] > 1 and isinstance(op, Kernel):
            op = replace(op, name=f"{op.name} #{seen[op.name]}")
        elif seen[op.name] > 1 and isinstance(op, Matmul):
            op = replace(op, label=f"{op.label} #{seen[op.name]}".strip())
        renamed.append(op)
    return renamed


def repeated_on(device_type: str, ops: Iterable[Op]) -> list[bool]:
    """For each operator, whether it would repeat an earlier one on this kind of device.

    That is so of convolutions that differ only in a cuDNN algorithm, where none can be pinned.
    """
    seen: set[Matmul] = set()
    repeated = []
    for op in ops:
        if isinstance(op, Convolution) and op.algorithm and not is_pinned(op, device_type):
            work = replace(op.unpinned, label="", listed_type=None)
            repeated.append(work in seen)
            seen.add(work)
        else:
            repeated.append(False)
    return repeated


def reason_to_skip_op(op: Op, configuration: Configuration) -> Outcome | None:
    if skipped := reason_to_skip(configuration):
        return skipped
    if isinstance(op, Matmul):
        return Outcome(Cause.UNAVAILABLE, f"{op.unsupported}.") if op.unsupported else None
    if isinstance(op, Activation) and configuration.precision == "fp32":
        return Outcome(Cause.UNAVAILABLE, "only a 16-bit format has few enough values to try.")
    if op.needs_onednn and configuration.device_type != "cpu":
        return Outcome(Cause.UNAVAILABLE, "it runs only on the CPU.")
    if op.needs_onednn and not torch.backends.mkldnn.is_available():
        return Outcome(Cause.UNAVAILABLE, "this PyTorch was built without oneDNN.")
    if op.needs_onednn and not machine.is_native(configuration.precision, torch.device("cpu")):
        return Outcome(Cause.NO_HARDWARE, f"oneDNN has no {configuration.precision} on this CPU.")
    return None


@contextmanager
def fp32_accumulation(configuration: Configuration) -> Iterator[None]:
    """Pins true FP32 and FP32 accumulation. By default cuBLAS may add partial sums in 16 bits."""
    with state_preserved(torch.device(configuration.device)):
        pin_true_fp32(configuration.threads)
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
        yield


def _check(
    op: Op, configuration: Configuration, budget: Budget, timed: bool, min_speedup: float | None
) -> OpOutcome:
    if isinstance(op, Activation):
        return check_activation(op, configuration, budget, timed, min_speedup)
    if isinstance(op, Kernel):
        return check_kernel(op, configuration, budget, timed, min_speedup)
    if isinstance(op, Convolution) and is_pinned(op, configuration.device_type):
        return check_pinned(op, configuration, budget, timed, min_speedup)
    return check_matmul(op, configuration, budget, timed, min_speedup)
