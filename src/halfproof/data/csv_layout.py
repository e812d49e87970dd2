"""Finds the delimiter, the header and the rows of examples in a CSV or TSV, for table.py.

People save tables with titles above the header, with no header, with blank rows, with a row of
totals, and with the header repeated where two files were joined. None of those is an example.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable

from halfproof.data.columns import HEADER_NAMES, PREDICTED, column_number, normalize_name
from halfproof.data.csv_rows import (
    DELIMITERS,
    MIN_EVENNESS,
    TITLE_ROWS,
    CsvRow,
    evenness,
    likely_delimiters,
    make_row,
    sample_rows,
    split_rows,
    usual_width,
)
from halfproof.data.numbers import is_number, possible_numbers
from halfproof.data.source import Column, Source

_SUMMARIES = ("total", "totals", "grand_total", "sum", "mean", "average")
# Unlike "target" or "class", these are headers wherever they stand, and never labels.
_NEVER_VALUES = ("text", "label", "labels", *PREDICTED.preferred)


class Layout:
    """The layout of one delimited file. A column that the user named counts as a known name."""

    def __init__(self, source: Source, names: Iterable[Column] = ()) -> None:
        options = source.options
        chosen = (options.text_column, options.query_column, options.document_column)
        given = (*chosen, options.label_column, options.slice_column, *names)
        self._chosen = {
            normalize_name(str(name)) for name in given if name and column_number(name) is None
        }
        self._names = HEADER_NAMES | self._chosen
        self._source = source
        self._lines = source.text.split("\n")

    def read(self) -> tuple[CsvRow | None, list[CsvRow]]:
        """The header, if there is one, and the examples, which all have the same width."""
        delimiter = self._source.options.separator or self._delimiter()
        rows = self._split(delimiter)
        index = self._named_header(rows)
        if index is None:
            index = _unnamed_header(rows)
        if index is None:
            header = None
            rows = self._without_titles(rows, delimiter)
            # A row that ends in the delimiter has lost its last cell, so it is too narrow.
            complete = [each for each in rows if not self._text(each).endswith(delimiter)]
            width = usual_width(complete) or usual_width(rows) or 1
        else:
            header = rows[index]
            width = len(header.cells)
            # Files that were joined repeat their header.
            rows = [each for each in rows[index + 1 :] if each.cells != header.cells]
        for line, cells in rows:
            if len(cells) > width:
                raise self._source.error(
                    line,
                    f"there are {len(cells)} cells, not {width}. Put a value that holds the "
                    "delimiter in quotes, or give the right --delimiter.",
                )
            cells.extend([""] * (width - len(cells)))
        return header, _without_totals(rows)

    def has_columns(self) -> bool:
        """Whether a file such as `data.txt` is a table, and not prose.

        It is if it has tabs, a known header, or even rows with a column of ids or labels.
        """
        if likely_delimiters(self._source) == ["\t"]:
            return True
        for delimiter in DELIMITERS:
            rows = sample_rows(self._source, delimiter)
            index = self._named_header(rows)
            if index is not None and (index == 0 or len(rows[index].cells) > 1):
                is_even = len(rows[index].cells) == 1 or evenness(rows[index:]) >= MIN_EVENNESS
                if (
                    is_even
                    or len(self._names.intersection(map(normalize_name, rows[index].cells))) > 1
                ):
                    return True
            if evenness(rows) >= MIN_EVENNESS and self._has_short_column(rows, delimiter):
                return True
        return False

    def _has_short_column(self, rows: list[CsvRow], delimiter: str) -> bool:
        """Whether the first or last column looks like ids or labels: single words, or repeats.

        Prose may have a comma on every line, but it has no such column.
        """
        rows = [each for each in rows if len(each.cells) > 1]
        is_spaced = all(f"{delimiter} " in self._text(each) for each in rows)
        for index in (0, -1):
            values = {cells[index] for _, cells in rows}
            if index == 0 and is_spaced and not all(map(is_number, values)):
                continue  # a word, a comma and a space are prose, as in "Well, it ran."
            is_short = 2 * len(values) <= len(rows) or not any(" " in cell for cell in values)
            if len(values) > 1 and is_short:
                return True
        return False

    def _delimiter(self) -> str:
        """The delimiter that gives the widest known header, or else the most even rows."""
        source = self._source
        usual = "," if source.format == "csv" else "\t"
        widths = {}  # the width of the header that each delimiter would give
        for delimiter in usual + DELIMITERS:
            rows = sample_rows(source, delimiter)
            index = self._named_header(rows)
            if index is not None:
                widths[delimiter] = len(rows[index].cells)
        if widths:
            return max(widths, key=widths.__getitem__)

        likely = likely_delimiters(source)
        if likely == [",", ";"] and not re.search(r"\D,|,\D", source.text):
            return ";"  # every comma is between digits, so it is a decimal mark
        if len(likely) > 1:
            choices = " or ".join(map(repr, likely))
            raise source.error(1, f"the rows split evenly at {choices}. Give --delimiter.")
        if likely:
            return likely[0]
        lines = [line for line in self._lines[:200] if line.strip()]
        # Rows are uneven if their last cell is mostly empty, but then they end in the delimiter.
        for delimiter in DELIMITERS:
            if 2 * sum(line.endswith(delimiter) for line in lines) > len(lines):
                return delimiter
        # Spaces separate cells only in a file of no known suffix whose lines end in a number, as
        # numpy.savetxt writes. Anywhere else they are part of a text.
        numbered = sum(len(words) > 1 and is_number(words[-1]) for words in map(str.split, lines))
        return " " if source.format is None and 2 * numbered > len(lines) else usual

    def _split(self, delimiter: str) -> list[CsvRow]:
        """The rows that are not blank.

        A line of just `""` is kept: that is how pandas saves a missing value in a lone column.
        """
        if delimiter == " ":  # as numpy.savetxt writes, with "# " before the header
            lines = enumerate(self._lines, 1)
            rows = [make_row(line, text.removeprefix("# ").split()) for line, text in lines]
        else:
            rows = split_rows(self._source, delimiter)
        return [each for each in rows if each.cells or self._text(each) == '""']

    def _named_header(self, rows: list[CsvRow]) -> int | None:
        """The index of the header, if it has known names.

        It is the first row with two known names, or with one if only titles or a blank line are
        above it. A label may be spelled like a name, as "target" is, so a cell that comes up
        again in its column does not count.
        """
        seen = Counter(entry for _, cells in rows for entry in enumerate(cells))
        copies = Counter(tuple(cells) for _, cells in rows)  # joined files repeat their header
        width = usual_width(rows)
        for index, (line, cells) in enumerate(rows[:TITLE_ROWS]):
            follows_blank = index > 0 and not self._lines[line - 2].strip(f" {DELIMITERS}")
            if len(cells) == 1:
                name = normalize_name(cells[0])
                if width > 1 or name not in self._names or cells[0][-1] in ".?!":
                    continue
                if name in _NEVER_VALUES or name in self._chosen:
                    return index
                if seen[0, cells[0]] == 1 and (index == 0 or follows_blank):
                    return index
                continue
            if len(set(cells)) == 1:
                continue  # a label beside its prediction
            names = sum(
                normalize_name(cell) in self._names and seen[column, cell] == copies[tuple(cells)]
                for column, cell in enumerate(cells)
            )
            is_first = all(len(above.cells) < len(cells) for above in rows[:index])
            if names > 1 or (names and (is_first or follows_blank)):
                return index
        return None

    def _without_titles(self, rows: list[CsvRow], delimiter: str) -> list[CsvRow]:
        """Drops single cells above wider rows, unless the last is an example that lost a value."""
        titles = _titles(rows)
        if titles:
            last = rows[titles - 1]
            if rows[titles].line == last.line + 1 and self._text(last).endswith(delimiter):
                return rows
        return rows[titles:]

    def _text(self, split: CsvRow) -> str:
        return self._lines[split.line - 1]


def _titles(rows: list[CsvRow]) -> int:
    """How many rows of a single cell stand above a wider table."""
    wide = (index for index, (_, cells) in enumerate(rows[:TITLE_ROWS]) if len(cells) > 1)
    return next(wide, 0) if usual_width(rows) > 1 else 0


def _unnamed_header(rows: list[CsvRow]) -> int | None:
    """The index of a header with no known names, which shows as a word above only numbers."""
    first = _titles(rows)
    width = usual_width(rows)
    # pandas calls an unnamed column 0, and leaves its index without a name.
    if width > 1 and [cells[:1] for _, cells in rows[first : first + 2]] == [[""], ["0"]]:
        return first
    for column in range(width):
        cells = ["".join(each.cells[column : column + 1]) for each in rows]
        index = max(
            (index for index, cell in enumerate(cells) if not is_number(cell)), default=None
        )
        if (
            index is None
            or index >= TITLE_ROWS
            or not re.search(r"\d", "".join(cells[index + 1 :]))
        ):
            continue
        # In a lone column, titles are as wide as the header.
        are_titles = width == 1 and not any(map(is_number, cells[:index])) and 2 * index < len(rows)
        if index == first or are_titles:
            return index
    return None


def _without_totals(rows: list[CsvRow]) -> list[CsvRow]:
    """Leaves out a spreadsheet's totals, whose huge error would hide the growth of the others'.

    A text may be the word "average" too, so the row's number must be what the word says.
    """
    end = len(rows)
    earliest = max(len(rows) - len(_SUMMARIES), 1)
    while end > earliest and normalize_name(rows[end - 1].cells[0]) in _SUMMARIES:
        end -= 1
    examples = rows[:end]
    for last in rows[end:]:
        if not _is_total_of(last, examples):
            examples.append(last)
    return examples


def _is_total_of(last: CsvRow, rows: list[CsvRow]) -> bool:
    """Whether a cell of `last` is within 1% of the sum or the mean of its column in `rows`."""
    for index, cell in enumerate(last.cells):
        above = [cells[index] for _, cells in rows]
        if index == 0 or not cell or (cell in above and re.fullmatch(r"\d+([.,]0+)?", cell)):
            continue  # a label may happen to be the mean of the others
        for *numbers, claimed in possible_numbers([*above, cell]):
            numbers = [number for number in numbers if math.isfinite(number)]
            results = sum(numbers), sum(numbers) / max(len(numbers), 1)
            if any(math.isclose(claimed, result, rel_tol=0.01) for result in results):
                return True
    return False
