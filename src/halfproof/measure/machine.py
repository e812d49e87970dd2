"""What this machine is, and which precisions it computes rather than emulates."""

import os
import platform
import re
from functools import cache
from importlib.metadata import version
from typing import Any

import cpuinfo
import joblib
import torch

_INSTRUCTIONS = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "asimdhp"),
}
# Caps under which oneDNN still accepts the precision, but emulates it.
_BEFORE_BF16 = ("AVX512_CORE", "AVX512_CORE_VNNI")


def has_device(device: torch.device) -> bool:
    return device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()


def is_native(precision: str, device: torch.device) -> bool:
    if precision == "fp32":
        return True
    if device.type == "cuda":
        needed = (8, 0) if precision == "bf16" else (7, 0)
        return torch.cuda.get_device_capability(device) >= needed
    # It takes both the instructions and oneDNN's consent.
    return (
        bool(_instructions(precision))
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")()
        and _onednn_cap() not in _BEFORE_BF16
    )


def describe_machine() -> dict[str, Any]:
    onednn = re.search(r"(?:MKL-DNN|oneDNN) v(\S+)", torch.__config__.show())
    return {
        "cpu": _cpu().get("brand_raw") or platform.machine(),
        "cpu_model": _cpu_model(),
        "cores": joblib.cpu_count(only_physical_cores=True),
        "instructions": [name for precision in _INSTRUCTIONS for name in _instructions(precision)],
        "native": [name for name in _INSTRUCTIONS if is_native(name, torch.device("cpu"))],
        "aten_isa": torch.backends.cpu.get_cpu_capability(),
        "onednn_max_isa": _onednn_cap(),
        "gpus": [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())],
        "tf32": False,  # every measurement switches it off, whatever the process had set
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {
            "halfproof": version("halfproof"),
            "torch": str(torch.__version__),
            "oneDNN": onednn[1] if onednn else None,
            "CUDA": torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version() if torch.cuda.is_available() else None,
            "Python": platform.python_version(),
        },
    }


def _cpu_model() -> str | None:
    """Virtual machines give several generations one brand name."""
    parts = [f"{key} {_cpu()[key]}" for key in ("family", "model") if key in _cpu()]
    return " ".join(parts) or None


def _instructions(precision: str) -> list[str]:
    return [name for name in _INSTRUCTIONS[precision] if name in _cpu().get("flags", ())]


def _onednn_cap() -> str | None:
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA")
    return cap.upper() if cap else None


@cache
def _cpu() -> dict[str, Any]:
    return dict(cpuinfo.get_cpu_info())
