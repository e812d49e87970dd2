"""How far a kernel's results may be from float64: three times as far as its reference's are.

The reference runs in float64 for the true results, and in the kernel's precision for its own error.
The two errors are compared over the whole tensor, in the worst row and in the worst element.
For integers, so is the number of values that are wrong.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from halfproof.operators.kernel.calls import Inputs, NoReferenceError, Results
from halfproof.operators.tolerance import FP32_ERROR

# flash-attention's tests allow twice the reference's error, and healthy kernels have reached 2.5.
LIMIT = 3

# On a few values the reference can be nearly exact by luck. So before a kernel fails, the reference
# is run on this many other inputs of the same sizes, and its worst error counts.
_RETRIES = 32
# After this many, a kernel that is still this many times over the limit has no need of the rest.
_FIRST_RETRIES = 4
_FAR_OVER = 10

# Terms can cancel, as in softmax's gradient at width 1, and leave nothing to measure an error by.
# A result's size at the given sizes then stands for theirs, and FP32 leaves this share of it.
_RESIDUE = 2.0**-19
# A result that is smaller even than that has only to be negligible beside its usual size.
_NEGLIGIBLE = 2.0**-8


class Size(NamedTuple):
    """The root mean square of a tensor, of its largest element, and of its largest row.

    nonzero: the share of its values that are not zero.
    """

    whole: float
    element: float
    row: float
    nonzero: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Size":
        if not tensor.numel():
            return cls(0, 0, 0, 0)
        squares = as_rows(tensor).square()
        rows = squares.mean(-1)
        whole, element, row = map(math.sqrt, (rows.mean(), squares.max(), rows.max()))
        return cls(whole, element, row, int(tensor.count_nonzero()) / tensor.numel())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.whole)


class Excess(NamedTuple):
    """An error over the reference's own, and the field of `Size` in which that is greatest."""

    ratio: float
    part: str


def as_rows(tensor: Tensor) -> Tensor:
    """Rows lie along the last dimension. In a vector, each element is a row."""
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)


def difference(found: Tensor, expected: Tensor, exact: Tensor) -> Tensor:
    """`found - expected` in float64, which is infinite where only one of them is finite.

    It is 0 where the true result is NaN, as in a row that is all masked, since libraries differ
    there.
    """
    found = found.to(exact.device, torch.float64)
    expected = expected.to(exact.device, torch.float64)
    errors = found - expected
    if errors.sum().isfinite() and not exact.isnan().any():
        return errors
    agree = (found == expected) | (found.isnan() & expected.isnan()) | exact.isnan()
    return errors.nan_to_num(math.inf, math.inf, -math.inf).masked_fill(agree, 0)


def true_sizes(exact: Results) -> dict[str, Size]:
    """The size of the finite values of each result."""
    return {
        name: Size.of(each.double().nan_to_num(0, 0, 0)) for name, each in exact.tensors.items()
    }


def is_random(inputs: Inputs, exact: Results) -> bool:
    """Whether a second run of the reference differs by more than a change in the order of a sum."""
    again = inputs.call_in_float64().tensors
    sizes = true_sizes(exact)
    for name, first in exact.tensors.items():
        if name not in again or again[name].shape != first.shape:
            return True
        if Size.of(difference(again[name], first, first)).whole > FP32_ERROR * sizes[name].whole:
            return True
    return False


