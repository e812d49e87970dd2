"""An element-wise function to check, and its known faults."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from halfproof.errors import UsageError, require_one_of
from halfproof.hardware.devices import DEVICES

TensorFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Finding:
    """A known fault of an activation, which is reported and does not fail the check.

    It is excused only on the inputs that `where` picks, and only up to `max_error`.

    where: takes the inputs, in float64, and says which of them the fault covers.
    max_error: absolute, beyond what is always allowed. Infinity admits NaN too.
    device: the only kind of device whose kernel has the fault.
    """

    reason: str
    direction: str
    where: TensorFunction
    max_error: float = math.inf
    precisions: Sequence[str] = ("bf16", "fp16")
    device: str | None = None

    def __post_init__(self) -> None:
        require_one_of("direction", self.direction, ("forward", "backward"))
        require_one_of("device", self.device or "cpu", DEVICES)

    def applies(self, precision: str, device: torch.device) -> bool:
        return precision in self.precisions and self.device in (None, device.type)


@dataclass(frozen=True)
class Activation:
    """An element-wise function, and the float64 function that it claims to be.

    backward: False for a function that has no gradient.
    needs_onednn: it runs only on a CPU for which oneDNN has the precision.
    shape: of an input that it is checked and timed on. By default it is timed on one that suits
        the device.
    rivals: baselines to time in turn with it, by name.
    """

    op: ClassVar[Literal["activation"]] = "activation"

    name: str
    function: TensorFunction = field(repr=False)
    reference: TensorFunction = field(repr=False)
    known: Sequence[Finding] = field(default=(), repr=False)
    _: KW_ONLY
    backward: bool = True
    needs_onednn: bool = False
    shape: tuple[int, ...] | None = None
    rivals: Mapping[str, TensorFunction] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not (callable(self.function) and callable(self.reference)):
            raise UsageError("An activation takes a name, a function and a reference function.")
