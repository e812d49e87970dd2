"""Both of linear.cpp's FP32 products, whichever this CPU would choose."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from halfproof.engine.panels import to_panels, why_no_panels

both_forms = pytest.mark.parametrize("form", ["none", "tanh"])


@pytest.fixture(autouse=True, scope="module")
def built():
    assert why_no_panels(torch.float32) is None


def gelu_of(values, form, width, tiled=None):
    """Each value lands in every column: in whole vectors and, past them, alone."""
    ones, zeros = to_panels(torch.ones(width, 1)), torch.zeros(width)
    return torch.ops.halfproof.linear_gelu(
        values[:, None], ones, zeros, form == "tanh", tiled=tiled
    )


@pytest.mark.parametrize("tiled", [False, True])
@settings(derandomize=True, deadline=None, database=None, max_examples=120)
@given(
    rows=st.integers(1, 13) | st.sampled_from([64, 65, 129, 200]),
    inputs=st.sampled_from([1, 2, 31, 32, 257, 769, 1700]),
    outputs=st.sampled_from([1, 16, 17, 64, 65, 200]),
    has_residual=st.booleans(),
)
def test_products_of_small_integers_are_exact(tiled, rows, inputs, outputs, has_residual):
    torch.manual_seed(0)
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    x, weight, bias, residual = (torch.randint(-9, 10, shape).float() for shape in shapes)
    found = torch.ops.halfproof.linear(
        x, to_panels(weight), bias, residual if has_residual else None, tiled=tiled
    )
    assert torch.equal(found, F.linear(x, weight, bias) + residual * has_residual)


@both_forms
@pytest.mark.parametrize("tiled", [False, True])
def test_the_fused_gelu_is_within_a_few_roundings_of_float64(form, tiled):
    large = torch.logspace(1, 38, 75)
    values = torch.cat([torch.linspace(-10, 10, 100_001), large, -large])
    expected = F.gelu(values.double(), approximate=form)[:, None].expand(-1, 17)
    torch.testing.assert_close(
        gelu_of(values, form, 17, tiled).double(), expected, atol=1e-7, rtol=3e-7
    )


@both_forms
def test_the_fused_gelu_hides_no_nan_or_overflow(form):
    found = gelu_of(torch.tensor([torch.nan, torch.inf]), form, 17)
    assert found[0].isnan().all()
    assert found[1].isposinf().all()
