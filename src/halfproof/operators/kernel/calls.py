"""Makes a trial's inputs, and calls a function on its own copies of them, forward and backward."""

import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from halfproof.operators.kernel.kernel import Kernel
from halfproof.operators.kernel.layouts import laid_out
from halfproof.operators.kernel.variations import UPSTREAM, Operand, Variation, operand_name
from halfproof.operators.operands import upstream_gradient
from halfproof.tensors import Keys, is_dense, map_leaves, map_tensors, tensors_in

GRADIENT = "gradient of "  # how the name of a gradient begins
# At this scale, four standard deviations of a unit normal overflow exp in FP32. A smaller scale may
# have been chosen to stay inside the kernel's domain.
_OVERFLOWING = 30


class NoReferenceError(Exception):
    """A trial's inputs cannot be made, or the reference cannot run on them."""


@dataclass(frozen=True)
class Results:
    """What one call gave, by name, such as "output[1]" and "gradient of input 0".

    overwritten: the inputs that it may overwrite, as the forward pass left them.
    changed: the operands whose memory it changed.
    """

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    overwritten: dict[str, Tensor]
    changed: list[Operand]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.outputs | self.overwritten | self.gradients


@dataclass(frozen=True)
class Inputs:
    """A trial's arguments, with their floats rounded to `dtype`. Every call starts from these."""

    kernel: Kernel
    variation: Variation
    arguments: Sequence[Any]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def make(
        cls, kernel: Kernel, variation: Variation, dtype: torch.dtype, device: torch.device
    ) -> Self:
        _seed_generators(_seed(kernel, variation), device)
        try:
            made = kernel.inputs(**variation.sizes)
        except Exception as error:
            raise NoReferenceError(f"inputs raised {type(error).__name__}: {error}") from error
        if not isinstance(made, tuple | list):
            raise NoReferenceError(f"inputs must return a tuple, not a {type(made).__name__}.")
        if device.type != "meta" and any(tensor.is_meta for tensor in tensors_in(made)):
            raise NoReferenceError(
                "inputs must not cache its tensors, since it is first called on the meta device."
            )
        arguments = map_tensors(lambda tensor: tensor.detach().to(device), tuple(made))
        return cls(kernel, variation, arguments, dtype, device).scaled(variation.scale)

    def redrawn(self, draw: int) -> Self:
        """Other values for the same trial."""
        kernel = replace(self.kernel, seed=_seed(self.kernel, self.variation, f"draw {draw}"))
        return self.make(kernel, self.variation, self.dtype, self.device)

    def scaled(self, scale: float) -> Self:
        """These inputs with all floats but the constants multiplied, and all rounded again."""

        def rounded(position: int, tensor: Tensor) -> Tensor:
            if not _takes_precision(tensor):
                return tensor
            if position not in self.kernel.constants:
                tensor = scale * (_with_outliers(tensor) if scale >= _OVERFLOWING else tensor)
            return tensor.to(self.dtype)

        numbered = enumerate(self.arguments)
        arguments = [map_tensors(partial(rounded, at), each) for at, each in numbered]
        return replace(self, arguments=arguments)

    def leaves(self, dtype: torch.dtype, backward: bool) -> list[Any]:
        """The arguments in `dtype`. With `backward`, those that have a gradient require one."""

        def leaf(position: int, tensor: Tensor) -> Tensor:
            if not _takes_precision(tensor):
                return tensor
            has_gradient = backward and position not in self.kernel.constants
            return tensor.detach().to(dtype).requires_grad_(has_gradient)

        return [map_tensors(partial(leaf, at), each) for at, each in enumerate(self.arguments)]

    def upstream(self, name: str, output: Tensor) -> Tensor:
        """The gradient of an output, which is the same for every function and dtype."""
        seed = _seed(self.kernel, self.variation, name)
        values = upstream_gradient(output.numel(), seed).view(output.shape)
        return values.to(self.dtype).to(output)

    def call_kernel(self, backward: bool) -> Results:
        return self._call(self.kernel.function, self.dtype, backward, self.variation)

    def call_reference(self, dtype: torch.dtype) -> Results:
        dense = replace(self.variation, layouts={})
        try:
            return self._call(self.kernel.reference, dtype, self.kernel.backward, dense)
        except Exception as error:
            raise NoReferenceError(f"the reference fails in {dtype}: {error}") from error

    def call_in_float64(self) -> Results:
        """The true results. An input is one of them only if the reference itself overwrites it."""
        results = self.call_reference(torch.float64)
        changed = [operand_name(operand) for operand in results.changed]
        overwritten = results.overwritten.items()
        kept = {name: each for name, each in overwritten if name.partition("[")[0] in changed}
        if not (results.outputs or kept):
            raise NoReferenceError(
                "the reference returns no tensor, and overwrites no input that in_place lists."
            )
        if any(tensor.is_complex() for tensor in results.tensors.values()):
            raise NoReferenceError("the reference's results are complex. Use torch.view_as_real.")
        return replace(results, overwritten=kept)

    def _call(
        self, function: Callable[..., Any], dtype: torch.dtype, backward: bool, variation: Variation
    ) -> Results:
        watch = _Watch(variation)
        with torch.set_grad_enabled(backward):
            leaves = self.leaves(dtype, backward)
            arguments = [watch.copy(position, leaf) for position, leaf in enumerate(leaves)]
            returned = named_outputs(function(*arguments))
            # Copies, since the backward pass or the next call may reuse their memory.
            outputs = {name: output.detach().clone() for name, output in returned.items()}
            overwritten = {
                name: tensor.detach().clone()
                for position, argument in enumerate(arguments)
                if position in self.kernel.in_place
                for name, tensor in _named(f"input {position}", argument).items()
            }
            roots = {name: output for name, output in returned.items() if output.requires_grad}
            upstream = [self.upstream(name, output) for name, output in roots.items()]
            gradients = _gradients(list(roots.values()), leaves, watch.copy(UPSTREAM, upstream))
        return Results(outputs, gradients, overwritten, watch.changed())


