import gc
import weakref

import pytest
import torch
from torch import nn

import halfproof as hp

DATA = [(torch.eye(4), torch.arange(4))]
live_copies = weakref.WeakSet()


class Large(nn.Linear):
    """Cheap to run. Each of its copies is counted for as long as it lives."""

    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.weight.data = torch.eye(4)
        self.register_buffer("table", torch.zeros(10_000_000, dtype=torch.int8))

    def __setstate__(self, state):
        super().__setstate__(state)
        live_copies.add(self)


@pytest.fixture
def python_never_collects():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("python_never_collects")
@pytest.mark.parametrize("backend", ["native", "onednn"])
@pytest.mark.parametrize("check", [hp.check_accuracy, hp.check_speed, hp.diagnose])
def test_copies_of_a_large_model_do_not_pile_up_from_check_to_check(check, backend):
    case = hp.Case("large", Large, DATA, hp.Classification())
    check(case, "bf16", backend=backend)
    after_one = len(live_copies)
    check(case, "bf16", backend=backend)
    assert len(live_copies) <= after_one


def test_a_model_with_a_lazy_layer_is_checked():
    def model():
        spare = nn.Linear(4, 4)
        spare.unused = nn.LazyLinear(4)
        return spare

    result = hp.check_accuracy(hp.Case("lazy", model, DATA, hp.Classification()), "fp32")
    assert (result.examples, result.changed) == (4, 0)
