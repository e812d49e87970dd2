"""A file with a label or a number for each example, as a table of cells."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from halfproof.data.columns import plain
from halfproof.data.jsonl import records_in
from halfproof.data.numbers import is_number
from halfproof.data.rows import TITLE_ROWS, Row, likely_delimiters, row, split_rows, usual_width
from halfproof.data.source import Source

NESTED = "\0"  # stands for a list or an object. No file holds it.
_SUMMARIES = ("total", "totals", "grand_total", "sum", "mean", "average")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[Row]  # of one width

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    def column(self, at: int) -> list[str]:
        return [cells[at] for _, cells in self.rows]


def read_cells(source: Source, names: Collection[str], has_totals: bool = True) -> Table:
    """`names` are those by which a header is known, spelled plainly."""
    if source.format in ("conll", "conllu", "lines"):
        raise source.error(1, f"the format {source.format} holds tags. Check --format.")
    is_array = source.format is None and re.fullmatch(r"\s*\[[^][]*]\s*", source.text)
    is_json = source.format == "jsonl" or is_array
    table = _json_table(source) if is_json else _table(source, names, has_totals)
    if not table.rows:
        raise source.error(1, "there are no examples.")
    return table


def _json_table(source: Source) -> Table:
    if not re.match(r"[\s\[]*\{", source.text):
        return Table([], [Row(line, [_cell(value)]) for line, value in _json_values(source)])
    records = list(records_in(source))
    header = list(dict.fromkeys(key for _, record in records for key, _ in record))
    rows = []
    for line, record in records:
        if len(values := dict(record)) < len(record):
            raise source.error(line, "the object has a key twice.")
        rows.append(Row(line, [_cell(values.get(key)) for key in header]))
    return Table(header, rows if header else [])


def _json_values(source: Source) -> Iterator[tuple[int, Any]]:
    """An array of them, or one a line."""
    is_array = source.text.lstrip().startswith("[") and not re.search(r"]\s*\[", source.text)
    for line, text in enumerate([source.text] if is_array else source.text.split("\n"), 1):
        try:
            values = json.loads(text if is_array else f"[{text}]")
        except (ValueError, RecursionError) as error:
            raise source.error(line, f"this is not valid JSON ({error}).") from None
        yield from ((line, value) for value in values)


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:  # a row of an `[examples, 1]` array
        value = value[0]
    if isinstance(value, list | tuple | dict):
        return NESTED
    if isinstance(value, str):
        return value.strip().encode(errors="backslashreplace").decode()
    return "" if value is None else json.dumps(value)


def _table(source: Source, names: Collection[str], has_totals: bool) -> Table:
    # A blank line is nothing, but "" is how pandas saves a missing value in a lone column.
    lines = source.text.split("\n")
    rows = [each for each in _rows(source) if each.cells or lines[each.line - 1] == '""']
    at = _header_at(rows, names)
    header = [] if at is None else rows[at].cells
    start = _titles(rows) if at is None else at + 1
    rows = [each for each in rows[start:] if not header or each.cells != header]
    while has_totals and len(rows) > 1 and _is_summary(rows[-1].cells):
        rows.pop()
    width = len(header) or max((len(cells) for _, cells in rows), default=0)
    usual = len(header) or usual_width(rows)
    for line, cells in rows:
        if len(cells) > usual and (header or not is_number(cells[-1])):
            raise source.error(
                line,
                f"there are {len(cells)} cells, not {usual}. Put a value that holds the delimiter "
                "in quotes, or give the right --delimiter.",
            )
        cells.extend([""] * (width - len(cells)))
    return Table(header, rows)


def _is_summary(cells: list[str]) -> bool:
    """A spreadsheet's last row. As an example, its huge error would hide the others' growth."""
    return len(cells) > 1 and plain(cells[0]) in _SUMMARIES and is_number(cells[-1])


def _rows(source: Source) -> list[Row]:
    delimiter = source.options.separator or _delimiter(source)
    if delimiter != " ":
        return split_rows(source, delimiter)
    lines = enumerate(source.text.split("\n"), 1)
    return [row(line, text.removeprefix("# ").split()) for line, text in lines]


def _delimiter(source: Source) -> str:
    likely = likely_delimiters(source)
    if likely == [",", ";"] and not re.search(r"\D,|,\D", source.text):
        return ";"  # the commas are decimal
    if len(likely) > 1:
        choices = " or ".join(map(repr, likely))
        raise source.error(1, f"the rows split evenly at {choices}. Give --delimiter.")
    if likely:
        return likely[0]
    lines = [line for line in source.text.split("\n", 200)[:200] if line.strip()]
    for mark in ",;|":  # a spreadsheet's empty columns
        if all(mark in line for line in lines) and 2 * sum(x[-1] == mark for x in lines) > len(
            lines
        ):
            return mark
    numbered = sum(len(words) > 1 and is_number(words[-1]) for words in map(str.split, lines))
    return " " if 2 * numbered > len(lines) else "\t"


def _header_at(rows: list[Row], names: Collection[str]) -> int | None:
    """The first row with a known name, or else a row of words above numbers.

    A label may be spelled like a name, as "target" is. It then comes up again below.
    """
    seen = Counter((at, cell) for _, cells in rows for at, cell in enumerate(cells))
    copies = Counter(tuple(cells) for _, cells in rows)  # joined files repeat their header
    width, start = usual_width(rows), _titles(rows)
    for number, (_, cells) in enumerate(rows[:TITLE_ROWS]):
        for at, cell in enumerate(cells):
            may_repeat = len(cells) > 1 or plain(cell).startswith(("label", "pred"))
            is_alone = seen[at, cell] == (copies[tuple(cells)] if may_repeat else 1)
            if plain(cell) in names and is_alone and (len(cells) > 1 or width == 1):
                return number
        if len(cells) >= width and any(seen[pair] > 1 for pair in enumerate(cells)):
            break  # the examples have begun
    # pandas calls an unnamed column 0, and leaves its index without a name.
    if [cells[:1] for _, cells in rows[start : start + 2]] == [[""], ["0"]] and width > 1:
        return start
    return start - 1 if start and len(rows[start - 1].cells) == width else None


def _titles(rows: list[Row]) -> int:
    """How many rows stand above the examples: narrower ones, or words above numbers."""
    top, width = [cells for _, cells in rows[:TITLE_ROWS]], usual_width(rows)
    rest = [cells for _, cells in rows[TITLE_ROWS // 2 : 200] or rows[-1:] if len(cells) == width]
    numeric = [at for at in range(width) if rest and all(is_number(each[at]) for each in rest)]

    def is_example(cells: list[str]) -> bool:
        words = (cell for at, cell in enumerate(cells) if at in numeric and not is_number(cell))
        return (len(cells) > 1 or width == 1) and not any(words)

    return next((at for at, cells in enumerate(top) if is_example(cells)), 0)
