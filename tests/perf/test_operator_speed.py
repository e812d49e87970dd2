"""Each operator must be right. Its speed is reported: no one limit suits every shape and CPU.

They run on one thread, since only there is it compared from night to night. A GPU would
finish a cut size in about a microsecond, so it always has the full ones.
"""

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


@hp.parametrize(*(hp.ACTIVATIONS[name] for name in ("relu", "gelu", "gelu-tanh")), threads=[1])
def test_activation(trial, benchmark):
    trial.assert_speedup(benchmark)


@hp.parametrize(*QUICK, devices=["cpu"], threads=[1])
def test_product(trial, benchmark):
    trial.assert_speedup(benchmark)


@pytest.mark.nightly
@hp.parametrize(*(op for op in FULL_SIZE if op not in QUICK), devices=["cpu"], threads=[1])
def test_product_at_full_size(trial, benchmark):
    trial.assert_speedup(benchmark)


if torch.cuda.is_available():

    @hp.parametrize(*FULL_SIZE, devices=["cuda"], threads=[1])
    def test_product_on_a_gpu(trial, benchmark):
        trial.assert_speedup(benchmark, memory=8)
