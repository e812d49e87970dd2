"""A part of the data that breaks must not hide in the total, and healthy parts must not fail."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

import halfproof as hp
from halfproof.stats.counts import ACCURACY
from halfproof.stats.regression import MAE
from halfproof.stats.related import Origin, Sample
from halfproof.stats.slices import SliceMetric
from halfproof.tasks.batch import Batch
from halfproof.tasks.judge_slices import judge_slices
from halfproof.tasks.slices import length_slices


class Offset(nn.Module):
    """Adds and removes a level that BF16 cannot resolve the input beside."""

    def forward(self, x, is_broken):
        level = 200 * is_broken.reshape(-1, *[1] * (x.dim() - 1))
        return (x + level) - level


class Multilingual(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.offset, self.head, self.broken = Offset(), nn.Linear(32, 10), broken

    def forward(self, x, language):
        return self.head(self.offset(x, language == self.broken))


def languages(broken, labelled=None, **options):
    torch.manual_seed(0)
    model = Multilingual(broken).eval().requires_grad_(False)
    x, language = torch.randn(8000, 32), torch.arange(8000) % 40
    y = model(x, language).argmax(1)
    if labelled is not None:
        y[labelled:] = -1
    data = [((x[rows], language[rows]), y[rows]) for rows in torch.arange(8000).split(1000)]
    options.setdefault("slices", lambda inputs, targets: inputs[1])
    return hp.Case("intent", model, data, hp.Classification(), **options)


def check(case):
    return hp.check_accuracy(case, "bf16", mode="cast", max_drop=0.02)


def test_one_broken_language_fails_and_its_own_examples_are_listed():
    result = check(languages(broken=7))

    assert result.metrics["accuracy"].upper < 0.02
    assert result.cause == "accuracy"
    assert "on the 200 examples of the slice '7', accuracy fell" in result.reason
    assert [(each.name, each.cause) for each in result.slices if each.cause] == [("7", "accuracy")]
    assert len(result.slices) == 10
    assert {example.index % 40 for example in result.changed_examples} == {7}


def test_forty_healthy_languages_pass():
    result = check(languages(broken=-1))
    assert result.verdict == "pass"
    drops = [each.score.drop for each in result.slices]
    assert drops == sorted(drops, reverse=True)


def test_a_list_names_the_slices_as_a_function_does():
    names = np.array([str(at % 40) for at in range(8000)])
    assert check(languages(7, slices=names)).slices == check(languages(7)).slices


def test_the_limit_for_a_slice_can_be_raised():
    assert check(languages(broken=7, max_slice_drop=0.5)).verdict == "pass"


def test_a_broken_slice_with_no_labels_asks_for_them():
    result = check(languages(broken=7, labelled=100))
    assert result.cause == "too-few-labels"
    assert "slice '7'" in result.reason


@pytest.mark.parametrize(
    ("slices", "message"),
    [
        (["a"] * 10, "slices has 10 names, but the data has more"),
        (["a"] * 8001, "slices has 8,001 names, but the data has 8,000"),
        (lambda inputs, targets: "a", "a name for each of the batch's 1,000 examples"),
        (lambda inputs: [], "slices raised TypeError"),
        ("language", "slices must be a function"),
    ],
)
def test_slices_that_do_not_fit_the_data_are_refused(slices, message):
    with pytest.raises(hp.UsageError, match=message):
        check(languages(7, slices=slices))


def test_a_list_of_slices_is_refused_beside_a_shuffle():
    loader = DataLoader(TensorDataset(torch.randn(4, 2), torch.arange(4)), shuffle=True)
    with pytest.raises(hp.UsageError, match="shuffled"):
        hp.Case("c", nn.Linear(2, 4), loader, hp.Classification(), slices=list("abab"))


class Forecaster(nn.Module):
    """Repeats the mean of the history, through a layer that a plan can keep."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(8, 8, bias=False).requires_grad_(False)
        self.mean.weight.fill_(1 / 8)

    def forward(self, history):
        return self.mean(history)


@pytest.mark.parametrize(("small_noise", "verdict"), [(0.0005, "fail"), (0.3, "pass")])
@pytest.mark.parametrize("horizon", [8, 1])
def test_big_series_do_not_hide_the_ruin_of_small_ones(small_noise, verdict, horizon):
    torch.manual_seed(0)
    is_small = torch.rand(6000, 1) < 0.2
    level = torch.where(is_small, 1, 200) * (1 + 3 * torch.rand(6000, 1))
    series = level * (1 + torch.where(is_small, small_noise, 0.3) * torch.randn(6000, 16))
    data = [(series[:, :8], series[:, 8 : 8 + horizon])]
    case = hp.Case("f", Forecaster(), data, hp.Regression(), call=lambda m, x: m(x)[:, :horizon])
    result = hp.check_accuracy(case, "bf16", mode="cast", max_drop=0.03)

    assert result.verdict == verdict
    assert "spread" in result.slices[0].name or verdict == "pass"
    assert hp.check_accuracy(replace(case, max_slice_drop=100), "bf16", mode="cast", max_drop=0.03)


