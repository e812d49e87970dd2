"""The flag for outputs that changed, on real checks of every kind of task."""

import copy
import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from documents import MACHINE
from torch import nn

import halfproof as hp
from halfproof.baselines.baseline import baseline_of
from halfproof.baselines.compare import compared
from halfproof.baselines.slowdowns import Bands
from halfproof.record.document import new_document
from halfproof.record.sketch import Sketch, unpacked
from halfproof.report.headline import status

EXAMPLES, WIDTH, HIDDEN = 96, 12, 64
TAGS = ["O", "B-A", "I-A", "B-B", "I-B", "B-C"]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


X = torch.randn(EXAMPLES, WIDTH, generator=seeded(0))
LENGTHS = torch.randint(3, 9, (EXAMPLES,), generator=seeded(1))
IDS = torch.randint(1, len(TAGS), (EXAMPLES, 8), generator=seeded(2))
IDS *= torch.arange(8) < LENGTHS[:, None]


class Net(nn.Module):
    """It takes features, or ids that are padded with 0. `head` makes its answer of the scores."""

    def __init__(self, head=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(len(TAGS), WIDTH)
        self.first, self.last = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, len(TAGS))
        self.head = head

    def forward(self, x):
        if not x.is_floating_point():
            x = self.embedding(x).cumsum(1)
        scores = self.last(self.first(x).relu())
        return self.head(scores) if self.head else scores


@torch.no_grad()
def reordered(model):
    """The same function, whose sums are taken in another order."""
    other = copy.deepcopy(model)
    order = torch.randperm(HIDDEN, generator=seeded(3))
    other.first.weight.copy_(model.first.weight[order])
    other.first.bias.copy_(model.first.bias[order])
    other.last.weight.copy_(model.last.weight[:, order])
    return other


@torch.no_grad()
def negated(model):
    other = copy.deepcopy(model)
    other.last.weight.neg_()
    other.last.bias.neg_()
    return other


def as_words(scores):
    return [" ".join(f"secret{word}" for word in row) for row in scores.argsort(1).tolist()]


class Labels(hp.Task):
    metrics = (
        hp.Metric(
            "exact",
            statistics=lambda x, gold: (x == gold, 1),
            score=lambda n, of: n / of,
            failed=lambda n, of: (0, of),
        ),
    )

    def predictions(self, outputs, batch):
        return outputs.argmax(1)


def features(targets=None):
    return lambda rows: (X[rows], None if targets is None else targets[rows])


def sequences(rows):
    ids = IDS[rows, : LENGTHS[rows].max()]
    return ids, ids.masked_fill(ids == 0, -100)


def as_boxes(scores):
    """One box for each example, of which only the label depends on the sign of the scores."""
    box = {"boxes": torch.tensor([[0.0, 0, 500, 500]]), "scores": torch.tensor([0.9])}
    return [box | {"labels": row.argmax()[None]} for row in scores]


def masked(scores):
    return F.pad(scores, (0, 1), value=-1e9)


# Each is a task, the head that its model needs, and a function from positions to a batch.
KINDS = {
    "classification": (hp.Classification(), None, features(IDS[:, 0])),
    "masked scores": (hp.Classification(), masked, features(IDS[:, 0])),
    "labels": (hp.Classification(), lambda scores: scores.argmax(1), features(IDS[:, 0])),
    "tagging": (hp.Tagging(TAGS), None, sequences),
    "language model": (hp.LanguageModel(), None, sequences),
    "regression": (hp.Regression(), lambda scores: scores[:, 0] + 100, features(X[:, 0] + 100)),
    "ranking": (hp.Ranking(3), None, features()),
    "retrieval": (hp.Retrieval([X[:20] + 1], 3), None, features()),
    "transcription": (hp.Transcription(), as_words, features()),
    "question answering": (hp.QuestionAnswering(), as_words, features()),
    "detection": (hp.Detection(), as_boxes, features()),
    "own metric": (Labels(), None, features()),
    "outputs": (hp.Outputs(), None, features()),
    "padded outputs": (hp.Outputs(), None, lambda rows: (sequences(rows)[0], None)),
    "a small output": (hp.Outputs(), lambda y: (y.abs() * 1e6, y, y.mean()), features()),
}


