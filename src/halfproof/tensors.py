"""Tensors inside the nested values that models take and return."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy, deepcopy
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Keys = tuple[Any, ...]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedSequence):
        yield value.data
    else:
        for _, part in entries(value):
            yield from tensors_in(part)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies `change` to each tensor. A container that it touches is copied, type and all."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, PackedSequence):
        data = change(value.data)
        orders = (order if order is None else order.to(data.device) for order in value[2:])
        return PackedSequence(data, value.batch_sizes, *orders)
    return map_entries(partial(map_tensors, change), value)


def map_entries(change: Callable[[Any], Any], value: Any) -> Any:
    """One level down. It is `value` itself if `change` replaces nothing."""
    originals = entries(value)
    parts = {key: change(part) for key, part in originals}
    return value if all(parts[key] is part for key, part in originals) else _rebuilt(value, parts)


def map_leaves(change: Callable[[Keys, Any], Any], value: Any, keys: Keys = ()) -> Any:
    """A copy in which all but containers is changed, given the keys that lead to it."""
    if parts := entries(value):
        return _rebuilt(value, {key: map_leaves(change, part, (*keys, key)) for key, part in parts})
    return change(keys, value)


def copied(value: Any, device: torch.device | None = None) -> Any:
    """Shares nothing that a call could change. Unlike deepcopy, it copies only a view's values."""
    if isinstance(value, Tensor | PackedSequence):
        return map_tensors(lambda tensor: tensor.to(device or tensor.device, copy=True), value)
    if parts := entries(value):
        return _rebuilt(value, {key: copied(part, device) for key, part in parts})
    is_data = isinstance(value, np.ndarray | list | dict | set) or hasattr(value, "__dict__")
    return deepcopy(value) if is_data and not callable(value) else value


def from_numpy(value: Any) -> Any:
    """Arrays of numbers become tensors, which may share their memory."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
        # torch lacks most operators on unsigned integers, and NumPy has BF16 only as an add-on.
        dtype = {"u": np.int64, "V": np.float32}.get(value.dtype.kind)
        return torch.from_numpy(np.require(value, dtype, ["C", "W"]))
    return map_entries(from_numpy, value)


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(parts.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return parts
    return refill(copy(value), parts)


def refill(container: Any, parts: dict[Any, Any]) -> Any:
    """Makes those the entries of a list, a mapping or a dataclass, in place."""
    if isinstance(container, list):
        container[:] = parts.values()
    elif isinstance(container, MutableMapping):
        if list(container) != list(parts)[: len(container)]:
            container.clear()
        for key, part in parts.items():
            container[key] = part
    else:
        for key, part in parts.items():
            object.__setattr__(container, key, part)
    return container


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def entries(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in fields(value)]
    return []
