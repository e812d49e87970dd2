import torch
from specimens import SPECIMENS
from torch import nn

import halfproof as hp


def test_the_compiled_model_is_what_is_scored_and_the_audit_still_sees_its_work():
    class Marked(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if torch.compiler.is_compiling() else 1)

    torch.manual_seed(0)
    case = hp.Case("marked", Marked(16, 16), [(torch.randn(4, 16), None)], hp.Outputs())
    result = hp.check_accuracy(case, "bf16", backend="compile")
    assert 0.9 < result.metrics["relative_error"].value < 1.5
    assert (result.mode, result.low_precision_share) == ("autocast", 1)


def test_a_compiled_model_that_stays_fp32_is_caught():
    specimen = SPECIMENS["autocast_disabled"]
    case = hp.Case("guarded", specimen.build, specimen.batches()[:1], hp.Classification())
    assert hp.check_accuracy(case, "bf16", backend="compile").cause == "not-low-precision"