def case_of(kind="outputs", change=None, size=32, order=None):
    task, head, batch = KINDS[kind]
    order = torch.arange(EXAMPLES) if order is None else order
    model = change(Net(head)) if change else Net(head)
    return hp.Case(kind, model, [batch(rows) for rows in order.split(size)], task)


def against(old, new):
    """The run of the row `new`, compared with a baseline of `old`."""
    passing = {"verdict": "pass", "cause": None, "metrics": {}}  # too few examples to judge
    old, new = (
        new_document(MACHINE, [replace(row, **passing)], complete=True) for row in (old, new)
    )
    return compared(new, baseline_of([old], "old"), Bands())


def messages(old, new):
    return [flag.message for flag in against(old, new).comparison.flags if flag.kind == "outputs"]


def checked(case, precision="fp32"):
    return hp.check_accuracy(case, precision)


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_change_is_flagged_and_a_harmless_one_is_not(kind):
    shuffle = torch.randperm(EXAMPLES, generator=seeded(4))
    old = checked(case_of(kind))
    harmless = against(old, checked(case_of(kind, reordered, size=5, order=shuffle)))
    assert (harmless.comparison.flags, harmless.unjudged) == ((), ())
    assert harmless.comparison.figures[0].compared >= 20
    (message,) = messages(old, checked(case_of(kind, negated, size=5, order=shuffle)))
    assert message.startswith(f"{kind}: FP32's outputs changed beyond rounding on")


@pytest.mark.slow
def test_generation_is_flagged_even_if_no_text_changes():
    from tiny_transformers import llama

    prompts = torch.randint(3, 30, (12, 4), generator=seeded(0))
    model = llama(use_cache=True).eval()

    def row(rows, sharpened=1):
        changed = copy.deepcopy(model)
        changed.lm_head.weight.data *= sharpened
        data = [({"input_ids": prompts[part]}, None) for part in rows.split(5)]
        return checked(hp.Case("chat", changed, data, hp.Generation(3)))

    old = row(torch.arange(12))
    assert not messages(old, row(torch.arange(12).flip(0)))
    assert "on 12 of 12 sampled examples" in messages(old, row(torch.arange(12), 2))[0]


def test_the_examples_that_moved_are_named_the_furthest_first():
    def case(*shifts):
        def shifted(scores):
            return scores + torch.tensor([0, *shifts, 0])[:, None]

        return hp.Case("few", Net(shifted), [(X[:5], None)], hp.Outputs())

    (message,) = messages(checked(case(0, 0, 0)), checked(case(0.1, 0, 10)))
    assert message.endswith("on 2 of 5 sampled examples. These moved the most: 3, 1.")


@pytest.mark.parametrize(("tipped", "is_flagged"), [(1, False), (2, True)])
def test_one_label_may_be_a_near_tie_but_two_are_not(tipped, is_flagged):
    def case(count):
        model = Net(lambda scores: scores.argmax(1) + (torch.arange(30) < count))
        return hp.Case("ids", model, [(X[:30], None)], hp.Outputs())

    found = against(checked(case(0)), checked(case(tipped))).comparison
    assert bool(found.flags) == is_flagged
    assert ("another answer for example 0" in str(found.notes)) != is_flagged


@pytest.mark.parametrize(("pixels", "is_flagged"), [(2, False), (2000, True)])
def test_a_few_pixels_of_each_mask_may_tip(pixels, is_flagged):
    def case(count):
        def masks(scores):
            return (scores[:, :1] > torch.linspace(-1, 1, 100_000)) ^ (
                torch.arange(100_000) < count
            )

        return hp.Case("masks", Net(masks), [(X[:8], None)], hp.Outputs())

    assert bool(messages(checked(case(0)), checked(case(pixels)))) == is_flagged


def test_copies_of_an_input_with_other_padding_may_come_in_any_order():
    batches = [(F.pad(IDS[:20], (0, padding)), None) for padding in (0, 3)]
    old, new = (hp.Case("twice", Net(), data, hp.Outputs()) for data in (batches, batches[::-1]))
    assert not messages(checked(old), checked(new))


