"""How far one run's updates and first gradients are from FP32's, and in which direction."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import astuple, dataclass
from statistics import fmean, median
from typing import NamedTuple, Self

import torch
from torch import Tensor

from halfproof.training import ranks
from halfproof.training.audit import SIXTEEN_BITS
from halfproof.training.history import BufferHistory, ParameterHistory, RunHistory, norm, sample_of

# A gradient under this share of the median tensor's may be only rounding noise, as that of a key's
# bias is, or of a bias before BatchNorm. So may an element under this share of its own tensor's.
_FAINT = 1e-4
_LOUDER = 8  # times FP32's, from which a faint gradient is known to be noise without a control
# A 16-bit tensor whose whole update spans fewer gaps between its values is too coarse to judge on
# its own, since stochastic rounding might not move it at all.
_FEWEST_GAPS = 30


@dataclass(frozen=True)
class Error:
    """A difference from an expected vector, as sums that add up over tensors and over ranks.

    Its `size` has two parts at right angles. The `bias` lies along the expected vector, which it
    makes too short or too long. The `noise` is the rest. All three are relative to that vector.
    """

    difference_squared: float = 0.0
    product: float = 0.0  # of the difference and the expected vector
    expected_squared: float = 0.0
    expected_fourth: float = 0.0
    resolution_squared: float = 0.0  # of a difference that is too small for FP32 to hold

    @classmethod
    def of(cls, difference: Tensor, expected: Tensor, resolution: float = 0.0) -> Self:
        difference, expected = difference.double().flatten(), expected.double().flatten()
        squares = expected.square()
        return cls(
            difference_squared=float(difference @ difference),
            product=float(difference @ expected),
            expected_squared=float(squares.sum()),
            expected_fourth=float(squares @ squares),
            resolution_squared=resolution**2,
        )

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))

    @property
    def size(self) -> float:
        distance = math.sqrt(self.difference_squared) - math.sqrt(self.resolution_squared)
        if distance <= 0:
            return 0.0
        if not self.expected_squared or not math.isfinite(distance):
            return math.inf
        return distance / math.sqrt(self.expected_squared)

    @property
    def cosine(self) -> float:
        """Between the difference and the expected vector. It is negative if the result is short."""
        lengths = math.sqrt(self.difference_squared * self.expected_squared)
        return self.product / lengths if 0 < lengths < math.inf else 0.0

    @property
    def bias(self) -> float:
        return self.size * abs(self.cosine) if self.cosine else 0.0

    @property
    def slope(self) -> float:
        """The result's length along the expected vector, as a multiple of that vector."""
        return 1 + self.product / self.expected_squared

    @property
    def noise(self) -> float:
        return self.size * math.sqrt(max(1 - self.cosine**2, 0.0))

    @property
    def elements(self) -> float:
        """How many elements the expected vector is spread over. A few large ones count as few."""
        return self.expected_squared**2 / self.expected_fourth if self.expected_fourth else 1.0


@dataclass(frozen=True)
class TensorErrors:
    """The errors of one parameter. A buffer has only an `update`."""

    update: Error
    gradient: Error = Error()
    along_weights: Error = Error()  # the update's difference, against the weights
    is_buffer: bool = False
    is_16_bit: bool = False  # and with no remainder, so that it is rounded at every step
    gaps: float = 0.0  # between 16-bit values, that FP32's update spans in all its elements
    gradient_size: float = 0.0  # FP32's

    @classmethod
    def total(cls, shards: list[Self]) -> Self:
        return cls(
            update=Error.total(shard.update for shard in shards),
            gradient=Error.total(shard.gradient for shard in shards),
            along_weights=Error.total(shard.along_weights for shard in shards),
            is_buffer=shards[0].is_buffer,
            is_16_bit=shards[0].is_16_bit,
            gaps=sum(shard.gaps for shard in shards),
            gradient_size=max(shard.gradient_size for shard in shards),
        )


class Subject(NamedTuple):
    """Something whose error is judged."""

    metric: str  # whose limit it is held to
    part: str  # "update" or "first gradient"
    tensor: str = ""  # empty for the whole model


WHOLE_UPDATE = Subject("update_error", "update")
WHOLE_GRADIENT = Subject("gradient_error", "first gradient")
COARSE_UPDATE = Subject("tensor_error", "update", "the 16-bit weights")


