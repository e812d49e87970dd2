"""Process-wide state: pinned for a measurement, and put back afterwards."""

import os
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from halfproof.errors import UsageError

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]  # its getter and setter


def _attribute(owner: object, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


_SETTINGS: list[Setting] = [
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    _attribute(torch.backends.mkldnn, "enabled"),
    _attribute(torch.backends.quantized, "engine"),
    _attribute(torch.backends.cudnn, "enabled"),
    _attribute(torch.backends.cudnn, "benchmark"),
    _attribute(torch.backends.cudnn, "deterministic"),
]

# PyTorch has two sets of switches that let FP32 products round to TF32 or BF16. Reading an older
# switch raises once the newer ones contradict it, so the older are set first, where they answer.
_OLDER_SWITCHES: list[tuple[Setting, Any]] = [
    ((torch.get_float32_matmul_precision, torch.set_float32_matmul_precision), "highest"),
    (_attribute(torch.backends.cudnn, "allow_tf32"), False),
]
_NEWER_SWITCHES = (
    attrgetter(
        "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"
    )(torch.backends)
    if hasattr(torch.backends, "fp32_precision")
    else ()
)
# oneDNN reads them once, so they cannot be switched off from here.
_FAST_MATH_VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


@contextmanager
def state_preserved(device: torch.device) -> Iterator[None]:
    """Whatever the model, its data or the measurement changes is undone on the way out."""
    # Inference mode would hide a GRU's products from the audit, and a caller's autocast
    # would lower the baseline.
    with (
        switches_preserved([] if device.type == "cpu" else [device]),
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        torch.set_grad_enabled(torch.is_grad_enabled()),
    ):
        yield


@contextmanager
def switches_preserved(accelerators: Iterable[torch.device | int]) -> Iterator[None]:
    """And the random state. It opens no autocast, inside which cached casts would never expire."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(accelerators))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for switch in _NEWER_SWITCHES:
            stack.callback(_restore_newer, switch, switch.fp32_precision)
        for get, put in _SETTINGS + [setting for setting, _ in _OLDER_SWITCHES]:
            with suppress(RuntimeError):
                stack.callback(_ensure, (get, put), get())
        yield


def random_state(device: torch.device) -> tuple[object, ...]:
    """All that `state_preserved` puts back."""
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.get_rng_state(), *own, np.random.get_state(), random.getstate()


def pin_true_fp32(threads: int | None) -> None:
    """Call inside `state_preserved`, after the user's code that might set these itself."""
    for name in _FAST_MATH_VARIABLES:
        if os.environ.get(name, "").upper() not in ("", "STRICT"):
            raise UsageError(
                f"{name}={os.environ[name]} lets oneDNN compute FP32 in fewer bits, where no audit "
                "can see it. Unset it, and ask halfproof for the precision instead."
            )
    torch.set_grad_enabled(False)
    if threads is not None:
        torch.set_num_threads(threads)
    for (get, put), exact in _OLDER_SWITCHES:
        with suppress(RuntimeError):
            if get() != exact:
                put(exact)
    for switch in _NEWER_SWITCHES:
        if switch.fp32_precision in ("tf32", "bf16"):
            switch.fp32_precision = "ieee"


@contextmanager
def tf32_allowed() -> Iterator[None]:
    """For cuBLAS and cuDNN alone. The matmul precision "high" would reach oneDNN too."""
    libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    with ExitStack() as undo:
        for library in libraries:
            undo.callback(setattr, library, "allow_tf32", library.allow_tf32)
            library.allow_tf32 = True
        yield


def allows_tf32(operator: str) -> bool:
    """Whether that FP32 operator may round to TF32 now. Fused attention never does."""
    if "convolution" in operator or "rnn" in operator:
        return bool(torch.backends.cudnn.allow_tf32)
    return "attention" not in operator and bool(torch.backends.cuda.matmul.allow_tf32)


@contextmanager
def every_module_called() -> Iterator[None]:
    """Turns off the transformer fast path, which is one opaque operator to whatever watches it."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _ensure(setting: Setting, value: Any) -> None:
    get, put = setting
    with suppress(RuntimeError):
        if get() == value:
            return
    put(value)


def _restore_newer(switch: Any, value: str) -> None:
    # A switch reads as its parent's value when it has none, so try inheriting first.
    for candidate in ("none", value):
        if switch.fp32_precision != value:
            switch.fp32_precision = candidate
