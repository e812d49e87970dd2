"""`ModelKind`, which each module in kinds/ defines, and the `CaseRequest` that it is given."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from halfproof.data.source import ReadOptions
from halfproof.hub.checkpoint import Checkpoint
from halfproof.tasks.case import Case


@dataclass(frozen=True, kw_only=True)
class CaseRequest:
    """What the user gave. `name` is the case's, and `paths` may be files or folders."""

    name: str
    paths: list[Path]
    label_map: dict[str, str]
    batch_size: int | None
    max_length: int | None
    no_labels: bool
    documents: list[Path]
    qrels: list[Path]
    fp32_index: bool
    max_new_tokens: int | None
    max_kl: float | None
    max_prompts: int | None
    read_options: ReadOptions


@dataclass(frozen=True, kw_only=True)
class ModelKind:
    """One job of one kind of model, and so one row of results.

    task: its name for `--task`. Where kinds share one, the kind that recognises the model is used.
    models: the models that it is for, in the plural, for messages.
    recognises: whether this may be the checkpoint's job. If all the kinds that say so agree on
        `models`, each is judged. Otherwise `--task` must choose, and it may choose any kind.
    build: builds the case. It reads the data before the weights, so bad data is refused early.
    options: the fields of `CaseRequest` that it reads, besides `batch_size` and `read_options`. The
        others are refused.
    """

    task: str
    models: str
    recognises: Callable[[Checkpoint], bool]
    build: Callable[[Checkpoint, CaseRequest], Case]
    options: Collection[str] = ()
