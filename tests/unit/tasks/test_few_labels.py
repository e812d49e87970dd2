"""A classifier's verdict when only some of its examples have labels."""

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score
from torch import nn

import halfproof as hp
from halfproof.tasks.judging import judge_accuracy
from halfproof.tasks.matching.accumulator import LabelPair


def judged(gold, fp32, low, limit=0.01, reference=None):
    """Judges lists of class ids, with -1 for no label."""
    accumulator = hp.Classification().new_accumulator()
    for label, before, after in zip(gold, fp32, low, strict=True):
        labels = [{None: str(each)} for each in (label, before, after)]
        accumulator.add(LabelPair(*labels, is_labelled=label != -1))
    return judge_accuracy(accumulator, limit, reference)


def answers(count, lost, gained=0, classes=4, seed=0):
    """The truth and both sides' answers. The low precision loses and gains that many."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(classes, size=count)
    wrong = (truth + 1) % classes
    fp32 = np.where(rng.random(count) < 0.9, truth, wrong)
    low = fp32.copy()
    moved = rng.permutation(count)
    losses, gains = moved[:lost], moved[lost : lost + gained]
    fp32[losses], low[losses] = truth[losses], wrong[losses]
    fp32[gains], low[gains] = wrong[gains], truth[gains]
    return truth, fp32, low


def only(truth, labelled):
    return np.where(labelled, truth, -1)


def test_labelling_just_the_disagreements_gives_the_interval_of_labelling_everything():
    truth, fp32, low = answers(3000, lost=22, gained=18)
    few = judged(only(truth, fp32 != low), fp32, low)
    every = judged(truth, fp32, low).metrics["accuracy"]

    assert few.outcome.verdict == "pass"
    assert few.to_label == ()
    score = few.metrics["accuracy"]
    assert (score.drop, score.lower, score.upper) == pytest.approx(
        (every.drop, every.lower, every.upper)
    )


def test_a_disagreement_with_no_label_counts_both_as_a_loss_and_as_a_gain():
    truth, fp32, low = answers(3000, lost=22, gained=18)
    labelled = np.arange(3000) < 100
    gold = only(truth, labelled)
    few = judged(gold, fp32, low)
    worst = judged(np.where(labelled, truth, fp32), fp32, low).metrics["accuracy"]
    best = judged(np.where(labelled, truth, low), fp32, low).metrics["accuracy"]

    assert few.outcome.cause == "too-few-labels"
    assert few.outcome.reason.startswith(f"accuracy is worse by at most {worst.upper:.4f}")
    assert few.metrics["accuracy"].lower == pytest.approx(best.lower)
    assert list(few.to_label) == np.flatnonzero((fp32 != low) & ~labelled).tolist()


def test_labelled_near_ties_do_not_distort_the_scores():
    truth, fp32, low = answers(3000, lost=100, gained=100)
    few = judged(only(truth, (fp32 != low) | (np.arange(3000) < 200)), fp32, low)

    assert list(few.metrics) == ["accuracy"]  # F1 on those examples would be far from the truth
    assert few.metrics["accuracy"].fp32 == pytest.approx(accuracy_score(truth, fp32), abs=0.03)


def test_a_relative_limit_does_not_grow_with_the_accuracy_on_the_labelled_part():
    truth, fp32, low = answers(3000, lost=45)
    missed = (fp32 == low) & (np.arange(3000) % 4 > 0)
    fp32[missed] = low[missed] = (truth[missed] + 1) % 4
    limit = hp.Relative(0.03)

    assert judged(truth, fp32, low, limit).outcome.cause == "accuracy"
    outcome = judged(only(truth, fp32 != low), fp32, low, limit).outcome
    assert outcome.cause == "too-few-labels"
    assert "Label more typical examples" in outcome.reason


@pytest.mark.parametrize(("share", "cause"), [(0.03, None), (0.005, "accuracy")])
def test_typical_labels_settle_a_relative_limit(share, cause):
    truth, fp32, low = answers(3000, lost=45)
    gold = only(truth, (fp32 != low) | (np.arange(3000) < 100))
    assert judged(gold, fp32, low, hp.Relative(share)).outcome.cause == cause


@pytest.mark.parametrize(
    ("typical", "reference", "cause"),
    [(100, 0.9, None), (100, 0.99, "too-few-labels"), (0, 0.9, "too-few-labels")],
)
def test_only_typical_labels_hold_fp32_to_its_reference(typical, reference, cause):
    truth, fp32, low = answers(3000, lost=25, gained=25)
    gold = only(truth, (fp32 != low) | (np.arange(3000) < typical))
    assert judged(gold, fp32, low, reference={"accuracy": reference}).outcome.cause == cause


def test_labelled_losses_fail_it_whatever_the_rest_would_be():
    truth, fp32, low = answers(3000, lost=100)
    labelled = (fp32 != low) & (np.arange(3000) % 10 > 0)
    assert judged(only(truth, labelled), fp32, low).outcome.cause == "accuracy"


def test_labels_are_not_asked_for_where_they_could_not_settle_it():
    truth, fp32, low = answers(100, lost=1)
    labelled = (fp32 == low) & (np.arange(100) < 30)
    assert judged(only(truth, labelled), fp32, low).outcome.cause == "too-few-examples"


def test_a_broken_class_is_not_hidden_by_leaving_it_unlabelled():
    fp32 = np.arange(20_000) % 4
    fp32[::400] = 4
    low = np.where(fp32 == 4, 0, fp32)
    elsewhere = (fp32 != 4) & (np.arange(20_000) < 100)

    unlabelled = judged(only(fp32, elsewhere), fp32, low).outcome
    labelled = judged(only(fp32, elsewhere | (fp32 == 4)), fp32, low).outcome
    assert (unlabelled.cause, labelled.cause) == ("too-few-labels", "accuracy")
    assert "class 4" in unlabelled.reason


def test_near_ties_do_not_make_a_binary_model_look_like_a_guess():
    truth, fp32, low = answers(30_000, lost=100, gained=100, classes=2)
    assert judged(only(truth, fp32 != low), fp32, low).outcome.verdict == "pass"


def test_swapped_label_ids_are_no_pass():
    truth, fp32, low = answers(3000, lost=60, classes=2)
    labelled = (fp32 != low) | (np.arange(3000) < 100)
    assert judged(only(1 - truth, labelled), fp32, low).outcome.cause == "at-chance"


def test_classes_written_as_minus_one_and_one_are_no_pass():
    truth, fp32, low = answers(3000, lost=0, classes=2)
    outcome = judged(2 * truth - 1, fp32, low).outcome
    assert outcome.cause == "at-chance"
    assert "-1 is read as no label" in outcome.reason


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["disagreements", "only the gains"])
def test_about_one_in_twenty_pass_at_the_limit_however_the_labels_were_chosen(chosen):
    count, limit, runs = 500, 0.04, 150
    passes = 0
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        lost, gained, _ = rng.multinomial(count, [limit + 0.01, 0.01, 0.98 - limit])
        truth, fp32, low = answers(count, lost, gained, seed=seed)
        labelled = {
            "disagreements": fp32 != low,
            "only the gains": low == truth,
        }[chosen]
        passes += judged(only(truth, labelled), fp32, low, limit).outcome.verdict == "pass"
    assert passes / runs <= 0.05


@pytest.fixture(scope="module")
def tied():
    """A model whose BF16 scores often tie, its inputs and the positions that change."""
    torch.manual_seed(0)
    model, x = nn.Linear(32, 4).eval().requires_grad_(False), torch.randn(3000, 32)
    model.bias += 6
    with torch.autocast("cpu", torch.bfloat16):
        low = model(x).argmax(1)
    return model, x, (model(x).argmax(1) != low).nonzero()[:, 0].tolist()


def test_batches_with_and_without_targets_may_be_mixed(tied):
    model, x, differing = tied
    data = [(x[:100], model(x[:100]).argmax(1)), (x[100:], None)]
    result = hp.check_accuracy(hp.Case("intent", model, data, hp.Classification()), "bf16")

    assert (result.examples, result.labelled) == (3000, 100)
    assert "estimated from the 100 labelled" in str(result)
    assert list(result.to_label) == [at for at in differing if at >= 100]
    assert f"Label the {len(result.to_label)} unlabelled examples" in str(result)


def test_a_diagnosis_says_that_it_lacks_labels(tied):
    model, x, _ = tied
    data = [(x[:100], model(x[:100]).argmax(1)), (x[100:], None)]
    diagnosis = hp.diagnose(hp.Case("intent", model, data, hp.Classification()), "bf16")
    assert diagnosis.summary.startswith("It takes more labels")


def test_data_with_no_labels_lists_what_to_label_in_the_order_of_the_user(tied):
    model, x, differing = tied
    order = range(2999, -1, -1)
    case = hp.Case("intent", model, [(x.flip(0), None)], hp.Classification(), order=order)
    result = hp.check_accuracy(case, "bf16")

    assert list(result.metrics) == ["agreement"]
    assert list(result.to_label) == differing
