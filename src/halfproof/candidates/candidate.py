"""A candidate is a recipe that turns the FP32 model into the model to be judged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import nn

from halfproof.candidates.audit import Audit
from halfproof.casting.copies import for_inference
from halfproof.casting.plan import Plan
from halfproof.errors import UsageError
from halfproof.hardware.devices import DEVICES
from halfproof.hardware.precision import FP32, Precision, precision_of
from halfproof.hardware.switches import state_preserved
from halfproof.record.rows import USER_SUPPLIED
from halfproof.tasks.case import Case
from halfproof.tasks.runner import ModelCall
from halfproof.tensors import cast_floats
from halfproof.text import literal

if TYPE_CHECKING:
    from halfproof.candidates.export.candidate import Exported

# A module, or any function that takes a batch's arguments as the module would.
Forward = Callable[..., Any]


@dataclass(frozen=True)
class Prepared:
    """What `Candidate.prepare` returns: the converted model, and what each call of it needs."""

    model: Forward
    module: nn.Module | None = None  # the model, if it is a module. Messages name its submodules.
    fallbacks: tuple[str, ...] = ()  # where a stock operator stands in for a tuned one, and why
    # For a runtime that reports what it executed: makes one call, and returns that report.
    audit: Callable[..., Audit] | None = None
    method: str = "forward"  # the one that such a runtime stands in for
    # These cast the inputs or enter autocast. Each is called as `wrapper(inner, *args, **kwargs)`,
    # and the last is the outermost.
    wrappers: tuple[Callable[..., Any], ...] = ()

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        return cls(module, module)

    @property
    def forward(self) -> Forward:
        """The model inside its wrappers. It takes the case's FP32 inputs."""
        return self.bind(None)

    def bind(self, call: ModelCall | None) -> Forward:
        """As `forward`, but it runs `call(model, ...)` if there is a call."""
        function = self.model if call is None else partial(call, self.model)
        for wrapper in self.wrappers:
            function = partial(wrapper, function)
        return function

    def wrapped_in(self, wrapper: Callable[..., Any]) -> Self:
        return replace(self, wrappers=(*self.wrappers, wrapper))


class Candidate:
    """Your own way to convert a model, to be judged against stock FP32.

    `build(model)` gets a fresh FP32 model, and returns anything that is called like it. If that is
    a module, floating inputs are cast to the dtype of its first floating parameter. It is timed
    against stock FP32, and also against `baseline`, which might be the same runtime at FP32.
    """

    devices: tuple[str, ...] = DEVICES
    # False for halfproof's own backends. Of any other, it cannot know how the model was made.
    is_user_supplied: ClassVar[bool] = True
    takes_plan: bool = False
    emulates: ClassVar[bool] = True  # whether it runs a precision that the hardware lacks
    needs_own_process: ClassVar[bool] = False  # whether it changes PyTorch for good
    runs_alone: ClassVar[bool] = False  # whether preparing another of its kind would undo it

    mode = USER_SUPPLIED
    plan: Plan | None = None
    # A speed check normally asks what the precision gains, so it uses the `baseline`, and does not
    # judge emulation. With this it asks only whether the candidate beats stock FP32 here.
    is_timed_as_shipped = False
    address: str | None = None  # what --candidate takes to make it again, if that is a file
    exported: "Exported | None" = None  # the file that a backend has built, and runs
    # The `input_keys` of the examples that calibrated it, which a verdict leaves out.
    calibration_keys: frozenset[bytes] = frozenset()
    notes: tuple[str, ...] = ()  # what building it showed, for the reader of its rows

    def __init__(
        self,
        name: str,
        precision: Precision | str,
        build: Callable[[nn.Module], Forward],
        *,
        baseline: "Candidate | None" = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise UsageError(f"A candidate's first argument is its name, not {name!r}.")
        if not callable(build) or isinstance(build, nn.Module):
            raise UsageError(
                f"{name}: build must be a function of the FP32 model, not a {type(build).__name__}."
            )
        if baseline is not None and getattr(baseline, "precision", None) != FP32:
            raise UsageError(f"{name}: baseline must be an fp32 candidate, not {baseline!r}.")
        self.name = name
        self.precision = precision_of(precision)
        self.build = build
        self._baseline = baseline

    def __repr__(self) -> str:
        return f"<Candidate {self.name} at {self.precision.name}>"

    @property
    def baseline(self) -> "Candidate | None":
        """What it is timed against, other than stock FP32."""
        return self._baseline

    @property
    def is_reference(self) -> bool:
        """Whether it is stock FP32 itself."""
        return False

    @property
    def reported_mode(self) -> str:
        """The mode that its results show."""
        return self.mode

    def built_for(self, case: Case) -> Self:
        """This candidate with its slow, once-only work done, such as exporting and calibrating.

        What is returned keeps that work for any later case. It raises `ExportError` if the model
        cannot be exported.
        """
        return self

    def for_case(self, case: Case) -> Self:
        """This candidate as it applies to that case's model. Take `code` and `prepare` from it."""
        return self

    def code(self, device: str) -> str:
        """The Python that makes this candidate of the FP32 `model`, on that device."""
        function = getattr(self.build, "__name__", "")
        if function.isidentifier():
            return f"{function}(model)"
        return f"build(model)  # of the candidate {literal(self.name)}"

    def needed_libraries(self) -> tuple[str, ...]:
        """The packages that convert or run it, other than those of its own modules."""
        return ()

    def files(self) -> list[Path]:
        """The files that it ships as, if it does."""
        return self.exported.files() if self.exported else []

    def file_bytes(self) -> int | None:
        """The size of its files, if the model ships as files."""
        return None

    def why_unavailable(self) -> str | None:
        """Why it cannot run here, and what to install. None if it can run."""
        return None

    def prepare(self, model: nn.Module, device: torch.device) -> Prepared:
        """Converts `model`, which is an FP32 copy that may be changed in place."""
        try:
            with state_preserved(device):
                built = self.build(model.to(device))
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise UsageError(f"The build of {self.name} raised {problem}") from error
        if not callable(built):
            raise UsageError(
                f"The build of {self.name} returns {type(built).__name__}, which cannot be called. "
                "If it changes the model in place, return the model."
            )
        if not isinstance(built, nn.Module):
            return Prepared(built)
        for_inference(built)
        return Prepared.of(built).wrapped_in(partial(with_inputs_cast, _input_dtype(built)))


def _input_dtype(module: nn.Module) -> torch.dtype:
    for weight in weights_of(module):
        # FP8 only stores weights, and is never what a model takes as input.
        if weight.is_floating_point() and weight.dtype.itemsize > 1:
            return weight.dtype
    return torch.float32


def weights_of(module: nn.Module) -> Iterator[torch.Tensor]:
    """The module's parameters, including those that TorchScript has frozen into constants."""
    yield from module.parameters()
    if isinstance(module, torch.jit.ScriptModule):
        graph: Any = module.graph
        for node in graph.findAllNodes("prim::Constant"):
            value = node.output().toIValue()
            if isinstance(value, torch.Tensor) and value.dim():
                yield value


def with_inputs_cast(dtype: torch.dtype, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if dtype != torch.float32:
        args, kwargs = cast_floats((args, kwargs), dtype)
    return inner(*args, **kwargs)
