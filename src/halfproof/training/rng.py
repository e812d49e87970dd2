"""Gives two runs the same random numbers, which one seed does not when their dtypes differ."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from halfproof.training.audit import SIXTEEN_BITS, LoopMode

# These draw numbers among other work, which must stay in its own precision.
_FUSED = ("attention", "rnn", "rrelu")


def rng_state(device: str) -> Tensor:
    """The state of torch's generator for the CPU and, if that is another, for the device."""
    states = [torch.get_rng_state()]
    if device != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return torch.cat(states)


def set_rng_state(state: Tensor, device: str) -> None:
    length = len(torch.get_rng_state())
    torch.set_rng_state(state[:length].clone())
    if device != "cpu":
        torch.get_device_module(device).set_rng_state(state[length:].clone(), device)


@contextmanager
def rng_in_fp32(operators: Collection[str]) -> Iterator[None]:
    """Draws random numbers in FP32, then rounds them to the dtype that was asked for.

    `operators` are those that were seen to draw in 16 bits.
    """
    # Each fused attention kernel has a dropout of its own, and the dtype chooses the kernel.
    has_attention = any("attention" in name for name in operators)
    with sdpa_kernel(SDPBackend.MATH) if has_attention else nullcontext(), _Fp32Rng():
        yield


class _Fp32Rng(LoopMode):
    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if not is_random or "out" in kwargs or any(word in func.name() for word in _FUSED):
            return func(*args, **kwargs)
        floats = (x for x in tree_leaves(args) if isinstance(x, Tensor) and x.is_floating_point())
        dtype = kwargs.get("dtype") or next((x.dtype for x in floats), torch.get_default_dtype())
        if dtype not in SIXTEEN_BITS:
            return func(*args, **kwargs)
        if any(each.name == "dtype" for each in func._schema.arguments):
            kwargs = kwargs | {"dtype": torch.float32}
        drawn = func(*_recast(args, dtype, torch.float32), **kwargs)
        if func._schema.is_mutable:
            return args[0].copy_(drawn)
        return _recast(drawn, torch.float32, dtype)


def _recast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(new) if x.dtype == old else x, value)
