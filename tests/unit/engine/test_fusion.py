import copy
import pickle
import runpy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import halfproof as hp
from halfproof.engine.attention import fused_attention
from halfproof.engine.panels import why_no_panels
from models.bert_block import BertBlock, BlockConfig

WIDTH = 288  # wide enough for oneDNN's own primitive
SCRIPTED_RELU = torch.jit.CompilationUnit("def relu(x):\n    return x.relu_()\n").relu
both_precisions = pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 2e-5), ("bf16", 0.06)]
)


@pytest.fixture(autouse=True)
def supported(request):
    if "bf16" in request.node.name and (why := why_no_panels(torch.bfloat16)):
        pytest.skip(why)


@pytest.fixture(autouse=True)
def large_layers_on_onednn(monkeypatch):
    """So that the fused path is tested on every CPU."""
    monkeypatch.setattr("halfproof.engine.linear._blas_wins", lambda: False)


@pytest.fixture(params=[0, 64], ids=["many-rows", "few-rows"])
def rows(request, monkeypatch):
    monkeypatch.setattr("halfproof.engine.linear._FEW_ROWS", request.param)


@pytest.fixture(params=[False, True], ids=["no-tiles", "tiles"])
def tiles(request, monkeypatch):
    monkeypatch.setattr("halfproof.engine.linear._has_fast_tiles", lambda: request.param)
    return request.param


def operators(model, *args, **kwargs):
    with torch.profiler.profile() as profile:
        model(*args, **kwargs)
    return Counter(event.name for event in profile.events())


class Custom(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code = code

    def forward(self, x):
        return self.code(x)


class Layers(nn.Module):
    """Each test's `forward` is one of these methods. `switch` takes its other path."""

    def __init__(self):
        super().__init__()
        self.fc, self.act, self.drop = nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout()
        self.offset = torch.randn(5, WIDTH)

    def nested(self, x, switch):
        return x + self.drop(self.fc(self.act(self.fc(x))))

    def stepwise(self, x, switch):
        h = self.fc(x)
        h = F.gelu(h, approximate="tanh")
        h = self.fc(h)
        h = F.dropout(h, 0.5, self.training)
        return (h + x).tanh()

    def in_branches_and_loops(self, x, switch=None):
        for _ in range(2):
            if switch is not None:
                wide = self.fc(x)
                x = F.gelu(wide)
            x = self.fc(x) + self.offset
        return x

    def used_twice(self, x, switch):
        h = self.fc(x)
        y = F.gelu(h)
        return y * h if switch else y

    def read_by_torchscript(self, x, switch):
        h = self.fc(x)
        return F.gelu(h) + SCRIPTED_RELU(h)

    def read_by_dlpack(self, x, switch):
        h = self.fc(x)
        y = h + x
        return y, torch.from_dlpack(torch.utils.dlpack.to_dlpack(h.detach()))

    def read_by_a_closure(self, x, switch):
        def peek():
            return h

        h = self.fc(x)
        return F.gelu(h), peek()

    def read_by_name(self, x, switch):
        h = self.fc(x)
        y = F.gelu(h)
        return y, locals()["h"]

    def read_in_the_next_round(self, x, switch):
        h = x
        for _ in range(2):
            x = x * h
            h = self.fc(x)
            x = F.gelu(h)
        return x

    def read_by_a_handler(self, x, switch):
        try:
            h = self.fc(x)
            h = h + self.missing
        except AttributeError:
            return h

    def added_to_in_place(self, x, switch):
        h = self.fc(x)
        y = F.gelu(h)
        h += y
        return h

    def input_overwritten_first(self, x, switch):
        h = self.fc(x)
        return x.zero_() + h

    def residual_overwrites_the_input(self, x, switch):
        return self.fc(x) + x.mul_(2)

    def weight_overwritten_first(self, x, switch):
        h = self.fc(x)
        return self.fc.bias.data.neg_() + h

    def not_always_read(self, x, switch):
        h = self.fc(x)
        h = F.gelu(h) if switch else h
        return -h

    def added_to_itself(self, x, switch):
        h = self.fc(x)
        return h + h

    def two_products_summed(self, x, switch):
        return self.fc(x) + self.fc(-x)

    def other_residuals(self, x, switch):
        row, wide = x[0], x.double()
        return 1 + self.fc(x), self.fc(x) + row, self.fc(x) + wide

    def transposed_residual(self, x, switch):
        x = x.expand(2, *x.shape).clone().transpose(0, 1)
        return (x + self.fc(x)).transpose(0, 1).view(-1, WIDTH)

    def dropout_left_on(self, x, switch):
        return x + F.dropout(self.fc(x), 1.0)


def sums_and_gelus(model, *args):
    ran = operators(model, *args)
    return ran["aten::add"], ran["aten::gelu"]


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
def test_a_layer_too_deep_for_the_cache_leaves_its_sum_apart(inputs, sums, monkeypatch):
    monkeypatch.setattr("halfproof.engine.linear._has_fast_tiles", lambda: False)
    monkeypatch.setattr("halfproof.engine.linear._has_amx", lambda: False)

    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(inputs, 80)

        def forward(self, x):
            return torch.ones(3, 80) + self.linear(x)

    model, x = Deep(), torch.randn(3, inputs)
    fast = hp.optimize(model, "fp32")
    torch.testing.assert_close(fast(x), model(x))
    assert operators(fast, x)["aten::add"] == sums


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_each_form_of_gelu_stays_itself(form, tiles, rows):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(form)), 3 * torch.randn(40, WIDTH)
    fast = hp.optimize(model, "fp32")
    torch.testing.assert_close(fast(x), model(x), atol=2e-5, rtol=0)  # the forms differ by 5e-4
    assert operators(fast, x)["aten::gelu"] == 0


