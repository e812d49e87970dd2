"""One side of a check, as a task sees it."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from halfproof.errors import UsageError
from halfproof.tasks.batch import Batch

ModelCall = Callable[..., Any]  # takes the model, and then a batch's arguments


def require_call(name: str, call: object) -> None:
    is_bound = isinstance(getattr(call, "__self__", call), nn.Module)
    if call is not None and (is_bound or not callable(call)):
        raise UsageError(
            f"{name} must be a function that takes the model first, as in "
            "lambda model, x: model.encode(x)."
        )


class ModelRunner(Protocol):
    """The model of one side, FP32 or low precision, which `Task.run` is given."""

    def outputs(self, batch: Batch, call: ModelCall | None = None) -> Any:
        """What `call` returns at this side's precision. By default it is the case's, or forward."""

    @property
    def case_call(self) -> ModelCall | None: ...

    @property
    def reference(self) -> "ModelRunner | None":
        """The FP32 side, or None if this is the FP32 side."""

    @property
    def cache(self) -> dict[Any, Any]:
        """Where a task may keep what it computed with this side's model."""

    @property
    def scratch(self) -> dict[Any, Any]:
        """For work that a task can do again. Unlike `cache`, it never makes FP32 run in a check
        that has FP32's predictions from an earlier one.
        """
