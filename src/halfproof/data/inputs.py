"""Texts with no labels, each a model's input, and whether a file holds more than that."""

import re
from dataclasses import replace

from halfproof.data.columns import LABEL, TAG, TEXT, TOKEN, Role, plain
from halfproof.data.examples import Sentence, Text
from halfproof.data.jsonl import read_json_tokens, records_in
from halfproof.data.kinds import has_chunk_tags
from halfproof.data.read import read_sentences, read_texts
from halfproof.data.rows import DELIMITERS, Row, evenness, likely_delimiters, sample
from halfproof.data.slashes import holds_slashes
from halfproof.data.source import Column, Source
from halfproof.data.spans import span_key, words_in
from halfproof.data.tables import read_table, table_header
from halfproof.errors import UsageError

_EVEN = 0.8  # prose has commas and spaces too, but not as many on each line
_ID = re.compile(r"|(.*_)?id|idx|index|unnamed_0")


def read_inputs(source: Source) -> list[Text]:
    """A plain text file has one on each line."""
    if source.format is None and _is_tagged(source):
        return [Text(each.text, "", each.path, each.line) for each in read_sentences(source)]
    if _is_plain(source):
        lines = enumerate(map(str.strip, source.text.split("\n")), 1)
        return [Text(text, "", source.path, line) for line, text in lines if text]
    if source.format is None:
        return read_table(source, labelled=False)
    return read_texts(source)


def read_inputs_as(source: Source, role: Role, chosen: Column) -> list[Text]:
    """A file of queries, or of documents, whose column may be named so."""
    if chosen is None and source.options.text_column is None:
        header = _keys(source) if source.format == "jsonl" else _first_cells(source)
        chosen = next((name for name in header if plain(name) in role.preferred), None)
    options = replace(source.options, text_column=chosen or source.options.text_column)
    return read_inputs(replace(source, options=options))


def read_words(source: Source) -> list[Sentence]:
    """The file's own tokens if it has those, and else its texts' words. Every tag is ""."""
    if holds_tags(source):
        found = [(each.tokens, each.line) for each in read_sentences(source)]
    elif source.format == "jsonl" and TOKEN.matches(_keys(source), source.options.token_column):
        found = read_json_tokens(source)
    else:
        found = [(words_in(each.text), each.line) for each in read_inputs(source)]
    if not found:
        raise UsageError(f"{source.path} holds no examples.")
    return [
        Sentence(words, [""] * len(words), source.path, [line] * len(words))
        for words, line in found
    ]


def holds_labels(source: Source) -> bool:
    """Where there is doubt it does, and the reader of labels says which option settles that."""
    if source.options.label_column is not None:
        return True
    if source.format == "jsonl":
        return bool(LABEL.matches(_keys(source), None))
    if _is_plain(source):
        return False
    if not (header := table_header(source)):
        return bool(likely_delimiters(source) or source.options.separator)
    others = [name for name in header if not _ID.fullmatch(plain(name))]
    return bool(LABEL.matches(header, None)) or (len(header) == len(others) == 2)


def holds_tags(source: Source) -> bool:
    options = source.options
    if source.format == "jsonl" and options.tag_column is None:
        spans = span_key(source, list(records_in(source)), TAG)
        return bool(spans or TAG.matches(_keys(source), None))
    if options.tag_column is not None or options.token_column is not None:
        return True
    if source.format in ("conll", "conllu", "lines", "text"):
        return source.format != "text"
    if _is_tagged(source):
        return True
    if _is_plain(source):
        return evenness(sample(source, " ")) >= _EVEN
    header = table_header(source)
    is_of_texts = TEXT.matches(header, options.text_column) or options.text_column is not None
    return not is_of_texts or any(role.matches(header, None) for role in (TAG, TOKEN))


def _is_tagged(source: Source) -> bool:
    return has_chunk_tags(source) or holds_slashes(source)


def _is_plain(source: Source) -> bool:
    options = source.options
    if source.format is not None:
        return source.format == "text"
    if options.text_column is not None or options.delimiter or table_header(source):
        return False
    is_table = any(_are_columns(sample(source, mark)) for mark in DELIMITERS)
    return not is_table and likely_delimiters(source) != ["\t"]


def _are_columns(rows: list[Row]) -> bool:
    """Each line of prose may have a comma, but not a label or an id beside it."""
    edges = ({cells[at] for _, cells in rows if len(cells) > 1} for at in (0, -1))
    return evenness(rows) >= _EVEN and any(
        len(edge) > 1 and (2 * len(edge) <= len(rows) or not any(" " in cell for cell in edge))
        for edge in edges
    )


def _first_cells(source: Source) -> list[str]:
    marks = source.options.separator or DELIMITERS
    return [cell for mark in marks for _, cells in sample(source, mark)[:1] for cell in cells]


def _keys(source: Source) -> list[str]:
    return list({key: None for _, record in records_in(source) for key, _ in record})
