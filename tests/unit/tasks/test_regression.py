"""MAE and RMSE."""

import math
import pickle
from itertools import count

import pytest
import torch
from scripted import judged
from sklearn.metrics import mean_absolute_error, root_mean_squared_error
from specimens import WIDTH, Block, Recentre
from torch import nn

import halfproof as hp
from halfproof.record.formatting import metric_name
from halfproof.stats.related import Origin
from halfproof.tasks.batch import Batch
from halfproof.tasks.predictions import Predictions


def drawn(*shape):
    """Targets, and errors a third as wide."""
    seeded = torch.Generator().manual_seed(0)
    gold, error = torch.randn(2, *shape, dtype=torch.float64, generator=seeded)
    return 3 * gold, error


def regressed(fp32, low, gold, **keywords):
    return judged(hp.Regression(**keywords), fp32, low, gold)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (4, 2)], ids=str)
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 0), (1, 1e9)])
def test_the_scores_are_scikit_learns_and_the_limit_is_relative(shape, unit, offset):
    gold, error = (unit * each for each in drawn(2000, *shape))
    gold = gold + offset
    assert regressed(gold + error, gold + 1.001 * error, gold).verdict == "pass"
    result = regressed(gold + error, gold + 1.05 * error, gold)
    assert (result.verdict, result.examples) == ("fail", 2000)
    tables = [x.reshape(-1, *shape[-1:]) for x in (gold, gold + error, gold + 1.05 * error)]
    for name, scorer in [("mae", mean_absolute_error), ("rmse", root_mean_squared_error)]:
        score, expected = result.metrics[name], [scorer(tables[0], x) for x in tables[1:]]
        assert [score.fp32, score.value] == pytest.approx(expected, rel=1e-9)
        assert score.limit == pytest.approx(0.01 * score.fp32)
        assert metric_name(result, name) == name.upper()


@pytest.mark.parametrize(
    "form",
    [lambda x: x[:, None], torch.Tensor.numpy, torch.Tensor.tolist, lambda x: x[:, None].tolist()],
)
def test_targets_in_any_form_are_not_broadcast(form):
    gold, error = drawn(50)
    for fp32 in (gold + error, (gold + error)[:, None]):
        assert regressed(fp32, fp32, form(gold)).metrics["mae"].fp32 == pytest.approx(
            error.abs().mean()
        )


def test_a_batch_of_one_may_be_squeezed():
    one = torch.tensor(2.5)
    assert regressed(one, one, torch.tensor([2])).metrics["rmse"].fp32 == 0.5


def test_a_target_of_nan_is_missing():
    gold, error = drawn(2400, 2)
    fp32 = gold + error
    gold[:100], gold[100:200, 1] = math.nan, math.nan
    low = fp32.where(~gold.isnan(), math.inf)
    low[300, 1] += 0.5 * error[300, 1].sign()
    result = regressed(fp32, low, gold)
    assert (result.verdict, result.examples, result.changed) == ("pass", 2300, 1)
    expected = (error[100:, 0].abs().mean() + error[200:, 1].abs().mean()) / 2
    assert result.metrics["mae"].fp32 == pytest.approx(expected)
    (worst,) = result.changed_examples
    sides = (f"{x[300, 1]:.7g}" for x in (fp32, low, gold))
    assert (worst.index, worst.change) == (300, "at [1], {} became {} (gold: {})".format(*sides))


@pytest.mark.parametrize(
    ("shape", "name"), [((2,), "column 1"), ((2, 3), "column 1 in dimension -2")]
)
def test_harm_to_a_column_with_a_small_unit_does_not_hide(shape, name):
    unit, growth = (
        torch.tensor(x).view(2, *[1] * len(shape[1:])) for x in ([1e5, 1], [1.001, 1.1])
    )
    gold, error = (unit * each for each in drawn(2000, *shape))
    result = regressed(gold + error, gold + growth * error, gold)
    assert result.metrics["mae"].value < 1.002 * result.metrics["mae"].fp32
    assert (result.cause, f"of {name} rose from" in result.reason) == ("accuracy", True)
    assert all(each.change.startswith("at [1") for each in result.changed_examples)
    assert regressed(gold + error, gold + growth * error, gold, by_column=False).verdict == "pass"