@pytest.mark.parametrize(("tokens", "stock"), [(64, 0), (65, 4)])
def test_large_layers_run_stock_where_that_is_faster(monkeypatch, tokens, stock):
    monkeypatch.setattr("halfproof.engine.linear._has_fast_tiles", lambda: False)
    monkeypatch.setattr("halfproof.engine.linear._has_amx", lambda: False)
    monkeypatch.setattr("halfproof.engine.linear._blas_wins", lambda: True)
    model, x = BertBlock(BlockConfig(600, 4, 600)).eval(), torch.randn(1, tokens, 600)
    fast = hp.optimize(model, "fp32")
    torch.testing.assert_close(fast(x), model(x), atol=2e-5, rtol=0)
    ran = operators(fast, x)
    assert (ran["aten::addmm"], ran["halfproof::attention"]) == (stock, 1)


def test_the_audit_counts_a_product_that_is_fused_with_its_gelu(tiles, rows):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()), torch.randn(5, WIDTH)
    case = hp.Case("fused", model, [(x, None)], hp.Outputs())
    audit = hp.check_accuracy(case, "fp32", backend="onednn").audit
    assert (audit["multiply_adds"], audit["unknown_operators"]) == ({"fp32": 5 * WIDTH**2}, [])


@pytest.mark.parametrize("name", [name for name in vars(Layers) if not name.startswith("_")])
def test_every_call_gives_what_the_model_gives(name, tiles, rows):
    model = Layers().eval()
    fast = hp.optimize(model, "fp32")
    for switch in (False, False, True, False):
        x = torch.randn(5, WIDTH)
        found, expected = (getattr(each, name)(x.clone(), switch) for each in (fast, model))
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("tiles", [True], indirect=True)
@pytest.mark.parametrize("name", ["nested", "stepwise", "in_branches_and_loops"])
def test_the_usual_ways_to_write_it_are_fused_from_the_first_call_and_in_copies(name, tiles):
    fast = hp.optimize(Layers(), "fp32")
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert sums_and_gelus(getattr(each, name), torch.randn(5, WIDTH), True) == (0, 0)


def doubled(module, args, output):
    return 2 * output


LATER_CHANGES = {
    "hook on the layer": lambda m: m.fc.register_forward_hook(doubled),
    "hook on the GELU": lambda m: m.act.register_forward_hook(doubled),
    "pre-hook on the dropout": lambda m: m.drop.register_forward_pre_hook(lambda _, x: -x[0]),
    "other form": lambda m: setattr(m.act, "approximate", "tanh"),
    "other activation": lambda m: setattr(m, "act", nn.ReLU()),
    "other layer": lambda m: setattr(m, "fc", nn.Tanh()),
    "other class": lambda m: setattr(m.act, "__class__", nn.Sigmoid),
    "other forward": lambda m: setattr(m.fc, "forward", torch.sin),
    "dropout on": lambda m: m.drop.train(),
}


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_change_after_the_first_call_takes_effect(change):
    model, x = Layers().eval(), 3 * torch.randn(5, WIDTH)
    fast = hp.optimize(model, "fp32")
    before, outputs = fast.nested(x, False), []
    for each in (fast, model):
        LATER_CHANGES[change](each)
        torch.manual_seed(0)
        outputs.append(each.nested(x, False))
    torch.testing.assert_close(*outputs, atol=2e-5, rtol=1e-5)
    assert not torch.allclose(before, outputs[1], atol=2e-5)


def test_a_global_hook_sees_every_module():
    fast, seen = hp.optimize(Layers(), "fp32"), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        fast.nested(torch.randn(5, WIDTH), False)
    assert seen == [fast.fc, fast.act, fast.fc, fast.drop]


def test_a_method_that_is_patched_on_its_class_takes_effect(monkeypatch):
    model, x = Layers().eval(), torch.randn(5, WIDTH)
    fast = hp.optimize(model, "fp32")
    fast.nested(x, False)
    monkeypatch.setattr(Layers, "nested", Layers.stepwise)
    torch.testing.assert_close(fast.nested(x, False), model.stepwise(x, False))


@pytest.mark.parametrize(
    "edit", [lambda text: text.replace("+ x", "+ 1"), lambda _: "", lambda _: "("]
)
def test_source_that_changed_since_it_was_imported_is_not_used(tmp_path, edit):
    text = "class Net(Layers):\n    def forward(self, x):\n        return self.fc(x) + x\n"
    (path := tmp_path / "net.py").write_text(text)
    model, x = runpy.run_path(path, {"Layers": Layers})["Net"](), torch.randn(5, WIDTH)
    path.write_text(edit(text))
    torch.testing.assert_close(hp.optimize(model, "fp32")(x), model(x))


def test_an_error_in_a_fused_method_points_at_the_users_line():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        hp.optimize(Layers(), "fp32").stepwise(torch.randn(5, 3), False)
    assert "h = self.fc(x)" in [str(entry.statement).strip() for entry in caught.traceback]


@pytest.mark.parametrize("queries", [3, 8])
def test_pytorchs_causal_masks_and_output_layout_are_respected(queries):
    def code(x):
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
