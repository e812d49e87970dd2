"""Writes a report's files. They are always of one run, and one process at a time has the folder."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from halfproof.record.files import staged
from halfproof.record.runs import Runs
from halfproof.report.figures import to_csv
from halfproof.report.page import page
from halfproof.report.render import markdown

RENDERINGS = ("report.md", "report.csv", "report.html")
# Long enough for a process that only writes a report, as xdist's first worker does.
_SECONDS_TO_WAIT = 3


def write_report(folder: Path, runs: Runs) -> None:
    with emptied_and_held(folder, RENDERINGS), staged(renderings(folder, runs)):
        pass


def renderings(folder: Path, runs: Runs) -> dict[Path, str]:
    rows = {name: document.results for name, document in runs.columns.items()}
    texts = markdown(runs.columns), to_csv(rows), page(runs)
    return {folder / name: text for name, text in zip(RENDERINGS, texts, strict=True)}


@contextmanager
def emptied_and_held(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """Removes these files, which takes no space. The lock dies with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(folder / ".lock", timeout=_SECONDS_TO_WAIT))
        except Timeout:
            raise OSError(f"another run is using {folder}. Give each its own folder.") from None
        except OSError:  # no room for the lock, so nobody holds it
            remove(folder, names)
            raise
        remove(folder, names)
        yield


def remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


def append_to_step_summary(text: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a", encoding="utf-8") as summary:
            summary.write(text and f"\n{text}")