def noisy(seed, size):
    """A candidate whose errors are new with each seed, as a quantiser's are, and heavy-tailed."""

    def build(model):
        def forward(x):
            scale = torch.empty(len(x), 1).cauchy_(generator=seeded(seed))
            return model(x) + size * scale * torch.randn(len(x), len(TAGS), generator=seeded(seed))

        return forward

    return hp.Candidate("noisy", "fp32", build)


def test_a_candidate_may_round_anew_but_not_change():
    case = case_of(size=EXAMPLES)
    rows = [checked(case, noisy(seed, 0.01)) for seed in range(6)]
    assert not [messages(old, new) for old in rows for new in rows if messages(old, new)]
    (message,) = messages(rows[0], checked(case, noisy(0, 0.2)))
    assert message.startswith("outputs at fp32 (noisy, cpu): its own outputs changed")


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_lower_precision_is_not_flagged_for_its_own_rounding(precision):
    old = checked(case_of(), precision)
    assert not messages(old, checked(case_of(change=reordered, size=7), precision))


def test_another_thread_count_is_not_flagged():
    model = nn.Linear(100_000, 2)
    case = hp.Case("wide", model, [(x, None) for x in torch.randn(3, 1, 100_000)], hp.Outputs())
    threads = torch.get_num_threads()
    try:
        rows = [torch.set_num_threads(count) or checked(case) for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert against(*rows).comparison.flags == ()


def test_more_data_keeps_most_of_the_sample():
    old = checked(case_of(order=torch.arange(EXAMPLES - 4)))
    assert not messages(old, checked(case_of()))
    assert messages(old, checked(case_of(change=negated)))


def test_other_data_is_neither_flagged_nor_said_to_pass():
    old, new = (checked(case_of(order=half)) for half in torch.arange(EXAMPLES).chunk(2))
    run = against(old, new)
    assert run.comparison.flags == ()
    assert status(run)[1].endswith("The outputs of outputs were not compared: the data changed.")


def test_corrected_targets_are_not_a_change_of_the_model():
    case = case_of("language model", size=EXAMPLES)
    ((ids, targets),) = case.data
    corrected = targets.clone()
    corrected[::2, 1] = -100
    assert not messages(checked(case), checked(replace(case, data=[(ids, corrected)])))


def test_one_answer_for_the_whole_batch_is_compared_too():
    def case(sign):
        return hp.Case("mean", Net(lambda y: sign * y.mean()), [(X, None)], hp.Outputs())

    assert not messages(checked(case(1)), checked(case(1)))
    assert messages(checked(case(1)), checked(case(-1)))


@pytest.mark.parametrize("kind", ["transcription", "a small output", "language model"])
def test_a_sketch_is_small_and_has_no_text(kind):
    stored = json.dumps(checked(case_of(kind)).to_dict()["sketch"], indent=1)
    assert len(stored) < 5000
    assert "secret" not in stored


def test_a_guess_at_one_input_or_text_cannot_be_tested_against_a_sketch():
    """Whoever has the model and one of the inputs finds neither its tag nor its numbers."""
    sketch = checked(case_of("transcription")).sketch
    guess = checked(case_of("transcription", order=torch.tensor(sketch.indices[:1]))).sketch
    assert guess.tags not in sketch.tags.split()
    assert not set(unpacked(guess.outputs["hashed"].fp32)) & set(
        unpacked(sketch.outputs["hashed"].fp32)
    )


def test_equal_texts_do_not_show_in_a_sketch():
    model = Net(lambda scores: ["yes"] * len(scores))
    sketch = checked(hp.Case("same", model, [(X, None)], hp.Transcription())).sketch
    assert len(set(sketch.outputs["hashed"].projections())) == len(sketch.indices)


@pytest.mark.parametrize("numbers", ["AAAA", "not base64!", "", "AADAfw=="])
def test_a_damaged_sketch_is_refused(numbers):
    sketch = checked(case_of(order=torch.arange(1))).sketch
    output = replace(sketch.outputs["0"], errors=numbers)
    with pytest.raises(ValueError, match=r"FP32 numbers|base64|different numbers"):
        Sketch(**vars(sketch) | {"outputs": {"0": output}})
