import numpy as np
import pytest
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

from halfproof.errors import UsageError
from halfproof.record.limits import Relative, parse_limit
from halfproof.stats.counts import ACCURACY, RECALL
from halfproof.stats.paired import mean_interval, paired_interval
from halfproof.tasks.judging import judge_accuracy
from halfproof.tasks.matching.accumulator import ConfusionAccumulator, LabelPair

RIGHT, WRONG = (1, 1, 1), (0, 1, 1)


def classified(triples):
    accumulator = ConfusionAccumulator(metrics=(ACCURACY,))
    for triple in triples:
        accumulator.add(LabelPair(*({None: str(label)} for label in triple)))
    return accumulator


def two_classes(examples, flips=0, wrong=0):
    """Low precision loses `flips` right answers, and FP32 never had `wrong` others."""
    ranks = (i * 67 % examples for i in range(examples))  # which spreads them through the data
    return classified(
        (i % 2, (i + (i >= examples - wrong)) % 2, (i + (i >= examples - wrong or i < flips)) % 2)
        for i in ranks
    )


def counted(metric, kinds, numbers):
    """The interval of independent examples, given how many there are of each kind."""
    rows = np.repeat(np.array(kinds, dtype=float), numbers, 0)
    return paired_interval(metric, rows[:, 0], rows[:, 1], is_bounded=True)


@pytest.mark.parametrize(
    ("examples", "flips", "lower", "upper", "verdict"),
    [
        (100, 0, -0.03215, 0.03215, "inconclusive"),
        (322, 0, -0.00998, 0.00998, "pass"),
        (2000, 12, 0.00278, 0.00975, "pass"),
        (2000, 13, 0.00317, 0.01036, "inconclusive"),
        (2000, 40, 0.01450, 0.02605, "fail"),
    ],
)
def test_worked_values(examples, flips, lower, upper, verdict):
    finding = judge_accuracy(two_classes(examples, flips), 0.01)
    score = finding.metrics["accuracy"]
    assert (score.lower, score.upper) == pytest.approx((lower, upper), abs=5e-6)
    assert finding.outcome.verdict == verdict


def test_the_estimate_of_examples_needed_is_enough():
    reason = judge_accuracy(two_classes(100), 0.01).outcome.reason
    assert "takes about 330 examples; there are 100." in reason
    assert judge_accuracy(two_classes(330), 0.01).outcome.verdict == "pass"


def test_a_model_that_is_never_right_is_inconclusive():
    assert judge_accuracy(two_classes(5000, wrong=5000), 0.01).outcome.cause == "at-chance"


def test_scores_are_scikit_learns_on_the_examples_themselves():
    random = np.random.default_rng(0)
    gold = random.integers(5, size=500)
    fp32, low = (
        np.where(random.random(500) < p, gold, random.integers(6, size=500)) for p in (0.8, 0.7)
    )
    metrics = judge_accuracy(classified(zip(gold, fp32, low, strict=True)), 0.01).metrics
    for side, predicted in (("fp32", fp32), ("value", low)):
        macro = precision_recall_fscore_support(gold, predicted, average="macro", zero_division=0)
        found = [getattr(metrics[name], side) for name in ("accuracy", "precision", "recall", "f1")]
        assert found == pytest.approx([accuracy_score(gold, predicted), *macro[:3]])


def test_precision_alone_can_fail_a_tagger():
    accumulator, gold = ConfusionAccumulator(), {(0, 1): "PER"}
    for example in range(4000):
        accumulator.add(
            LabelPair(gold, gold, gold | ({(2, 3): "PER"} if example * 67 % 4000 < 64 else {}))
        )
    finding = judge_accuracy(accumulator, 0.01)
    assert finding.metrics["f1"].upper < 0.01
    assert finding.outcome.verdict == "fail"
    assert finding.outcome.reason.startswith("precision fell from 1.0000 to 0.9843")


def test_one_broken_class_fails_while_thin_evidence_on_a_class_decides_nothing():
    common = [(0, 0, 0)] * 10_000
    broken = judge_accuracy(classified(common + [(1, 1, 0)] * 20 + [(1, 1, 1)] * 30), 0.01)
    assert broken.metrics["accuracy"].upper < 0.01
    assert broken.outcome.reason.startswith("the recall of class 1 fell from 1.0000 to 0.6000")
    assert broken.classes["1"].shown
    assert (
        judge_accuracy(classified([*common, *[(1, 1, 1)] * 7, (1, 1, 0)]), 0.01).outcome.cause
        is None
    )


def with_ordinary_flips(random, classes, each, rate):
    """Some classes are harder than others, and flip several times as often."""
    gold = np.repeat(np.arange(classes), each)
    flips = random.random(len(gold)) < random.exponential(rate, classes)[gold]
    return list(zip(gold, gold, (gold + flips) % classes, strict=True))


