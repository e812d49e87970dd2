"""Runs one side of a check on a batch, and explains any exception that its model raises."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from halfproof.candidates.candidate import Candidate, Prepared
from halfproof.errors import SetupError, UsageError
from halfproof.isolation.shared_state import StateOverlay
from halfproof.tasks.base import Task
from halfproof.tasks.batch import Batch
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.runner import ModelCall

NESTED_TENSOR_ADVICE = (
    "nn.TransformerEncoder turns a padding mask into a nested tensor, which fails under CPU "
    "autocast. Build it with enable_nested_tensor=False, or use cast mode or the onednn backend."
)
_NO_MODULE = nn.Module()


class CandidateError(Exception):
    """The candidate raised on a batch that stock FP32 ran. The check reports that as a failure."""

    def __init__(self, message: str, module: str = "", advice: str = "") -> None:
        super().__init__(f"{message}\n{advice}".strip())
        self.module = module
        self.advice = advice

    def __reduce__(self) -> tuple[Any, ...]:
        # This goes between processes without the model's own exception, which may not pickle.
        return CandidateError.__new__, (CandidateError, *self.args), vars(self)


@dataclass(frozen=True)
class Runner:
    """One side of a check: a candidate's own copy of the model, ready to run on batches."""

    candidate: Candidate
    prepared: Prepared  # what the candidate made of its copy
    device: torch.device
    overlay: StateOverlay = field(default_factory=StateOverlay)
    case_call: ModelCall | None = None  # the `call` that the user gave the case
    # What runs when neither the caller nor the batch gives a call. Most tasks use `case_call`.
    default_call: ModelCall | None = None
    reference: "Runner | None" = None  # the FP32 side, unless this is it
    on_cpu: frozenset[int] = frozenset()  # the positions of input tensors that stay on the CPU
    cache: dict[Any, Any] = field(default_factory=dict)  # for what a task computes once per side
    scratch: dict[Any, Any] = field(default_factory=dict)  # for what it can do without

    @property
    def model(self) -> nn.Module:
        """The module that runs, or an empty module if the candidate is not one."""
        return _NO_MODULE if self.prepared.module is None else self.prepared.module

    def ready(self, batch: Batch, call: ModelCall | None = None) -> Callable[[], Any]:
        """A function that runs the model on its own copy of the inputs. Call it in `running`."""
        args, kwargs = batch.arguments(self.device, self.on_cpu)
        function = self.prepared.bind(call or batch.call or self.default_call)
        return partial(function, *args, **kwargs)

    def outputs(self, batch: Batch, call: ModelCall | None = None) -> Any:
        """What the model returns for the batch."""
        run = self.ready(batch, call)
        with self.running():
            return run()

    def predict(self, task: Task, batch: Batch) -> Predictions:
        """Calls `task.run` with this side, which calls back `outputs`. Returns its predictions."""
        if self.candidate.is_reference:
            return task.run(self, batch)
        try:
            return task.run(self, batch)
        except (CandidateError, SetupError):
            raise
        except Exception as error:
            raise CandidateError(f"its outputs cannot be read as FP32's are: {error}") from error

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for any call of this side's model."""
        with self.overlay.applied(), self.candidate.precision.switches(), self._errors_explained():
            yield

    @contextmanager
    def _errors_explained(self) -> Iterator[None]:
        """An exception in stock FP32 is the user's to fix. In a candidate, it fails the check."""
        try:
            yield
        except SetupError:
            raise
        except Exception as error:
            module = self._raising_module(error)
            message = f"{self._describe_source(module)} raised {type(error).__name__}: {error}"
            failure = CandidateError(message, module, _advice(error))
            if self.candidate.is_reference:
                raise UsageError(f"The model does not run in FP32: {failure}") from error
            raise failure from error

    def _describe_source(self, module: str) -> str:
        if module:
            return f"module {module}"
        if self.candidate.is_user_supplied:
            return self.candidate.name
        return "the case's call" if self.case_call else "the model's own forward"

    def _raising_module(self, error: Exception) -> str:
        """The name of the innermost submodule in the traceback, or "" if there is none."""
        names = {id(module): name for name, module in self.model.named_modules()}
        frames = traceback.walk_tb(error.__traceback__)
        owners = [id(frame.f_locals.get("self")) for frame, _ in frames]
        return next((names[owner] for owner in reversed(owners) if owner in names), "")


def _advice(error: Exception) -> str:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        in_layer = isinstance(frame.f_locals.get("self"), nn.TransformerEncoderLayer)
        if in_layer and getattr(frame.f_locals.get("src"), "is_nested", False):
            return NESTED_TENSOR_ADVICE
    return ""
