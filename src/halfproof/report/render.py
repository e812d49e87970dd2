"""The report as terminal text and as Markdown. Users' names and labels stay text in both."""

import re
from collections.abc import Callable

from tabulate import tabulate

from halfproof.report import operators, tables
from halfproof.report.document import Document
from halfproof.report.tables import Table


def terminal(document: Document, *, each_operator: bool = False) -> str:
    """The summary comes last, where it stays on the screen."""
    rows, ops = operators.split(document["results"])
    blocks = [_lines(tables.header(document))]
    blocks += map(terminal_table, tables.details(rows))
    if each_operator:
        blocks += [*map(terminal_table, operators.details(ops)), _lines(operators.notes(ops))]
    else:
        blocks += map(terminal_table, operators.details([op for op in ops if op["rivals"]]))
    if ops:
        blocks += [terminal_table(operators.overview(ops)), _lines(operators.remarks(ops))]
    if rows:
        blocks.append(terminal_table(tables.overview(rows)))
    return "\n\n".join(filter(None, [*blocks, _lines(tables.outcome(document))]))


def terminal_table(table: Table) -> str:
    return f"{_printable(table.title)}\n{_grid(table, 'simple', _printable)}"


def markdown(document: Document) -> str:
    def bullets(lines: list[str]) -> str:
        return "\n".join(f"- {_escaped(line)}" for line in lines)

    def section(table: Table) -> str:
        return f"## {_escaped(table.title)}\n\n{_grid(table, 'github', _escaped)}"

    rows, ops = operators.split(document["results"])
    blocks = [
        "# halfproof",
        bullets(tables.outcome(document) + tables.header(document)),
        section(tables.overview(rows)) if rows or not ops else "",
        bullets(tables.remarks(rows)),
        section(operators.overview(ops)) if ops else "",
        bullets(operators.remarks(ops)),
        *map(section, [*tables.details(rows), *operators.details(ops)]),
        f"## Notes on operators\n\n{bullets(notes)}" if (notes := operators.notes(ops)) else "",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _lines(lines: list[str]) -> str:
    return "\n".join(map(_printable, lines))


def _grid(table: Table, form: str, clean: Callable[[str], str]) -> str:
    def is_numeric(column: int) -> bool:
        return column > 0 and all(re.fullmatch(r"[-\d.,%]*", row[column]) for row in table.rows)

    columns = range(len(table.headers) if table.rows else 0)
    return tabulate(
        [[clean(cell) for cell in row] for row in table.rows],
        list(table.headers),
        tablefmt=form,
        disable_numparse=True,
        colalign=["right" if is_numeric(column) else "left" for column in columns],
    )


def _printable(text: str) -> str:
    text = text.replace("\n", " ")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _escaped(text: str) -> str:
    """An underscore inside a word is not markup, and reads better left alone."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _printable(text))
