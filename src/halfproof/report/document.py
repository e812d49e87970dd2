"""The results file, from which every table is rendered."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

SCHEMA = 1

Row = dict[str, Any]
Document = dict[str, Any]


def new_document(
    machine: dict[str, Any], rows: Sequence[Row], *, complete: bool, problems: Sequence[str] = ()
) -> Document:
    """`problems` are what made the run fail without leaving a row."""
    return {
        "schema": SCHEMA,
        "machine": machine,
        "complete": complete,
        "problems": list(problems),
        "results": list(rows),
    }


def to_json(document: Document) -> str:
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def write_whole(path: Path, text: str) -> None:
    """A reader, or a kill, never finds half a file."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
