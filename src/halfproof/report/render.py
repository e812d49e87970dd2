"""The report as terminal text and as Markdown. Users' names and labels stay text in both."""

import re
from collections.abc import Callable

from tabulate import tabulate

from halfproof.report import tables
from halfproof.report.document import Document
from halfproof.report.tables import Table


def terminal(document: Document) -> str:
    """The summary comes last, where it stays on the screen."""
    rows = document["results"]
    blocks = ["\n".join(map(_printable, tables.header(document)))]
    for table in (*tables.details(rows), *([tables.overview(rows)] if rows else [])):
        blocks.append(f"{_printable(table.title)}\n{_grid(table, 'simple', _printable)}")
    blocks.append("\n".join(map(_printable, tables.outcome(document))))
    return "\n\n".join(blocks)


def markdown(document: Document) -> str:
    def bullets(lines: list[str]) -> str:
        return "\n".join(f"- {_escaped(line)}" for line in lines)

    def section(table: Table) -> str:
        return f"## {_escaped(table.title)}\n\n{_grid(table, 'github', _escaped)}"

    rows = document["results"]
    blocks = [
        "# halfproof",
        bullets(tables.outcome(document) + tables.header(document)),
        section(tables.overview(rows)),
        bullets(tables.remarks(rows)),
        *map(section, tables.details(rows)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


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
