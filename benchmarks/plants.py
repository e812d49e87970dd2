"""A pytest plugin that plants a regression in the suite, for nights.py to catch."""

from collections.abc import Iterator
from time import perf_counter

import pytest
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

import halfproof as hp
from halfproof.judge.speed import Pair
from halfproof.measure.timing import Stopwatch, interleave

EXTRA_TIME = 0.2
ONE_TAG_IN = 400


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--plant", choices=("slowdown", "wrong-tags"))


@pytest.fixture(autouse=True)
def plant(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    if request.config.getoption("plant") == "slowdown":
        monkeypatch.setattr("halfproof.checks.speed.interleave", with_a_slower_candidate)
        yield
    else:
        with register_module_forward_hook(spoil_tags):
            yield


def with_a_slower_candidate(fp32: Stopwatch, candidate: Stopwatch, budget: float) -> Iterator[Pair]:
    starts: list[float] = []

    def dawdle(*_: object) -> None:
        now = perf_counter()
        until = now + (now - starts.pop()) * EXTRA_TIME
        while perf_counter() < until:
            pass

    model = candidate._runner.model
    model.register_forward_pre_hook(lambda *_: starts.append(perf_counter()))
    model.register_forward_hook(dawdle)
    return interleave(fp32, candidate, budget)


def spoil_tags(module: nn.Module, _: object, output: Tensor) -> None:
    """At every precision alike, so the gate still passes and only a comparison can tell."""
    if isinstance(module, hp.CRF):
        output.view(-1)[ONE_TAG_IN - 1 :: ONE_TAG_IN] = 1
