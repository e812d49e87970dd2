"""Finds what an earlier FP32 call left in a cache, where a served model would start with nothing.

A cache and a constant look alike. They differ in that a cache, once emptied, is filled again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch import nn

from halfproof.check.auditor import Auditor
from halfproof.check.provenance import storage_of
from halfproof.check.shared_state import ABSENT, Entries, Place, Side
from halfproof.errors import UsageError
from halfproof.lowering.references import is_a
from halfproof.tasks.batch import Batch
from halfproof.tensors import tensors_in

# Each takes a pass over one batch.
_MOST_TRIED = 16
_REGISTERED = ("_parameters", "_buffers")

Attributes = list[tuple[str, str]]  # a module's name, and its attribute


@dataclass
class Caches:
    shared: dict[Place, Entries] = field(default_factory=dict)  # as they are when empty
    attributes: Attributes = field(default_factory=list)

    def empty(self, model: nn.Module) -> None:
        for name, attribute in self.attributes:
            own = vars(model.get_submodule(name))
            own[attribute] = _emptied(own[attribute])


def filled_caches(auditor: Auditor, batch: Batch, places: list[Place], has_run: bool) -> Caches:
    """`auditor` has just run FP32 on `batch`. `has_run` is whether its original may have before."""
    caches, runner = Caches(), auditor.runner

    def was_read(value: Any) -> bool:
        return any(storage_of(tensor) in auditor.trail.read for tensor in tensors_in(value))

    def runs(side: Side) -> bool:
        try:
            replace(runner, side=side).outputs(batch)
        except UsageError:
            return False
        return True

    for place, empty in islice(_in_shared_state(places, was_read), _MOST_TRIED):
        side = Side(places, {place: empty})
        if runs(side) and _has_tensor(side.own[place]):
            caches.shared.setdefault(place, {}).update(empty)

    for attributes in islice(_in_attributes(runner.model, was_read), _MOST_TRIED * has_run):
        slots = [(vars(runner.model.get_submodule(name)), key) for name, key in attributes]
        filled = [own[key] for own, key in slots]
        Caches(attributes=attributes).empty(runner.model)
        if runs(runner.side) and all(_has_tensor(own.get(key)) for own, key in slots):
            caches.attributes += attributes
        for (own, key), value in zip(slots, filled, strict=True):
            own[key] = value
    return caches


def _in_shared_state(
    places: list[Place], was_read: Callable[[Any], bool]
) -> Iterator[tuple[Place, Entries]]:
    for place in places:
        entries = place.read()
        keys = [key for key, value in entries.items() if not is_a(value, dict) and was_read(value)]
        if place.is_namespace:
            yield from ((place, {key: None}) for key in keys)
        elif keys:
            yield place, {key: ABSENT for key in entries if _has_tensor(entries[key])}


def _in_attributes(model: nn.Module, was_read: Callable[[Any], bool]) -> Iterator[Attributes]:
    """Those of one name go together, since every layer has its own."""
    groups = defaultdict(list)
    for name, module in model.named_modules():
        for key, value in vars(module).items():
            if key not in _REGISTERED and not key.startswith("_flat_weight") and was_read(value):
                groups[type(module), key].append((name, key))
    return iter(groups.values())


def _emptied(value: Any) -> Any:
    return type(value)() if type(value) in (dict, list) else None


def _has_tensor(value: Any) -> bool:
    return next(tensors_in(value), None) is not None
