"""Extractive question answering, in which the answer is a span of a passage."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfproof.data.source import open_sources
from halfproof.errors import UsageError
from halfproof.hub.batches import (
    LazyBatches,
    group_by_length,
    model_inputs,
    order_of,
    padded,
    timed_first,
)
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.kind import CaseRequest, ModelKind
from halfproof.hub.notes import all_labelled, slices_of
from halfproof.hub.outputs import named_outputs
from halfproof.hub.tokenizing import MAX_EXAMPLE_TOKENS, longest_input, pad_id_of, window_size
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.question_answering import QuestionAnswering

if TYPE_CHECKING:
    from halfproof.data.squad import Question

# These three are BERT's settings for SQuAD, and MLPerf's.
WINDOW_TOKENS = 384
OVERLAP_TOKENS = 128
MAX_ANSWER_TOKENS = 30
_LEAST_PASSAGE_TOKENS = 8  # in a window
_NOT_PASSAGE = (-1, -1)  # the offsets of the question's tokens, special tokens and padding


class SpanAnswering(QuestionAnswering):
    """Decodes outside the model's call, so that an exported model can be judged too.

    A batch's targets hold each question's `passages` and `answers`, and the `offsets` of its tokens
    in the passage, as `[questions, windows, tokens, 2]`.

    may_abstain: whether the answer is "" when the first token outscores every span.
    """

    def __init__(self, may_abstain: bool) -> None:
        super().__init__()
        self.may_abstain = may_abstain

    def has_targets(self, batch: Batch) -> bool:
        return batch.targets["answers"] is not None

    def labelled(self, batch: Batch, fp32: Predictions) -> Batch:
        if self.has_targets(batch):
            return batch
        answers = super().labelled(replace(batch, targets=None), fp32).targets
        return replace(batch, targets={**batch.targets, "answers": answers})

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        offsets = batch.targets["offsets"]
        starts, ends = (
            logits.float().reshape(offsets.shape[:3])
            for logits in named_outputs(outputs, "start_logits", "end_logits")
        )
        answers = list(map(self._answer, batch.targets["passages"], offsets, starts, ends))
        # The batch's inputs have a row for each window, so the answers take their place.
        questions = replace(batch, inputs=(answers,), targets=batch.targets["answers"])
        return super().read((answers, starts, ends), questions)

    def _answer(self, passage: str, offsets: Tensor, starts: Tensor, ends: Tensor) -> str:
        """The span whose start and end logits have the greatest sum, in any window."""
        outside = offsets[..., 0] < 0
        later_ends = F.pad(
            ends.masked_fill(outside, -torch.inf), (0, MAX_ANSWER_TOKENS - 1), value=-torch.inf
        ).unfold(1, MAX_ANSWER_TOKENS, 1)
        # [windows, first token, further tokens]
        spans = starts.masked_fill(outside, -torch.inf)[..., None] + later_ends
        # A window without the answer rightly abstains, so the least sure of them speaks for all.
        abstaining = (starts[:, 0] + ends[:, 0]).min()
        best = spans.max()
        if not best.isfinite() or (self.may_abstain and abstaining > best):
            return ""
        window, first, further = torch.unravel_index(spans.argmax(), spans.shape)
        return passage[offsets[window, first, 0] : offsets[window, first + further, 1]]


class _Windows:
    """Tokenizes a question with each stretch of its passage."""

    def __init__(self, checkpoint: Checkpoint, max_length: int | None) -> None:
        self._tokenizer = tokenizer = checkpoint.tokenizer()
        if not tokenizer.is_fast:
            raise UsageError(
                f"{checkpoint.name}'s tokenizer gives no offsets, so answers cannot be found in "
                "their passages. Write an hp.Case."
            )
        if max_length is None:
            max_length = min(WINDOW_TOKENS, longest_input(tokenizer, checkpoint.config))
        self.size = window_size(tokenizer, checkpoint.config, max_length)
        self._pad_id = pad_id_of(tokenizer, checkpoint.config)

    def of(self, question: "Question") -> list[dict[str, Any]]:
        """Each window's `input_ids` and `offsets`, and its `token_type_ids` if it has those."""
        encoded = self._tokenizer(
            question.text,
            question.passage,
            truncation=False,
            verbose=False,
            return_offsets_mapping=True,
        )
        inside = [at for at, text in enumerate(encoded.sequence_ids()) if text == 1]
        tokens = len(encoded["input_ids"])
        room = self.size - (tokens - len(inside))
        if not 0 < len(inside) <= MAX_EXAMPLE_TOKENS:
            raise UsageError(
                f"{question.place}: the passage has {len(inside):,} tokens, and must have from 1 "
                f"to {MAX_EXAMPLE_TOKENS:,}."
            )
        if room < min(len(inside), _LEAST_PASSAGE_TOKENS):
            raise UsageError(
                f"{question.place}: the question leaves no room for its passage in a window of "
                f"{self.size:,} tokens. Shorten it, or raise --max-length."
            )
        before, after = range(inside[0]), range(inside[-1] + 1, tokens)
        columns = {key: encoded[key] for key in ("input_ids", "token_type_ids") if key in encoded}
        columns["offsets"] = [_NOT_PASSAGE] * tokens
        for at in inside:
            columns["offsets"][at] = encoded["offset_mapping"][at]
        overlap = min(OVERLAP_TOKENS, room // 2)
        windows = []
        for start in range(0, max(len(inside) - overlap, 1), room - overlap):
            kept = [*before, *inside[start : start + room], *after]
            windows.append({key: [column[at] for at in kept] for key, column in columns.items()})
        return windows

    def batch(self, questions: "list[Question]") -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The questions must have equally many windows."""
        windows = [window for question in questions for window in self.of(question)]
        inputs = model_inputs([each["input_ids"] for each in windows], self._pad_id, "right")
        if "token_type_ids" in windows[0]:
            types = (each["token_type_ids"] for each in windows)
            inputs["token_type_ids"] = padded(types, 0, "right")
        offsets = padded((each["offsets"] for each in windows), _NOT_PASSAGE[0], "right")
        answers = [question.answers for question in questions]
        return inputs, {
            "offsets": offsets.unflatten(0, (len(questions), -1)),
            "passages": [question.passage for question in questions],
            "answers": None if answers[0] is None else answers,
        }


def _questions(request: CaseRequest, notes: list[str]) -> "list[Question]":
    """The questions, with those about one passage together.

    They tend to break together, and the interval allows for that among neighbours.
    """
    from halfproof.data.squad import read_questions

    sources = open_sources(request.paths, request.read_options)
    files = [(source, read_questions(source, request.no_labels)) for source in sources]
    found = ((source, questions[0].answers is not None) for source, questions in files)
    if not request.no_labels and not all_labelled(found):
        notes.append("the questions have no answers, so FP32's own stand in for them.")
    by_passage = defaultdict(list)
    for _, questions in files:
        for question in questions:
            by_passage[question.passage].append(question)
    return [question for questions in by_passage.values() for question in questions]


def _case(checkpoint: Checkpoint, request: CaseRequest) -> Case:
    notes: list[str] = []
    questions = _questions(request, notes)
    windows = _Windows(checkpoint, request.max_length)
    unanswerable = sum(question.answers == [] for question in questions)
    if request.no_labels:
        questions = [replace(question, answers=None) for question in questions]
    lengths = [sum(len(each["input_ids"]) for each in windows.of(one)) for one in questions]
    # A question of several windows is a batch by itself, so that its rows can be rejoined.
    alone = {at for at, length in enumerate(lengths) if length > windows.size}
    order, timed_batches = timed_first(group_by_length(lengths, request.batch_size, alone), lengths)
    if unanswerable:
        notes.append(
            f"{unanswerable:,} of {len(questions):,} questions have no answer, so the model may "
            "give none. If it was not trained to, leave those out."
        )
    return Case(
        request.name,
        model=checkpoint.model("QuestionAnswering"),
        data=LazyBatches([[questions[at] for at in group] for group in order], windows.batch),
        task=SpanAnswering(may_abstain=bool(unanswerable)),
        timed_batches=timed_batches,
        order=order_of(order),
        slices=slices_of(questions),
        example_text=partial(_describe, questions),
        notes=notes,
    )


def _describe(questions: "list[Question]", position: int) -> str:
    question = questions[position]
    return f"{question.path.name}, {question.within}: {question.text}"


ANSWERING = ModelKind(
    task="question-answering",
    models="extractive question answerers",
    recognises=lambda checkpoint: checkpoint.has_head("QuestionAnswering"),
    build=_case,
    options=("max_length", "no_labels"),
)
