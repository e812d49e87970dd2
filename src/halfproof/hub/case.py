"""`hp.hub_case`, and the choice of which jobs a Hugging Face model is judged on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from halfproof.check.sources import described, described_checkpoint
from halfproof.data.source import ReadOptions
from halfproof.errors import UsageError, require_one_of
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.kind import CaseRequest, ModelKind
from halfproof.hub.kinds import KINDS
from halfproof.hub.labels import parse_label_map
from halfproof.record.sources import File
from halfproof.tasks.case import Case

PathName = str | PathLike[str]


def hub_case(
    name_or_folder: PathName,
    data_paths: PathName | Iterable[PathName],
    *,
    revision: str | None = None,
    task: str | None = None,
    label_map: Mapping[Any, Any] | str | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    name: str | None = None,
    reference: Mapping[str, float] | None = None,
    **options: Any,
) -> Case:
    """Loads a model from the hub or a folder, and its data.

    revision: a commit, tag or branch of a model on the hub. By default it is main.
    task: the job to judge. By default it follows from the model's configuration, and for a causal
        language model it is "perplexity". Its other job is "generation".
    label_map: renames the model's labels or the data's. `{"MISC": "O"}` drops a type.
    batch_size: by default, as many texts as fill 256 tokens, 8 prompts, 8 images to classify, 1
        image to detect in, or 1 clip.
    max_length: the tokens that the model sees at once.
    options: documents, qrels, fp32_index, no_labels, max_new_tokens, max_kl and max_prompts; and
        for reading files, format, token_column, tag_column, tag_names, text_column, query_column,
        document_column, label_column, slice_column, delimiter and encoding.
    """
    options |= {"label_map": label_map, "batch_size": batch_size, "max_length": max_length}
    jobs = hub_jobs(
        name_or_folder, data_paths, revision=revision, task=task, every=False, **options
    )
    _, build = jobs[0]
    case = build()
    return replace(case, name=name or case.name, reference=reference)


def hub_jobs(
    name_or_folder: PathName,
    data_paths: PathName | Iterable[PathName],
    *,
    revision: str | None = None,
    task: str | None = None,
    every: bool = True,
    label_map: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    no_labels: bool = False,
    documents: PathName | Iterable[PathName] | None = None,
    qrels: PathName | Iterable[PathName] | None = None,
    fp32_index: bool = False,
    max_new_tokens: int | None = None,
    max_kl: float | None = None,
    max_prompts: int | None = None,
    **read_options: Any,
) -> list[tuple[ModelKind, Callable[[], Case]]]:
    """Each job to judge, with a function that builds its case.

    That is the job that `task` names, or else all of the model's, or its first if not `every`.
    """
    counts = {
        "batch-size": batch_size,
        "max-new-tokens": max_new_tokens,
        "max-prompts": max_prompts,
    }
    for option, count in counts.items():
        if count is not None and count < 1:
            raise UsageError(f"--{option} must be 1 or more, not {count}.")
    if isinstance(label_map, str):
        label_map = parse_label_map(label_map)
    location = fspath(name_or_folder)
    request = CaseRequest(
        name=location,
        paths=_paths(data_paths),
        label_map={str(old): str(new) for old, new in (label_map or {}).items()},
        batch_size=batch_size,
        max_length=max_length,
        no_labels=no_labels,
        documents=_paths(documents or ()),
        qrels=_paths(qrels or ()),
        fp32_index=fp32_index,
        max_new_tokens=max_new_tokens,
        max_kl=max_kl,
        max_prompts=max_prompts,
        read_options=ReadOptions(**read_options),
    )
    if not request.paths:
        raise UsageError("There are no data files.")
    found = str(Path(location).expanduser()) if location.startswith("~/") else location
    checkpoint = Checkpoint.find(found, revision)
    own_jobs = _own_jobs(checkpoint, task)
    kinds = own_jobs if task is None else [_job_named(task, checkpoint)]
    if not every:
        kinds = kinds[:1]
    _refuse_unread_options(kinds, request)

    def build(kind: ModelKind) -> Case:
        # Baselines and waivers go by the name, so each job of a model has its own.
        is_first_job = not own_jobs or own_jobs[0] == kind
        name = location if is_first_job else f"{location}:{kind.task}"
        case = kind.build(checkpoint, replace(request, name=name))
        if request.read_options.slice_column is not None and case.slices is None:
            raise UsageError(
                "--slice-column names no slice: the data is not a table, or that column is empty."
            )
        return _with_sources(case, checkpoint, request)

    return [(kind, partial(build, kind)) for kind in kinds]


def _with_sources(case: Case, checkpoint: Checkpoint, request: CaseRequest) -> Case:
    """Digests the files now, as they were read, since they may be gone by the time of a check."""
    is_folder = Path(checkpoint.location).is_absolute()
    weights = described_checkpoint(checkpoint.location) if is_folder else File(checkpoint.location)
    files = [described(path) for path in (*request.paths, *request.documents, *request.qrels)]
    return replace(case, checkpoint=weights, revision=checkpoint.revision, data_files=files)


def _paths(given: PathName | Iterable[PathName]) -> list[Path]:
    if isinstance(given, str | PathLike):
        return [Path(given)]
    return [Path(path) for path in given]


def _recognising(checkpoint: Checkpoint) -> list[ModelKind]:
    return [kind for kind in KINDS if kind.recognises(checkpoint)]


def _own_jobs(checkpoint: Checkpoint, task: str | None) -> list[ModelKind]:
    """The jobs that the checkpoint is clearly for. If that is unclear, `task` must name one."""
    kinds = _recognising(checkpoint)
    if len({kind.models for kind in kinds}) == 1:
        return kinds
    if task is not None:
        return []
    tasks = ", ".join(dict.fromkeys(kind.task for kind in kinds or KINDS))
    if kinds:
        raise UsageError(f"{checkpoint.name} does not say what it is for. Give --task: {tasks}.")
    models = ", ".join(dict.fromkeys(kind.models for kind in KINDS))
    raise UsageError(
        f"{checkpoint.name} is a {checkpoint.wrapper or checkpoint.architecture}, and hf: "
        f"recognises {models}.\nIf it is one of those, give --task: {tasks}. Write an hp.Case for "
        "any other."
    )


def _job_named(task: str, checkpoint: Checkpoint) -> ModelKind:
    """The job that --task names.

    Where kinds share the name, as text and image classifiers do, the model's type decides.
    """
    require_one_of("task", task, list(dict.fromkeys(kind.task for kind in KINDS)))
    possible = _recognising(replace(checkpoint, trusts_architecture=False))
    return next(kind for kind in _recognising(checkpoint) + possible + KINDS if kind.task == task)


def unread_options(kinds: Iterable[ModelKind]) -> list[str]:
    """The options that other kinds of model take, but none of `kinds` does."""
    read = {option for kind in kinds for option in kind.options}
    return sorted({option for kind in KINDS for option in kind.options} - read)


def _refuse_unread_options(kinds: list[ModelKind], request: CaseRequest) -> None:
    for option in unread_options(kinds):
        if getattr(request, option):
            flag = "--" + option.replace("_", "-")
            raise UsageError(f"{flag} does not apply to the {kinds[0].task} of {kinds[0].models}.")
