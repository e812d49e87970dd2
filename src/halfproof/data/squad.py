"""Reads questions about passages: SQuAD's JSON, 1.1 or 2.0, or Hugging Face's rows of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field, field_validator

from halfproof.data.json_records import holds_json, records_in, with_dicts
from halfproof.data.json_shapes import Shape
from halfproof.data.source import Source
from halfproof.errors import UsageError


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    passage: str
    answers: list[str] | None  # empty if the passage has no answer, and None if they are not given
    path: Path
    within: str  # its line, or the keys that lead to it
    slice: str

    @property
    def place(self) -> str:
        return f"{self.path}, {self.within}"


class _Part(Shape):
    model_config = ConfigDict(extra="allow")  # any key may name a slice

    def slice_in(self, source: Source) -> str:
        """Its value for the key that --slice-column names, or "" if it has none."""
        key = source.options.slice_column
        value = None if key is None else dict(self).get(str(key).casefold())
        if isinstance(value, list | dict):
            raise UsageError(f"{source.path}: --slice-column names {key!r}, a list or an object.")
        return "" if value is None else str(value).strip()


class _Question(_Part):
    question: str = Field(min_length=1)
    answers: list[str] | None = Field(None, validation_alias=AliasChoices("answers", "answer"))
    is_impossible: bool | None = None

    @field_validator("answers", mode="before")
    @classmethod
    def _texts(cls, answers: Any) -> Any:
        """SQuAD has a list of objects, and Hugging Face an object of lists."""
        if isinstance(answers, dict):
            answers = answers.get("text", [answers])
        if answers is None:
            return None
        listed = answers if isinstance(answers, list) else [answers]
        return [each.get("text") if isinstance(each, dict) else each for each in listed]

    def about(self, passage: str, source: Source, within: str, outer_slice: str = "") -> Question:
        path = source.path
        answers = self.answers and [answer for answer in self.answers if answer]
        if self.is_impossible:
            if answers:
                raise UsageError(f"{path}, {within}: is_impossible is true, but it has an answer.")
            answers = []
        elif self.is_impossible is False and not answers:
            answers = None  # it has an answer, which the file withholds
        name = self.slice_in(source) or outer_slice
        return Question(self.question, passage, answers, path, within, name)


class _Row(_Question):
    context: str = Field(min_length=1)


class _Rows(Shape):
    data: list[_Row]


class _Paragraph(_Part):
    context: str = Field(min_length=1)
    qas: list[_Question]


class _Article(_Part):
    paragraphs: list[_Paragraph]


class _Articles(Shape):
    data: list[_Article]


def read_questions(source: Source, may_mix: bool = False) -> list[Question]:
    """The file's questions. Unless it `may_mix`, either all or none of them have answers."""
    if not holds_json(source):
        raise source.error(
            1, "questions must be SQuAD's JSON, or JSON Lines with question, context and answers."
        )
    questions: list[Question] = []
    for line, record in records_in(source):
        questions += _questions_in(with_dicts(tuple(record)), source, line)
    if not questions:
        raise UsageError(f"{source.path} holds no questions.")
    # A test set that withholds its answers has an empty list for every question.
    if not any(question.answers for question in questions):
        return [replace(question, answers=None) for question in questions]
    for question in questions:
        if question.answers is None and not may_mix:
            raise UsageError(
                f"{question.place}: this question's answers are missing, and others have them. If "
                "it has none, set is_impossible. To judge by FP32's own answers, give --no-labels."
            )
    return questions


def _questions_in(record: dict[str, Any], source: Source, line: int) -> Iterator[Question]:
    """The questions in one outermost object: a row, an article, or a whole file of either."""
    path = source.path
    match record:
        case {"data": [{"context": _}, *_]}:
            for at, row in enumerate(_Rows.read(record, str(path)).data):
                yield row.about(row.context, source, f"data[{at}]")
        case {"data": _}:
            for at, article in enumerate(_Articles.read(record, str(path)).data):
                yield from _questions_of(article, source, f"data[{at}].")
        case {"paragraphs": _}:
            article = _Article.read(record, f"{path}, line {line}")
            yield from _questions_of(article, source, f"line {line}, ")
        case _:
            row = _Row.read(record, f"{path}, line {line}")
            yield row.about(row.context, source, f"line {line}")


def _questions_of(article: _Article, source: Source, prefix: str) -> Iterator[Question]:
    for number, paragraph in enumerate(article.paragraphs):
        name = paragraph.slice_in(source) or article.slice_in(source)
        for at, question in enumerate(paragraph.qas):
            within = f"{prefix}paragraphs[{number}].qas[{at}]"
            yield question.about(paragraph.context, source, within, name)
