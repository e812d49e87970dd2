"""Reads a file as the kind of example that a task needs."""

import re
from dataclasses import replace
from typing import TypeVar

from halfproof.data.chunks import as_chunk_tags, split_tag
from halfproof.data.columns import TAG, Role
from halfproof.data.conll import read_conll
from halfproof.data.examples import Sentence, Text
from halfproof.data.jsonl import read_json_sentences, read_json_texts
from halfproof.data.source import Source
from halfproof.data.tables import read_table
from halfproof.errors import UsageError

T = TypeVar("T")


def read_sentences(source: Source, role: Role = TAG) -> list[Sentence]:
    """Tokens and their tags. With the role PREDICTED the tokens may be missing."""
    _refuse(source, ("text",), "tags")
    read = read_json_sentences if source.format == "jsonl" else read_conll
    sentences = _at_least_one(source, read(source, role))
    _check_tags(source, sentences, role)
    if role is TAG and not any(token for sentence in sentences for token in sentence.tokens):
        raise source.error(sentences[0].line, "every token is empty. Check --token-column.")
    return sentences


def read_labelled_texts(source: Source) -> list[Text]:
    _refuse(source, ("text", "conll", "conllu"), "labelled texts")
    read = read_json_texts if source.format == "jsonl" else read_table
    texts = _at_least_one(source, read(source, labelled=True))
    for text in texts:
        if not text.text or not text.label:
            missing = "label" if text.text else "text"
            raise source.error(
                text.line, f"the {missing} is missing. Mend the row, or check --{missing}-column."
            )
    # pandas and spreadsheets turn a column of whole numbers into 1.0.
    return [replace(text, label=re.sub(r"^(-?\d+)[.,]0+$", r"\1", text.label)) for text in texts]


def read_texts(source: Source) -> list[Text]:
    """Documents with no labels. A plain text file is one document."""
    options = source.options
    if source.format == "jsonl":
        texts = read_json_texts(source, labelled=False)
    elif source.format in ("conll", "conllu"):
        texts = [Text(each.text, "", each.path, each.line) for each in read_conll(source)]
    elif source.format in ("csv", "tsv") or options.text_column or options.delimiter:
        texts = read_table(source, labelled=False)
    else:
        texts = [Text(source.text.rstrip(), "", source.path, 1)]
    return _at_least_one(source, [text for text in texts if text.text])


def _refuse(source: Source, formats: tuple[str, ...], wanted: str) -> None:
    if source.format in formats:
        raise source.error(1, f"the format {source.format} has no {wanted}. Check --format.")


def _at_least_one(source: Source, examples: list[T]) -> list[T]:
    if not examples:
        raise UsageError(f"{source.path} holds no examples.")
    return examples


def _check_tags(source: Source, sentences: list[Sentence], role: Role) -> None:
    first_lines: dict[str, int] = {}
    for sentence in sentences:
        for tag, line in zip(sentence.tags, sentence.lines, strict=True):
            first_lines.setdefault(tag, line)
    if "" in first_lines:
        raise source.error(first_lines[""], f"a tag is missing. Mend it, or check {role.option}.")
    if _are_token_classes(list(first_lines)):
        return
    for tag, line in first_lines.items():
        try:
            split_tag(tag)
        except UsageError as error:
            raise source.error(line, f"{error} Mend it, or check {role.option}.") from None


def _are_token_classes(tags: list[str]) -> bool:
    try:
        return as_chunk_tags(tags) != tags
    except UsageError:
        return False
