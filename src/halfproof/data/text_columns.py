"""Finds a table's column of texts, and reads it with its labels.

A second column of text is never dropped unless an option says which to read. Otherwise a model
could be judged on half of its input.
"""

import re
from collections.abc import Collection
from statistics import fmean
from typing import Any

from halfproof.data.columns import DOCUMENT, LABEL, QUERY, TEXT, ColumnRole, normalize_name
from halfproof.data.examples import Text, whole_label
from halfproof.data.json_records import has_surrogate, holds_json, scalars_in
from halfproof.data.non_text_formats import refuse_fasttext, refuse_trec
from halfproof.data.numbers import is_number
from halfproof.data.source import Column
from halfproof.data.table import Table
from halfproof.data.tagging.ids import tag_id
from halfproof.errors import UsageError

_SAMPLED_ROWS = 1000
_PHRASE_WORDS = 3  # a name or a date has fewer
_SENTENCE_WORDS = 6  # a category has fewer
_VARIED = 0.8  # a column is varied if more than this share of its cells are distinct
_CATEGORY_NAMES = set(LABEL.names) - {"target"}  # a target may be a translation or a summary
_INPUT_NAMES = {*TEXT.names, *QUERY.preferred, "q"}
_SECOND_NAMES = {*DOCUMENT.preferred, "negative", "response", "completion", "instruction", "input"}
_CHAT = re.compile(r"""(\{\s*["']\w+["']\s*:\s*)?\[\s*\{\s*["'](role|from|content)["']\s*:""")
# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces, so a few letters count as a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]{1,5}|[\u3040-\u9fff]{1,2}|\S+")


def texts_in(table: Table, role: ColumnRole, chosen: Column) -> list[Text]:
    """Reads the texts that are not empty. Each of MT-Bench's turns is a text."""
    source = table.source
    index = text_column(table, role, chosen)
    if holds_turns(table, index):
        cells = [turns for _, turns in turns_in(table, index)]
    else:
        cells = [[text] for text in _read_texts(table, index, role, may_be_empty=True)]
    if chosen is None and not table.header and not holds_json(source):
        _refuse_unknown_header(table, index, role)
    texts = []
    for cell, line, name in zip(cells, table.lines, table.slices(), strict=True):
        texts += [Text(text, "", source.path, line, slice=name) for text in cell if text]
    if not texts:
        raise UsageError(f"{source.path} holds no examples.")
    return texts


def labelled_texts_in(table: Table) -> list[Text]:
    """Reads texts and labels. A row may lack its label, but not its text."""
    options = table.source.options
    table.refuse_lone_object()
    if table.width == 1:
        raise table.error(
            "there is one column, but a row needs a text and a label. Give --delimiter or --format."
        )
    label = table.find(LABEL, options.label_column)
    text = text_column(table, TEXT, options.text_column, besides=[label])
    if label is None:
        # Of two columns, the one that is not the text is the label.
        label = 1 - text if table.width == 2 else table.require(LABEL, None)
    if text == label:
        raise table.error("--text-column and --label-column are the same column.")
    if options.label_column is None:
        table.refuse_unknown_header(label, LABEL)
    texts = _read_texts(table, text, TEXT)
    labels = map(whole_label, table.read(label, LABEL, may_be_empty=True))
    rows = zip(texts, labels, table.lines, table.slices(), strict=True)
    path = table.source.path
    return [Text(text, label, path, line, slice=name) for text, label, line, name in rows]


def starts_with_a_name(texts: list[str]) -> bool:
    """Whether the first text is one bare word, as a column's name is, and hardly any other is."""
    first, *rest = texts[:_SAMPLED_ROWS]
    if not re.fullmatch(r"\w+", first) or _count_words(first) != 1:
        return False
    return 10 * sum(len(_WORD.findall(text[:1000])) > 1 for text in rest) > 9 * len(rest)


def _refuse_unknown_header(table: Table, index: int, role: ColumnRole) -> None:
    cells = table.cells(index)
    if starts_with_a_name(cells):
        raise table.error(
            f"{cells[0]!r:.60} is one word above sentences. If it is a header, give it as "
            f"{role.option}. If it is an example, give {role.option} {index + 1}."
        )


def _read_texts(
    table: Table, index: int, role: ColumnRole, *, may_be_empty: bool = False
) -> list[str]:
    cells = table.read(index, role, may_be_empty=may_be_empty)
    if table.width == 1:
        refuse_fasttext(table.source)
    if 2 * sum(_CHAT.match(cell) is not None for cell in cells) > len(cells):
        raise table.error(
            f"{table.name(index)} holds chats that were saved as strings. Save them as JSON Lines, "
            'with {"messages": [...]} on each line.'
        )
    return cells


