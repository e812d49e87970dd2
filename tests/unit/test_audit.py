import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfproof as hp
from halfproof.measure.audit import Audit

ones = torch.ones


def audited(function, *args):
    audit = Audit()
    with torch.no_grad(), audit.watching():
        function(*args)
    return audit


@pytest.mark.parametrize(
    ("function", "args", "multiply_adds"),
    [
        (nn.Linear(5, 7), [ones(2, 3, 5)], 2 * 3 * 5 * 7),
        (torch.matmul, [ones(4, 2, 3), ones(4, 3, 5)], 4 * 2 * 3 * 5),
        (torch.matmul, [ones(2, 3), ones(3)], 6),
        (lambda a, b: torch.einsum("ij,kj->ik", a, b), [ones(2, 3), ones(5, 3)], 30),
        (nn.Conv2d(4, 6, 3, groups=2), [ones(1, 4, 5, 5)], 6 * 9 * 2 * 9),
        (nn.ConvTranspose1d(4, 6, 3, stride=2), [ones(1, 4, 5)], 4 * 5 * 6 * 3),
        (F.scaled_dot_product_attention, [ones(2, 3, 5, 8)] * 3, 2 * 3 * 5 * 5 * 16),
        (nn.GRU(4, 6), [ones(3, 2, 4)], 6 * 18 * 10),
        (nn.LSTM(4, 6), [ones(3, 2, 4)], 6 * 24 * 10),
        (nn.Bilinear(2, 3, 4), [ones(5, 2), ones(5, 3)], 5 * 24),
    ],
)
@pytest.mark.parametrize("inference_mode", [False, True])
def test_counts(function, args, multiply_adds, inference_mode):
    audit = audited(torch.inference_mode(inference_mode)(lambda: function(*args)))
    assert (audit.multiply_adds, audit.unknown) == ({"fp32": multiply_adds}, set())


def test_the_tuned_operators_count_the_same_work_as_stock():
    for module, x in [
        (nn.GRU(5, 7, 2, bidirectional=True), ones(3, 2, 5)),
        (nn.Linear(5, 7), ones(3, 5)),
    ]:
        fast = hp.optimize(module, "fp32")
        assert audited(fast, x) == audited(module, x)


@pytest.mark.parametrize(
    "module",
    [nn.GRU(16, 16, batch_first=True), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)],
    ids=["gru", "transformer"],
)
def test_it_sees_low_precision_inside_modules_that_hide_it(module):
    case = hp.Case("inside", module, [(torch.randn(3, 5, 16), None)], hp.Outputs(0.1))
    result = hp.check_accuracy(case, "bf16")
    assert (result.verdict, result.low_precision_share) == ("pass", 1)
    assert torch.backends.mha.get_fastpath_enabled()


def test_counting_nothing_is_never_a_pass():
    case = hp.Case("no products", nn.ReLU(), [(ones(3, 4), None)], hp.Outputs())
    result = hp.check_accuracy(case, "bf16", mode="cast")
    assert (result.cause, result.low_precision_share) == ("not-low-precision", 0)


@torch.library.custom_op("halfproof_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_an_operator_that_it_cannot_see_into_is_listed():
    class Custom(nn.Linear):
        def forward(self, x):
            return opaque(super().forward(x))

    case = hp.Case("custom", Custom(4, 4), [(ones(3, 4), None)], hp.Outputs())
    with pytest.warns(UserWarning, match="cannot count the work in halfproof_tests::opaque"):
        result = hp.check_accuracy(case, "bf16")
    assert result.audit["unknown_operators"] == ["halfproof_tests::opaque"]
