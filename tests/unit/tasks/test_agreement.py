"""Classification and tagging with no labels, against FP32's own answers."""

import math

import pytest
import torch
import torch.nn.functional as F
from scripted import Scripted, judged
from specimens import SPECIMENS
from torch.nn.utils.rnn import pack_padded_sequence

import halfproof as hp
from halfproof.report.tables import details, evidence

TAGS = hp.Tagging(["O", "B-PER", "I-PER", "B-LOC"])
ANSWERS = torch.arange(2000) % 4


def classified(fp32, low, targets=None):
    return judged(hp.Classification(), fp32, low, targets, torch.arange(len(fp32)))


def flipped(ids, count):
    """Spread through the data, since a run of them would be less evidence."""
    return ids ^ (torch.arange(len(ids)) * 67 % len(ids) < count)


@pytest.mark.parametrize("targets", [None, torch.full([2000], -1)], ids=["None", "-1"])
@pytest.mark.parametrize(("flips", "verdict"), [(12, "pass"), (13, "inconclusive"), (40, "fail")])
def test_agreement_has_the_bounds_of_accuracy(flips, verdict, targets):
    sides = [F.one_hot(ids).float() for ids in (ANSWERS, flipped(ANSWERS, flips))]
    result = classified(*sides, targets)
    assert (result.verdict, result.changed, list(result.metrics)) == (verdict, flips, ["agreement"])
    accuracy = classified(*sides, ANSWERS).metrics["accuracy"]
    assert vars(result.metrics["agreement"]) == pytest.approx(vars(accuracy))
    assert result.changed_examples[0].change == "0 became 1"


def test_tables_do_not_call_fp32s_answers_gold():
    result = classified(ANSWERS, flipped(ANSWERS, 40))
    assert next(details([result])).rows[0][0] == "Agreement"
    assert list(evidence(result))[-1].headers[2] == "FP32's answers"


@pytest.mark.parametrize(("rare", "verdict"), [(1, "inconclusive"), (6, "fail")])
def test_a_rare_class_that_is_wiped_out_does_not_pass(rare, verdict):
    fp32 = flipped(0 * ANSWERS, rare)
    assert classified(fp32, fp32).verdict == "pass"
    result = classified(fp32, 0 * fp32)
    assert (result.verdict, result.reason[:25]) == (verdict, "agreement on class 1 fell")


def test_one_answer_for_everything_proves_nothing():
    same = 0 * ANSWERS
    assert "FP32 answers 0 for every example" in classified(same, same).reason
    assert classified(same, same).cause == "at-chance"
    assert classified(same, flipped(same, 100)).cause == "accuracy"
    outside = torch.zeros(500, 8, dtype=torch.long)
    result = judged(TAGS, outside, outside, inputs=torch.randn(500, 8))
    assert (result.cause, result.reason[:20]) == ("at-chance", "FP32 answers nothing")


def test_a_nan_is_not_hidden_by_the_argmax():
    fp32 = F.one_hot(ANSWERS).float()
    low = fp32.index_fill(0, torch.tensor([4]), math.nan)
    assert classified(fp32, low).cause == "nonfinite"


@pytest.mark.parametrize("none", [None, torch.full([2000, 1], -1)], ids=["None", "-1"])
def test_tags_for_only_some_batches_are_refused(none):
    tags = ANSWERS[:, None]
    data = [(torch.zeros(2000, 1), targets) for targets in (tags, tags * 0 - 100, none)]
    case = hp.Case("mixed", Scripted(tags, tags), data, TAGS)
    with pytest.raises(hp.UsageError, match="Batch 0 has targets, and batch 2 has none"):
        hp.check_accuracy(case, "bf16")


def test_labels_that_count_from_minus_one_are_no_pass():
    result = classified(ANSWERS, ANSWERS, ANSWERS - 1)
    assert result.cause == "at-chance"
    assert "-1 is read as no label" in result.reason


ROWS, STEPS = torch.arange(1200)[:, None], torch.arange(40)
LENGTHS = 40 - ROWS[:, 0] % 30
REAL = LENGTHS[:, None] > STEPS
IDS = (1 + ROWS + STEPS) * REAL
ENTITIES = (ROWS % 7 == STEPS) * (1 + 2 * (ROWS % 2))  # one a sentence