def holds_turns(table: Table, index: int) -> bool:
    """Whether a column has lists of a user's questions, as MT-Bench does."""
    first = table.columns[index][0]
    is_named = bool(table.header) and normalize_name(table.header[index]) in ("turns", "prompt")
    return is_named and isinstance(first, list) and all(isinstance(each, str) for each in first)


def turns_in(table: Table, index: int) -> list[tuple[int, list[str]]]:
    found = list(zip(table.lines, table.columns[index], strict=True))
    for line, turns in found:
        is_list = isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)
        if not is_list or any(map(has_surrogate, turns)):
            raise table.source.error(line, f"{table.name(index)} must be a list of texts.")
    return [(line, [turn.strip() for turn in turns]) for line, turns in found]


def text_columns(table: Table, besides: Collection[int | None] = ()) -> list[int]:
    """The columns that a model might be meant to read, as against ids, dates and categories."""
    names = [normalize_name(name) for name in table.header] or [""] * table.width
    found = [
        index
        for index in range(table.width)
        if index not in besides and _is_text(table, index, names[index])
    ]
    if any(holds_turns(table, index) for index in range(table.width)):
        # MT-Bench's `reference` answers are for its judge, and not for the model.
        return [index for index in found if names[index] != "reference"]
    return found


def are_ids(cells: list[str]) -> bool:
    """Whether most cells are numbers, true or false, or single words with a digit."""

    def is_id(cell: str) -> bool:
        has_digit = re.fullmatch(r"[!-~]+", cell) and re.search(r"\d", cell)
        return bool(has_digit) or is_number(cell) or tag_id(cell) is not None

    return 2 * sum(map(is_id, cells)) > len(cells)


def text_column(
    table: Table, role: ColumnRole, chosen: Column, besides: Collection[int | None] = ()
) -> int:
    """The chosen column, or else the only one that holds texts, of those that are not `besides`.

    Single words do not look like texts. For those it falls back on the column with a text's name,
    the only column, or the clearly longer of two.
    """
    if not any(holds_turns(table, index) for index in range(table.width)):
        table.refuse_lone_object()
    if chosen is not None:
        return table.require(role, chosen)
    found = text_columns(table, besides)
    if len(found) > 1:
        raise table.error(
            f"{' and '.join(map(table.name, found[:12]))} hold texts. Give the one that the model "
            f"reads as {role.option}. If it reads pairs, give --query-column and --document-column."
        )
    if found:
        return found[0]
    refuse_trec(table.source)
    named = table.find(role, None)
    if named is not None:
        return named
    if table.width == 1 and not all(map(is_number, table.cells(0))):
        return 0
    if table.width == 2:
        for index in (0, 1):
            is_longer = _is_clearly_longer(table.cells(index), table.cells(1 - index))
            if is_longer and index not in besides:
                return index
    return table.require(role, None)


def _is_clearly_longer(cells: list[str], others: list[str]) -> bool:
    is_longer = sum(map(len, cells)) > 1.5 * sum(map(len, others))
    return is_longer and len(set(cells)) >= len(set(others)) and not are_ids(cells)


def _is_text(table: Table, index: int, name: str) -> bool:
    """Whether a column holds texts, judging by its name and a sample of its cells.

    - A column with the name of a model's input does, unless it is all numbers.
    - One whose cells mostly differ does if they average three words, or two with no header. That
      leaves out ids, URLs, dates and people's names.
    - One whose cells repeat does if they average six words. That leaves out categories and sources.
    """
    step = len(table.lines) // _SAMPLED_ROWS + 1
    cells = list(filter(None, map(_longest_string, table.columns[index][::step])))
    if all(map(is_number, cells)):
        return False
    if name in _INPUT_NAMES:
        return True
    if name in DOCUMENT.preferred and set(map(normalize_name, table.header)) & set(QUERY.preferred):
        return True
    words = fmean(map(_count_words, cells))
    is_varied = len(set(cells)) > _VARIED * len(cells) and name not in _CATEGORY_NAMES
    if name in _SECOND_NAMES:  # but `doc` may be an id, and `answer` a yes or a no
        return not are_ids(cells) and (is_varied or words > 1)
    if not table.header:  # nothing says that a short column is an author and not a query
        return words >= _SENTENCE_WORDS or (is_varied and words >= 2)
    return words >= (_PHRASE_WORDS if is_varied else _SENTENCE_WORDS)


def _longest_string(value: Any) -> str:
    strings = (each.strip() for each in scalars_in(value) if isinstance(each, str))
    return max(strings, key=len, default="")


def _count_words(cell: str) -> int:
    """The number of words in a short text, or 0 if half of it is numbers, as in a date."""
    parts = _WORD.findall(cell[:1000])
    words = sum(not part[0].isdigit() and any(map(str.isalpha, part)) for part in parts)
    return words if 2 * words > len(parts) or words >= _SENTENCE_WORDS else 0
