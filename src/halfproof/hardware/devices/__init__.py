"""One file for each kind of device, named as torch names it. Listing them imports none."""

from __future__ import annotations

import pkgutil
import re
from importlib import import_module
from typing import TYPE_CHECKING

from halfproof.errors import require_one_of

if TYPE_CHECKING:
    import torch

    from halfproof.hardware.device import Device

DEVICES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def kind_of(name: torch.device | str) -> str:
    kind = re.sub(r":\d+$", "", str(name))
    require_one_of("device", kind, DEVICES)
    return kind


def device_of(name: torch.device | str) -> Device:
    kind = kind_of(name)
    return getattr(import_module(f"{__name__}.{kind}"), kind.capitalize())(name)