@dataclass(frozen=True)
class RunErrors:
    tensors: dict[str, TensorErrors]  # by name
    left_out: tuple[str, ...] = ()  # the tensors that have no true gradient

    @property
    def has_16_bit_weights(self) -> bool:
        return any(each.is_16_bit and not each.is_buffer for each in self.tensors.values())

    def along_weights(self) -> tuple[float, float]:
        """The mean cosine between a tensor's error and its weights, and its standard error."""
        parts = [each.along_weights for each in self.tensors.values() if each.update.size]
        parts = [part for part in parts if part.expected_squared]
        if not parts:
            return 0.0, math.inf
        shares = [math.sqrt(part.elements) for part in parts]
        cosine = fmean([part.cosine for part in parts], shares)
        return cosine, math.sqrt(len(parts)) / sum(shares)

    def without(self, names: Collection[str]) -> "RunErrors":
        kept = {name: each for name, each in self.tensors.items() if name not in names}
        return RunErrors(kept, (*self.left_out, *(n for n in self.tensors if n not in kept)))

    def noise(self, least_error: float) -> list[str]:
        """The tensors with no gradient, or with a faint one whose error is over `least_error`.

        Their gradients are rounding noise, which Adam scales up into full steps.
        """
        parameters = {name: each for name, each in self.tensors.items() if not each.is_buffer}
        sizes = [each.gradient_size for each in parameters.values() if each.gradient_size]
        faint = _FAINT * median(sizes or [0.0])
        return [
            name
            for name, each in parameters.items()
            if not each.gradient_size
            or (each.gradient_size < faint and each.gradient.size > least_error)
        ]

    def of(self, subject: Subject) -> Error:
        if subject.tensor in self.tensors:
            parts = [self.tensors[subject.tensor]]
        else:
            parts = [each for each in self.tensors.values() if not each.is_buffer]
        if subject == COARSE_UPDATE and self.has_16_bit_weights:  # a control has none
            parts = [each for each in parts if each.is_16_bit]
        return Error.total(p.update if subject.part == "update" else p.gradient for p in parts)

    def subjects(self) -> list[Subject]:
        subjects = [WHOLE_UPDATE, WHOLE_GRADIENT]
        for name, each in self.tensors.items():
            is_coarse = each.is_16_bit and not each.is_buffer and each.gaps < _FEWEST_GAPS
            subjects.append(COARSE_UPDATE if is_coarse else Subject("tensor_error", "update", name))
            subjects.append(Subject("tensor_error", "first gradient", name))
        return list(dict.fromkeys(subjects))


def errors_between(fp32: RunHistory, other: RunHistory) -> RunErrors:
    """The errors over all ranks, each of which must call it."""
    shards: dict[str, list[TensorErrors]] = defaultdict(list)
    for tensors in ranks.gather(dict(_own_errors(fp32, other))):
        for name, shard in tensors.items():
            if shard not in shards[name]:  # DDP's replicas are alike, and count once
                shards[name].append(shard)
    errors = RunErrors({name: TensorErrors.total(each) for name, each in shards.items()})
    return errors.without(errors.noise(_LOUDER))


def _own_errors(fp32: RunHistory, other: RunHistory) -> Iterator[tuple[str, TensorErrors]]:
    for expected, actual in zip(fp32.parameters, other.parameters, strict=True):
        if expected.peak_gradient is not None or actual.peak_gradient is not None:
            yield expected.name, _parameter_errors(expected, actual)
    for name, buffer in fp32.buffers.items():
        if name in other.buffers and buffer.changes_like(other.buffers[name]):
            yield name, _buffer_errors(buffer, other.buffers[name])


def _parameter_errors(expected: ParameterHistory, actual: ParameterHistory) -> TensorErrors:
    # The first gradient's size would not do, since it may be zero in most elements.
    peak = torch.zeros_like(expected.update)
    if expected.peak_gradient is not None:
        peak = expected.peak_gradient
    root_of_count = max(peak.numel(), 1) ** 0.5
    gradient_size = norm(peak) / root_of_count
    # A part of a tensor may have no true gradient too, as the key's third of a fused bias.
    mask = peak >= _FAINT * gradient_size
    update = expected.update * mask
    difference = actual.update * mask - update
    compensated = _compensated(difference, actual.remainders)
    if compensated is not None:
        difference = compensated * mask
    gap = torch.finfo(actual.dtype).eps * expected.initial_norm / root_of_count
    gradient = first_gradient(expected)
    return TensorErrors(
        update=Error.of(difference, update, resolution(expected)),
        gradient=Error.of(first_gradient(actual) - gradient, gradient),
        along_weights=_along_weights(sample_of(difference), sample_of(update), expected.start),
        is_16_bit=actual.dtype in SIXTEEN_BITS and compensated is None,
        gaps=float(update.abs().sum()) / gap if gap else math.inf,
        gradient_size=gradient_size,
    )


def _compensated(difference: Tensor, remainders: list[Tensor]) -> Tensor | None:
    """What is left of the difference, if the optimizer holds most of it back for later steps."""
    # Whether a remainder is added or taken away is the optimizer's own choice.
    rests = (difference + sign * remainder for remainder in remainders for sign in (1, -1))
    return next((rest for rest in rests if norm(rest) < norm(difference) / 2), None)


def _along_weights(difference: Tensor, update: Tensor, weights: Tensor) -> Error:
    """Compares the difference with the part of the weights that is at right angles to the update.

    An update that is only too short or too long is then not taken for a change in weight decay.
    """
    direction = torch.nn.functional.normalize(update.double(), dim=0)
    return Error.of(difference, weights - (weights.double() @ direction) * direction)


def _buffer_errors(expected: BufferHistory, actual: BufferHistory) -> TensorErrors:
    # From FP32's start, since a loop that skips its first steps is first seen later.
    update = expected.end - expected.start
    difference = actual.end - expected.start.to(actual.dtype) - update
    least = torch.finfo(expected.dtype).eps * norm(expected.start)
    return TensorErrors(
        update=Error.of(difference, update, least),
        is_buffer=True,
        is_16_bit=actual.dtype in SIXTEEN_BITS,
    )


def resolution(parameter: ParameterHistory) -> float:
    """The least difference between two updates of this parameter that FP32 can tell apart."""
    return torch.finfo(parameter.update.dtype).eps * parameter.initial_norm


def first_gradient(parameter: ParameterHistory) -> Tensor:
    """The parameter's first gradient, or zeros if it never had one."""
    if parameter.first_gradient is None:
        return torch.zeros_like(parameter.update)
    return parameter.first_gradient
