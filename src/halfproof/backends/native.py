"""Stock PyTorch."""

from dataclasses import dataclass

from torch import nn

from halfproof.backends.lowering import inference_copy, lower
from halfproof.variant import Variant


@dataclass(frozen=True)
class Prepared:
    model: nn.Module
    fallbacks: tuple[str, ...] = ()  # where a stock operator stands in for a tuned one, and why


def prepare(model: nn.Module, variant: Variant) -> Prepared:
    copy = inference_copy(model).to(variant.device)
    return Prepared(lower(copy, variant.precision, variant.mode))
