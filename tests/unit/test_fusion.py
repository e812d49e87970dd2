from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import halfproof as hp
from halfproof.kernels.attention import fused_attention
from halfproof.kernels.panels import panels_obstacle
from models.bert_block import BertBlock, BlockConfig

WIDTH = 288  # wide enough for oneDNN's own primitive
SCRIPTED_RELU = torch.jit.CompilationUnit("def relu(x):\n    return x.relu_()\n").relu
both_precisions = pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 2e-5), ("bf16", 0.06)]
)


@pytest.fixture(autouse=True)
def supported(request):
    if "bf16" in request.node.name and (obstacle := panels_obstacle(torch.bfloat16)):
        pytest.skip(obstacle)


@pytest.fixture(autouse=True)
def large_layers_on_onednn(monkeypatch):
    """So that the fused path is tested on every CPU."""
    monkeypatch.setattr("halfproof.kernels.linear._blas_wins", lambda: False)


@pytest.fixture(params=[False, True], ids=["no-tiles", "tiles"])
def tiles(request, monkeypatch):
    monkeypatch.setattr("halfproof.kernels.linear._has_fast_tiles", lambda: request.param)
    return request.param


def operators(model, *args, **kwargs):
    with torch.profiler.profile() as profile:
        model(*args, **kwargs)
    return Counter(event.name for event in profile.events())


class Custom(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.linear, self.code = nn.Linear(WIDTH, WIDTH), code

    def forward(self, x, switch=False):
        return self.code(self.linear, x.clone(), switch)


@both_precisions
def test_a_bert_block_runs_as_four_products_one_attention_and_two_norms(
    precision, tolerance, tiles
):
    block, x = BertBlock(BlockConfig(WIDTH, 4, 600)).eval(), torch.randn(3, 70, WIDTH)
    fast = hp.optimize(block, precision)
    first = fast(x)
    torch.testing.assert_close(first, block(x), atol=tolerance, rtol=0)
    assert torch.equal(fast(x), first)
    ran = operators(fast, x)
    products = ("halfproof::linear", "halfproof::linear_gelu", "mkldnn::_linear_pointwise")
    assert sum(ran[name] for name in products) == 4
    assert (ran["halfproof::attention"], ran["aten::gelu"]) == (1, 0)
    sums_apart = torch.cpu._is_amx_tile_supported() and not (tiles and precision == "fp32")
    assert ran["aten::add"] == (2 if sums_apart else 0)


@pytest.mark.parametrize(("inputs", "sums"), [(2048, 0), (2049, 1)])
def test_a_layer_too_deep_for_the_cache_leaves_its_sum_apart(inputs, sums):
    model = Custom(lambda linear, x, _: torch.ones(3, 8) + linear(x))
    model.linear, x = nn.Linear(inputs, 8), torch.randn(3, inputs)
    fast = hp.optimize(model, "fp32")
    torch.testing.assert_close(fast(x), model(x))
    assert operators(fast, x)["aten::add"] == sums


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_each_form_of_gelu_stays_itself(form, tiles):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(form)), 3 * torch.randn(40, WIDTH)
    fast = hp.optimize(model, "fp32")
    torch.testing.assert_close(fast(x), model(x), atol=2e-5, rtol=0)  # the forms differ by 5e-4
    assert operators(fast, x)["aten::gelu"] == 0


def test_large_layers_run_stock_where_that_is_faster(monkeypatch):
    monkeypatch.setattr("halfproof.kernels.linear._blas_wins", lambda: True)
    model, x = BertBlock(BlockConfig(600, 4, 600)).eval(), torch.randn(2, 20, 600)
    fast = hp.optimize(model, "fp32")
    torch.testing.assert_close(fast(x), model(x), atol=2e-5, rtol=0)
    ran = operators(fast, x)
    assert (ran["aten::addmm"], ran["halfproof::attention"]) == (4, 1)


def test_the_audit_counts_a_product_that_is_fused_with_its_gelu(tiles):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()), torch.randn(5, WIDTH)
    case = hp.Case("fused", model, [(x, None)], hp.Outputs())
    audit = hp.check_accuracy(case, "fp32", backend="onednn").audit
    assert (audit["multiply_adds"], audit["unknown_operators"]) == ({"fp32": 5 * WIDTH**2}, [])


def used_twice(linear, x, switch):
    h = linear(x)
    return F.gelu(h) * h if switch else F.gelu(h)


def returned_too(linear, x, switch):
    h = linear(x)
    return x + h, h if switch else x


def input_overwritten(linear, x, switch):
    h = linear(x)
    y = F.gelu(h)
    x[:] = 0
    return y + h if switch else y


def other_branch(linear, x, switch):
    return linear(x).T.tanh() if switch else F.gelu(linear(x))


def broadcast_or_scaled(linear, x, switch):
    return torch.add(linear(x), x, alpha=2) + (linear(x) + x[0]) if switch else linear(x) + x


def written_unseen(linear, x, switch):
    return x + SCRIPTED_RELU(linear(x))


