"""A model and a precision to something to call."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from halfproof.backends import native, onednn
from halfproof.backends.native import Prepared
from halfproof.variant import Variant


@dataclass(frozen=True)
class Backend:
    prepare: Callable[[nn.Module, Variant], Prepared]
    devices: tuple[str, ...]
    own_mode: str | None = None  # the policy that it uses whatever mode is asked for


BACKENDS = {
    "native": Backend(native.prepare, devices=("cpu", "cuda")),
    "onednn": Backend(onednn.prepare, devices=("cpu",), own_mode="packed"),
}


def prepare(model: nn.Module, variant: Variant) -> Prepared:
    return BACKENDS[variant.backend].prepare(model, variant)
