"""The algorithms for `x @ weight.T + bias`. `halfproof tune` races them; a tuned layer runs one.

An algorithm may prepare the weight once, as a model at inference can. It may not prepare `x`.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from halfproof.engine.huge_pages import pool_of
from halfproof.engine.panels import to_panels, why_no_onednn, why_no_panels

Multiply = Callable[[Tensor], Tensor]
Algorithm = Callable[[Tensor, Tensor | None, int], Multiply]  # of the weight, the bias and x's rows


def _blas(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    return partial(F.linear, weight=weight.contiguous(), bias=bias)


def _blas_transposed(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    return partial(F.linear, weight=weight.T.contiguous().T, bias=bias)


def _onednn(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    _require_onednn()
    weight = weight if weight.is_mkldnn else weight.contiguous()
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _onednn_packed(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    _require_onednn()
    return _onednn(torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows), bias, rows)


def _require_onednn() -> None:
    if why := why_no_onednn():
        raise RuntimeError(why)


def _blas_huge_pages(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    transposed = weight.contiguous().T
    offsets, beta = (weight.new_zeros(1), 0) if bias is None else (bias, 1)
    return _on_huge_pages(
        lambda x, y: torch.addmm(offsets, x, transposed, beta=beta, out=y), weight, rows
    )


def _panels(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    panels, offsets = _for_panels(weight, bias)
    return lambda x: torch.ops.halfproof.linear.default(x, panels, offsets)


def _blocked(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    panels, offsets = _for_panels(weight, bias)
    return _on_huge_pages(
        lambda x, y: torch.ops.halfproof.gemm.default(x, panels, offsets, y), weight, rows
    )


def _on_huge_pages(
    multiply_into: Callable[[Tensor, Tensor], object], weight: Tensor, rows: int
) -> Multiply:
    pool, dtype = pool_of(rows * len(weight) * weight.itemsize), weight.dtype

    def multiply(x: Tensor) -> Tensor:
        y = pool.take().view(dtype).view(rows, -1)
        multiply_into(x.reshape(rows, -1), y)
        return y.view(*x.shape[:-1], -1)

    return multiply


def _for_panels(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    if why := why_no_panels(weight.dtype):
        raise RuntimeError(why)
    return to_panels(weight), (weight.new_zeros(len(weight)) if bias is None else bias).float()


def _cublaslt(weight: Tensor, bias: Tensor | None, rows: int) -> Multiply:
    library = torch.backends.cuda.preferred_blas_library
    return _switched(_blas(weight, bias, rows), library, library, "cublaslt")


_EVERYWHERE: dict[str, Algorithm] = {"blas": _blas, "blas-transposed": _blas_transposed}
ALGORITHMS: dict[str, dict[str, Algorithm]] = {
    "cpu": {
        **_EVERYWHERE,
        "blas-huge-pages": _blas_huge_pages,
        "onednn": _onednn,
        "onednn-packed": _onednn_packed,
        "panels": _panels,
        "blocked": _blocked,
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
