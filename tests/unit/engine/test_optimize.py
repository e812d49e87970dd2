import copy
import inspect

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import halfproof as hp
from halfproof.engine.linear import PackedLinear

pytestmark = pytest.mark.filterwarnings("ignore:halfproof. stock Linear runs. oneDNN has no")


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(6, 9), nn.LayerNorm(9), nn.Linear(9, 3, False)

    def forward(self, x, *, scale=1.0):
        return self.head(self.norm(self.body(x))) * scale


@pytest.mark.parametrize("shape", [(6,), (1, 6), (5, 6), (2, 3, 4, 6), (0, 6)])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.1), ("fp16", 0.01)]
)
def test_it_matches_the_original_for_any_shape(shape, precision, tolerance):
    torch.manual_seed(0)
    model, x = Scorer(), torch.randn(shape)
    found = hp.optimize(model, precision)(x, scale=2.0)
    torch.testing.assert_close(found.float(), model(x, scale=2.0), atol=tolerance, rtol=0)
    assert not found.requires_grad


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 1), (33, 65), (256, 256), (257, 256), (700, 301)]
)
@pytest.mark.parametrize("rows", [(1,), (63,), (3, 67)])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03)])
def test_small_and_large_linear_layers_match_stock(inputs, outputs, rows, precision, tolerance):
    torch.manual_seed(0)
    layer, x = nn.Linear(inputs, outputs), torch.randn(*rows, 2 * inputs)[..., ::2]
    found = hp.optimize(layer, precision)(x).float()
    torch.testing.assert_close(found, layer(x), atol=tolerance, rtol=0)


def test_it_keeps_the_signature_and_names_and_leaves_the_original_alone():
    model = Scorer().train()
    fast = hp.optimize(model, "bf16")
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert list(map(type, fast.modules())) == list(map(type, model.modules()))
    assert PackedLinear.on(fast.body)
    assert not PackedLinear.on(model.body)
    assert (fast.training, model.training) == (False, True)


def test_it_takes_inputs_in_its_own_precision():
    fast, x = hp.optimize(Scorer(), "bf16"), torch.randn(4, 6).bfloat16()
    assert fast(x).dtype == torch.bfloat16
    assert torch.equal(fast(x), fast(x.float()))


def test_strided_inputs_and_inference_mode():
    model, x = Scorer(), torch.randn(6, 10)[:, ::2].T
    with torch.inference_mode():
        found = hp.optimize(model, "fp32")(x)
    torch.testing.assert_close(found, model(x))


def test_weights_swapped_in_at_a_reused_address_are_packed_again():
    fast, x = hp.optimize(nn.Linear(64, 64, bias=False), "fp32"), torch.eye(64)
    for step in range(20):
        found = torch.func.functional_call(fast, {"weight": torch.full((64, 64), float(step))}, x)
        assert found.unique().tolist() == [step]


def test_a_copy_made_in_inference_mode_works():
    fast, x = hp.optimize(Scorer(), "fp32"), torch.randn(4, 6)
    with torch.inference_mode():
        torch.testing.assert_close(copy.deepcopy(fast)(x), fast(x))


def test_a_layer_that_the_model_shields_from_autocast_stays_fp32():
    class Shielded(Scorer):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return self.body(x)

    model, x = Shielded(), torch.randn(4, 6)
    torch.testing.assert_close(hp.optimize(model, "bf16")(x), model(x))


def test_a_pruned_layer_runs_stock_and_says_so():
    model, x = Scorer(), torch.randn(4, 6)
    prune.l1_unstructured(model.body, "weight", 0.5)
    with pytest.warns(UserWarning, match="stock Linear runs where its forward pass is hooked"):
        fast = hp.optimize(model, "fp32")
    torch.testing.assert_close(fast(x), model(x))


def test_an_fp16_gru_runs_stock_and_says_so():
    with pytest.warns(UserWarning, match="stock GRU runs: the fused kernels have no FP16 form"):
        fast = hp.optimize(nn.GRU(4, 4), "fp16")
    assert fast(torch.randn(3, 2, 4))[0].shape == (3, 2, 4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_pytorchs_own_transformer_still_works(precision):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(2, 5, 16)
    torch.testing.assert_close(
        hp.optimize(model, precision)(x).float(), model(x), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.filterwarnings("ignore:halfproof. stock", "ignore:The PyTorch API of nested tensors")
def test_an_encoders_padding_has_the_models_values_on_every_call(gradients):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, batch_first=True), 1).eval()
    fast, x = hp.optimize(model, "fp32"), torch.randn(2, 5, 16)
    padding = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[3], [5]])}
    with torch.set_grad_enabled(gradients):
        for _ in range(2):
            torch.testing.assert_close(fast(x, **padding), model(x, **padding))


@pytest.mark.filterwarnings("ignore:halfproof. stock")
def test_torchscript_and_lazy_layers_run_beside_tuned_ones():
    model = nn.Sequential(torch.jit.script(nn.Linear(6, 6)), nn.Linear(6, 6), nn.GELU())
    x = torch.randn(4, 6)
    found = hp.optimize(model, "fp32")(x)
    torch.testing.assert_close(found, model(x))
    assert not found.requires_grad
    assert hp.optimize(nn.LazyLinear(3), "fp32")(x).shape == (4, 3)


def test_tuned_layers_keep_their_classes_and_follow_a_change_to_them(monkeypatch):
    model = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.GELU()), nn.GRU(4, 4), hp.CRF(4)])
    fast, x = hp.optimize(model, "fp32"), torch.randn(2, 4)
    assert list(map(type, fast.modules())) == list(map(type, model.modules()))
    fast[0](x)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x, scale=2: x * scale)
    torch.testing.assert_close(fast[0](x), model[0](x))
    assert torch.equal(fast[0][0](x, scale=3), 3 * x)


def test_a_shallow_copy_of_a_tuned_layer_has_its_own_weights():
    fast, x = hp.optimize(nn.Linear(4, 4, bias=False), "fp32"), torch.randn(2, 4)
    before, twin = fast(x), copy.copy(fast)
    twin._parameters = {"weight": -fast.weight, "bias": None}
    torch.testing.assert_close((twin(x), fast(x)), (-before, before))


def test_optimizing_twice_changes_nothing():
    fast, x = hp.optimize(Scorer(), "fp32"), torch.randn(4, 6)
    assert torch.equal(hp.optimize(fast, "fp32")(x), fast(x))
