"""hp.optimize's packed weights follow each way of changing a weight."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, parametrize, prune, vector_to_parameters

import halfproof as hp
from halfproof.engine import linear
from halfproof.engine.tuned import Tuned

LAYERS = {
    "small": (lambda: nn.Linear(8, 12), "weight", 8),
    "bias": (lambda: nn.Linear(8, 12), "bias", 8),
    "large": (lambda: nn.Linear(520, 520), "weight", 520),
    "gru": (lambda: nn.GRU(8, 8, 2), "weight_hh_l1", 8),
}


@pytest.fixture(autouse=True)
def large_layers_on_onednn(monkeypatch):
    monkeypatch.setattr(linear, "_blas_wins", lambda: False)
    monkeypatch.setattr(linear, "_FEW_ROWS", 0)
    with torch.no_grad():
        yield


def negated(layer):
    return {name: -value for name, value in layer.state_dict().items()}


def in_place(layer, name):
    yield getattr(layer, name).neg_()


def through_data(layer, name):
    yield getattr(layer, name).data.neg_()


def through_an_earlier_alias(layer, name):
    alias = getattr(layer, name).data
    yield
    yield alias.neg_()
    yield alias[0].add_(1)


def through_numpy(layer, name):
    array = getattr(layer, name).detach().numpy()
    for _ in range(2):
        yield
        array *= -1
    del array
    yield


def through_dlpack(layer, name):
    alias = torch.from_dlpack(getattr(layer, name).detach())
    yield
    yield alias.neg_()


def new_data(layer, name):
    for _ in range(3):  # an address may come round again
        getattr(layer, name).data = -getattr(layer, name).data
        yield


def other_view_of_the_same_memory(layer, name):
    weight = getattr(layer, name)
    both = torch.stack([weight, -weight])
    weight.data = both[0]
    del both
    yield
    weight.data = weight.as_strided(weight.shape, weight.stride(), weight.numel())
    yield


def new_parameter(layer, name):
    yield setattr(layer, name, nn.Parameter(-getattr(layer, name)))


def loaded(layer, name):
    for assign in (False, True, False):
        yield layer.load_state_dict(negated(layer), assign=assign)


def loaded_in_inference_mode(layer, name):
    for assign in (True, False, False):
        with torch.inference_mode():
            layer.load_state_dict(negated(layer), assign=assign)
        yield


def memory_of_an_array(layer, name):
    array = getattr(layer, name).detach().numpy().copy()
    getattr(layer, name).data = torch.from_numpy(array)
    yield
    array *= -1
    yield


def shared_memory(layer, name):
    yield layer.share_memory()
    yield from through_data(layer, name)


def optimizer_steps(layer, name):
    weight = getattr(layer, name)
    weight.grad = torch.ones_like(weight)
    for kind in ({}, {"foreach": True}, {"fused": True}):
        yield torch.optim.AdamW([weight], lr=0.05, **kind).step()


def from_a_vector(layer, name):
    vector = -parameters_to_vector(layer.parameters())
    yield vector_to_parameters(vector, layer.parameters())
    yield vector.neg_()


def pruned(layer, name):
    for _ in range(2):
        yield prune.l1_unstructured(layer, name, 0.4)
    yield prune.remove(layer, name)


def parametrized(layer, name):
    yield parametrize.register_parametrization(layer, name, nn.Softshrink(0.02))
    yield layer.parametrizations[name].original.data.neg_()
    yield parametrize.remove_parametrizations(layer, name)


def as_a_buffer_or_attribute(layer, name):
    for put in (layer.register_buffer, layer.__setattr__):
        value = -getattr(layer, name)
        delattr(layer, name)
        yield put(name, value)
        yield value.neg_()


CHANGES = [
    in_place,
    through_data,
    through_an_earlier_alias,
    through_numpy,
    through_dlpack,
    new_data,
    other_view_of_the_same_memory,
    new_parameter,
    loaded,
    loaded_in_inference_mode,
    memory_of_an_array,
    shared_memory,
    optimizer_steps,
    from_a_vector,
    pruned,
    parametrized,
    as_a_buffer_or_attribute,
]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_has_the_new_weights(change, kind):
    build, name, width = LAYERS[kind]
    torch.manual_seed(0)
    model, x = build().eval(), torch.randn(3, 2, width)
    fast = hp.optimize(model, "fp32")
    fast(x)
    for _ in zip(change(model, name), change(fast, name), strict=True):
        torch.testing.assert_close(fast(x), model(x), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["small", "large", "gru"])
def test_weights_are_packed_once_and_again_after_a_write_but_not_after_a_read(kind, monkeypatch):
    build, name, width = LAYERS[kind]
    fast, x, packs = hp.optimize(build(), "fp32"), torch.randn(3, 2, width), []
    tuned = type(Tuned.on(fast))
    pack = tuned._pack
    monkeypatch.setattr(tuned, "_pack", lambda *args: packs.append(1) or pack(*args))
    state = fast.state_dict()
    for _ in range(3):
        fast(x)
        copy.deepcopy(fast), state[name].sum()
    assert len(packs) == 1
    del state
    getattr(fast, name).data.neg_()
    for _ in range(3):
        fast(x)
    assert len(packs) == 2


def test_a_write_reaches_each_layer_that_shares_the_weight():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(3, 8)
    model[2].weight = model[0].weight
    fast = hp.optimize(model, "fp32")
    fast(x)
    for each in (model, fast):
        each[0].weight.data += torch.ones(8, 2) @ torch.ones(2, 8) / 10  # as a LoRA merge does
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("shape", [(5, 8), (70, 8), (12, 3), (8,)])
def test_a_linear_layer_takes_its_sizes_from_its_weight(shape):
    model, x = nn.Linear(8, 12, bias=False), torch.randn(4, shape[-1])
    fast = hp.optimize(model, "fp32")
    fast(torch.randn(4, 8))
    model.weight = fast.weight = nn.Parameter(torch.randn(shape))
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize(
    ("kind", "name", "shape"), [("small", "bias", (11,)), ("gru", "weight_ih_l0", (24, 7))]
)
def test_weights_that_do_not_fit_raise_as_they_do_in_the_model(kind, name, shape):
    fast = hp.optimize(LAYERS[kind][0](), "fp32")
    setattr(fast, name, nn.Parameter(torch.ones(shape)))
    with pytest.raises(RuntimeError):
        fast(torch.randn(3, 2, 8))


@pytest.mark.parametrize("kind", ["small", "gru"])
def test_a_functional_call_and_a_saved_copy_have_their_own_weights(kind):
    model, x, file = LAYERS[kind][0]().eval(), torch.randn(3, 2, 8), io.BytesIO()
    fast = hp.optimize(model, "fp32")
    found, expected = (torch.func.functional_call(m, negated(m), x) for m in (fast, model))
    torch.testing.assert_close(found, expected)
    torch.save(fast, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close((fast(x), saved(x)), (model(x), model(x)))


def test_a_crf_follows_its_transitions():
    model, emissions = hp.CRF(4), torch.randn(3, 6, 4)
    fast = hp.optimize(model, "fp32")
    before = fast(emissions)
    for each in (model, fast):
        each.transitions.data[:, 2] = 50
    assert torch.equal(fast(emissions), model(emissions))
    assert not torch.equal(fast(emissions), before)
