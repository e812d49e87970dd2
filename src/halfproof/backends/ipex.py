"""Intel Extension for PyTorch, whose last release is 2.8."""

from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

from torch import nn

from halfproof.backends.lowering import Lowering
from halfproof.backends.native import Prepared
from halfproof.errors import UsageError
from halfproof.tensors import DTYPES
from halfproof.variant import Variant


def obstacle() -> str | None:
    """Reads only metadata: beside another torch, importing IPEX raises or ends the process."""
    try:
        ipex, torch = (version(name) for name in ("intel_extension_for_pytorch", "torch"))
    except PackageNotFoundError:
        return "IPEX is not installed. It is the extra halfproof[ipex], and needs torch 2.8."
    if ipex.split(".")[:2] != torch.split(".")[:2]:
        return f"IPEX {ipex} works only with the same release of torch, not {torch}."
    return None


def prepare(copy: nn.Module, variant: Variant) -> Prepared:
    if variant.plan:
        raise UsageError("The ipex backend takes no plan: it converts every layer's weights.")
    ipex = import_module("intel_extension_for_pytorch")
    tuned = ipex.optimize(copy, dtype=DTYPES[variant.precision], inplace=True)
    return Prepared(Lowering(tuned, variant.precision, "autocast"))
