"""halfproof's own fused kernels, as hp.Kernel objects.

They are reached through hp.optimize, so each takes a module as its first input.
"""

import copy
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import halfproof as hp

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}  # they have no FP16 form


class Attention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value)


@lru_cache(maxsize=2)
def optimized(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    return hp.optimize(module, PRECISIONS[dtype])


@lru_cache(maxsize=2)
def cast(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    return copy.deepcopy(module).to(dtype)


def run_optimized(module: nn.Module, *tensors: Tensor) -> Any:
    return optimized(module, tensors[0].dtype)(*tensors)


def run_stock(module: nn.Module, *tensors: Tensor) -> Any:
    return cast(module, tensors[0].dtype)(*tensors)


def rounded(module: nn.Module) -> nn.Module:
    """The module with weights that BF16 holds exactly, so that every precision has the same."""
    return module.bfloat16().float().requires_grad_(False)


def linear_gelu_inputs(rows: int, width: int, outputs: int) -> tuple[nn.Module, Tensor]:
    return rounded(nn.Sequential(nn.Linear(width, outputs), nn.GELU())), torch.randn(rows, width)


def attention_inputs(queries: int, keys: int, width: int) -> tuple[Any, ...]:
    return Attention(), torch.randn(2, 2, queries, width), *torch.randn(2, 2, 2, keys, width)


def gru_inputs(steps: int, batch: int, width: int, hidden: int) -> tuple[nn.Module, Tensor]:
    return rounded(nn.GRU(width, hidden, bidirectional=True)), torch.randn(steps, batch, width)


def fused(name: str, inputs: Callable[..., Any], sizes: dict[str, Any]) -> hp.Kernel:
    # Compiling the references would add minutes to the suite.
    return hp.Kernel(
        name,
        run_optimized,
        run_stock,
        inputs,
        sizes,
        backward=False,
        timed_against=["eager"],
        needs_onednn=True,
    )


# Each is named after its operator in torch.ops.halfproof.
KERNELS = [
    fused("linear_gelu", linear_gelu_inputs, {"rows": 32, "width": 128, "outputs": 128}),
    fused("attention", attention_inputs, {"queries": 32, "keys": 128, "width": 32}),
    fused("gru", gru_inputs, {"steps": [8, 1], "batch": 16, "width": 32, "hidden": 32}),
]


def why_not_fused(kernel: hp.Kernel, precision: str) -> str | None:
    """Why a stock operator runs here in the kernel's place, so that a pass would say nothing of it.

    It raises if hp.optimize gives no reason for that.
    """
    with warnings.catch_warnings(action="ignore"), torch.autograd.profiler.profile() as profile:
        result = hp.check_op(kernel.only({}), precision)
    ran = {event.name for event in profile.function_events}
    if result.verdict != "pass" or f"halfproof::{kernel.name}" in ran:
        return None
    # The three share one matmul, and hp.optimize warns of a GRU that cannot use it.
    with warnings.catch_warnings(record=True, action="always") as fallbacks:
        hp.optimize(nn.GRU(1, 1), precision)
    assert fallbacks, f"hp.optimize no longer runs its {kernel.name} kernel."
    return str(fallbacks[0].message)
