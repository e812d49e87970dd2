"""Fast GELU beside its rivals, on 56 sequences of L tokens in BERT-large's feed-forward."""

from dataclasses import replace

import pytest
import torch

import halfproof as hp

# Only the longest is too large for a GPU's cache.
QUICK = (30, 37, 512 if torch.cuda.is_available() else 48)
# To an elementwise kernel, lengths differ only in how much of the tensor the cache holds.
NIGHTLY = [length for length in (128, 512) if length not in QUICK]


def formula(x):
    wide = x.float()
    return (0.5 * wide * (1 + torch.tanh(0.79788456 * wide * (1 + 0.044715 * wide * wide)))).to(x)


# Precompiling the headers, or trying out each instruction set, takes longer than this one kernel.
COMPILE_OPTIONS = {"cpp_cache_precompile_headers": False, "cpp.vec_isa_ok": True}
RIVALS = {
    "Plain": hp.gelu,
    "Stock": hp.ACTIVATIONS["gelu-tanh"].function,
    "JIT GELU": torch.compile(formula, dynamic=True, options=COMPILE_OPTIONS),
    "A copy": torch.clone,
}


def fast_gelu(length):
    fast = hp.ACTIVATIONS["hp.gelu-fast"]
    return replace(fast, name=f"{fast.name} 56x{length}", shape=(56 * length, 4096), rivals=RIVALS)


@hp.parametrize(*map(fast_gelu, QUICK), threads=[1])
def test_gelu(trial, benchmark):
    trial.assert_speedup(benchmark)


@pytest.mark.nightly
@hp.parametrize(*map(fast_gelu, NIGHTLY), threads=[1])
def test_gelu_on_long_sequences(trial, benchmark):
    trial.assert_speedup(benchmark)
