"""What each model's rows were measured on: the checkpoint, the data, the files and libraries."""

from collections.abc import Iterator, Sequence

from halfproof.record.formatting import grouped, size
from halfproof.record.rows import Result
from halfproof.record.sources import File, Sources
from halfproof.report.tables import Table, without_empty_columns


def table(rows: Sequence[Result]) -> Table:
    """What a model's rows share is listed once."""
    lines: list[tuple[str, ...]] = []
    for group in grouped(rows, lambda row: row.case):
        found = [row.sources for row in group if row.sources]
        files = dict.fromkeys(line for sources in found for line in _files(sources))
        versions = {name: number for each in found for name, number in each.versions.items()}
        own = [*files, ("Libraries", _listed(versions), "", "")] if versions else list(files)
        lines += [(group[0].case, *line) for line in own]
    headers = ["Model", "Part", "Name", "Size", "SHA-256 or revision"]
    return without_empty_columns(Table("What was judged", headers, lines))


def in_words(sources: Sources) -> list[str]:
    """For one row's evidence."""
    files = [f"{part}: {', '.join(filter(None, facts))}" for part, *facts in _files(sources)]
    return [*files, f"Libraries: {_listed(sources.versions)}"] if sources.versions else files


def _files(sources: Sources) -> Iterator[tuple[str, str, str, str]]:
    if sources.checkpoint:
        yield _file("Checkpoint", sources.checkpoint, sources.revision)
    yield from (_file("Data", file) for file in sources.data)
    yield from (_file("Candidate", file) for file in sources.candidate)


def _file(part: str, file: File, revision: str | None = None) -> tuple[str, str, str, str]:
    return part, file.path, "" if file.size is None else size(file.size), file.identity(revision)


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {number}" for name, number in sorted(versions.items()))
