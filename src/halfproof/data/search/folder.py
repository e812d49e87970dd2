"""Finds the files of a BEIR folder: corpus.jsonl, queries.jsonl, and a file in qrels/ a split."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from halfproof.errors import UsageError


class SearchFiles(NamedTuple):
    queries: Sequence[Path]
    documents: Sequence[Path]
    qrels: Sequence[Path]


def with_folder_opened(given: SearchFiles, wants_qrels: bool) -> SearchFiles:
    """If the queries are a BEIR folder, its files stand in for any others that are not given."""
    folder = next((path for path in given.queries if path.is_dir()), None)
    if folder is None:
        return given
    if len(given.queries) > 1:
        raise UsageError(
            f"{folder} is a benchmark with its own ids, so it cannot be pooled with more --data. "
            "Check each by itself."
        )
    queries = [_file_in(folder, "queries.jsonl")]
    documents = given.documents or [_file_in(folder, "corpus.jsonl")]
    if given.qrels or not wants_qrels:
        return SearchFiles(queries, documents, given.qrels)
    return SearchFiles(queries, documents, _only_split(folder))


def _file_in(folder: Path, name: str) -> Path:
    if not (folder / name).exists():
        raise UsageError(
            f"{folder} has no {name}. A BEIR folder holds corpus.jsonl, queries.jsonl and qrels/. "
            "Give files with other names as --data, --documents and --qrels."
        )
    return folder / name


def _only_split(folder: Path) -> list[Path]:
    """The folder's qrels, if it has any. Models are trained on some splits, so none is guessed."""
    found = [*folder.glob("qrels/[!.]*"), *folder.glob("qrels*")]
    splits = sorted(path for path in found if path.is_file())
    if len(splits) > 1:
        example = next((path for path in splits if path.name == "test.tsv"), splits[0])
        raise UsageError(
            f"{folder} has the qrels {', '.join(path.name for path in splits)}. Choose the split, "
            f"as in --qrels {example}"
        )
    return splits
