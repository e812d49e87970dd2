"""Finds the modules that hold an optimizer's bare tensors, for their names and their buffers."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from halfproof.tensors import is_plain

_PARTS = {"_modules", "_parameters", "_buffers"}


class TrainedModels:
    """Names each tensor as the module that holds the most of them does.

    With several models, a name starts with its model's class, as in "Generator.fc.weight".
    """

    def __init__(self) -> None:
        self._models: list[tuple[nn.Module, dict[Tensor, str]]] = []
        self._sought: set[Tensor] = set()

    def find(self, parameters: Sequence[Tensor]) -> None:
        """Looks for their models. Call it while the loop still holds those."""
        wanted = set(parameters) - self._sought
        if not wanted:
            return
        found: list[tuple[nn.Module, dict[Tensor, str]]] = [
            (root, {each: name for name, each in root.named_parameters()})
            for root in _outermost_modules()
        ]
        found.sort(key=lambda model: -len(wanted & model[1].keys()))
        for parameter in parameters:
            model = next((model for model in found if parameter in model[1]), None)
            if model and parameter not in self._sought:
                self._models.append(model)
                self._sought |= model[1].keys()
        self._sought |= wanted

    def names_of(self, parameters: Sequence[Tensor]) -> list[str]:
        names: dict[Tensor, str] = {}
        for prefix, (_, own) in zip(self._prefixes(), self._models, strict=True):
            names = {parameter: _name(prefix, name) for parameter, name in own.items()} | names
        return [
            names.get(parameter, f"parameter {position} {list(parameter.shape)}")
            for position, parameter in enumerate(parameters)
        ]

    def buffers(self) -> dict[Tensor, str]:
        """The name of each floating-point buffer."""
        return {
            buffer: _name(prefix, name)
            for prefix, (model, _) in zip(self._prefixes(), self._models, strict=True)
            for name, buffer in model.named_buffers()
            if is_plain(buffer) and buffer.is_floating_point()
        }

    def _prefixes(self) -> Iterator[str]:
        seen = Counter[str]()
        for model, _ in self._models:
            kind = type(getattr(model, "_orig_mod", model)).__name__
            seen[kind] += 1
            if len(self._models) == 1:
                yield ""
            elif seen[kind] == 1:
                yield f"{kind}."
            else:
                yield f"{kind}#{seen[kind]}."


def _name(prefix: str, name: str) -> str:
    """The same whether or not torch.compile has wrapped the module."""
    return prefix + name.replace("_orig_mod.", "")


def _outermost_modules() -> list[nn.Module]:
    """Every live module that is no other's child, found by searching the heap.

    A forward hook would miss the model of a loop that calls `model.loss(x)`, and not `model(x)`.
    """
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    # One whose __init__ raised may linger in a traceback.
    modules = [module for module in modules if vars(module).keys() >= _PARTS]
    children = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in children]
