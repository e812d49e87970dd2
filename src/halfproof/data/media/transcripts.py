"""The clips in a folder or a table, with their transcriptions.

Besides a metadata.csv, it reads Common Voice, LJSpeech and NeMo manifests as they are published.
"""

import math
import os
import re
from dataclasses import replace
from pathlib import Path

from halfproof.data.columns import TRANSCRIPTION
from halfproof.data.examples import Value
from halfproof.data.media.folders import Media, files_under
from halfproof.data.media.metadata import (
    file_column,
    file_names,
    find_metadata,
    locate,
    paths_from,
    with_slices,
)
from halfproof.data.numbers import as_numbers
from halfproof.data.source import ReadOptions, Source
from halfproof.data.table import Table, read_table
from halfproof.data.text_columns import text_columns
from halfproof.errors import UsageError

_COMMON_VOICE_SPLITS = ("test", "dev", "train", "validated", "other", "invalidated")


def list_clips(path: Path, options: ReadOptions) -> list[Media]:
    """Lists the clips that a table or a folder's metadata names, or else all the folder's files."""
    source = find_metadata(path, options) or _common_voice_split(path, options)
    if source is None:
        clips = [Media(file) for file in files_under(path)]
        if not clips:
            raise UsageError(f"{path} holds no clips.")
        return clips
    folder = source.path.parent
    # LJSpeech has a wavs/ folder, and a table with bars between its cells and no header.
    if (folder / "wavs").is_dir() and re.match(r'\s*[^\n,;\t"{]+\|', source.text):
        source = replace(source, options=replace(options, delimiter=options.delimiter or "|"))
    table = read_table(source)
    return with_slices(_clips_in(table), table)


def _clips_in(table: Table) -> list[Media]:
    folder = table.source.path.parent
    if not table.header and table.width > 1 and (folder / "wavs").is_dir():
        return _ljspeech(table)
    names = file_names(table)
    if "audio_filepath" in table.header:
        return _nemo(table, names)
    if "client_id" in table.header:
        return _common_voice(table, names)
    paths = locate(table, names, [folder, folder / "clips"])
    return _clips(table, paths, _transcription_column(table))


def _transcription_column(table: Table) -> int:
    chosen = table.source.options.text_column
    index = table.require(TRANSCRIPTION, chosen)
    if chosen is None:
        others = text_columns(table, besides=[index, file_column(table)])
        if others:
            raise table.error(
                f"the transcription could be {table.name(index)} or {table.name(others[0])}. Give "
                "--text-column."
            )
    return index


def _clips(table: Table, paths: list[Path], index: int) -> list[Media]:
    """Gives each path its transcription, from column `index`.

    An empty transcription means silence, unless all are empty. Then the clips are unlabelled.
    """
    transcriptions = table.read(index, TRANSCRIPTION, may_be_empty=True)
    if not any(transcriptions):
        return list(map(Media, paths))
    if None in table.columns[index]:
        line = table.lines[table.columns[index].index(None)]
        raise table.source.error(line, 'the transcription is missing. For silence, give "".')
    return list(map(Media, paths, transcriptions))


def _common_voice_split(folder: Path, options: ReadOptions) -> Source | None:
    splits = [folder / f"{name}.tsv" for name in _COMMON_VOICE_SPLITS]
    splits = [split for split in splits if split.is_file()]
    if not splits or not (folder / "clips").is_dir():
        return None
    if len(splits) > 1:
        raise UsageError(f"{folder} has several splits. Give one as --data, such as {splits[0]}.")
    return Source.open(splits[0], options)


def _common_voice(table: Table, names: list[str]) -> list[Media]:
    """Reads a Common Voice split. Its first releases leave ".mp3" off the clips' names."""
    folder = table.source.path.parent
    names = [name if "." in name else f"{name}.mp3" for name in names]
    index = table.require(TRANSCRIPTION, table.source.options.text_column)
    return _clips(table, locate(table, names, [folder / "clips", folder]), index)


def _ljspeech(table: Table) -> list[Media]:
    """Reads LJSpeech, whose rows are an id, the written text, and that with numbers spelled out."""
    folder = table.source.path.parent
    chosen = table.source.options.text_column
    if chosen is None and table.width > 3:
        raise table.error("which column is the transcription? Give --text-column.")
    names = [name.removesuffix(".wav") + ".wav" for name in table.cells(0)]
    index = table.require(TRANSCRIPTION, chosen or -1)
    spoken = table.read(index, TRANSCRIPTION, may_be_empty=True)
    if chosen is None:
        spoken = [text or written for text, written in zip(spoken, table.cells(1), strict=True)]
    return list(map(Media, locate(table, names, [folder / "wavs", folder]), spoken))


def _nemo(table: Table, names: list[str]) -> list[Media]:
    """Reads a NeMo manifest, in which a row may be only a part of its file.

    Paths start from the manifest's folder or from the working directory.
    """
    paths = locate(table, names, [table.source.path.parent, Path()])
    # NeMo's own releases differ in which of the two they try first.
    for line, path, other in zip(table.lines, paths, paths_from(Path(), names), strict=True):
        if os.path.isfile(other) and not path.samefile(other):  # noqa: PTH113
            raise table.source.error(
                line,
                f"the clip could be {path} or {other.absolute()}. Make the paths absolute, or run "
                "from another folder.",
            )
    has_text = table.find(TRANSCRIPTION, table.source.options.text_column) is not None
    if has_text or text_columns(table, besides=[file_column(table)]):
        clips = _clips(table, paths, _transcription_column(table))
    else:
        clips = list(map(Media, paths))
    if "offset" not in table.header:
        return clips
    parts = zip(clips, _seconds(table, "offset"), _seconds(table, "duration"), strict=True)
    return [replace(clip, offset=offset or 0, duration=length) for clip, offset, length in parts]


def _seconds(table: Table, name: str) -> list[float | None]:
    """A column of seconds, with None where a row has 0 or nothing."""
    if name not in table.header:
        return [None] * len(table.lines)
    values = list(map(Value, table.cells(table.header.index(name)), table.lines))
    numbers = as_numbers(table.source, values)
    for line, number in zip(table.lines, numbers, strict=True):
        if number < 0 or number == math.inf:
            raise table.source.error(line, f"the {name} must be 0 or more seconds, not {number}.")
    return [number if number > 0 else None for number in numbers]
