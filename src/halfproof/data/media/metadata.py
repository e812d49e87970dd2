"""The table that gives each file of a folder its label or its transcription."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from halfproof.data.columns import AUDIO_FILE, FILE
from halfproof.data.media.folders import Media
from halfproof.data.source import ReadOptions, Source
from halfproof.data.table import NESTED, Table
from halfproof.errors import UsageError

_SUFFIXES = (".csv", ".tsv", ".jsonl")


def find_metadata(path: Path, options: ReadOptions) -> Source | None:
    """Opens `path` if it is a table, or the metadata file in it if it is a folder that has one."""
    if not path.is_dir():
        is_table = options.format or path.suffix.lower() in (*_SUFFIXES, ".json", ".ndjson")
        found = [path] if is_table else []
    else:
        names = [f"metadata{suffix}" for suffix in _SUFFIXES]
        found = sorted(each for each in path.glob("[mM]*") if each.name.lower() in names)
    if len(found) > 1:
        raise UsageError(f"There are {found[0]} and {found[1]}. Give one of them as --data.")
    return Source.open(found[0], options) if found else None


def with_slices(examples: Iterable[Media], table: Table) -> list[Media]:
    """Gives the example of each row its cell in the --slice-column."""
    rows = zip(examples, table.slices(), strict=True)
    return [replace(example, slice=name) for example, name in rows]


def file_column(table: Table) -> int:
    found = table.find(FILE, None)
    if found is None:
        found = table.find(AUDIO_FILE, None)
    if found is None:
        raise table.error("the table needs a header with the column file_name.")
    return found


def file_names(table: Table) -> list[str]:
    names = table.cells(file_column(table))
    for line, name in zip(table.lines, names, strict=True):
        if name in ("", NESTED):
            raise table.source.error(line, "the file's name is missing.")
    return names


def locate(table: Table, names: list[str], folders: list[Path]) -> list[Path]:
    """The files that the rows name, all from the first of `folders` that has every one."""
    missing = []
    for folder in folders:
        paths = paths_from(folder, names)
        # Path.is_file raises on too long a name.
        absent = [index for index, path in enumerate(paths) if not os.path.isfile(path)]  # noqa: PTH113
        if not absent:
            return paths
        missing.append((len(absent), table.lines[absent[0]], paths[absent[0]]))
    _, line, path = min(missing, key=lambda each: each[0])
    raise table.source.error(line, f"there is no file {path}.")


def paths_from(folder: Path, names: list[str]) -> list[Path]:
    # Path.expanduser raises on a name such as "~1.wav".
    return [folder / os.path.expanduser(name.replace("\\", "/")) for name in names]  # noqa: PTH111
