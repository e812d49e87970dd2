"""Makes a model run in low precision, keeping its class, names and attributes."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from halfproof.casting.runtime.encoders import leave_fast_path, stop_nesting
from halfproof.casting.runtime.forwards import Autocast, CastInputs, KeptInFp32
from halfproof.casting.runtime.methods import method_names
from halfproof.casting.runtime.patterns import resolve
from halfproof.casting.runtime.pretrained import follow_from_pretrained
from halfproof.casting.runtime.recurrent import flatten_rnns
from halfproof.casting.runtime.tied_weights import SyncTiedWeights, TiedWeight
from halfproof.errors import UsageError


def apply_plan(
    model: nn.Module,
    dtype: torch.dtype,
    mode: str,
    keep_fp32: Collection[str],
    fp32_output: Collection[str],
) -> "Casting":
    """Makes every method of an FP32 model run in `dtype`, apart from the modules that are kept."""
    require_fp32(model)
    casting = Casting(model, dtype, mode)
    casting.wrap_methods()
    casting.keep(keep_fp32, fp32_output)
    return casting


def require_fp32(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected an nn.Module, not a {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise UsageError(
                f"The model must be FP32, but {name} is {parameter.dtype}. Load it in FP32, "
                "as with from_pretrained(..., dtype=torch.float32); halfproof makes the "
                "low-precision copy."
            )


class Casting:
    """Casts `model`'s weights in place if the mode does, and remembers their FP32 values.

    A diagnosis keeps modules in FP32 and releases them again, so each later step can be undone.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, mode: str) -> None:
        self.model, self.dtype, self.mode = model, dtype, mode
        self.wraps_methods = False
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._fp32_state = {module: own_floats(module) for module in model.modules()}
        self._copy = object()
        if dtype != torch.float32 and mode != "autocast":
            self._cast_state(follow_from_pretrained(model, dtype) if mode == "pretrained" else {})

    def wrap_methods(self) -> ExitStack:
        """Makes each way to call the model set the precision: `forward`, `generate`, a submodule.

        Closing the result undoes that.
        """
        undo = ExitStack()
        if self.dtype == torch.float32 or self.wraps_methods:
            return undo
        self.wraps_methods = True
        undo.callback(setattr, self, "wraps_methods", False)
        wrapper = Autocast if self.mode == "autocast" else CastInputs
        if wrapper is Autocast:
            for module in self.model.modules():
                stop_nesting(module, undo)
        for module in _callable_modules(self.model):
            for name in method_names(module):
                method = wrapper(module, name, self.dtype, self._copy).install()
                undo.callback(method.remove)
                if wrapper is CastInputs and module is self.model and name == "forward":
                    # A method such as `sample` may hand it fresh FP32 noise.
                    method.is_transparent = False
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
        undo = self.wrap_methods() if names else ExitStack()
        for name, module in self._modules.items():
            if any(kept.startswith(f"{name}." if name else "") for kept in names):
                leave_fast_path(module, undo)
        for module, dtype in output_dtypes.items():
            undo.callback(_set_floats, module, own_floats(module))
            _set_floats(module, self._fp32_state[module])
            for name in method_names(module):
                undo.callback(KeptInFp32(module, name, dtype, self._copy).install().remove)
        self._keep_ties_in_sync(output_dtypes, undo)
        return undo

    def _keep_ties_in_sync(self, kept: Collection[nn.Module], undo: ExitStack) -> None:
        """A weight that a kept module shares with a cast one is now two tensors."""
        in_fp32 = {tensor for module in kept for tensor in self._fp32_state[module].values()}
        ties: dict[Tensor, TiedWeight] = {}
        holds = defaultdict[nn.Module, set[Tensor]](set)
        for path, module in self._modules.items():
            for name, exact in self._fp32_state[module].items():
                now = own_floats(module).get(name)
                if exact in in_fp32 and now is not None:
                    holds[module].add(exact)
                    if now is not exact and exact not in ties:
                        ties[exact] = TiedWeight(f"{path}.{name}".lstrip("."), exact, now)
        if not ties:
            return
        for module in _callable_modules(self.model):
            held = {exact for part in module.modules() for exact in holds[part]}
            below = [tie for exact, tie in ties.items() if exact in held]
            if below:
                for name in method_names(module):
                    undo.callback(SyncTiedWeights(module, name, below).install().remove)

    def _cast_state(self, exceptions: Mapping[Tensor, torch.dtype]) -> None:
        low: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for module, state in self._fp32_state.items():
            for tensor in state.values():
                if tensor not in low:
                    low[tensor] = tensor.detach().to(exceptions.get(tensor, self.dtype))
                    if isinstance(tensor, nn.Parameter):
                        low[tensor] = nn.Parameter(low[tensor], tensor.requires_grad)
            _set_floats(module, {name: low[tensor] for name, tensor in state.items()})


def own_floats(module: nn.Module) -> dict[str, Tensor]:
    """The floating-point parameters and buffers that belong to this module, not its children."""
    state = (
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    )
    return {name: tensor for name, tensor in state if tensor.is_floating_point()}


def _callable_modules(model: nn.Module) -> list[nn.Module]:
    """The model's modules, apart from parametrizations, which must give a weight as it is."""
    lists = (module for module in model.modules() if isinstance(module, ParametrizationList))
    parametrizations = {part for each in lists for part in each.modules()}
    return [module for module in model.modules() if module not in parametrizations]


def _set_floats(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        setattr(module, name, tensor)
    if isinstance(module, nn.RNNBase):
        flatten_rnns(module)
