"""A check says before it runs if its data is too small to pass."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import halfproof as hp


def case_of(examples, task, as_loader=False, call=None):
    torch.manual_seed(0)
    model = nn.Linear(4, 4).requires_grad_(False)
    model.weight.copy_(torch.eye(4))
    model.bias.zero_()
    labels = torch.arange(examples) % 4
    x = 3 * torch.eye(4)[labels] + torch.rand(examples, 4)
    data = DataLoader(TensorDataset(x, labels), 64) if as_loader else [(x, labels)]
    return hp.Case("few", model, data, task, call=call)


@pytest.mark.parametrize("as_loader", [False, True])
def test_it_is_said_before_the_model_runs(caplog, as_loader):
    said = []

    def call(model, x):
        said.append(caplog.text)
        return model(x)

    result = hp.check_accuracy(case_of(100, hp.Classification(), as_loader, call), "bf16")

    assert "few has 100 examples, and proving a limit of 0.01 takes at least 322" in said[0]
    assert result.reason == (
        "none of 100 answers got better or worse, so accuracy is worse by at most 0.0322. "
        "It stayed at 1.0000.\nProving the limit of 0.01 takes about 330 examples; there are 100."
    )


@pytest.mark.parametrize(("examples", "passes"), [(321, False), (322, True)])
def test_it_is_said_exactly_when_an_unchanged_model_cannot_pass(caplog, examples, passes):
    result = hp.check_accuracy(case_of(examples, hp.Classification()), "bf16")
    assert (bool(result), not caplog.text) == (passes, passes)


def test_a_task_that_needs_no_interval_says_nothing(caplog):
    assert hp.check_accuracy(case_of(10, hp.Outputs()), "bf16")
    assert not caplog.text