def test_a_column_that_fp32_gets_exactly_must_stay_so():
    gold, error = drawn(2000, 2)
    fp32 = gold + error * torch.tensor([1, 0])
    assert regressed(fp32, fp32, gold).verdict == "pass"
    assert "column 1 rose from 0" in regressed(fp32, fp32.float(), gold).reason


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_nonfinite_number_fails(value):
    gold, error = drawn(2000)
    low = (gold + 1.02 * error).index_fill(0, torch.tensor([9]), value)
    result = regressed(gold + error, low, gold)
    assert (result.cause, result.changed_examples[0].index) == ("nonfinite", 9)


def test_answering_each_columns_mean_is_at_chance():
    gold, error = drawn(2000, 2)
    means = torch.tensor([1e9, 0.0])
    assert regressed(means + error, means + error, means + gold).cause == "at-chance"


@pytest.mark.parametrize(
    ("outputs", "targets", "message"),
    [
        (torch.zeros(2), None, r"hp\.Outputs\(\)"),
        (torch.zeros(2, 2), torch.zeros(2), r"shape, \[2\], but the model returns .* \[2, 2\]"),
        (torch.zeros(2, 3, 4), torch.zeros(2, 4, 3), "of the targets' shape"),
        (torch.zeros(2), ["a", "b"], "a tensor of numbers"),
        (torch.zeros(2), [1.0, math.inf], "A target is infinite"),
        (torch.zeros(2), [None, math.nan], "No example has a target"),
    ],
)
def test_misuse_is_named(outputs, targets, message):
    with pytest.raises(hp.UsageError, match=message):
        regressed(outputs, outputs, targets)


def accumulated(tables, positions=None):
    task, positions = hp.Regression(), iter(positions or count())
    accumulator = task.new_accumulator()
    for gold, fp32, low in tables:
        pairs = task.compare(Predictions([fp32]), Predictions([low]), Batch(None, gold))
        for pair, at in zip(pairs, positions, strict=False):
            accumulator.add(pair, Origin(at, at))
    accumulator.columns()
    return accumulator


def sides(*shape):
    gold, error = drawn(*shape)
    return 1e9 + torch.stack([gold, gold + error, gold + error + 0.1 * error.flip(0)])


def test_ranks_merge_into_what_one_process_finds():
    table = sides(600, 3)
    whole, merged = accumulated([table]), hp.Regression().new_accumulator()
    for rank in range(2):
        part = accumulated(table[:, rank::2].split(7, 1), range(rank, 600, 2))
        merged.merge(pickle.loads(pickle.dumps(part)))
    assert merged.judge(0.01).outcome == whole.judge(0.01).outcome
    assert [each[1:] for each in merged.ranked(5)[1]] == [each[1:] for each in whole.ranked(5)[1]]
    deviation = merged.columns().along[-1, 3].deviation
    assert deviation == pytest.approx(table[0].std(0, correction=0).numpy())


@pytest.mark.parametrize("values", [3, 30])
def test_an_example_keeps_six_numbers_however_many_values_it_has(values):
    def kept(examples):
        return len(pickle.dumps(accumulated(sides(examples, values).split(100, 1))))

    # Both sizes fill the same number of stretches.
    assert kept(16_000) - kept(2000) < 14_000 * 7 * 8


def test_sequences_may_differ_in_length():
    tables = [sides(40, steps, 2) for steps in (5, 1, 9)]
    gold, fp32, _ = torch.cat([table.flatten(1, 2) for table in tables], 1)
    score = accumulated(tables).judge(0.01).metrics["rmse"]
    assert score.fp32 == pytest.approx(root_mean_squared_error(gold, fp32))


def test_a_failure_in_the_smaller_unit_is_diagnosed():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.price, self.inner = Block(), nn.Linear(WIDTH, 1), Recentre()
            self.rate = nn.Linear(WIDTH, 1)

        def forward(self, x):
            x = self.trunk(x)
            return torch.cat([1e5 * self.price(x), self.rate(self.inner(x))], 1)

    model, x = TwoHeads(), torch.randn(2500, WIDTH)
    with torch.no_grad():
        y = model(x)
    y += 0.3 * y.std(0) * torch.randn_like(y)
    data = list(zip(x.split(250), y.split(250), strict=True))
    diagnosis = hp.diagnose(hp.Case("two", model, data, hp.Regression()), "bf16", mode="cast")
    assert "of column 1 rose" in diagnosis.result.reason
    assert (list(diagnosis.plan.keep_fp32), diagnosis.confirmation.verdict) == (["inner"], "pass")
