"""Counts multiply-adds by operand dtype. An output's dtype says nothing of how it was computed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from halfproof.backends.forwards import inside_kept_module
from halfproof.measure.isolation import every_module_called
from halfproof.measure.products import FORMULAS, may_hide_products
from halfproof.tensors import DTYPES

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass
class Audit:
    multiply_adds: Counter[str] = field(default_factory=Counter)  # by precision
    kept: int = 0  # those of them inside the modules that a plan keeps in FP32
    unknown: set[str] = field(default_factory=set)  # operators that may hide more

    def share(self, precision: str) -> float:
        return self.multiply_adds[precision] / max(self.multiply_adds.total(), 1)

    def merge(self, other: "Audit") -> None:
        self.multiply_adds.update(other.multiply_adds)
        self.kept += other.kept
        self.unknown |= other.unknown

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watching can change what runs, so never score or time a watched pass."""
        # Compiled code is opaque, but its products have the dtypes of the eager code's.
        with torch.compiler.set_stance("force_eager"), every_module_called(), _Counting(self):
            yield


class _Counting(TorchDispatchMode):
    def __init__(self, audit: Audit) -> None:
        super().__init__()
        self.audit = audit

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func._schema.name, kwargs or {}
        if name not in FORMULAS and func._can_decompose():
            # Inference mode hands over composite operators whole. Look inside them.
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if name in FORMULAS:
            dtype, count = FORMULAS[name](args, result)
            self.audit.multiply_adds[_NAMES.get(dtype, str(dtype).removeprefix("torch."))] += count
            self.audit.kept += count * (inside_kept_module() and dtype.itemsize > 2)
        elif may_hide_products(name):
            self.audit.unknown.add(name)
        return result
