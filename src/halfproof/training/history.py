"""What is kept of one run: a few copies of each parameter, and a few numbers for each step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfproof.tensors import is_plain
from halfproof.training.audit import SIXTEEN_BITS, AuditLog

_SAMPLE = 4096


class StepId(NamedTuple):
    """Identifies an optimizer step, so that it can be found in a run that skipped others."""

    backward_passes: int  # how many there were before it
    optimizer: int  # the position of its first parameter


@dataclass(frozen=True)
class OptimizerStep:
    is_taken: bool
    schedule: list[dict[str, Any]]  # each group's learning rate, betas and so on
    rng_state: Tensor  # after the step


@dataclass(eq=False)
class ParameterHistory:
    """What happened to one parameter in a run. Its copies are on the CPU, in FP32 or wider."""

    dtype: torch.dtype
    start: Tensor  # the initial weights, which `finish` cuts down to a sample
    update: Tensor  # the latest weights, from which `finish` subtracts the initial ones
    initial_norm: float
    name: str = ""
    end: Tensor = field(init=False)  # a sample of the last weights
    steps: int = 0
    # Behind a layer that starts at zero, as LoRA's does, the first steps' gradients are zero too.
    # So FP32's first run finds the step of the first that is not, and later runs are given it.
    first_gradient_step: int | None = None
    first_gradient: Tensor | None = None
    peak_gradient: Tensor | None = None  # of each element
    epsilon: float | None = None
    # For each tensor of the optimizer's state, how often one of its elements shrank.
    decreases: dict[str, int] = field(default_factory=dict)
    state_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    # Tensors of that state which may hold what 16-bit weights could not, as Kahan summation's does.
    remainders: list[Tensor] = field(default_factory=list)
    is_stale: bool = False  # whether a forward pass used a cast from before an optimizer step

    @classmethod
    def of(cls, parameter: Tensor) -> "ParameterHistory":
        start = copy_of(parameter)
        return cls(parameter.dtype, start, start.clone(), norm(start))

    def record_gradient(self, gradient: Tensor, scale: float) -> None:
        values = copy_of(gradient).div_(scale)
        if self.first_gradient_step is None and values.any():
            self.first_gradient_step = self.steps
        if self.first_gradient_step == self.steps:
            self.first_gradient = values
        peak = values.abs().bfloat16()  # which has FP32's range
        if self.steps == 0 or self.peak_gradient is None:
            self.peak_gradient = peak
        else:
            torch.maximum(self.peak_gradient, peak, out=self.peak_gradient)

    def record_remainders(self, state: dict[str, Any]) -> None:
        """Keeps the parts of the optimizer's state that are within a rounding of the weights."""
        if self.dtype not in SIXTEEN_BITS:
            return
        rounding = torch.finfo(self.dtype).eps * norm(self.update)
        self.remainders = [
            copy_of(tensor)
            for tensor in plain_tensors(state).values()
            if tensor.shape == self.update.shape and norm(tensor) <= rounding
        ]

    def finish(self) -> None:
        self.end = sample_of(self.update)
        self.update -= self.start
        self.start = sample_of(self.start)


@dataclass(eq=False)
class BufferHistory:
    """Samples of one buffer, at the first step and at the latest."""

    dtype: torch.dtype
    start: Tensor
    end: Tensor
    has_overflowed: bool = False

    def record(self, buffer: Tensor) -> None:
        self.end = sample_of(buffer)
        # A mask may rightly hold -inf.
        self.has_overflowed |= bool((buffer.isnan() | buffer.isposinf()).any())

    def changes_like(self, other: "BufferHistory") -> bool:
        """Whether it changed, in a way that can be compared with `other`. A cache may grow."""
        samples = (self.start, self.end, other.end)
        is_comparable = all(x.shape == self.start.shape and x.isfinite().all() for x in samples)
        return is_comparable and not self.start.equal(self.end)


@dataclass
class RunHistory:
    """All that was recorded of one call of the user's function."""

    precision: str
    device: str = "cpu"
    ranks: int = 1  # in the process group, while the loop ran
    # In the order that they were first stepped, which is how two runs' are paired.
    parameters: list[ParameterHistory] = field(default_factory=list)
    steps: dict[StepId, OptimizerStep] = field(default_factory=dict)
    losses: list[float | None] = field(default_factory=list)  # of each backward pass, unscaled
    seconds: dict[int, float] = field(default_factory=dict)  # of steps, by their backward passes
    scales: list[float] = field(default_factory=list)  # a GradScaler's, at each backward pass
    first_scale: float = 1.0  # at the first step that was taken
    # The first step after which some weights were not finite, and which they were.
    nonfinite: tuple[int, list[ParameterHistory]] | None = None
    buffers: dict[str, BufferHistory] = field(default_factory=dict)
    # For each copy that lags behind its weight, as an EMA does, the share of it that has moved.
    copies_moved: list[float] = field(default_factory=list)
    audit: AuditLog = field(default_factory=AuditLog)
    error: Exception | None = None

    @property
    def taken(self) -> list[StepId]:
        return [step_id for step_id, step in self.steps.items() if step.is_taken]


def count_steps(step_ids: list[StepId] | dict[StepId, OptimizerStep]) -> int:
    """How many steps there are, where optimizers that share a backward pass make one."""
    return len({step_id.backward_passes for step_id in step_ids})


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, which is all of it unless it is sharded."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def plain_tensors(state: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors in an optimizer's state, but for counters and for quantised ones."""
    tensors = {key: local(value) for key, value in state.items() if isinstance(value, Tensor)}
    return {
        key: tensor
        for key, tensor in tensors.items()
        if is_plain(tensor) and tensor.is_floating_point() and tensor.dim()
    }


def copy_of(tensor: Tensor) -> Tensor:
    values = local(tensor)
    values = values if values.layout == torch.strided else values.to_dense()
    values = torch.view_as_real(values) if values.is_complex() else values
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    return values.to("cpu", dtype, copy=True)


def sample_of(tensor: Tensor) -> Tensor:
    # An odd stride does not stay in one column.
    return copy_of(tensor.detach().flatten()[:: tensor.numel() // _SAMPLE | 1])


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.cpu().double()))
