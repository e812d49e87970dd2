"""CSV and TSV with one text a row."""

from collections import Counter

from halfproof.data.columns import LABEL, TEXT, as_number
from halfproof.data.examples import Text
from halfproof.data.rows import (
    DELIMITERS,
    TITLE_ROWS,
    Row,
    likely_delimiters,
    sample,
    split_rows,
    usual_width,
)
from halfproof.data.source import Source


def read_table(source: Source, labelled: bool) -> list[Text]:
    delimiter = _delimiter(source)
    rows = [row for row in split_rows(source, delimiter) if row.cells]
    if (at := _header_at(source, rows)) is not None:
        line, header = rows[at]
        rows = [row for row in rows[at + 1 :] if row.cells != header]  # joined files repeat it
    else:
        rows = _without_titles(source, rows, delimiter)
        line, header = rows[0].line if rows else 1, []
    if not rows:
        return []

    width = len(header) or usual_width(rows)
    for row in rows:
        if len(row.cells) > width:
            raise source.error(
                row.line,
                f"there are {len(row.cells)} cells, not {width}. Put a text that holds the "
                "delimiter in quotes, or give the right --delimiter.",
            )
        row.cells.extend([""] * (width - len(row.cells)))
    text, label = _columns(source, line, header, rows, labelled)
    return [
        Text(cells[text], "" if label is None else cells[label], source.path, line)
        for line, cells in rows
    ]


def table_header(source: Source) -> list[str]:
    """Empty if no row names the text or the label."""
    return max(_headers(source).values(), key=len, default=[])


def _headers(source: Source) -> dict[str, list[str]]:
    """The header that each delimiter would give."""
    headers = {}
    for delimiter in source.options.separator or _usual_delimiter(source) + DELIMITERS:
        rows = sample(source, delimiter)
        if (at := _header_at(source, rows)) is not None:
            headers[delimiter] = rows[at].cells
    return headers


def _usual_delimiter(source: Source) -> str:
    return "," if source.format == "csv" else "\t"


def _delimiter(source: Source) -> str:
    if chosen := source.options.separator:
        return chosen
    if headers := _headers(source):
        return max(headers, key=lambda delimiter: len(headers[delimiter]))
    likely = likely_delimiters(source)
    if len(likely) > 1:
        choices = " or ".join(map(repr, likely))
        raise source.error(1, f"the rows split evenly at {choices}. Give --delimiter.")
    return likely[0] if likely else _usual_delimiter(source)


def _header_at(source: Source, rows: list[Row]) -> int | None:
    """A row that names both columns, or the first row under any titles if it names one."""
    options, first = source.options, _titles(rows)
    for at, (_, cells) in enumerate(rows[:TITLE_ROWS]):
        text = bool(TEXT.matches(cells, options.text_column))
        label = bool(LABEL.matches(cells, options.label_column))
        alone = text and len(cells) == 1 and usual_width(rows) == 1
        if (text and label) or ((text or label) and at == first) or (alone and at == 0):
            return at
    return None


def _titles(rows: list[Row]) -> int:
    """How many rows of a single cell stand above the table."""
    wide = (at for at, row in enumerate(rows[:TITLE_ROWS]) if len(row.cells) > 1)
    return next(wide, 0) if usual_width(rows) > 1 else 0


def _without_titles(source: Source, rows: list[Row], delimiter: str) -> list[Row]:
    """With no header, a row that ends in a delimiter just above the rest has lost its label."""
    if titles := _titles(rows):
        last = rows[titles - 1].line
        if rows[titles].line == last + 1 and source.text.split("\n")[last - 1].endswith(delimiter):
            titles -= 1
    return rows[titles:]


def _columns(
    source: Source, line: int, header: list[str], rows: list[Row], labelled: bool
) -> tuple[int, int | None]:
    options, width = source.options, len(rows[0].cells)
    if labelled and width == 1:
        raise source.error(
            line, "expected a text and a label, but found one column. Give --delimiter or --format."
        )
    text = TEXT.find(source, line, header, width, options.text_column)
    label = LABEL.find(source, line, header, width, options.label_column) if labelled else None
    if width == 1:
        text = 0
    elif width == 2 and text is None:
        # Under the header "id,label" the other column is not a text, so it has to look like one.
        text = 1 - label if label is not None and options.label_column else _prose_column(rows)
    if text is None or (text == label and options.text_column is None):
        text = TEXT.require(source, line, header, width, None)
    if not labelled:
        return text, None

    if label is None:
        label = 1 - text if width == 2 else LABEL.require(source, line, header, width, None)
    if text == label:
        raise source.error(line, "--text-column and --label-column are the same column.")
    if not header and as_number(options.label_column) is None:
        _refuse_unknown_header(source, rows, text, label)
    return text, label


def _prose_column(rows: list[Row]) -> int | None:
    """Of two columns, the one that is clearly longer and varies no less."""
    columns = [[cells[at] for _, cells in rows] for at in (0, 1)]
    for at, (one, other) in enumerate((columns, columns[::-1])):
        longer = sum(map(len, one)) > 1.5 * sum(map(len, other))
        if longer and len(set(one)) >= len(set(other)):
            return at
    return None


def _refuse_unknown_header(source: Source, rows: list[Row], text: int, label: int) -> None:
    line, first = rows[0]
    rest = Counter(cells[label] for _, cells in rows[1:])
    numbers = as_number(first[label]) is None and all(as_number(n) is not None for n in rest)
    repeated = as_number(first[label]) is None and min(rest.values(), default=0) > 1
    if rest and first[label] not in rest and (numbers or repeated):
        raise source.error(
            line,
            f"only this row has the label {first[label]!r}. If it is a header, give "
            f"--label-column {first[label]!r}. If it is an example, give --text-column {text + 1} "
            f"--label-column {label + 1}.",
        )
