"""Lists the images or clips in a folder, without opening them."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, TypeVar

from halfproof.errors import UsageError

# Any file but these is an example, so that one in an unknown format is named and not passed over.
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_NOTES = {"readme", "license", "licence", "copying", "notice"}
_SIDECARS = {".aae", ".csv", ".json", ".jsonl", ".md", ".tsv", ".txt", ".xml", ".xmp", ".yaml"}


@dataclass(frozen=True, slots=True)
class Media:
    """An image with its class, or a clip with its transcription."""

    path: Path
    target: str | None = None
    offset: float = 0  # in seconds, for a clip that is a part of its file
    duration: float | None = None  # None for all the rest
    slice: str = ""


M = TypeVar("M", bound=Media)


def files_under(folder: Path) -> Iterator[Path]:
    """The example files at any depth, through links, and in the same order on every system."""
    if folder.is_file():
        raise UsageError(f"{folder} is one file. Give a folder of them, or its metadata.csv.")
    visited: dict[Path, Path] = {}
    for where, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        here = Path(where)
        earlier = visited.setdefault(here.resolve(), here)
        if earlier is not here:
            raise UsageError(f"{here} is {earlier} again. Remove the link.")
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        yield from (here / name for name in sorted(files) if _is_example(name))


def pooled(examples: Iterable[M], may_mix: bool = False) -> list[M]:
    """Joins examples from several places. Raises if one repeats, or if only some have labels.

    Counting an example twice would narrow the interval with no new evidence.

    may_mix: allows that only some have labels. An example may then be listed again, to give it
        its label or its slice, and still counts once.
    """
    found: dict[tuple[Path, float], M] = {}
    by_labelled: dict[bool, Path] = {}
    for example in examples:
        by_labelled.setdefault(example.target is not None, example.path)
        # Only the folder is resolved. In the hub's cache, files with equal content link to one.
        key = example.path.parent.resolve() / example.path.name, example.offset
        earlier = found.setdefault(key, example)
        if earlier is example:
            continue
        if not may_mix or None not in (earlier.target, example.target):
            raise UsageError(f"{example.path} is in the data twice. Give each file once.")
        target, name = earlier.target or example.target, earlier.slice or example.slice
        found[key] = replace(earlier, target=target, slice=name)
    if len(by_labelled) > 1 and not may_mix:
        raise UsageError(
            f"{by_labelled[True]} has a label, but {by_labelled[False]} has none. To judge both "
            "by FP32's own answers, give --no-labels."
        )
    return list(found.values())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _CLUTTER


def _is_example(name: str) -> bool:
    is_note = name.casefold() in _NOTES or Path(name).suffix.casefold() in _SIDECARS
    return not is_note and not _is_hidden(name)


def _refuse(error: OSError) -> NoReturn:
    raise UsageError(f"Cannot read the folder {error.filename}: {error.strerror}.")
