import copy
import json

import pytest
import torch
from torch import nn

import halfproof as hp
from halfproof.engine.algorithms import ALGORITHMS
from halfproof.engine.tuning import tuning_document

pytestmark = pytest.mark.filterwarnings("ignore:halfproof. stock Linear runs. oneDNN has no")

SIZE = {"m": 24, "n": 6, "k": 40, "batch": 1, "transpose": "TN", "precision": "fp32"}


@pytest.fixture
def tuning(tmp_path):
    def write(edit=lambda document: None, **changes):
        size = SIZE | {"device": "cpu", "way": "blas", "threads": None, "applies": True} | changes
        document = tuning_document([size], threads=1)
        edit(document)
        (tmp_path / "tuning.json").write_text(json.dumps(document))
        return tmp_path / "tuning.json"

    return write


@pytest.fixture
def blas_calls(monkeypatch):
    """The rows and thread count of each call that runs the "blas" algorithm."""
    calls, blas = [], ALGORITHMS["cpu"]["blas"]

    def watched(weight, bias, rows):
        def multiply(x):
            calls.append((rows, torch.get_num_threads()))
            return blas(weight, bias, rows)(x)

        return multiply

    monkeypatch.setitem(ALGORITHMS["cpu"], "blas", watched)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield calls
    torch.set_num_threads(threads)


@pytest.mark.parametrize("algorithm", ALGORITHMS["cpu"])
@pytest.mark.parametrize("bias", [True, False])
def test_every_algorithm_gives_the_layers_result_and_follows_new_weights(tuning, algorithm, bias):
    layer, other, x = nn.Linear(40, 24, bias), nn.Linear(40, 24, bias), torch.randn(2, 3, 40)
    fast = hp.optimize(layer, "fp32", tuning=tuning(way=algorithm))
    torch.testing.assert_close(fast(x), layer(x))
    fast.load_state_dict(other.state_dict())
    torch.testing.assert_close(fast(x), other(x))


def test_only_the_tuned_size_runs_the_tuned_algorithm_even_in_a_copy(tuning, blas_calls):
    fast = copy.deepcopy(hp.optimize(nn.Linear(40, 24), "fp32", tuning=tuning(threads=1)))
    for shape in ((2, 3, 40), (7, 40)):
        fast(torch.randn(shape))
    assert (blas_calls, torch.get_num_threads()) == ([(6, 1)], 2)


def test_a_layer_that_fuses_with_its_gelu_stays_fused(tuning, blas_calls):
    model = nn.Sequential(nn.Linear(300, 400), nn.GELU())
    fast, x = hp.optimize(model, "fp32", tuning=tuning(m=400, k=300)), torch.randn(6, 300)
    torch.testing.assert_close(fast(x), model(x))
    assert not blas_calls


def test_a_results_memory_is_used_again_only_once_every_view_of_it_is_gone(tuning):
    layer, x = nn.Linear(40, 24), torch.randn(6, 40)
    fast = hp.optimize(layer, "fp32", tuning=tuning(way="blocked"))
    kept = fast(x)[0]
    address = fast(-x).data_ptr()
    assert fast(2 * x).data_ptr() == address != kept.data_ptr()
    torch.testing.assert_close(kept, layer(x)[0])


@pytest.mark.parametrize("other", [{"precision": "bf16"}, {"m": 25}, {"applies": False}])
def test_another_size_is_left_alone(tuning, blas_calls, other):
    hp.optimize(nn.Linear(40, 24), "fp32", tuning=tuning(**other))(torch.randn(6, 40))
    assert not blas_calls


def test_another_machines_file_is_ignored_with_a_warning(tuning, blas_calls):
    path = tuning(lambda document: document["machine"].update(cpu="Z80"))
    with pytest.warns(UserWarning, match="another machine .cpu Z80, not"):
        fast = hp.optimize(nn.Linear(40, 24), "fp32", tuning=path)
    fast(torch.randn(6, 40))
    assert not blas_calls


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda document: document.update(version=2), "has version 2, not 1"),
        (lambda document: document.pop("sizes"), "not a file from `halfproof tune`"),
        (lambda document: document["sizes"][0].update(way="magic"), "no algorithm 'magic'"),
        (lambda document: document["sizes"][0].update(threads=0), "with threads 0"),
    ],
)
def test_a_bad_file_is_refused(tuning, edit, message):
    with pytest.raises(hp.UsageError, match=message):
        hp.optimize(nn.Linear(40, 24), "fp32", tuning=tuning(edit))