class Tolerance:
    """The true results of one trial, and how far from them a kernel may be.

    `usual` is the size of each result at the given sizes.
    """

    def __init__(self, inputs: Inputs, usual: Mapping[str, Size]) -> None:
        self._inputs = inputs
        self._usual = usual
        self._retries = _errors_on_other_inputs(inputs, usual)
        self._first_retries = islice(self._retries, _FIRST_RETRIES)
        self.exact = inputs.call_in_float64()
        self.sizes = true_sizes(self.exact)

    @cached_property
    def reference(self) -> Results:
        """The reference's results in the precision.

        Call the kernel first, or memory that it never writes could hold the reference's answer.
        """
        return self._inputs.call_reference(self._inputs.dtype)

    @cached_property
    def own_errors(self) -> dict[str, Size]:
        """The reference's errors. Where it overflows, they are infinite."""
        errors = {}
        for name, truth in self.exact.tensors.items():
            found = self.reference.tensors.get(name)
            if found is None or found.shape != truth.shape:  # as when it filters by a rounded value
                errors[name] = Size(math.inf, math.inf, math.inf, 1)
            else:
                error = Size.of(difference(found, truth, truth))
                errors[name] = _largest(error, self._least_error(name))
        return errors

    def excess(self, name: str, errors: Tensor) -> Excess:
        """How many times the reference's own error these errors of the named result are."""
        size = Size.of(errors)
        if size.is_finite and self._excess(name, size).ratio > LIMIT:
            self._widen(self._first_retries)
            if LIMIT < self._excess(name, size).ratio < LIMIT * _FAR_OVER:
                self._widen(self._retries)
        return self._excess(name, size)

    def _excess(self, name: str, size: Size) -> Excess:
        parts = zip(size, self.own_errors[name], Size._fields, strict=True)
        ratios = [Excess(error / own, part) for error, own, part in parts]
        # The wrong integers are counted, since an index that is one out is no nearer to right.
        # Every float may be a little off.
        if self.exact.tensors[name].is_floating_point():
            ratios = [each for each in ratios if each.part != "nonzero"]
        return max(ratios, key=lambda each: each.ratio)

    def _widen(self, more: Iterator[dict[str, Size]]) -> None:
        for errors in more:
            for name, own in self.own_errors.items():
                if name in errors and errors[name].is_finite:
                    self.own_errors[name] = _largest(own, errors[name])

    def _least_error(self, name: str) -> Size:
        """What a result may be off by even if the reference is exact: about one rounding."""
        limits = torch.finfo(self._inputs.dtype)
        # A kernel may flush subnormals to zero. But FP16's are ordinary values, such as a large
        # softmax's, and lose their digits only when the inputs are made small.
        underflow = limits.tiny
        if self._inputs.dtype == torch.float16 and self._inputs.variation.scale >= 1:
            underflow *= limits.eps / 2
        if not self.exact.tensors[name].is_floating_point():
            return Size(underflow, underflow, underflow, underflow)
        # Larger inputs give exp larger arguments, and FP32 knows those less exactly.
        scale = max(self._inputs.variation.scale, 1)
        rounding = max(limits.eps / 2, min(FP32_ERROR * scale, _NEGLIGIBLE))
        size = self.sizes[name]
        usual = self._usual.get(name, size)
        if size.whole < _RESIDUE * usual.whole:
            share = _NEGLIGIBLE
        else:  # a term is usually a product of two inputs, so it grows as the scale's square
            share = min(_RESIDUE * scale**2, _NEGLIGIBLE)
        if self._inputs.dtype == torch.float32:  # no wider rounding hides what the terms leave
            share = max(share, FP32_ERROR)
        parts = zip(size, usual, strict=True)
        return Size(*(max(rounding * own, share * typical, underflow) for own, typical in parts))


def _errors_on_other_inputs(inputs: Inputs, usual: Mapping[str, Size]) -> Iterator[dict[str, Size]]:
    """The reference's errors on new values, in turn with the same values made up to 8% smaller.

    Those round differently, and yet keep any ill conditioning, which new values would lose.
    """
    for retry in range(1, _RETRIES + 1):
        try:
            other = inputs.redrawn(retry) if retry % 2 else inputs.scaled(1 - retry / 421)
            errors = Tolerance(other, usual).own_errors
        except NoReferenceError:  # it may check its inputs, and refuse these
            continue
        yield errors


def _largest(first: Size, second: Size) -> Size:
    return Size(*map(max, first, second))
