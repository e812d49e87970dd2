"""The ways to compute `x @ weight.T + bias`. `halfproof tune` races them; a tuned layer runs one.

A way may prepare the weight once, as a model at inference can. It may not prepare `x`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfproof.kernels.panels import panels_obstacle, to_panels

Multiply = Callable[[Tensor], Tensor]
Way = Callable[[Tensor, Tensor | None, int], Multiply]  # of the weight, the bias and x's rows

_TILE, _ALIGNMENT = 1024, 64


def _blas(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    return partial(F.linear, weight=weight.contiguous(), bias=bias)


def _blas_transposed(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    return partial(F.linear, weight=weight.T.contiguous().T, bias=bias)


def _onednn(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    weight = weight if weight.is_mkldnn else weight.contiguous()
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _onednn_packed(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    return _onednn(torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows), bias, rows)


def _blas_huge_pages(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    transposed = weight.contiguous().T
    offsets, beta = (weight.new_zeros(1), 0) if bias is None else (bias, 1)

    def multiply(x: Tensor) -> Tensor:
        y = _on_huge_pages(rows, weight)
        torch.addmm(offsets, x.reshape(rows, -1), transposed, beta=beta, out=y)
        return y.view(*x.shape[:-1], -1)

    return multiply


def _onednn_tiled(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    """oneDNN's operator takes no `out`, so it makes tiles that stay in the cache, to be copied."""
    starts = range(0, len(weight), _TILE)
    parts = [
        _onednn_packed(weight[i : i + _TILE], bias if bias is None else bias[i : i + _TILE], _TILE)
        for i in starts
    ]
    like = weight.new_empty(len(weight), 0)

    def multiply(x: Tensor) -> Tensor:
        y = _on_huge_pages(rows, like)
        for block, band in zip(x.reshape(rows, -1).split(_TILE), y.split(_TILE), strict=True):
            block = _row_major(block)
            for part, tile in zip(parts, band.split(_TILE, dim=1), strict=True):
                tile.copy_(part(block))
        return y.view(*x.shape[:-1], -1)

    return multiply


def _row_major(x: Tensor) -> Tensor:
    """Shuffling channels is a transposition, and unlike `contiguous`, a vectorised one."""
    if x.stride(1) == 1:
        return x.contiguous()
    one_pixel = x.T.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(one_pixel, groups=x.shape[1]).reshape(x.shape)


def _on_huge_pages(rows: int, weight: Tensor) -> Tensor:
    """An empty result. NumPy asks Linux for huge pages, and PyTorch does not.

    Faulting in a large result 4 KiB at a time can take as long as computing it.
    """
    memory = np.empty(rows * len(weight) * weight.itemsize + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    aligned = torch.from_numpy(memory[start : start - _ALIGNMENT])
    return aligned.view(weight.dtype).view(rows, -1)


def _panels(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    if obstacle := panels_obstacle(weight.dtype):
        raise RuntimeError(obstacle)
    panels = to_panels(weight)
    offsets = (weight.new_zeros(len(weight)) if bias is None else bias).float()
    return lambda x: torch.ops.halfproof.linear.default(x, panels, offsets)


def _cublaslt(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    library = torch.backends.cuda.preferred_blas_library
    return _switched(_blas(weight, bias, rows), library, library, "cublaslt")


_EVERYWHERE: dict[str, Way] = {"blas": _blas, "blas-transposed": _blas_transposed}
WAYS: dict[str, dict[str, Way]] = {
    "cpu": {
        **_EVERYWHERE,
        "blas-huge-pages": _blas_huge_pages,
        "onednn": _onednn,
        "onednn-packed": _onednn_packed,
        "onednn-tiled": _onednn_tiled,
        "panels": _panels,
    },
    "cuda": {**_EVERYWHERE, "cublaslt": _cublaslt},
}


def on_threads(multiply: Multiply, threads: int | None) -> Multiply:
    """The switch is part of every call, so a race charges for it."""
    if threads is None or threads >= torch.get_num_threads():
        return multiply
    return _switched(multiply, torch.get_num_threads, torch.set_num_threads, threads)


def _switched(
    multiply: Multiply, get: Callable[[], object], put: Callable[..., object], value: object
) -> Multiply:
    def switched(x: Tensor) -> Tensor:
        before = get()
        put(value)
        try:
            return multiply(x)
        finally:
            put(before)

    return switched
