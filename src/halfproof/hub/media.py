"""Builds the case of a model whose examples are image or sound files."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from halfproof.data.media.folders import Media, pooled
from halfproof.data.source import ReadOptions
from halfproof.hub.batches import LazyBatches
from halfproof.hub.kind import CaseRequest
from halfproof.progress import progress_bar
from halfproof.tasks.base import Task
from halfproof.tasks.case import Case

_NO_LABELS = (
    "the files have no labels, so FP32's own answers stand in for them. If they have, list them "
    "in the folder's metadata.csv."
)


def examples_in(
    request: CaseRequest, read: Callable[[Path, ReadOptions], list[Media]]
) -> list[Media]:
    """The images or clips under every --data path. `read` lists those under one."""
    found = [example for path in request.paths for example in read(path, request.read_options)]
    return pooled([replace(each, target=None) for each in found] if request.no_labels else found)


def media_case(
    request: CaseRequest, model: Any, data: LazyBatches, task: Task, **options: Any
) -> Case:
    lacks_labels = data.groups[0][0].target is None and not request.no_labels
    notes = [_NO_LABELS] if lacks_labels else []
    return Case(
        request.name,
        model,
        data,
        task,
        order=data.order,
        example_text=partial(path_of, data),
        notes=notes,
        **options,
    )


def path_of(data: LazyBatches, position: int) -> str:
    """The file of the example at a position in the user's data."""
    example = data.example_at(position)
    return f"{example.path}, from {example.offset:g} s" if example.offset else str(example.path)


def with_progress(examples: Sequence[Media]) -> Iterable[Media]:
    """Iterates over the examples behind a "Checking files" progress bar."""
    return progress_bar("Checking files", sys.stderr.isatty(), examples)
