"""Makes a copy of a model run in low precision, keeping its class, names and attributes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from halfproof.lowering.encoders import leave_fast_path, stop_nesting
from halfproof.lowering.forwards import Autocast, CastInputs, KeptInFp32
from halfproof.lowering.methods import method_names
from halfproof.lowering.patterns import resolve
from halfproof.lowering.pretrained import follow_from_pretrained
from halfproof.lowering.ties import Retying, Tie


class Lowering:
    """Lowers `model` in place, and remembers its FP32 tensors for the modules that `keep` names.

    At first only a call of the model itself is lowered, just as `torch.autocast` round it would.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, mode: str) -> None:
        self.model, self.dtype = model, dtype
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._fp32_state = {module: own_floats(module) for module in model.modules()}
        self._entry, self._copy = Autocast if mode == "autocast" else CastInputs, object()
        self._lowers_every_method = False
        if self.dtype == torch.float32:
            return
        self._forward = self._entry(model, "forward", self.dtype, self._copy).install()
        if mode != "autocast":
            self._cast_state(follow_from_pretrained(model, dtype) if mode == "pretrained" else {})

    def in_place_of_forward(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call(model, ...)`, under autocast or with its inputs cast, as forward would be.

        A model that lowers its own methods ships with nothing round it, and so gets nothing.
        """
        if self.dtype == torch.float32 or self._lowers_every_method:
            return partial(call, self.model)
        return self._entry(_Calling(self.model, call), "forward", self.dtype, self._copy)

    def lower_every_method(self) -> ExitStack:
        """Lowers the other ways in: `encode`, `generate`, a submodule. Closing it undoes that."""
        undo = ExitStack()
        if self.dtype == torch.float32 or self._lowers_every_method:
            return undo
        self._lowers_every_method = True
        undo.callback(setattr, self, "_lowers_every_method", False)
        if self._entry is CastInputs:  # a method such as `sample` may hand it fresh FP32 noise
            self._forward.is_transparent = False
            undo.callback(delattr, self._forward, "is_transparent")
        for module in self.model.modules() if self._entry is Autocast else ():
            stop_nesting(module, undo)
        for module in _callable_modules(self.model):
            for name in method_names(module):
                if module is not self.model or name != "forward":
                    entry = self._entry(module, name, self.dtype, self._copy)
                    undo.callback(entry.install().remove)
        return undo

    def keep(self, keep_fp32: Collection[str], fp32_output: Collection[str] = ()) -> ExitStack:
        """Returns those modules to FP32. Closing the result undoes that."""
        names = resolve(keep_fp32, fp32_output, self._modules)
        # Descendants are wrapped too: a ModuleList is never called, and a parent may reach past
        # its child. A module named itself goes by its own entry.
        output_dtypes = {}
        for name in sorted(names, key=len):
            dtype = torch.float32 if names[name] else self.dtype
            output_dtypes.update(dict.fromkeys(self._modules[name].modules(), dtype))
        # A plan is judged as Plan.apply ships it.
        undo = self.lower_every_method() if names else ExitStack()
        for name, module in self._modules.items():
            if any(kept.startswith(f"{name}." if name else "") for kept in names):
                leave_fast_path(module, undo)
        for module, dtype in output_dtypes.items():
            undo.callback(_set_state, module, own_floats(module))
            _set_state(module, self._fp32_state[module])
            for name in method_names(module):
                undo.callback(KeptInFp32(module, name, dtype, self._copy).install().remove)
        self._retie(output_dtypes, undo)
        return undo

    def _retie(self, kept: Collection[nn.Module], undo: ExitStack) -> None:
        """A weight that a kept module shares with a cast one is now two tensors."""
        in_fp32 = {tensor for module in kept for tensor in self._fp32_state[module].values()}
        ties: dict[Tensor, Tie] = {}
        holds = defaultdict[nn.Module, set[Tensor]](set)
        for path, module in self._modules.items():
            for name, exact in self._fp32_state[module].items():
                if exact in in_fp32 and (now := own_floats(module).get(name)) is not None:
                    holds[module].add(exact)
                    if now is not exact and exact not in ties:
                        ties[exact] = Tie(f"{path}.{name}".lstrip("."), exact, now)
        for module in _callable_modules(self.model) if ties else ():
            held = {exact for part in module.modules() for exact in holds[part]}
            if below := [tie for exact, tie in ties.items() if exact in held]:
                for name in method_names(module):
                    undo.callback(Retying(module, name, below).install().remove)

    def _cast_state(self, exceptions: Mapping[Tensor, torch.dtype]) -> None:
        lowered: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for module, state in self._fp32_state.items():
            for tensor in state.values():
                if tensor not in lowered:
                    lowered[tensor] = tensor.detach().to(exceptions.get(tensor, self.dtype))
                    if isinstance(tensor, nn.Parameter):
                        lowered[tensor] = nn.Parameter(lowered[tensor], tensor.requires_grad)
            _set_state(module, {name: lowered[tensor] for name, tensor in state.items()})


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, partial(call, model)


def own_floats(module: nn.Module) -> dict[str, Tensor]:
    """The floating-point parameters and buffers that belong to this module, not its children."""
    state = (
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    )
    return {name: tensor for name, tensor in state if tensor.is_floating_point()}


def _callable_modules(model: nn.Module) -> list[nn.Module]:
    """Reading a parametrized weight calls modules too, but must give the weight as it is."""
    lists = (module for module in model.modules() if isinstance(module, ParametrizationList))
    parametrizations = {part for each in lists for part in each.modules()}
    return [module for module in model.modules() if module not in parametrizations]


def _set_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        setattr(module, name, tensor)
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()
