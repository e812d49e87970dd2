"""How well hp.Kernel's limit separates healthy kernels from faulty ones, over many seeds.

OMP_NUM_THREADS=1 python -m benchmarks.kernels [SEEDS]
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from time import process_time

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor

import halfproof as hp

Function = Callable[..., Tensor]


def in_fp32(function: Function) -> Function:
    """The function as a good kernel runs it: in FP32, with one rounding at the end."""
    return lambda *tensors: function(*(each.float() for each in tensors)).to(tensors[0].dtype)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * weight + bias


def softmax(x: Tensor) -> Tensor:
    powers = (x - x.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.logsumexp(-1) - logits.gather(-1, labels[:, None])[:, 0]


def mean_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits, labels).mean()


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value


def rms_norm_inputs(rows: int, width: int) -> tuple[Tensor, ...]:
    return torch.randn(rows, width), 1 + torch.randn(width) / 10


def layer_norm_inputs(rows: int, width: int) -> tuple[Tensor, ...]:
    return *rms_norm_inputs(rows, width), torch.randn(width) / 10


def labelled_logits(rows: int, width: int) -> tuple[Tensor, ...]:
    return torch.randn(rows, width), torch.randint(width, [rows])


def two_heads(queries: int, keys: int, width: int) -> tuple[Tensor, ...]:
    return torch.randn(1, 2, queries, width), *torch.randn(2, 1, 2, keys, width)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu_in_another_order(gate: Tensor, up: Tensor) -> Tensor:
    return gate.sigmoid() * up * gate


def swiglu_ignoring_strides(gate: Tensor, up: Tensor) -> Tensor:
    return swiglu(gate.as_strided(gate.shape, (gate.shape[1], 1)), up)


def rms_norm_in_another_order(x: Tensor, weight: Tensor) -> Tensor:
    return weight * (x / ((x * x).mean(-1, keepdim=True) + 1e-6).sqrt())


def rms_norm_summed_in_16_bits(x: Tensor, weight: Tensor) -> Tensor:
    total = sum(x.square().split(1, -1), torch.zeros_like(x[:, :1]))
    return x * torch.rsqrt(total / x.shape[-1] + 1e-6) * weight


def rms_norm_with_epsilon(epsilon: float, x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, epsilon)


def rms_norm_with_half_a_gradient(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, (weight + weight.detach()) / 2)


def rms_norm_with_one_bad_row(x: Tensor, weight: Tensor) -> Tensor:
    gains = torch.ones(len(x), 1)
    gains[3000:3001] = 1.1
    return rms_norm(x, weight) * gains


def softmax_without_the_maximum(x: Tensor) -> Tensor:
    return x.exp() / x.exp().sum(-1, keepdim=True)


def attention_scaling_first(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value


def attention_dropping_a_key(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    keys = key.shape[-2]
    if keys > 32 and keys % 32 == 1:
        keys -= 1
    return attention(query, key[..., :keys, :], value[..., :keys, :])


def two_matrices(rows: int, width: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, width), torch.randn(rows, width)


def one_matrix(rows: int, width: int) -> tuple[Tensor]:
    return (torch.randn(rows, width),)


def stock_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def like(kernel: hp.Kernel, name: str, function: Function, **sizes: int) -> hp.Kernel:
    return replace(kernel, name=name, function=function, sizes=sizes or kernel.sizes)


ROWS = {"rows": 16, "width": 1024}
HEADS = {"queries": 32, "keys": 128, "width": 32}
RMS_NORM = hp.Kernel(
    "stock rms_norm", partial(rms_norm_with_epsilon, 1e-6), rms_norm, rms_norm_inputs, ROWS
)
LAYER_NORM = hp.Kernel(
    "stock layer_norm, given FP32", in_fp32(stock_layer_norm), layer_norm, layer_norm_inputs, ROWS
)
SOFTMAX = hp.Kernel("stock softmax", partial(F.softmax, dim=-1), softmax, one_matrix, ROWS)
LOSSES = hp.Kernel(
    "stock cross_entropy, unreduced",
    partial(F.cross_entropy, reduction="none"),
    cross_entropy,
    labelled_logits,
    ROWS,
)
MEAN_LOSS = replace(LOSSES, reference=mean_cross_entropy)
ATTENTION = hp.Kernel(
    "stock attention", F.scaled_dot_product_attention, attention, two_heads, HEADS
)
SWIGLU = hp.Kernel("SwiGLU in FP32", in_fp32(swiglu), swiglu, two_matrices, ROWS)

HEALTHY = [
    RMS_NORM,
    SOFTMAX,
    ATTENTION,
    LOSSES,
    LAYER_NORM,
    replace(
        LAYER_NORM, name="stock layer_norm, forward", function=stock_layer_norm, backward=False
    ),
    SWIGLU,
    like(SWIGLU, "SwiGLU in 16 bits, in another order", swiglu_in_another_order),
    like(RMS_NORM, "RMSNorm in 16 bits, in another order", rms_norm_in_another_order),
    like(ATTENTION, "attention in 16 bits, in another order", attention_scaling_first),
]
FAULTY = [
    like(RMS_NORM, "RMSNorm summed in 16 bits", rms_norm_summed_in_16_bits),
    like(RMS_NORM, "RMSNorm with 1e-5 for 1e-6", partial(rms_norm_with_epsilon, 1e-5)),
    like(RMS_NORM, "RMSNorm with half a gradient", in_fp32(rms_norm_with_half_a_gradient)),
    like(
        RMS_NORM,
        "RMSNorm with one row of 4,096 10% off",
        in_fp32(rms_norm_with_one_bad_row),
        rows=4096,
        width=16,
    ),
    like(SWIGLU, "SwiGLU that ignores strides", swiglu_ignoring_strides),
    like(SOFTMAX, "softmax without the maximum", in_fp32(softmax_without_the_maximum)),
    like(ATTENTION, "attention that drops an odd key", in_fp32(attention_dropping_a_key)),
]
# On the CPU both add up their rows in 16 bits. On few rows, that error is close to the limit.
STOCK_SUMS = [
    like(LAYER_NORM, "stock layer_norm, 16 rows", stock_layer_norm),
    like(LAYER_NORM, "stock layer_norm, 1,024 rows", stock_layer_norm, rows=1024, width=64),
    like(MEAN_LOSS, "stock cross_entropy, 16 rows", F.cross_entropy),
    like(MEAN_LOSS, "stock cross_entropy, 1,024 rows", F.cross_entropy, rows=1024, width=64),
]


def measure(kernel: hp.Kernel, seeds: int) -> Iterator[str]:
    """For each precision, the passes and the range of the largest ratio. Then a check's time."""
    start = process_time()
    for precision in ("bf16", "fp16"):
        results = [hp.check_op(replace(kernel, seed=seed), precision) for seed in range(seeds)]
        for seed, result in enumerate(results):
            if kernel in (FAULTY if result else HEALTHY) or result.verdict == "inconclusive":
                print(f"Seed {seed}: {result}", file=sys.stderr)
        ratios = [max(each.ratio or 0 for each in row.errors.values()) for row in results]
        yield f"{sum(map(bool, results))} of {seeds}"
        yield f"{min(ratios):,.2f} to {max(ratios):,.2f}"
    yield f"{(process_time() - start) / (2 * seeds):.2f}"


def main() -> None:
    seeds = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    lines = [[kernel.name, *measure(kernel, seeds)] for kernel in HEALTHY + FAULTY]
    lines += [[kernel.name, *measure(kernel, min(seeds, 5))] for kernel in STOCK_SUMS]
    headers = ["kernel", "BF16 passes", "ratio", "FP16 passes", "ratio", "CPU seconds a check"]
    print(tabulate(lines, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
