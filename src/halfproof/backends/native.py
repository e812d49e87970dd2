"""Stock PyTorch."""

from dataclasses import dataclass

from torch import nn

from halfproof.backends.lowering import Lowering
from halfproof.variant import Variant


@dataclass(frozen=True)
class Prepared:
    lowering: Lowering
    fallbacks: tuple[str, ...] = ()  # where a stock operator stands in for a tuned one, and why

    @property
    def model(self) -> nn.Module:
        return self.lowering.model


def prepare(copy: nn.Module, variant: Variant) -> Prepared:
    return Prepared(lower(copy.to(variant.device), variant, variant.mode))


def lower(copy: nn.Module, variant: Variant, mode: str) -> Lowering:
    lowering = Lowering(copy, variant.precision, mode)
    if variant.plan:
        lowering.lower_every_method()
        lowering.keep(variant.plan.keep_fp32, variant.plan.fp32_output)
    return lowering
