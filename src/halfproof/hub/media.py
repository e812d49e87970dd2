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
from halfproof.hub.notes import slices_of
from halfproof.progress import progress_bar
from halfproof.tasks.base import Task
from halfproof.tasks.case import Case

_NO_LABELS = (
    "the files have no labels, so FP32's own answers stand in for them. If they have, list them "
    "in the folder's metadata.csv."
)


def examples_in(
    request: CaseRequest, read: Callable[[Path, ReadOptions], list[Media]], may_mix: bool = False
) -> list[Media]:
    """The images or clips under every --data path. `read` lists those under one.

    may_mix: allows that only some of them have labels.
    """
    found = [example for path in request.paths for example in read(path, request.read_options)]
    examples = pooled(found, may_mix or request.no_labels)
    return [replace(each, target=None) for each in examples] if request.no_labels else examples


def media_case(
    request: CaseRequest,
    model: Any,
    data: LazyBatches,
    task: Task,
    notes: Sequence[str] = (),
    **options: Any,
) -> Case:
    examples = data.examples
    if not request.no_labels and all(example.target is None for example in examples):
        notes = [*notes, _NO_LABELS]
    return Case(
        request.name,
        model,
        data,
        task,
        order=data.order,
        slices=slices_of(examples),
        example_text=partial(path_of, data),
        notes=notes,
        **options,
    )


def path_of(data: LazyBatches, position: int) -> str:
    """The file of the example at a position in the user's data."""
    example = data.examples[position]
    return f"{example.path}, from {example.offset:g} s" if example.offset else str(example.path)


def with_progress(examples: Sequence[Media]) -> Iterable[Media]:
    """Iterates over the examples behind a "Checking files" progress bar."""
    return progress_bar("Checking files", sys.stderr.isatty(), examples)
