"""Tokens and their tags in JSON, which has an object for each sentence."""

import json
from dataclasses import replace
from typing import Any

from halfproof.data.columns import SLICE, TAG, TOKEN, ColumnRole
from halfproof.data.examples import Sentence
from halfproof.data.json_records import Record, Records, has_surrogate, records_in
from halfproof.data.source import Column, Source
from halfproof.data.tagging.spans import read_spans, span_key


def read_json_sentences(source: Source, role: ColumnRole = TAG) -> list[Sentence]:
    records = records_in(source)
    key = span_key(source, records, role)
    if key is not None:
        return _read_spans(source, records, key, role)
    options = source.options
    sentences = []
    for line, record in records:
        tags = _strings(source, line, record, role, options.tag_column)
        tokens = [""] * len(tags)
        if role is TAG or TOKEN.matches([key for key, _ in record], options.token_column):
            tokens = _strings(source, line, record, TOKEN, options.token_column)
        if len(tokens) != len(tags):
            raise source.error(line, f"there are {len(tokens)} tokens, but {len(tags)} tags.")
        if tags:
            name = _slice(source, line, record)
            sentences.append(Sentence(tokens, tags, source.path, [line] * len(tags), slice=name))
    return sentences


def read_json_tokens(source: Source) -> list[Sentence]:
    """Each record's tokens, where there are no tags."""
    sentences = []
    for line, record in records_in(source):
        tokens = _strings(source, line, record, TOKEN, source.options.token_column)
        if tokens:
            name = _slice(source, line, record)
            sentences.append(Sentence(tokens, [], source.path, [line] * len(tokens), slice=name))
    return sentences


def _read_spans(source: Source, records: Records, key: str, role: ColumnRole) -> list[Sentence]:
    sentences = []
    for line, record in records:
        for sentence in read_spans(source, [(line, record)], key, role):
            # This raises if the text cannot be encoded.
            _string(source, line, "".join(sentence.tokens + sentence.tags), TOKEN)
            sentences.append(replace(sentence, slice=_slice(source, line, record)))
    return sentences


def _slice(source: Source, line: int, record: Record) -> str:
    chosen = source.options.slice_column
    value = None if chosen is None else _value(source, line, record, SLICE, chosen)
    return "" if value is None else _string(source, line, value, SLICE)


def _value(source: Source, line: int, record: Record, role: ColumnRole, chosen: Column) -> Any:
    if not record:
        raise source.error(line, "the object is empty.")
    keys = [key for key, _ in record]
    return record[role.require(source, line, keys, len(keys), chosen)][1]


def _strings(
    source: Source, line: int, record: Record, role: ColumnRole, chosen: Column
) -> list[str]:
    values = _value(source, line, record, role, chosen)
    if not isinstance(values, list):
        raise source.error(line, f"the {role.noun}s must be a list. Give its key as {role.option}.")
    return [_string(source, line, value, role) for value in values]


def _string(source: Source, line: int, value: Any, role: ColumnRole) -> str:
    if not isinstance(value, str | int | float):
        found = "null" if value is None else "a list or an object"
        raise source.error(line, f"the {role.noun} is {found}. Check {role.option}.")
    text = value.strip() if isinstance(value, str) else json.dumps(value)
    if has_surrogate(text):
        raise source.error(line, f"the {role.noun} holds half of a UTF-16 surrogate pair.")
    return text
