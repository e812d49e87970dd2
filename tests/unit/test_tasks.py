import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfproof as hp

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than chance")
TAGS = ["O", "B-PER", "I-PER"]


class Scripted(nn.Linear):
    """Returns `fp32` or `low`, by the precision that it is run in."""

    def __init__(self, fp32, low):
        super().__init__(1, 1)
        self.outputs = fp32, low

    def forward(self, x, labels=None):
        return self.outputs[super().forward(torch.ones(1, 1)).dtype != torch.float32]


def judged(task, fp32, low, targets=None, inputs=None, reference=None, **keywords):
    inputs = torch.zeros(2 if targets is None else len(targets)) if inputs is None else inputs
    case = hp.Case("scripted", Scripted(fp32, low), [(inputs, targets)], task, reference)
    return hp.check_accuracy(case, "bf16", **keywords)


@pytest.mark.parametrize("as_output", [lambda ids: ids, lambda ids: F.one_hot(ids, 3).float()])
def test_tagging_scores_whole_chunks_and_skips_ignored_positions(as_output):
    gold = torch.tensor([[1, -100, 2, 0, 1], [1, 2, -100, -100, -100], [-100] * 5])
    fp32 = torch.tensor([[1, 0, 2, 0, 1], [1, 2, 2, 1, 1], [1] * 5])
    low = torch.tensor([[1, 1, 2, 0, 2], [1, 1, 0, 0, 0], [0] * 5])
    result = judged(hp.Tagging(TAGS), as_output(fp32), as_output(low), gold)
    assert {name: (score.fp32, score.value) for name, score in result.metrics.items()} == {
        "precision": (1, 2 / 4),
        "recall": (1, 2 / 3),
        "f1": (1, 4 / 7),
    }
    assert (result.examples, result.changed, result.classes["PER"].gold) == (2, 1, 3)


def test_a_decoders_minus_one_is_nonfinite_but_not_on_padding():
    gold, good = torch.tensor([[1, 0, -100]]), torch.tensor([[1, 0, -1]])
    assert judged(hp.Tagging(TAGS), good, good, gold).cause == "too-few-examples"
    assert judged(hp.Tagging(TAGS), good, torch.full((1, 3), -1), gold).cause == "nonfinite"


def test_an_infinity_that_fp32_lacks_is_nonfinite_though_the_argmax_is_right():
    fp32, targets = torch.tensor([[9.0, 0, -math.inf]] * 400), torch.zeros(400, dtype=torch.long)
    low = fp32.clone()
    assert judged(hp.Classification(), fp32, low, targets).verdict == "pass"
    low[7, 0] = math.inf
    result = judged(hp.Classification(), fp32, low, targets)
    assert (result.cause, result.changed_examples[0].index) == ("nonfinite", 7)


def test_an_output_of_another_shape_in_low_precision_is_an_error():
    assert judged(hp.Outputs(), torch.ones(2, 3), torch.ones(2, 1)).cause == "error"


@pytest.mark.parametrize(("error", "verdict"), [(0.019, "pass"), (0.021, "fail")])
def test_outputs_judges_the_worst_example_of_the_worst_tensor(error, verdict):
    large, small = torch.full((2, 1000), 1e3), torch.tensor([[3.0, 4.0, -math.inf]] * 2)
    low = small + torch.tensor([[0, 0, 0], [0, 5 * error, 0]])
    result = judged(hp.Outputs(), (large, small), (large, low), max_drop=0.9)
    assert result.verdict == verdict
    assert result.metrics["relative_error"].value == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        lambda y: y.transpose(0, 1),
        lambda y: y.flatten(0, 1),
        lambda y: F.pad(y, (0, 1), value=-1e4),
        lambda y: F.pad(y, (0, 1), value=torch.finfo(torch.bfloat16).min),
    ],
)
def test_outputs_finds_one_bad_example_in_any_layout_and_beside_a_mask(layout):
    fp32, low = torch.ones(256, 3, 5), torch.ones(256, 3, 5)
    low[77] = 1.25
    result = judged(hp.Outputs(), layout(fp32), layout(low).bfloat16(), inputs=fp32)
    assert result.metrics["relative_error"].value == pytest.approx(0.25)
    assert [example.index for example in result.changed_examples] == [77]


def test_an_infinite_error_is_null_in_strict_json():
    row = judged(hp.Outputs(), torch.zeros(2, 3), torch.ones(2, 3)).to_dict()
    assert (
        json.loads(json.dumps(row, allow_nan=False))["metrics"]["relative_error"]["value"] is None
    )
    assert row["cause"] == "accuracy"


@pytest.fixture
def text():
    torch.manual_seed(0)
    ids = torch.randint(50, (200, 20))
    return ids, torch.randn(200, 20, 50) + 4 * F.one_hot(ids.roll(-1, 1), 50)


def test_perplexity_is_the_same_for_shifted_and_unshifted_targets(text):
    ids, logits = text
    labels = ids.masked_fill(torch.arange(20) >= torch.arange(200)[:, None] % 19 + 2, -100)
    expected = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]).exp().item()
    for targets in (labels, F.pad(labels[:, 1:], (0, 1), value=-100)):
        result = judged(hp.LanguageModel(), logits, logits.bfloat16(), targets, ids)
        score = result.metrics["perplexity"]
        assert (result.verdict, score.fp32) == ("pass", pytest.approx(expected))
        assert score.lower < score.drop < score.upper


def test_labels_among_the_inputs_are_not_taken_for_the_text(text):
    ids, logits = text
    targets = ids.roll(-1, 1)
    plain = judged(hp.LanguageModel(), logits, logits, targets, ids)
    given = judged(hp.LanguageModel(), logits, logits, targets, {"x": ids, "labels": targets})
    assert given.metrics == plain.metrics


@pytest.mark.parametrize(
    ("position", "value", "cause"),
    [(18, math.nan, "nonfinite"), (3, -math.inf, "nonfinite"), (19, math.nan, None)],
)
def test_any_nonfinite_logit_at_a_real_position_counts(text, position, value, cause):
    ids, logits = text
    labels, low = ids.masked_fill(torch.arange(20) == 19, -100), logits.clone()
    low[0, position, ids[0, 4] - 1] = value
    assert judged(hp.LanguageModel(), logits, low, labels, ids).cause == cause


def test_a_rise_in_perplexity_is_held_to_a_relative_limit(text):
    ids, logits = text
    blunted = judged(hp.LanguageModel(), logits, 0.97 * logits, ids, ids)
    score = blunted.metrics["perplexity"]
    assert 1.02 < score.value / score.fp32 < 1.1
    assert blunted.cause == "accuracy"
    assert judged(hp.LanguageModel(), logits, 0.97 * logits, ids, ids, max_drop=0.1).cause is None


def test_a_language_model_needs_examples_finite_logits_and_its_reference(text):
    ids, logits = text
    task, broken = hp.LanguageModel(), logits.clone()
    broken[3, 2, 1] = math.inf
    assert judged(task, logits[:9], logits[:9], ids[:9], ids[:9]).cause == "too-few-examples"
    assert judged(task, logits, broken, ids, ids).cause == "nonfinite"
    assert judged(task, logits, logits, ids, ids, {"perplexity": 2}).cause == "accuracy"
    assert judged(task, logits, logits, ids, ids, {"perplexity": 4}).cause is None
    assert "chance" in judged(task, 0 * logits, 0 * logits, ids, ids).warnings[0]
