"""Each operator must be right. Its speed is reported: no one limit suits every shape and CPU.

They run on one thread, since only there is it compared from night to night. A GPU would
finish a cut size in about a microsecond, so it always has the full ones.
"""

from functools import partial
from pathlib import Path

import pytest
import torch

import halfproof as hp

LISTS = Path(__file__).parents[2] / "datasets"
FULL_SIZE = [*hp.read_ops(LISTS / "convolutions.yaml"), *hp.read_ops(LISTS / "gemms.yaml")]

# Smaller batches, one for each distinct shape, without those that one image makes too large.
QUICK_FLOPS = 4e8
CUT = {op.summary: op for op in (full.cut_to(QUICK_FLOPS) for full in FULL_SIZE)}
QUICK = [op for op in CUT.values() if op.flops < 2 * QUICK_FLOPS]
# One core takes seconds over each call of the largest, so a CPU has only their smaller batches.
NIGHTLY = [op for op in FULL_SIZE if op not in QUICK and op.flops < 1e11]

# The first of each label. GEMMs come before convolutions, which call cuDNN directly.
ONE_OF_EACH = list({op.label: op for op in reversed(FULL_SIZE)}.values())


@hp.parametrize(*(hp.ACTIVATIONS[name] for name in ("relu", "gelu", "gelu-tanh")), threads=[1])
def test_activation(trial, benchmark):
    trial.assert_speedup(benchmark)


@hp.parametrize(*QUICK, devices=["cpu"], threads=[1])
def test_product(trial, benchmark):
    trial.assert_speedup(benchmark)


@pytest.mark.nightly
@hp.parametrize(*NIGHTLY, devices=["cpu"], threads=[1])
def test_product_at_full_size(trial, benchmark):
    trial.assert_speedup(benchmark, budget=8)


if torch.cuda.is_available():
    on_a_gpu = partial(hp.parametrize, devices=["cuda"], threads=[1])

    @on_a_gpu(*ONE_OF_EACH)
    def test_product_on_a_gpu(trial, benchmark):
        trial.assert_speedup(benchmark, budget=8, memory=8)

    @pytest.mark.nightly
    @on_a_gpu(*(op for op in FULL_SIZE if op not in ONE_OF_EACH))
    def test_other_products_on_a_gpu(trial, benchmark):
        trial.assert_speedup(benchmark, budget=8, memory=8)
