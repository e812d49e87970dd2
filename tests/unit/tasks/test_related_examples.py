"""Every task allows for neighbouring and repeated examples."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import halfproof as hp
from halfproof.identity.inputs import input_keys
from halfproof.stats.related import Origin
from halfproof.tasks.batch import Batch
from halfproof.tasks.generation.divergence import GeneratedText, TokenSums, compare_texts

pytestmark = pytest.mark.slow

COUNT = 1600
IDS = torch.arange(COUNT)
LABELS = IDS % 4
RIGHT, WRONG = (3 * F.one_hot(labels).float() for labels in (LABELS, (LABELS + 1) % 4))
NUMBERS = 3 * torch.randn(COUNT, generator=torch.Generator().manual_seed(0))
ERRORS = 1 - 2 * (IDS % 2)
TEXTS = np.array([f"secret{label}" for label in LABELS.tolist()])


class Lookup(nn.Linear):
    """Its inputs are ids, and its answers are given for each precision."""

    def __init__(self, fp32, low):
        super().__init__(1, 1)
        self.answers = fp32, low

    def forward(self, ids):
        is_low = super().forward(torch.ones(1, 1)).dtype != torch.float32
        return self.answers[is_low][ids.numpy()]


class Exact(hp.Task):
    metrics = (
        hp.Metric(
            "exact",
            statistics=lambda text, gold: (text == gold, 1),
            score=lambda right, count: right / count,
            failed=lambda right, count: (0, 1),
        ),
    )


TAGS = hp.Tagging(["B-A", "B-B", "B-C", "B-D"])
# The task, the right answers, the wrong ones, and the targets.
JOBS = {
    "classification": (hp.Classification(), RIGHT, WRONG, LABELS),
    "agreement": (hp.Classification(), RIGHT, WRONG, None),
    "tagging": (TAGS, RIGHT[:, None], WRONG[:, None], LABELS[:, None]),
    "regression": (hp.Regression(), NUMBERS + ERRORS, NUMBERS + 1.5 * ERRORS, NUMBERS),
    "ranking": (hp.Ranking(k=1), RIGHT, WRONG, LABELS),
    "perplexity": (hp.LanguageModel(), RIGHT[:, None], RIGHT[:, None] / 3, LABELS[:, None]),
    "transcription": (hp.Transcription(), TEXTS, np.roll(TEXTS, 1), TEXTS),
    "own metric": (Exact(), TEXTS, np.roll(TEXTS, 1), TEXTS),
}


def judged(job, broken=(), ids=IDS, size=COUNT, max_drop=0.01, **keywords):
    task, right, wrong, targets = JOBS[job]
    low = right.copy() if isinstance(right, np.ndarray) else right.clone()
    low[list(broken)] = wrong[list(broken)]
    data = [(each, None if targets is None else targets[each.numpy()]) for each in ids.split(size)]
    case = hp.Case(job, Lookup(right, low), data, task, **keywords)
    return hp.check_accuracy(case, "bf16", max_drop=max_drop)


def bounds(result):
    score = list(result.deciding_metrics.values())[-1]
    return score.lower, score.upper


@pytest.mark.parametrize("job", JOBS)
def test_a_run_of_changes_is_less_evidence_than_scattered_ones(job):
    scattered, run = bounds(judged(job, range(0, COUNT, 53))), bounds(judged(job, range(31)))
    assert run[1] - run[0] > 1.5 * (scattered[1] - scattered[0])


@pytest.mark.parametrize("job", JOBS)
def test_blocks_follow_the_users_order_in_any_batches(job):
    order = torch.randperm(COUNT, generator=torch.Generator().manual_seed(0))
    shuffled, plain = judged(job, range(9), order, 333, order=order), judged(job, range(9))
    assert bounds(shuffled) == pytest.approx(bounds(plain))
    assert {each.index for each in shuffled.changed_examples} <= set(range(9))


@pytest.mark.parametrize("job", JOBS)
def test_repeats_prove_only_what_their_inputs_would(job):
    once, repeated = (judged(job, [3], IDS[:100].repeat(times), 700) for times in (1, 16))
    assert bounds(repeated) == pytest.approx(bounds(once))
    assert (repeated.verdict, repeated.examples) == ("inconclusive", 1600)


def test_the_message_asks_for_distinct_inputs():
    reason = judged("classification", ids=IDS[:100].repeat(30)).reason
    assert "takes about 330 distinct inputs; there are 100 among the 3,000" in reason


def test_generation_is_widened_too():
    def upper(divergences, firsts):
        accumulator = hp.Generation().new_accumulator()
        for at, (kl, first) in enumerate(zip(divergences, firsts, strict=True)):
            sides = (GeneratedText([], TokenSums(1, each, 1, 0)) for each in (0, kl))
            accumulator.add(compare_texts(*sides, 0.005, str), Origin(at, first))
        return accumulator.judge(0.01).metrics["kl"].lower * -1

    scattered = np.tile([0.02] + [0] * 9, 20)
    assert upper(scattered, range(200)) < 0.005 < upper(np.sort(scattered), range(200))
    assert upper(np.zeros(200), range(200)) < 0.005 < upper(np.zeros(200), np.arange(200) % 5)


@pytest.mark.parametrize("job", ["classification", "regression"])
def test_one_common_input_neither_blocks_a_pass_nor_hides_a_break(job):
    ids = torch.cat([IDS, torch.zeros(400, dtype=torch.long)])
    assert judged(job, ids=ids).verdict == "pass"
    assert judged(job, [0], ids).verdict == "inconclusive"


def test_an_input_with_several_labels_is_one_input_and_all_its_labels_are_scored():
    data = [(IDS[:100], LABELS[:100])] * 9 + [(IDS[:100], (LABELS[:100] + 1) % 4)]
    case = hp.Case("annotators", Lookup(RIGHT, RIGHT), data, hp.Classification())
    result = hp.check_accuracy(case, "bf16")
    assert result.metrics["accuracy"].fp32 == pytest.approx(0.9)
    assert "there are 100 among the 1,000 examples" in result.reason


def test_a_class_that_breaks_in_one_run_is_not_let_off_as_thin_evidence():
    def result(broken):
        return judged("classification", broken, ids=IDS[(LABELS > 0) | (IDS < 600)], max_drop=0.11)

    assert result(range(0, 600, 16)).cause == "accuracy"
    run = result(range(0, 152, 4))
    assert run.cause == "too-few-examples"
    assert "neighbours or repeats" in run.reason


def test_an_order_must_list_each_position_once():
    with pytest.raises(hp.UsageError, match="each position once"):
        judged("classification", order=[0, 2, 2])


def with_mask(rows, side):
    ids = pad_sequence(rows, batch_first=True, padding_value=9, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 9).long(), "use_cache": True}


FORMS = {
    "zeros": lambda rows: pad_sequence(rows, batch_first=True),
    "mask": lambda rows: with_mask(rows, "right"),
    "mask on the left": lambda rows: with_mask(rows, "left"),
    "lengths": lambda rows: (pad_sequence(rows, True, 9), torch.tensor(list(map(len, rows)))),
    "packed": lambda rows: pack_sequence(rows, enforce_sorted=False),
    "texts": lambda rows: ([str(row) for row in rows],),
    "arrays": lambda rows: {"clips": [row.numpy() for row in rows]},
    "numpy": lambda rows: pad_sequence(rows, batch_first=True).numpy(),
}


@pytest.mark.parametrize("form", FORMS)
def test_copies_share_a_key_however_they_are_batched(form):
    a, b, c = (torch.tensor(ids) for ids in ([4, 5], [4, 5, 6], [5, 4, 7, 7, 8]))
    batches = [[a], [b, a], [a, c, b]]
    keys = [
        key
        for rows in batches
        for key in input_keys(Batch(FORMS[form](rows), torch.zeros(len(rows))))
    ]
    assert [keys.index(key) for key in keys] == [0, 1, 0, 0, 4, 1]


def test_examples_in_a_time_first_batch_are_not_taken_for_copies():
    batch = Batch((torch.randn(7, 4), torch.full([4], 7)), torch.zeros(4))
    assert len(set(input_keys(batch))) == 4


@pytest.mark.parametrize(
    "more",
    [
        {"lengths": torch.full([4], 0.5)},  # as shares of the longest
        {"lengths": [[1], [2, 3], [4], [5]]},
        {"dates": np.zeros(4, "datetime64[D]")},
        {"graph": torch.eye(4).to_sparse()},
        {"options": {"temperature": 1.0}},
    ],
)
def test_other_inputs_neither_raise_nor_make_copies(more):
    clips = torch.cat([torch.zeros(3, 1), torch.randn(3, 9)], 1)[[0, 1, 2, 2]]
    keys = input_keys(Batch({"clips": clips, **more}, torch.zeros(4)))
    known = [key for key in keys[:3] if key is not None]
    assert len(set(known)) == len(known)


def test_a_few_categories_are_never_copies():
    def keys(inputs):
        return set(input_keys(Batch(inputs, None)))

    assert keys(torch.eye(10).repeat(3, 1)) == keys(torch.rand(99, 4) < 0.5) == {None}
    assert len(keys(torch.eye(100).repeat(3, 1))) == 100


@pytest.mark.parametrize("job", ["transcription", "own metric"])
def test_only_a_row_that_does_not_pass_has_the_examples_text(job):
    def row(max_drop):
        return judged(job, [700], max_drop=max_drop, example_text=lambda at: "secret")

    passed, unsettled = row(0.01), row(0.001)
    assert (passed.verdict, [each.index for each in passed.changed_examples]) == ("pass", [700])
    assert "secret" not in json.dumps(passed.to_dict())
    assert json.dumps(unsettled.to_dict()["changed_examples"]).count("secret") >= 3
