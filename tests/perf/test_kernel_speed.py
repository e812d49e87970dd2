"""halfproof's fused kernels beside the stock modules, in the same precision. Speed is reported."""

import pytest

import halfproof as hp
from models.kernels import KERNELS, PRECISIONS, why_not_fused


@hp.parametrize(*KERNELS, precisions=PRECISIONS.values(), devices=["cpu"], threads=[1])
def test_fused_kernel(trial, benchmark):
    if reason := why_not_fused(trial.op, trial.precision):
        pytest.skip(reason)
    trial.assert_speedup(benchmark)
