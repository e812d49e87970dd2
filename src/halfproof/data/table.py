"""The one reader of tables: CSV, TSV, JSON Lines and JSON arrays.

A file gives the same header and rows to every command and every kind of model.
"""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from halfproof.data.columns import HEADER_NAMES, SLICE, ColumnRole, normalize_name
from halfproof.data.csv_layout import Layout
from halfproof.data.json_records import has_surrogate, holds_json, json_values
from halfproof.data.non_text_formats import refuse_xml
from halfproof.data.numbers import is_number
from halfproof.data.source import TAGGED_FORMATS, Column, Source
from halfproof.errors import UsageError

NESTED = "\0"  # the cell of a JSON list or object. No file holds this character.
MAX_KEYS = 1000


@dataclass(frozen=True)
class Table:
    source: Source
    header: list[str]  # empty if the columns have no names
    line: int  # the line of the header, or else of the first row
    lines: list[int]  # the line of each row
    columns: list[list[Any]]  # strings, or any value from JSON

    @property
    def width(self) -> int:
        return len(self.columns)

    def cells(self, index: int) -> list[str]:
        """A column as text, with "" for a missing value and NESTED for a list or an object."""
        return list(map(_as_cell, self.columns[index]))

    def name(self, index: int) -> str:
        """What a message calls a column."""
        return (
            f"{self.header[index]!r:.60}"
            if self.header and self.header[index]
            else f"column {index + 1}"
        )

    def find(self, role: ColumnRole, chosen: Column) -> int | None:
        return role.find(self.source, self.line, self.header, self.width, chosen)

    def require(self, role: ColumnRole, chosen: Column) -> int:
        return role.require(self.source, self.line, self.header, self.width, chosen)

    def read(self, index: int, role: ColumnRole, *, may_be_empty: bool = False) -> list[str]:
        """A column as text. Raises unless each row has one string or number there."""
        cells = self.cells(index)
        for line, cell in zip(self.lines, cells, strict=True):
            if cell == NESTED:
                problem = "is a list or an object"
            elif has_surrogate(cell):
                problem = "holds half of a UTF-16 surrogate pair"
            elif not cell and not may_be_empty:
                problem = "is missing"
            else:
                continue
            has_option = role.option.startswith("--")
            advice = f"Fix the row, or check {role.option}." if has_option else "Fix the row."
            raise self.source.error(line, f"the {role.noun} {problem}. {advice}")
        return cells

    def slices(self) -> list[str]:
        """Each row's cell in the --slice-column. All are "" if there is no such option."""
        chosen = self.source.options.slice_column
        if chosen is None:
            return [""] * len(self.lines)
        return self.read(self.require(SLICE, chosen), SLICE, may_be_empty=True)

    def refuse_unknown_header(self, index: int, role: ColumnRole) -> None:
        """Raises if the first row may be a header: its label is unique, and every other repeats."""
        first, *rest = self.cells(index)
        if self.header or is_number(first) or first in rest or holds_json(self.source):
            return
        if min(Counter(rest).values(), default=0) > 1:
            raise self.error(
                f"only this row has the label {first!r:.60}. If it is a header, give it as "
                f"{role.option}. If it is an example, give {role.option} {index + 1}."
            )

    def refuse_lone_object(self) -> None:
        """Raises for JSON such as `{"data": [...]}`, which would be read as a table of one row."""
        if len(self.lines) > 1:
            return
        cells = {
            normalize_name(name): self.cells(index)[0] for index, name in enumerate(self.header)
        }
        is_example = any(name in HEADER_NAMES and cell != NESTED for name, cell in cells.items())
        if NESTED in cells.values() and not is_example:
            raise self.error(
                "the whole file is one JSON object. Save an object for each example, in an array "
                'or one on each line, as pandas does with to_json(orient="records").'
            )

    def error(self, problem: str) -> UsageError:
        return self.source.error(self.line, problem)


def read_table(source: Source, *names: Column) -> Table:
    """Reads the file. `names` are columns that the user named, besides those in its options."""
    if source.format in ("text", *TAGGED_FORMATS):
        raise source.error(1, f"the format {source.format} is not a table. Check --format.")
    if holds_json(source):
        return _json_table(source)
    refuse_xml(source)
    header, rows = Layout(source, names).read()
    if not rows:
        raise UsageError(f"{source.path} holds no examples.")
    columns = [list(column) for column in zip(*(row.cells for row in rows), strict=True)]
    line = header.line if header else rows[0].line
    return Table(source, header.cells if header else [], line, [row.line for row in rows], columns)


def holds_table(source: Source) -> bool:
    """Whether the file is a table, as against plain text or a file of tags."""
    if source.format is not None:
        return source.format in ("csv", "tsv", "jsonl")
    options = source.options
    if options.text_column is not None or options.delimiter or holds_json(source):
        return True
    return Layout(source).has_columns()


def _json_table(source: Source) -> Table:
    """Reads JSON. Objects' keys are the header, and arrays and lone values have none."""
    examples = json_values(source)
    has_keys = any(isinstance(value, tuple) for _, value in examples)
    rows: list[dict[Any, Any]] = []
    for line, value in examples:
        if not has_keys:
            rows.append(dict(enumerate(value if isinstance(value, list) else [value])))
            continue
        if not isinstance(value, tuple):
            raise source.error(line, "this must be a JSON object, as the other examples are.")
        rows.append(dict(value))
        if len(rows[-1]) < len(value):
            ((key, _),) = Counter(key for key, _ in value).most_common(1)
            raise source.error(line, f"the object has the key {key!r:.60} twice.")
    keys = list(dict.fromkeys(key for row in rows for key in row))
    if not keys:
        raise UsageError(f"{source.path} holds no examples.")
    if len(keys) > MAX_KEYS:
        raise source.error(1, f"there are over {MAX_KEYS:,} keys. Save an object for each example.")
    lines = [line for line, _ in examples]
    columns = [[row.get(key) for row in rows] for key in keys]
    return Table(source, keys if has_keys else [], lines[0], lines, columns)


def _as_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:  # a row of an `[examples, 1]` array
        value = value[0]
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | tuple):
        return NESTED
    return "" if value is None else json.dumps(value)