def test_a_healthy_model_whose_targets_cross_zero_passes():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1)).requires_grad_(False)
    x = torch.randn(20_000, 8)
    targets = model(x) + 0.03 * torch.randn(20_000, 1)
    result = hp.check_accuracy(hp.Case("r", model, [(x, targets)], hp.Regression()), "bf16")

    assert result.verdict == "pass"
    assert "target size 0.001 to 0.01" in [each.name for each in result.slices]


class LongTexts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.offset, self.head = nn.Embedding(50, 32), Offset(), nn.Linear(32, 6)

    def forward(self, input_ids, attention_mask):
        first = self.embed(input_ids[:, :3]).sum(1) / 2
        return self.head(self.offset(first, attention_mask.sum(1) > 32))


def test_long_sequences_are_a_slice_without_being_asked():
    torch.manual_seed(0)
    model = LongTexts().eval().requires_grad_(False)
    lengths = torch.where(torch.arange(8000) % 40 == 0, 40, 10)
    mask = torch.arange(40) < lengths[:, None]
    inputs = {"input_ids": torch.randint(1, 50, (8000, 40)) * mask, "attention_mask": mask.long()}
    result = check(hp.Case("texts", model, [(inputs, None)], hp.Classification()))

    assert result.metrics["agreement"].upper < 0.02
    assert result.cause == "accuracy"
    assert "'length 33 to 64'" in result.reason


IDS = torch.tensor([[5] * 20, [5] * 3 + [0] * 17])


@pytest.mark.parametrize(
    "inputs",
    [
        IDS,
        {"input_ids": torch.ones(2, 20), "attention_mask": IDS != 0},
        (torch.randn(2, 20, 4), torch.tensor([20, 3])),
        pack_padded_sequence(torch.randn(2, 20, 4), [20, 3], batch_first=True),
    ],
)
def test_a_length_leaves_out_the_padding(inputs):
    assert length_slices(Batch(inputs, torch.zeros(2))) == ["length 17 to 32", "length 1 to 16"]


@pytest.mark.parametrize("inputs", [torch.ones(2, 40, 3), torch.ones(2, 40, dtype=torch.long)])
def test_a_taggers_targets_show_the_padding_where_its_inputs_do_not(inputs):
    targets = torch.where(torch.arange(40) < torch.tensor([[20], [5]]), 0, -100)
    targets[:, 1:4] = -100  # as for the later pieces of a word
    slices = hp.Tagging(["O", "B-PER"]).slices(Batch(inputs, targets))
    assert slices == [["length 17 to 32", "length 1 to 16"]]


@pytest.mark.parametrize(("size", "is_noted"), [(1, True), (20, False), (40, True)])
def test_a_note_says_when_no_slice_could_be_judged(size, is_noted):
    data = [(torch.randn(40, 8), torch.arange(40) % 4)]
    names = [position // size for position in range(40)]
    case = hp.Case("tiny", nn.Linear(8, 4), data, hp.Classification(), slices=names)
    assert ("no slice was judged" in str(hp.check_accuracy(case, "bf16"))) == is_noted


@pytest.mark.slow
def test_diagnosis_finds_the_module_that_broke_one_slice():
    diagnosis = hp.diagnose(languages(broken=7), "bf16", mode="cast", max_drop=0.02)
    assert "offset" in diagnosis.plan.keep_fp32
    assert diagnosis.confirmation.verdict == "pass"


def causes(metric, rows, slices):
    sample = Sample()
    for position, row in enumerate(rows.tolist()):
        sample.add(row, Origin(position, position))
    members = {str(name): range(name, len(rows), slices) for name in range(slices)}
    judged = judge_slices([SliceMetric.of(metric, sample)], members, 0.01, 0.05)
    return [each.outcome.cause for each in judged if each.outcome]


def flips(lost):
    ones = np.ones(len(lost))
    return np.stack([ones, ones, ones, ~lost, ones, ones], 1)


def errors(rng, count, rise):
    """Heavy-tailed errors, with noise on the low side that makes their mean `rise` larger."""
    fp32 = rng.exponential(size=count)
    low = fp32 * (1 + rise) * rng.gamma(25, 1 / 25, count)
    return np.stack([fp32, np.ones(count), low, np.ones(count)], 1)


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 200])
@pytest.mark.parametrize("metric", [ACCURACY, MAE])
def test_forty_slices_that_are_each_at_their_limit_seldom_fail(metric, size):
    runs, count = 100, 40 * size
    alarms = 0
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        rows = flips(rng.random(count) < 0.05) if metric is ACCURACY else errors(rng, count, 0.05)
        alarms += bool(causes(metric, rows, 40))
    assert alarms / runs <= 0.05


def test_a_small_slice_that_is_wholly_lost_fails():
    lost = np.arange(400) % 40 == 3
    assert causes(ACCURACY, flips(lost), 40) == ["accuracy"]
