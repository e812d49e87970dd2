"""Says what a check judged: its checkpoint, its data files, its candidate's files and libraries."""

import sys
from collections.abc import Iterable
from functools import cache
from hashlib import file_digest, sha256
from os import PathLike, fspath
from pathlib import Path

from halfproof.candidates.audit import Audit
from halfproof.candidates.candidate import Candidate
from halfproof.record.sources import File, Sources
from halfproof.tasks.case import Case

# sentence-transformers keeps its modules in folders such as 1_Pooling. Other folders beside a
# model, such as a trainer's earlier checkpoints, are no part of it.
_CHECKPOINT_FILES = ("*", "[0-9]*_*/**/*")
_PROJECT_MARKERS = ("pyproject.toml", ".git")


def sources_of(case: Case, candidate: Candidate, audit: Audit | None) -> Sources:
    """With no `audit`, the check stopped early, perhaps before it opened the candidate's file."""
    libraries = {"torch", *candidate.needed_libraries()}
    if audit:
        libraries |= audit.libraries | audit.runtimes
    return Sources(
        checkpoint=_checkpoint(case.checkpoint),
        revision=case.revision,
        data=tuple(file if isinstance(file, File) else described(file) for file in case.data_files),
        candidate=tuple(map(described, candidate.files())) if audit else (),
        versions=_versions(libraries),
    )


def described(path: str | PathLike[str], patterns: Iterable[str] = ("**/*",)) -> File:
    """A file's size and SHA-256. A folder's digest covers its files' names and their digests."""
    path = Path(path).absolute()
    shown = _from_project(path)
    try:
        if path.is_file():
            return File(shown, *_size_and_digest(path))
        if not path.is_dir():  # it is missing, or a pipe that cannot be read twice
            return File(shown)
        total = 0
        digest = sha256()
        for name in _names_in(path, patterns):
            size, own = _size_and_digest(path / name)
            total += size
            digest.update(f"{own}  {name}\n".encode(errors="surrogateescape"))
        return File(shown, total, digest.hexdigest())
    except OSError:
        return File(shown)


def described_checkpoint(path: str | PathLike[str]) -> File:
    return described(path, _CHECKPOINT_FILES)


def _checkpoint(given: str | PathLike[str] | File | None) -> File | None:
    if given is None or isinstance(given, File):
        return given
    if Path(given).is_absolute() or Path(given).exists():
        return described_checkpoint(given)
    return File(fspath(given))  # a name on a hub


def _names_in(folder: Path, patterns: Iterable[str]) -> list[str]:
    """The files that match, other than hidden ones such as .git and .DS_Store."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    names = (file.relative_to(folder) for file in files)
    shown = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return sorted(name.as_posix() for name in shown)


def _size_and_digest(file: Path) -> tuple[int, str]:
    status = file.stat()
    return status.st_size, _digest(file, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _digest(file: Path, version: tuple[int, ...]) -> str:
    """Each row names its files, and `version` lets a large one be read only when it has changed."""
    with file.open("rb") as opened:
        return file_digest(opened, "sha256").hexdigest()


def _from_project(path: Path) -> str:
    """Reports get uploaded and compared, so they hold no path that is only this machine's."""
    here = Path.cwd()
    roots = (each for each in (here, *here.parents) if _is_project(each))
    project = next(roots, here)
    for each in path, path.resolve():
        if each.is_relative_to(project) and ".." not in each.parts:
            return each.relative_to(project).as_posix()
    return path.name


def _is_project(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in _PROJECT_MARKERS)


def _versions(packages: Iterable[str]) -> dict[str, str]:
    """The version of each that is imported. A user's own modules seldom state one."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(packages)}
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}
