import pytest

import halfproof as hp
from models.kernels import KERNELS, PRECISIONS, why_not_fused


@hp.parametrize(*KERNELS, precisions=PRECISIONS.values(), devices=["cpu"])
def test_fused_kernel(trial):
    if reason := why_not_fused(trial.op, trial.precision):
        pytest.skip(reason)
    trial.assert_accuracy()
