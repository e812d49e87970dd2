"""hp.optimize's kernels have no derivatives, so whatever differentiates must run stock."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfproof as hp


class Energy(nn.Module):
    """`x` can enter at each place where a kernel takes a tensor."""

    def __init__(self, place, how):
        super().__init__()
        self.fc, self.gru, self.place, self.how = nn.Linear(4, 4), nn.GRU(4, 4), place, how
        self.fixed = torch.randn(1, 4, 4)

    def energy(self, x):
        fixed = self.fixed
        match self.place:
            case "linear":
                y = F.gelu(self.fc(x))
            case "residual":
                y = self.fc(fixed) + x
            case "gru":
                y = self.gru(x)[0]
            case "state":
                y = self.gru(fixed, x)[0]
            case _:
                query, mask = (x, None) if self.place == "query" else (fixed, x)
                with sdpa_kernel(SDPBackend.MATH):
                    y = F.scaled_dot_product_attention(query[None], fixed[None], fixed[None], mask)
        return y.square().sum() + x.square().sum()  # so that a lost term raises no error

    def forward(self, x):
        return self.how(self.energy, x)


def autograd_grad(energy, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(energy(x), x)[0]


def backward(energy, x):
    x = x.detach().requires_grad_()
    early = energy(x)  # under the caller's grad mode
    with torch.enable_grad():
        (early + x.sum()).backward()
    return x.grad


def func_grad(energy, x):
    return torch.func.grad(energy)(x)


def func_jvp(energy, x):
    return torch.func.jvp(energy, (x,), (torch.ones_like(x),))


def dual_numbers(energy, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(energy(forward_ad.make_dual(x, torch.ones_like(x)))))


@pytest.mark.parametrize("grad_mode", [True, False])
@pytest.mark.parametrize("how", [autograd_grad, backward, func_grad, func_jvp, dual_numbers])
@pytest.mark.parametrize("place", ["linear", "residual", "gru", "state", "query", "mask"])
def test_a_forward_that_differentiates_gets_the_models_derivative(place, how, grad_mode):
    model, x = Energy(place, how).eval(), torch.randn(1, 4, 4)
    with torch.set_grad_enabled(grad_mode):
        torch.testing.assert_close(hp.optimize(model, "fp32")(x), model(x))


def test_a_caller_can_differentiate_and_vectorise_it():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(3, 2, 4)

    def results(net):
        def of_weight(weight):
            return torch.func.functional_call(net, {"0.weight": weight}, x).sum()

        by_input = autograd_grad(lambda x: net(x).sum() + x.sum(), x)
        return by_input, func_grad(of_weight, torch.eye(4)), torch.vmap(net)(x)

    torch.testing.assert_close(results(hp.optimize(model, "fp32")), results(model))


def test_its_weights_have_gradients_only_once_they_are_unfrozen():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    fast = hp.optimize(model, "fp32")
    with pytest.raises(RuntimeError, match="does not require grad"):
        fast(x).sum().backward()
    for each in (fast.requires_grad_(), model):
        each(x).square().sum().backward()
    torch.testing.assert_close(fast.weight.grad, model.weight.grad)


def test_a_trace_records_the_stock_operators():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(3, 4)
    fast = hp.optimize(model, "fp32")
    fast(x)
    for traced in (torch.jit.trace(fast, x), torch.export.export(fast, (x,)).module()):
        torch.testing.assert_close(traced(-x), model(-x))