def named_outputs(returned: Any) -> dict[str, Tensor]:
    def as_tensor(_: Keys, value: Any) -> Any:
        is_number = isinstance(value, int | float | np.ndarray | np.number)
        return torch.as_tensor(value) if is_number else value

    return _named("output", map_leaves(as_tensor, returned))


def _takes_precision(tensor: Tensor) -> bool:
    """Whether an input is cast and scaled. FP8 is quantised already, so it is left as INT8 is."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def _with_outliers(tensor: Tensor) -> Tensor:
    """The tensor with its highest and lowest values at least four standard deviations from zero.

    A large random tensor has such values anyway. Without them, luck would decide whether a small
    one shows an overflow. No value changes its sign.
    """
    if not (is_dense(tensor) and tensor.numel()):
        return tensor
    finite = tensor.nan_to_num(0, 0, 0)
    far = 4 * finite.std(correction=0)
    is_highest = (tensor > 0) & (tensor == finite.max())
    is_lowest = (tensor < 0) & (tensor == finite.min())
    return torch.where(is_highest | is_lowest, tensor.sign() * tensor.abs().maximum(far), tensor)


def _gradients(
    outputs: Sequence[Tensor], leaves: Sequence[Any], upstream: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The gradient of each of the `leaves` that the outputs depend on."""
    wanted = {
        name: leaf
        for position, argument in enumerate(leaves)
        for name, leaf in _named(f"{GRADIENT}input {position}", argument).items()
        if leaf.requires_grad
    }
    if not (outputs and wanted):
        return {}
    found = torch.autograd.grad(outputs, list(wanted.values()), upstream, allow_unused=True)
    named = zip(wanted, found, strict=True)
    return {name: gradient.to_dense().clone() for name, gradient in named if gradient is not None}


def _named(name: str, value: Any) -> dict[str, Tensor]:
    """The tensors in a nested value, each named by the keys that lead to it."""
    found = {}

    def note(keys: Keys, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            found[name + "".join(f"[{key!r}]" for key in keys)] = leaf
        return leaf

    map_leaves(note, value)
    return found


class _Watch:
    """Makes the copies that a function is given, and tells which of them it has written to.

    It compares bytes, gaps included, since a kernel that writes through a pointer leaves no other
    trace.
    """

    def __init__(self, variation: Variation) -> None:
        self._layouts = variation.layouts
        self._memory: list[tuple[Operand, Tensor, Tensor]] = []  # as it is now, and as it was

    def copy(self, operand: Operand, value: Any) -> Any:
        copied = map_tensors(partial(laid_out, layout=self._layouts.get(operand)), value)
        for tensor in tensors_in(copied):
            if is_dense(tensor) and not tensor.is_meta:
                memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                self._memory.append((operand, memory, memory.clone()))
        return copied

    def changed(self) -> list[Operand]:
        operands = (operand for operand, now, before in self._memory if not now.equal(before))
        return list(dict.fromkeys(operands))


def _seed(kernel: Kernel, variation: Variation, purpose: str = "inputs") -> int:
    """Each trial has its own values, so memory left by an earlier one never holds its answer."""
    return zlib.crc32(f"{kernel.seed} {variation} {purpose}".encode())


def _seed_generators(seed: int, device: torch.device) -> None:
    # Not torch.manual_seed, which also seeds the devices whose state the check does not put back.
    torch.default_generator.manual_seed(seed)
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