@pytest.mark.parametrize("fault", ["lost", "invented", "retyped"])
def test_entities_are_not_hidden_by_the_tokens_outside_them(fault):
    worse = {"lost": 0 * ENTITIES, "invented": ENTITIES + (STEPS == 9), "retyped": ENTITIES ^ 2}
    low = torch.where(ROWS < 36, worse[fault] * ((ENTITIES > 0) | (STEPS == 9)), ENTITIES)
    low[:, 9] *= fault == "invented"
    assert (low == ENTITIES).float().mean() > 0.999
    result = judged(TAGS, ENTITIES, low, inputs=torch.randn(1200, 40))
    assert result.verdict == "fail"
    assert result.metrics["agreement"].value == pytest.approx(0.97, abs=0.001)


class Tagger(Scripted):
    def forward(self, *inputs, **named):
        return super().forward(None)


def tagged(fp32, low, inputs, targets=None):
    case = hp.Case("tagger", Tagger(fp32, low), [(inputs, targets)], TAGS)
    return hp.check_accuracy(case, "bf16")


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        ({"input_ids": IDS, "attention_mask": REAL.long()}, None),
        ({"ids": IDS, "lengths": LENGTHS.tolist()}, None),
        ((IDS, REAL), None),
        ((IDS, LENGTHS), None),
        (pack_padded_sequence(IDS, LENGTHS, batch_first=True, enforce_sorted=False), None),
        (IDS, torch.where(REAL, -1, -100)),
    ],
    ids=["attention_mask", "named lengths", "mask", "lengths", "packed", "targets"],
)
def test_padding_neither_fails_nor_dilutes(inputs, targets):
    fp32 = ENTITIES.where(REAL, 3)
    assert tagged(fp32, ENTITIES.where(REAL, -1), inputs, targets).verdict == "pass"
    result = tagged(fp32, fp32.where(~REAL | (ROWS >= 36), 0), inputs, targets)
    assert (result.verdict, result.metrics["agreement"].value) == ("fail", pytest.approx(0.97))


@pytest.mark.parametrize(
    "inputs",
    [IDS, IDS.flip(1), (IDS, ~REAL), (IDS + STEPS, LENGTHS - 1), IDS[..., None] * torch.ones(3)],
    ids=["ids", "on the left", "inverse mask", "none is full", "vectors"],
)
def test_padding_that_is_not_marked_is_refused(inputs):
    with pytest.raises(hp.UsageError, match="look padded"):
        tagged(ENTITIES, ENTITIES, inputs)


@pytest.mark.parametrize(
    "inputs", [(ROWS >> STEPS % 11 ^ STEPS) % 2, (IDS + STEPS, 0 * IDS)], ids=["bits", "no padding"]
)
def test_inputs_with_no_padding_count_everywhere(inputs):
    assert tagged(ENTITIES, ENTITIES + (STEPS == 39), inputs).verdict == "fail"


def test_a_users_matching_needs_no_labels():
    class MultiLabel(hp.Matching):
        def gold(self, targets):
            raise AssertionError

        def predicted(self, scores, targets):
            return [{at: str(at) for at, on in enumerate(row) if on} for row in scores.tolist()]

    def cause(fp32, low):
        return judged(MultiLabel(), fp32, low, inputs=torch.arange(2000)).cause

    fp32, low = (F.one_hot(ids) for ids in (ANSWERS, flipped(ANSWERS, 60)))
    assert (cause(fp32, fp32), cause(fp32, low)) == (None, "accuracy")
    assert cause(fp32 + 1, fp32 + 1) == "at-chance"


@pytest.mark.parametrize("name", ["offset_cancellation", "rare_class"])
def test_a_failure_is_diagnosed_with_no_labels(name):
    specimen = SPECIMENS[name]
    data = [(inputs, None) for inputs, _ in specimen.batches()]
    case = hp.Case(name, specimen.build, data, hp.Classification())
    diagnosis = hp.diagnose(case, specimen.precision, mode=specimen.mode)
    assert (diagnosis.result.cause, diagnosis.confirmation.verdict) == ("accuracy", "pass")
    assert list(diagnosis.plan.keep_fp32) == [specimen.culprit]
