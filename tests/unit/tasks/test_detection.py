"""Matching boxes, and mAP."""

import pickle

import numpy as np
import pytest
import torch
from scripted import Scripted, judged

import halfproof as hp
from halfproof.stats.related import Origin
from halfproof.tasks.batch import Batch

IMAGES = 400


def box(x, label="cat", score=0.9, width=10):
    return [x, 0, x + width, 10], label, score


def image(*boxes, **more):
    columns = ([each[at] for each in boxes] for at in range(3))
    return dict(zip(("boxes", "labels", "scores"), columns, strict=True)) | more


def scenes(*boxes, count=IMAGES, **more):
    """The same boxes, one pixel further to the right in each image."""
    return [
        image(*(([x1 + at, y1, x2 + at, y2], *rest) for (x1, y1, x2, y2), *rest in boxes), **more)
        for at in range(count)
    ]


def detected(fp32, low, gold=None, **keywords):
    return judged(hp.Detection(**keywords), fp32, low, gold, torch.arange(len(fp32)))


def precision_and_recall(result):
    return result.metrics["precision"].value, result.metrics["recall"].value


CAT_AND_DOG = box(0), box(50, "dog")


@pytest.mark.parametrize(
    ("low", "expected"),
    [
        ([box(3), box(50, "dog")], (1, 1)),  # an IoU of 7/13
        ([box(4), box(50, "dog")], (1 / 2, 1 / 2)),  # 6/14
        ([box(0, width=5), box(50, "dog")], (1, 1)),  # exactly a half
        ([box(0, "dog"), box(50, "dog")], (1 / 2, 1 / 2)),
        ([*CAT_AND_DOG, box(0)], (2 / 3, 1)),
        ([box(0, score=0.5), box(50, "dog")], (1, 1 / 2)),
        ([*CAT_AND_DOG, box(99, score=0.2)], (1, 1)),
        ([], (0, 0)),
    ],
)
def test_a_detection_is_correct_once_with_its_label_and_overlap(low, expected):
    gold = scenes(*CAT_AND_DOG, count=30)
    result = detected(gold, scenes(*low, count=30), gold)
    assert precision_and_recall(result) == pytest.approx(expected)
    assert result.changed == (0 if expected == (1, 1) else 30)


@pytest.mark.slow
def test_one_object_of_one_class_in_each_image_can_pass():
    gold = scenes(box(0))
    assert detected(gold, gold, gold).verdict == "pass"
    assert detected(gold, gold).verdict == "pass"


@pytest.mark.parametrize("labelled", [True, False])
def test_boxes_invented_in_empty_images_fail(labelled):
    fp32 = scenes(*CAT_AND_DOG, count=50) + [image()] * 50
    low = scenes(*CAT_AND_DOG, count=50) + scenes(box(7), count=50)
    result = detected(fp32, low, fp32 if labelled else None)
    assert (result.verdict, result.examples, result.changed) == ("fail", 100, 50)
    assert result.changed_examples[0].change.startswith("at [7, 0, 17, 10], nothing became cat")


@pytest.mark.parametrize("labelled", [True, False])
def test_a_model_that_finds_nothing_cannot_pass(labelled):
    blind, gold = (scenes(box(0, score=score), count=100) for score in (0.1, 1))
    assert detected(blind, blind, gold if labelled else None).cause == "at-chance"


def test_a_mistake_that_both_sides_make_is_no_change():
    (pair,) = pairs_of([image(box(0), box(90))], [image(box(0), box(91))], [image(box(0))])
    assert (len(pair.low), pair.changed) == (2, False)


def test_a_crowd_need_not_be_found_and_excuses_its_own_class():
    gold = scenes(box(0), box(100, width=100), count=30, iscrowd=[0, 1])
    low = scenes(box(0), box(110), box(150), box(170, "dog"), count=30)
    result = detected(scenes(box(0), count=30), low, gold)
    assert precision_and_recall(result) == (1 / 2, 1)
    assert (result.metrics["f1"].fp32, result.metrics["map"].value) == pytest.approx((1, 1))


