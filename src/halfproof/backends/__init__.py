"""A model and a precision to something to call."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from halfproof.backends import compiled, ipex, native, onednn
from halfproof.backends.native import Prepared
from halfproof.variant import Variant


@dataclass(frozen=True)
class Backend:
    prepare: Callable[[nn.Module, Variant], Prepared]
    devices: tuple[str, ...]
    own_mode: str | None = None  # the policy that it uses whatever mode is asked for
    obstacle: Callable[[], str | None] = lambda: None  # why it cannot run here
    emulates: bool = True  # whether it runs a precision that the hardware lacks
    needs_own_process: bool = False


BACKENDS = {
    "native": Backend(native.prepare, devices=("cpu", "cuda")),
    "onednn": Backend(onednn.prepare, devices=("cpu",), own_mode="packed"),
    "compile": Backend(compiled.prepare, devices=("cpu", "cuda")),
    # Importing IPEX replaces operators and autocast rules for the whole process.
    "ipex": Backend(
        ipex.prepare,
        devices=("cpu",),
        own_mode="packed",
        obstacle=ipex.obstacle,
        emulates=False,
        needs_own_process=True,
    ),
}


def prepare(copy: nn.Module, variant: Variant) -> Prepared:
    """Changes `copy`, which must be halfproof's own."""
    return BACKENDS[variant.backend].prepare(copy, variant)
