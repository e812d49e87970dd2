import math

import pytest
import torch
import torch.nn.functional as F
from scripted import judged

import halfproof as hp

TAGS = ["O", "B-PER", "I-PER"]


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
    fp32, targets = torch.tensor([[9.0, 0, -math.inf], [0, 9, 0]] * 200), torch.arange(400) % 2
    low = fp32.clone()
    assert judged(hp.Classification(), fp32, low, targets).verdict == "pass"
    low[7, 1] = math.inf
    result = judged(hp.Classification(), fp32, low, targets)
    assert (result.cause, result.changed_examples[0].index) == ("nonfinite", 7)


def test_a_mask_that_fp16_turns_into_an_infinity_is_still_a_mask():
    targets = torch.arange(400) % 2
    fp32 = F.pad(F.one_hot(targets).float(), (0, 1), value=-1e9)
    assert judged(hp.Classification(), fp32, fp32.half(), targets).verdict == "pass"
    fp32[:, 2] = -71_234 - torch.arange(400)
    assert judged(hp.Classification(), fp32, fp32.half(), targets).cause == "nonfinite"


def test_scores_of_another_shape_in_low_precision_are_an_error():
    scores, targets = torch.ones(2, 3), torch.arange(2)
    assert judged(hp.Classification(), scores, scores[:, :2], targets).cause == "error"


class MultiLabel(hp.Matching):
    def gold(self, targets):
        return [{at: str(at) for at, on in enumerate(row) if on} for row in targets.tolist()]

    def predicted(self, scores, targets):
        return self.gold(scores > 0)


def test_a_task_of_the_users_own_has_a_chance_level():
    targets, noise = torch.rand(3000, 6) < 0.3, torch.randn(3000, 6)
    assert judged(MultiLabel(), noise, noise, targets).cause == "at-chance"
    assert judged(MultiLabel(), noise + targets, noise + targets, targets).verdict == "pass"


def test_a_tagger_of_one_type_is_not_at_chance_unless_it_guesses():
    gold, guesses = (torch.rand(2, 2000, 12) < 0.2).long()
    assert judged(hp.Tagging(TAGS), gold, gold, gold).verdict == "pass"
    assert judged(hp.Tagging(TAGS), guesses, guesses, gold).cause == "at-chance"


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
    assert judged(task, 0 * logits, 0 * logits, ids, ids).cause == "at-chance"