def test_an_image_whose_target_is_none_is_left_out():
    gold = scenes(box(0), count=30)
    result = detected(gold, [image(), *gold[1:]], [None, *gold[1:]])
    assert (result.examples, result.changed) == (29, 0)


def crossing(scores):
    """Ten sure objects in each image, and one more with each of these scores in turn."""
    sure = [box(100 * at) for at in range(1, 11)]
    choices = [scenes(*sure, box(0, score=score)) for score in scores]
    return [choices[at % len(scores)][at] for at in range(IMAGES)]


def pairs_of(fp32, low, gold=None):
    task, batch = hp.Detection(), Batch(torch.arange(len(fp32)), gold)
    return task.compare(task.read(fp32, batch), task.read(low, batch), batch)


def agreement(fp32, low):
    """The outcome and the scores. A whole check would spend seconds copying the scripted model."""
    accumulator = hp.Detection().new_accumulator()
    for pair in pairs_of(fp32, low):
        accumulator.add(pair)
    judgement = accumulator.judge(0.01)
    return judgement.outcome, judgement.metrics


def test_scores_that_slip_both_ways_across_the_threshold_agree():
    sure = [0.9] * 6
    outcome, scores = agreement(crossing([0.51, 0.49, *sure]), crossing([0.49, 0.51, *sure]))
    assert (outcome.verdict, scores["agreement"].value) == ("pass", 1)


@pytest.mark.parametrize(("fp32", "low"), [(0.51, 0.49), (0.49, 0.51)])
def test_scores_that_all_slip_one_way_fail(fp32, low):
    outcome, _ = agreement(crossing([fp32]), crossing([low]))
    assert outcome.verdict == "fail"
    assert outcome.reason.startswith("count_agreement fell")


def test_scores_that_leap_both_ways_across_the_threshold_fail():
    outcome, scores = agreement(crossing([0.8, 0.45]), crossing([0.45, 0.8]))
    assert (outcome.verdict, scores["count_agreement"].value) == ("fail", 1)


def test_a_class_that_slips_away_fails_though_another_makes_up_the_count():
    fp32 = scenes(box(0, score=0.51), box(50, "dog", 0.49), box(100, "dog"))
    low = scenes(box(0, score=0.49), box(50, "dog", 0.51), box(100, "dog"))
    outcome, _ = agreement(fp32, low)
    assert outcome.verdict == "fail"
    assert outcome.reason.startswith("the detections of class cat fell from 400 to 0.")


@pytest.mark.slow
def test_a_slice_that_slips_away_fails_though_another_makes_up_the_count():
    over, under = (scenes(box(0), box(50, score=score), count=200) for score in (0.51, 0.49))
    fp32, low = (
        [sides[at % 2][at] for at in range(200)] for sides in [(over, under), (under, over)]
    )
    data = [(torch.arange(200), None)]
    case = hp.Case("a", Scripted(fp32, low), data, hp.Detection(), slices=["day", "night"] * 100)
    result = hp.check_accuracy(case, "bf16")
    assert (result.verdict, result.slices[0].metric) == ("fail", "count_agreement")


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (box(0, score=np.nan), "nonfinite"),
        (box(np.inf), "nonfinite"),
        (box(np.nan, score=0.01), "too-few-examples"),
        (box(0, score=-np.inf), "too-few-examples"),
    ],
)
def test_only_an_empty_slot_may_hold_what_is_not_finite(extra, cause):
    gold = scenes(box(0), count=30)
    assert detected(gold, [image(box(0), extra), *gold[1:]], gold).cause == cause


def test_batched_tensors_are_split_and_their_ids_named():
    outputs = {
        "boxes": torch.tensor([each["boxes"] for each in scenes(*CAT_AND_DOG)]).float(),
        "scores": torch.ones(IMAGES, 2),
        "labels": torch.tensor([[1, 17]] * IMAGES),
    }
    task = hp.Detection(labels={1: "cat", 17: "dog"})
    result = judged(task, outputs, outputs, scenes(*CAT_AND_DOG))
    assert (result.verdict, list(result.classes)) == ("pass", ["cat", "dog"])


