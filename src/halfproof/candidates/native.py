"""The default backend: stock PyTorch, under autocast, with its weights cast, or quantised."""

import inspect
import warnings
from copy import copy
from functools import partial
from typing import ClassVar, Self, cast

import torch
from torch import nn

from halfproof.candidates.backend import Backend, autocast_code, plan_code
from halfproof.candidates.candidate import Prepared, with_inputs_cast
from halfproof.candidates.dynamic_int8 import quantising_steps, why_no_quantiser
from halfproof.casting.loader import Loader
from halfproof.casting.plan import Plan
from halfproof.casting.runtime.pretrained import quietly
from halfproof.casting.runtime.recurrent import flatten_rnns
from halfproof.errors import UsageError
from halfproof.hardware.precision import FP32, Precision
from halfproof.hardware.switches import state_preserved
from halfproof.record.rows import DYNAMIC
from halfproof.tasks.case import Case

_CASTS = {torch.bfloat16: "model.bfloat16()", torch.float16: "model.half()"}


class Native(Backend):
    precisions: ClassVar[tuple[str, ...]] = ("fp32", "tf32", "bf16", "fp16", "int8")
    takes_plan = True
    _quantising: list[str] | None = None  # the steps for the model that it was built for
    _has_bf16_rnn: bool | None = None  # looked for only where a cast could leave one on a GPU

    def __init__(
        self, precision: Precision | str, mode: str | None = None, plan: Plan | None = None
    ) -> None:
        super().__init__(precision, mode, plan)
        if self.precision.stored:
            self.mode = DYNAMIC
            self.devices = ("cpu",)
            self.takes_plan = False

    def why_unavailable(self) -> str | None:
        reason = super().why_unavailable()
        return reason or (why_no_quantiser() if self.mode == DYNAMIC else None)

    def built_for(self, case: Case) -> Self:
        is_bf16_cast = self.mode == "cast" and self.precision.dtype == torch.bfloat16
        if self.mode == DYNAMIC and not self._quantising:
            built = copy(self)
            built._quantising = quantising_steps(_model_of(case))
        elif is_bf16_cast and self._has_bf16_rnn is None and torch.cuda.is_available():
            built = copy(self)
            modules = _model_of(case).modules()
            built._has_bf16_rnn = any(isinstance(module, nn.RNNBase) for module in modules)
        else:
            built = self
        return built

    @property
    def is_reference(self) -> bool:
        return self.precision == FP32

    @property
    def loads_again(self) -> bool:
        is_low = self.precision.dtype != torch.float32
        return self.loader is not None and self.mode == "pretrained" and is_low and not self.plan

    def steps(self, device: str) -> list[str]:
        dtype = self.precision.dtype
        if self.mode == DYNAMIC:
            return self._quantising or quantising_steps(None)
        if self.plan:
            return [f"{plan_code(self.plan)}.apply(model, inplace=True)"]
        if dtype == torch.float32 or self.mode == "autocast":
            return []
        if self.mode == "cast":
            steps = [_CASTS.get(dtype, f"model.to({dtype})")]
            if self._has_bf16_rnn and torch.device(device).type == "cuda":
                # With its source, so that the code needs only torch.
                steps += [inspect.getsource(flatten_rnns).strip(), "flatten_rnns(model)"]
            return steps
        if self.loads_again:
            return self.loading(dtype, device)
        return [f"hp.cast_as_pretrained(model, {dtype})"]

    def context(self, device: str) -> str | None:
        if self.plan or self.mode != "autocast":
            return None
        return autocast_code(self.precision.dtype, device)

    def prepare(self, model: nn.Module, device: torch.device) -> Prepared:
        if self.mode == DYNAMIC:
            # PyTorch has announced the quantiser's end, which is nothing that a check can act on.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).* deprecated")
                return super().prepare(model, device)
        if self.loader and self.loads_again:
            with quietly():
                prepared = super().prepare(model, device)
                _require_same_weights(model, cast(nn.Module, prepared.module), self.loader)
        else:
            prepared = super().prepare(model, device)
        dtype = self.precision.dtype
        if self.plan or self.mode == "autocast" or dtype == torch.float32:
            return prepared
        return prepared.wrapped_in(partial(with_inputs_cast, dtype))


def _model_of(case: Case) -> nn.Module:
    with state_preserved(torch.device("cpu")):
        return case.build()


def _require_same_weights(fp32: nn.Module, loaded: nn.Module, loader: Loader) -> None:
    """Raises if the FP32 model was changed after loading, since the sides would then differ."""
    changed = _differing_weights(fp32, loaded)
    if changed:
        # A weight that the checkpoint lacks, such as an unused pooler, is random in every load.
        changed -= _differing_weights(loader.load(torch.float32), loaded)
    if changed:
        raise UsageError(
            f"The case's model differs from its checkpoint in {min(changed)}, and pretrained mode "
            "loads that checkpoint. Save the model and judge the saved one, or use cast mode."
        )


def _differing_weights(fp32: nn.Module, loaded: nn.Module) -> set[str]:
    """The names of the parameters that only one has, or that differ by more than rounding."""
    exact = dict(fp32.named_parameters())
    low = dict(loaded.named_parameters())
    same = {name for name in exact.keys() & low.keys() if _rounds_to(exact[name], low[name])}
    return (exact.keys() | low.keys()) - same


def _rounds_to(exact: torch.Tensor, low: torch.Tensor) -> bool:
    return torch.equal(exact.to(low).nan_to_num(), low.nan_to_num())
