"""A Hugging Face model and its data to cases."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from halfproof.data.source import ReadOptions
from halfproof.errors import UsageError, require_one_of
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.kind import Kind, Request
from halfproof.hub.kinds import KINDS
from halfproof.hub.labels import parse_label_map
from halfproof.tasks.case import Case

PathName = str | PathLike[str]


def hub_case(
    name_or_folder: PathName,
    data_paths: PathName | Iterable[PathName],
    *,
    task: str | None = None,
    label_map: Mapping[Any, Any] | str | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    name: str | None = None,
    reference: Mapping[str, float] | None = None,
    **read_options: Any,
) -> Case:
    """Loads a model from the hub or a folder, and its data.

    task: the job to judge. By default it follows from the model's configuration.
    label_map: renames the model's labels or the data's. `{"MISC": "O"}` drops a type.
    batch_size: by default, as many examples as fill 256 tokens.
    max_length: the tokens in one window. Longer examples take several.
    read_options: format, token_column, tag_column, tag_names, text_column, label_column,
        delimiter and encoding.
    """
    options = {"label_map": label_map, "batch_size": batch_size, "max_length": max_length}
    _, case = next(hub_cases(name_or_folder, data_paths, task=task, **options, **read_options))
    return replace(case, name=name or case.name, reference=reference)


def hub_cases(
    name_or_folder: PathName,
    data_paths: PathName | Iterable[PathName],
    *,
    task: str | None = None,
    label_map: Any = None,
    batch_size: Any = None,
    max_length: Any = None,
    **read_options: Any,
) -> Iterator[tuple[str, Case]]:
    """Each of the model's jobs, or the one that `task` names: its task, and its case."""
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"--batch-size must be 1 or more, not {batch_size}.")
    if isinstance(label_map, str):
        label_map = parse_label_map(label_map)
    location = fspath(name_or_folder)
    request = Request(
        name=location,
        paths=_paths(data_paths),
        label_map={str(old): str(new) for old, new in (label_map or {}).items()},
        batch_size=batch_size,
        max_length=max_length,
        read_options=ReadOptions(**read_options),
    )
    if not request.paths:
        raise UsageError("There are no data files.")
    checkpoint = Checkpoint.find(
        str(Path(location).expanduser()) if location[:2] == "~/" else location
    )
    guesses = [kind for kind in KINDS if kind.recognises(checkpoint)]
    kinds = _chosen(checkpoint, guesses, task)
    _refuse_unread_options(kinds, request)
    for kind in kinds:
        # Baselines and waivers go by the name, so each job of a model has its own.
        name = location if guesses[:1] in ([], [kind]) else f"{location}:{kind.task}"
        yield kind.task, kind.build(checkpoint, replace(request, name=name))


def _paths(given: PathName | Iterable[PathName]) -> list[Path]:
    return [Path(path) for path in ([given] if isinstance(given, str | PathLike) else given)]


def _chosen(checkpoint: Checkpoint, guesses: list[Kind], task: str | None) -> list[Kind]:
    tasks = list(dict.fromkeys(kind.task for kind in KINDS))
    if task is not None:
        require_one_of("task", task, tasks)
        return [next(kind for kind in guesses + KINDS if kind.task == task)]
    if not guesses:
        models = ", ".join(dict.fromkeys(kind.models for kind in KINDS))
        raise UsageError(
            f"{checkpoint.name} is a {checkpoint.architecture}. hf: recognises {models}. If it is "
            f"one of those, give --task: {', '.join(tasks)}. Write an hp.Case for any other."
        )
    return guesses


def _refuse_unread_options(kinds: list[Kind], request: Request) -> None:
    read = {option for kind in kinds for option in kind.options}
    for option in sorted({option for kind in KINDS for option in kind.options} - read):
        if getattr(request, option) not in (None, {}, []):
            flag = "--" + option.replace("_", "-")
            raise UsageError(f"{flag} does not apply to the {kinds[0].task} of {kinds[0].models}.")