@pytest.mark.parametrize(
    ("classes", "each", "lost", "verdict"),
    [
        (10, 500, 2, "fail"),
        (10, 500, 8, "fail"),
        (1000, 14, 4, "fail"),
        (1000, 14, 3, "inconclusive"),
    ],
)
def test_a_small_class_that_is_wiped_out_does_not_pass(classes, each, lost, verdict):
    rest = with_ordinary_flips(np.random.default_rng(0), classes, each, 0.002)
    finding = judge_accuracy(classified(rest + [("rare", "rare", 0)] * lost), 0.01)
    assert (finding.outcome.verdict, finding.classes["rare"].shown) == (verdict, True)
    assert finding.outcome.reason.startswith("the recall of class rare fell from 1.0000 to 0.0000")


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "each"), [(300, 14), (1000, 4), (2000, 2), (4000, 1)])
def test_hundreds_of_small_classes_with_ordinary_flips_pass(classes, each):
    random = np.random.default_rng(0)
    for _ in range(3):
        accumulator = classified(with_ordinary_flips(random, classes, each, 0.004))
        assert judge_accuracy(accumulator, 0.01).outcome.verdict == "pass"


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.99, 0.01], [0.1] * 10, [0.7, 0.2, 0.1]])
def test_guessing_is_at_chance_and_a_good_model_on_the_same_data_is_not(shares):
    random = np.random.default_rng(0)
    gold, guesses = random.choice(len(shares), (2, 3000), p=shares)
    good = np.where(random.random(3000) < 0.7, gold, guesses)
    for fp32, cause in ((guesses, "at-chance"), (0 * gold, "at-chance"), (good, None)):
        accumulator = classified(zip(gold, fp32, fp32, strict=True))
        assert judge_accuracy(accumulator, 0.01).outcome.cause == cause


def test_gold_labels_of_one_class_prove_no_pass_but_can_prove_a_failure():
    outcome = judge_accuracy(classified([(3, 3, 3)] * 1000), 0.01).outcome
    assert (outcome.cause, outcome.reason[:21]) == ("at-chance", "every gold label is 3")
    assert (
        judge_accuracy(classified([(3, 3, 3), (3, 3, 0)] * 500), 0.01).outcome.cause == "accuracy"
    )


def test_a_relative_limit_is_a_share_of_fp32():
    accumulator = two_classes(100_000, flips=850, wrong=25_000)
    assert judge_accuracy(accumulator, 0.01).outcome.verdict == "pass"
    relative = judge_accuracy(accumulator, Relative(0.01))
    assert (relative.outcome.verdict, relative.metrics["accuracy"].limit) == ("fail", 0.0075)


@pytest.mark.parametrize(("reference", "verdict"), [(0.905, "pass"), (0.5, "pass"), (0.92, "fail")])
def test_fp32_must_reach_the_reference(reference, verdict):
    accumulator = two_classes(1000, wrong=100)
    assert judge_accuracy(accumulator, 0.01, {"accuracy": reference}).outcome.verdict == verdict


def test_a_misspelt_reference_is_an_error():
    with pytest.raises(UsageError, match="names 'F1', but this task reports accuracy"):
        judge_accuracy(classified([(0, 0, 0)]), 0.01, {"F1": 0.9})


@pytest.mark.parametrize("text", ["nan", "inf", "0", "-0.01", "1", "99", "100%", "one"])
def test_a_limit_that_could_not_fail_or_pass_is_refused(text):
    with pytest.raises(UsageError, match="limit"):
        parse_limit(text)


@pytest.mark.slow
@pytest.mark.parametrize("examples", [200, 500, 1000, 3000])
@pytest.mark.parametrize("fixed", [0, 0.005, 0.03])
def test_a_classifier_at_the_limit_is_settled_wrongly_at_most_about_one_time_in_twenty(
    examples, fixed
):
    kinds = (RIGHT, WRONG), (WRONG, RIGHT), (WRONG, WRONG), (RIGHT, RIGHT)
    shares = [0.01 + fixed, fixed, 0.1 - fixed, 0.89 - fixed]
    draws = np.random.default_rng(0).multinomial(examples, shares, size=3000)
    intervals = [counted(ACCURACY, kinds, n) for n in draws]
    assert np.mean([interval.upper <= 0.01 for interval in intervals]) <= 0.055
    assert np.mean([interval.lower > 0.01 for interval in intervals]) <= 0.055


@pytest.mark.slow
@pytest.mark.parametrize("sentences", [400, 2000])
def test_a_tagger_at_the_limit_passes_at_most_about_one_time_in_twenty(sentences):
    # One sentence in a hundred loses all its chunks, whatever its length, so recall falls by 0.01.
    sizes = np.arange(1, 13)
    shares = 0.7**sizes / (0.7**sizes).sum()
    kinds = [((n, n, n), (n * kept, n * kept, n)) for kept in (0, 1) for n in sizes]
    draws = np.random.default_rng(0).multinomial(sentences, [*0.01 * shares, *0.99 * shares], 3000)
    uppers = [counted(RECALL, kinds, n).upper for n in draws]
    assert np.mean(np.array(uppers) <= 0.01) <= 0.055


@pytest.mark.slow
@pytest.mark.parametrize("examples", [10, 30, 300])
@pytest.mark.parametrize("noise", ["normal", "exponential"])
def test_a_language_model_at_the_limit_passes_at_most_about_one_time_in_twenty(examples, noise):
    random, passes = np.random.default_rng(0), []
    for _ in range(3000):
        tokens = random.integers(20, 128, examples).astype(float)
        rises = 0.01 * tokens * getattr(random, noise)(1, size=examples)
        passes.append(mean_interval(rises, tokens).upper <= 0.01)
    assert np.mean(passes) <= 0.055
