"""The table that gives each file of a folder its label or its transcription."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from halfproof.data.cells import NESTED, Table, read_cells
from halfproof.data.columns import LABEL, Role
from halfproof.data.folders import Media
from halfproof.data.source import Column, ReadOptions, Source
from halfproof.errors import UsageError

FILE = Role(
    "file's name",
    "it the name file_name",
    ("path", "file", "file_path", "audio_filepath"),
    ("file_name", "filename"),
)
TRANSCRIPTION = Role(
    "transcription", "--text-column", ("text", "sentence"), ("transcription", "transcript")
)
_SUFFIXES = (".csv", ".tsv", ".jsonl")


@dataclass(frozen=True)
class Metadata:
    source: Source
    table: Table

    @classmethod
    def find(cls, path: Path, options: ReadOptions) -> Self | None:
        """The table that `path` is, or the one that it holds."""
        if not path.is_dir():
            is_table = options.format or path.suffix.lower() in (*_SUFFIXES, ".json")
            found = [path] if is_table else []
        else:
            names = [f"metadata{suffix}" for suffix in _SUFFIXES]
            found = sorted(each for each in path.glob("[mM]*") if each.name.lower() in names)
        if len(found) > 1:
            raise UsageError(f"There are {found[0]} and {found[1]}. Give one of them as --data.")
        if not found:
            return None
        source = Source.open(found[0], options)
        table = read_cells(source, FILE.names + FILE.preferred, has_totals=False)
        if not FILE.matches(table.header, None):
            raise source.error(1, "expected a header with the column file_name.")
        return cls(source, table)

    @property
    def has_labels(self) -> bool:
        chosen = self.source.options.label_column
        return chosen is not None or bool(LABEL.matches(self.table.header, None))

    def read(self, role: Role, chosen: Column) -> list[Media]:
        source, table = self.source, self.table
        where = source, table.rows[0].line, table.header, table.width
        names, targets = FILE.require(*where, None), role.require(*where, chosen)
        examples = []
        for line, cells in table.rows:
            if cells[names] in ("", NESTED):
                raise source.error(line, "the file's name is missing.")
            path = source.path.parent / cells[names].replace("\\", "/")
            if not os.path.isfile(path):  # noqa: PTH113 - Path's own raises on too long a name
                raise source.error(line, f"there is no file {path}.")
            # A clip with no speech has an empty transcription.
            if cells[targets] == NESTED or (role is LABEL and not cells[targets]):
                raise source.error(line, f"the {role.noun} is missing. Check {role.option}.")
            examples.append(Media(path, cells[targets]))
        return examples
