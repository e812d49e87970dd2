"""The CSV file that `--to-label` writes for a person to fill in, and that `--data` reads back.

A row is tied to its example by a digest, since a spreadsheet may not save a text as it found it.
The file leaves out both sides' answers, which would sway whoever labels it.
"""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from halfproof.data.columns import LABEL, ColumnRole, normalize_name
from halfproof.data.examples import whole_label
from halfproof.data.source import ReadOptions, Source
from halfproof.data.table import read_table
from halfproof.errors import UsageError
from halfproof.text import spreadsheet_cell

KEY = "halfproof_id"
_HEADER_CHARACTERS = 1000  # a spreadsheet may put a title above the header
_KEY_COLUMN = ColumnRole("id", f"it the name {KEY}", (KEY,))


@dataclass(frozen=True)
class GivenLabel:
    key: str
    label: str
    path: Path
    line: int


def key_of(content: bytes) -> str:
    # The prefix stops a spreadsheet from reading a digest such as 12e45 as a number.
    return f"ex-{sha256(content).hexdigest()[:16]}"


def write_to_label(path: Path, rows: Iterable[Mapping[str, str]], encoding: str | None) -> int:
    """Writes each example once, with an empty label. Returns how many that is."""
    distinct = list({row[KEY]: row for row in rows}.values())
    try:
        # Without a BOM, Excel would not read the file as UTF-8.
        with path.open("x", newline="", encoding=encoding or "utf-8-sig", errors="replace") as file:
            writer = csv.writer(file)
            writer.writerow([*distinct[0], "label"])
            writer.writerows([*map(spreadsheet_cell, row.values()), ""] for row in distinct)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return len(distinct)


def holds_given_labels(source: Source) -> bool:
    return KEY in normalize_name(source.text[:_HEADER_CHARACTERS])


def read_given_labels(source: Source) -> list[GivenLabel]:
    """The rows that have been filled in."""
    # The options describe the user's own files, and not this one.
    table = read_table(replace(source, options=ReadOptions()), KEY)
    keys = table.read(table.require(_KEY_COLUMN, None), _KEY_COLUMN)
    labels = table.read(table.require(LABEL, "label"), LABEL, may_be_empty=True)
    return [
        GivenLabel(key.casefold(), whole_label(label), source.path, line)
        for key, label, line in zip(keys, labels, table.lines, strict=True)
        if label
    ]