def aliased_unseen(linear, x, switch):
    h = linear(x)
    alias = torch.autograd.Variable(h)
    return (h + x) * alias


def transposed_residual(linear, x, switch):
    x = x.expand(2, *x.shape).clone().transpose(0, 1)
    return (x + linear(x)).transpose(0, 1).view(-1, WIDTH)


@torch.inference_mode()
def kept_from_inference_mode(linear, x, switch):
    h = linear(x)
    return h + x, [h]


def added_to_itself(linear, x, switch):
    h = linear(x)
    return h + (h if switch else x)


def two_products_summed(linear, x, switch):
    h = linear(x)
    return F.gelu(h) + (linear(-x) + h if switch else 0)


@pytest.mark.parametrize(
    "code",
    [
        used_twice,
        returned_too,
        input_overwritten,
        other_branch,
        broadcast_or_scaled,
        written_unseen,
        aliased_unseen,
        transposed_residual,
        kept_from_inference_mode,
        added_to_itself,
        two_products_summed,
    ],
)
@pytest.mark.parametrize("switches", [(False, False, True, False), (True, True, False, True)])
def test_code_that_needs_the_unfused_product_gets_it(code, switches):
    model, x = Custom(code), torch.randn(5, WIDTH)
    fast = hp.optimize(model, "fp32")
    for switch in switches:
        torch.testing.assert_close(fast(x, switch), model(x, switch), atol=2e-5, rtol=1e-5)


def test_an_unrelated_write_in_place_leaves_bf16_results_the_same_on_every_call():
    def code(linear, x, switch):
        h = linear(x)
        return F.relu(x + h, inplace=True)

    fast, x = hp.optimize(Custom(code), "bf16"), torch.randn(5, WIDTH)
    first, *later = (fast(x) for _ in range(4))
    assert all(torch.equal(first, each) for each in later)


@pytest.mark.parametrize("queries", [3, 8])
def test_pytorchs_causal_masks_and_output_layout_are_respected(queries):
    def code(linear, x, switch):
        q, kv = x[..., :queries, :].clone(), x
        masked = F.scaled_dot_product_attention(q, kv, kv, causal_lower_right(queries, 8))
        return masked, F.scaled_dot_product_attention(q, kv, kv).view(6, queries, 4)

    model, x = Custom(code), torch.randn(2, 3, 8, 4)
    torch.testing.assert_close(hp.optimize(model, "fp32")(x), model(x))


def test_a_hook_that_keeps_a_layers_output_gets_its_values():
    model, x, kept = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()), torch.randn(5, WIDTH), []
    fast = hp.optimize(model, "fp32")
    fast(x)
    fast[0].register_forward_hook(lambda module, args, output: kept.append(output))
    fast(x)
    torch.testing.assert_close(kept[0], model[0](x))


@both_precisions
@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(
    queries=st.sampled_from([1, 5, 64, 70]),
    keys=st.sampled_from([1, 3, 16, 33, 65, 130]),
    size=st.sampled_from([1, 7, 32, 64, 80]),
    mask=st.sampled_from([None, "padding", "boolean", "additive"]),
    scale=st.sampled_from([None, 0.1]),
)
def test_attention_matches_stock(precision, tolerance, queries, keys, size, mask, scale):
    torch.manual_seed(0)
    query = torch.randn(2, queries, 3, size).transpose(1, 2)
    key, value = torch.randn(2, 2, 3, keys, size)
    mask = {
        None: None,
        "padding": (torch.arange(keys) < torch.tensor([[0], [2]]))[:, None, None],
        "boolean": torch.rand(queries, keys) < 0.7,
        "additive": torch.randn(3, queries, keys).masked_fill(torch.rand(keys) < 0.2, -torch.inf),
    }[mask]
    with torch.autocast("cpu", enabled=precision == "bf16"):
        found = fused_attention(query, key, value, mask, scale=scale)
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)


def test_attention_passes_nan_on_and_leaves_other_kinds_to_stock():
    query, key, value = torch.randn(3, 2, 2, 20, 8)
    key[0, 1, 17, 0] = torch.nan
    broken = fused_attention(query, key, value).isnan()
    assert broken[0, 1].all()
    assert broken.sum() == broken[0, 1].numel()
    assert fused_attention(query, key, value, is_causal=True) is None
    assert fused_attention(query, key[:, :1], value[:, :1], enable_gqa=True) is None


@both_precisions
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra"])
def test_hugging_face_encoders_are_fused_and_unchanged(precision, tolerance, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    ids = torch.randint(3, 50, (2, 9))
    inputs = {"input_ids": ids, "attention_mask": torch.arange(9) < torch.tensor([[9], [4]])}
    fast = hp.optimize(model, precision)
    for _ in range(2):
        found, expected = fast(**inputs).last_hidden_state, model(**inputs).last_hidden_state
        torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)
    ran = operators(fast, **inputs)
    assert (ran["halfproof::attention"], ran["aten::gelu"], ran["aten::addmm"]) == (1, 0, 0)
