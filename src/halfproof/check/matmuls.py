"""How many multiply-adds each PyTorch operator does, and in which dtype."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

Work = tuple[torch.dtype, int]
Formula = Callable[[Sequence[Any], Any], Work]  # of the operator's arguments and result


def _matmul(first: int) -> Formula:
    def formula(args: Sequence[Any], result: Any) -> Work:
        left, right = args[first : first + 2]
        return right.dtype, left.numel() * (right.shape[-1] if right.dim() > 1 else 1)

    return formula


def _grouped(args: Sequence[Any], result: Tensor) -> Work:
    """A 2-D operand is shared out between the groups, as tokens are between experts."""
    left, right = args[:2]
    rows = prod(left.shape[-2:]) if right.dim() == 2 else left.numel()
    return right.dtype, rows * right.shape[-1]


def _linear(args: Sequence[Any], result: Tensor) -> Work:
    return args[1].dtype, result.numel() * args[0].size(-1)


def _convolution(args: Sequence[Any], result: Tensor) -> Work:
    x, weight = args[:2]
    transposed = len(args) > 6 and args[6] is True
    return weight.dtype, (x if transposed else result).numel() * prod(weight.shape[1:])


def _attention(args: Sequence[Any], result: Any) -> Work:
    query, key, value = args[:3]
    scores = prod(query.shape[:-1]) * key.shape[-2]
    return query.dtype, scores * (query.shape[-1] + value.shape[-1])


def _recurrent(weights: Callable[[Sequence[Any]], Sequence[Tensor]]) -> Formula:
    def formula(args: Sequence[Any], result: Any) -> Work:
        per_token = sum(weight.numel() for weight in weights(args) if weight.dim() == 2)
        return args[0].dtype, prod(args[0].shape[:-1]) * per_token

    return formula


def _fused_gru(args: Sequence[Any], result: Any) -> Work:
    x, (y, last), hidden = args[0], result, args[5]
    directions = y.shape[1] // hidden
    layers = len(last) // directions
    depths = x.shape[1] + (layers - 1) * y.shape[1] + layers * hidden
    return args[4][0].dtype, len(x) * directions * 3 * hidden * depths


def _bilinear(args: Sequence[Any], result: Tensor) -> Work:
    return args[1].dtype, len(args[0]) * args[1].numel()


def _distances(args: Sequence[Any], result: Tensor) -> Work:
    return args[0].dtype, result.numel() * args[0].shape[-1]


def _each(names: str, formula: Formula) -> dict[str, Formula]:
    return dict.fromkeys(names.split(), formula)


FORMULAS: dict[str, Formula] = {
    **_each("aten::mm aten::bmm aten::mv aten::dot aten::vdot aten::matmul", _matmul(0)),
    **_each("aten::_int_mm aten::_scaled_mm", _matmul(0)),
    **_each("aten::_grouped_mm aten::_scaled_grouped_mm", _grouped),
    **_each(
        "aten::addmm aten::addmm_ aten::addmv aten::addmv_ aten::addbmm aten::addbmm_ "
        "aten::baddbmm aten::baddbmm_ aten::_addmm_activation",
        _matmul(1),
    ),
    **_each("aten::linear aten::mkldnn_linear mkldnn::_linear_pointwise", _linear),
    **_each("halfproof::linear halfproof::linear_gelu", _linear),
    **_each("torch_ipex::ipex_linear torch_ipex::ipex_MKLSGEMM", _linear),
    **_each(
        "aten::convolution aten::_convolution aten::mkldnn_convolution aten::cudnn_convolution "
        "mkldnn::_convolution_pointwise",
        _convolution,
    ),
    **_each(
        "aten::_scaled_dot_product_flash_attention_for_cpu "
        "aten::_scaled_dot_product_flash_attention aten::_scaled_dot_product_efficient_attention "
        "aten::_scaled_dot_product_cudnn_attention halfproof::attention",
        _attention,
    ),
    "aten::mkldnn_rnn_layer": _recurrent(lambda args: args[1:3]),
    "aten::_cudnn_rnn": _recurrent(lambda args: args[1]),
    "aten::_trilinear": _bilinear,
    **_each("aten::_cdist_forward aten::_euclidean_dist", _distances),
    "halfproof::gru": _fused_gru,
    "halfproof::gemm": lambda args, _: _linear(args, args[3]),  # it writes into its last argument
}

# ATen operators with one of these words in their name multiply matrices.
_MATMUL_WORDS = frozenset(
    {"mm", "bmm", "addmm", "matmul", "linear", "conv", "convolution", "attention", "transformer"}
    | {"rnn", "lstm", "gru", "linalg", "fft"}
)
_KNOWN_WITHOUT_MATMULS = frozenset(
    {"halfproof::viterbi", "mkldnn::_reorder_linear_weight", "aten::linalg_vector_norm"}
    | {"aten::_cudnn_rnn_flatten_weight", "aten::_thnn_fused_gru_cell"}
    | {"aten::_thnn_fused_lstm_cell", "halfproof::gelu", "halfproof::gelu_backward"}
    | {"halfproof::tiles_win"}
)


def may_hide_matmuls(name: str) -> bool:
    """Whether an operator with no formula might do work that the audit misses."""
    namespace, _, operator = name.partition("::")
    if name in _KNOWN_WITHOUT_MATMULS or namespace in ("prim", "profiler"):
        return False
    return namespace != "aten" or not _MATMUL_WORDS.isdisjoint(operator.split("_"))