@pytest.mark.parametrize(
    ("output", "target", "message"),
    [
        ({"boxes": [], "labels": []}, image(), r"output has \['boxes', 'labels'\]"),
        (image(box(0), scores=[1, 1]), image(), r"boxes \[1, 4\], labels \[1\], scores \[2\]"),
        (image(box(0, 3)), image(), "label 3 is not a name, nor an id in Detection's labels"),
        (image(), image(([50, 50, 10, 10], 0, 1)), r"is not \(x1, y1, x2, y2\)"),
    ],
)
def test_outputs_and_targets_of_the_wrong_kind_are_named(output, target, message):
    with pytest.raises(hp.UsageError, match=message):
        detected([output], [output], [target], labels=["cat"])


def random_images(seed):
    """Gold boxes, and two sides' noisy detections, whose rounded scores often tie."""
    rng = np.random.default_rng(seed)
    gold, sides = [], ([], [])
    for _ in range(40):
        count = rng.integers(5)
        corner = rng.uniform(0, 60, (count, 2))
        boxes = np.hstack([corner, corner + rng.uniform(10, 40, (count, 2))])
        labels = rng.integers(3, size=count)
        gold.append({"boxes": boxes, "labels": labels, "iscrowd": rng.random(count) < 0.15})
        for side, noise in zip(sides, (1, 2), strict=True):
            found = np.tile(boxes, (2, 1)) + rng.uniform(-2, 2, (2 * count, 4)) * noise
            named = np.concatenate([labels, rng.integers(4, size=count)])
            side.append({"boxes": found, "labels": named, "scores": rng.random(2 * count).round(1)})
    return gold, *sides


def overlap(found, gold, is_crowd):
    def area(x1, y1, x2, y2):
        return max(x2 - x1, 0) * max(y2 - y1, 0)

    shared = area(*np.maximum(found, gold)[:2], *np.minimum(found, gold)[2:])
    return shared / (area(*found) if is_crowd else area(*found) + area(*gold) - shared)


def average_precision(side, gold, label, least):
    """As COCO defines it: the best precision at each of 101 recalls."""
    found = [
        (score, at, corners)
        for at, each in enumerate(side)
        for corners, name, score in zip(each["boxes"], each["labels"], each["scores"], strict=True)
        if name == label
    ]
    objects, crowds = (
        [
            list(each["boxes"][(each["labels"] == label) & (each["iscrowd"] == is_crowd)])
            for each in gold
        ]
        for is_crowd in (False, True)
    )
    total = sum(map(len, objects))
    hits = []
    for _, at, corners in sorted(found, key=lambda each: -each[0]):
        overlaps = [overlap(corners, each, False) for each in objects[at]]
        if max(overlaps, default=0) >= least:
            objects[at].pop(np.argmax(overlaps))
            hits.append(1)
        elif not any(overlap(corners, crowd, True) >= least for crowd in crowds[at]):
            hits.append(0)
    right = np.cumsum(hits)
    precision, recall = right / np.arange(1, len(hits) + 1), right / total
    return np.mean([precision[recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)])


def test_map_equals_an_independent_computation_and_is_not_gated(capsys):
    gold, *sides = random_images(0)
    score = detected(*sides, gold).metrics["map"]
    levels = np.linspace(0.5, 0.95, 10)
    expected = [
        np.mean([average_precision(side, gold, label, iou) for label in range(3) for iou in levels])
        for side in sides
    ]
    assert [score.fp32, score.value] == pytest.approx(expected)
    assert 0 < score.value < score.fp32
    assert (score.limit, capsys.readouterr().out) == (None, "")


@pytest.mark.parametrize("labelled", [True, False])
def test_shards_merge_to_the_same_judgement(labelled):
    gold, *sides = random_images(1)
    pairs = pairs_of(*sides, gold if labelled else None)
    whole, merged, *shards = (hp.Detection().new_accumulator() for _ in range(4))
    for at, pair in enumerate(pairs):
        whole.add(pair)
        shards[at % 2].add(pair, Origin(at, at))
    for shard in shards:
        merged.merge(pickle.loads(pickle.dumps(shard)))
    assert merged.judge(0.01).metrics == whole.judge(0.01).metrics
