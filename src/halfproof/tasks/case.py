"""A model, its data and its task."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from os import PathLike
from typing import Any

from torch import nn
from torch.utils.data import RandomSampler

from halfproof.errors import UsageError
from halfproof.record.limits import require_positive
from halfproof.record.sources import File
from halfproof.tasks.base import Task
from halfproof.tasks.batch import Batch
from halfproof.tasks.runner import ModelCall, require_call
from halfproof.tasks.slices import Slices


@dataclass(frozen=True, eq=False)
class Case:
    """What to judge.

    model: an FP32 module, or a function that builds one, which is called for each side.
        Your own instance is never run or changed.
    data: batches of `(inputs, targets)`: a list, a DataLoader, or a function that returns them.
    reference: FP32's known scores. Without them, damaged weights pass at every precision.
    call: `call(model, *args, **kwargs)` runs in place of forward, on both sides.
    timed_batches: how many of the first batches a speed check runs.
    skip_emulated: skip a precision that the hardware only emulates, as too slow for this model.
    order: for data that was sorted, as by length, each example's position before that. Neighbours
        in the original order may be related, which the interval allows for.
    slices: parts of the data that must each be unharmed, such as languages. It is a function of a
        batch's inputs and targets that names each example's slice, or a list for all the data.
    max_slice_drop: the limit for one slice, unless the check's own limit is larger. It may be
        over 1, since an error can more than double.
    example_text: gives the text of the example at a position in the data, for failure messages.
    example_row: gives the columns that show that example to whoever labels it, for `--to-label`.
    notes: what a reader of its rows should know, such as that long texts were cut.
    checkpoint, revision: the file, the folder or the name on a hub that the weights come from.
    data_files: the files or folders that the data comes from. Each row names these and the
        checkpoint, with their sizes and digests. halfproof loads nothing from them.
    """

    name: str
    model: nn.Module | Callable[[], nn.Module] = field(repr=False)
    data: Iterable[Any] | Callable[[], Iterable[Any]] = field(repr=False)
    task: Task
    reference: Mapping[str, float] | None = None
    _: KW_ONLY
    call: ModelCall | None = field(default=None, repr=False)
    timed_batches: int = 1
    skip_emulated: bool = False
    order: Sequence[int] = field(default=(), repr=False)
    slices: Slices | None = field(default=None, repr=False)
    max_slice_drop: float = 0.05
    example_text: Callable[[int], str] | None = field(default=None, repr=False)
    example_row: Callable[[int], Mapping[str, str]] | None = field(default=None, repr=False)
    notes: Sequence[str] = ()
    checkpoint: str | PathLike[str] | File | None = None
    revision: str | None = None
    data_files: Sequence[str | PathLike[str] | File] = ()
    _started: list[Iterator[Any]] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise UsageError(f"A case's first argument is its name, not {self.name!r}.")
        if not isinstance(self.task, Task):
            raise UsageError(f"task must be one such as hp.Classification(), not {self.task!r}.")
        require_call(f"{self.name}: call", self.call)
        if not isinstance(self.timed_batches, int) or self.timed_batches < 1:
            raise UsageError(f"timed_batches must be 1 or more, not {self.timed_batches!r}.")
        if sorted(map(int, self.order)) != list(range(len(self.order))):
            raise UsageError(f"{self.name}: order must list each position once, counting from 0.")
        self._require_slices()
        for metric, score in (self.reference or {}).items():
            require_positive(f"The reference for {metric}", score)
        self._require_paths()

    def _require_paths(self) -> None:
        files = self.data_files
        is_listed = isinstance(files, list | tuple)
        if not is_listed or not all(isinstance(file, str | PathLike | File) for file in files):
            raise UsageError(f"{self.name}: data_files must be a list of paths, not {files!r:.60}.")
        if not isinstance(self.checkpoint, str | PathLike | File | None):
            found = type(self.checkpoint).__name__
            raise UsageError(f"{self.name}: checkpoint must be a path or a name, not a {found}.")
        if not isinstance(self.revision, str | None):
            raise UsageError(f"{self.name}: revision must be a string, not {self.revision!r:.60}.")

    def _require_slices(self) -> None:
        require_positive("max_slice_drop", self.max_slice_drop)
        slices: object = self.slices
        if slices is None or callable(slices):
            return
        if isinstance(slices, str | Mapping) or not isinstance(slices, Collection):
            raise UsageError(
                f"{self.name}: slices must be a function of (inputs, targets), or a list with a "
                f"name for each example, not {slices!r:.60}."
            )
        if isinstance(getattr(self.data, "sampler", None), RandomSampler):
            raise UsageError(
                f"{self.name}: the data is shuffled, so a list of slices would not line up with "
                "it. Turn shuffle off, or give slices as a function."
            )
        # A pandas column would be indexed by its labels, and not by position.
        object.__setattr__(self, "slices", list(slices))

    def build(self) -> nn.Module:
        """The FP32 model. It may be the caller's own instance, so copy it before running it."""
        model = self.model
        if not isinstance(model, nn.Module) and callable(model):
            with self._as_usage_error("building the model"):
                model = model()
        if not isinstance(model, nn.Module):
            raise UsageError(
                f"{self.name}: model must be an nn.Module or a function that returns one, "
                f"not a {type(model).__name__}."
            )
        return model

    def text_of(self, example: int) -> str | None:
        if self.example_text is None:
            return None
        text = str(self.example_text(example))
        return text if len(text) <= 160 else text[:157] + "..."

    def batches(self) -> Iterator[Batch]:
        with self._as_usage_error("reading the data"):
            yield from self._batches()

    @contextmanager
    def _as_usage_error(self, doing: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"{self.name}: {doing} raised {type(error).__name__}: {error}"
            ) from error

    def _batches(self) -> Iterator[Batch]:
        data = self.data() if callable(self.data) else self.data
        try:
            items = iter(data)
        except TypeError:
            raise UsageError(
                f"{self.name}: data must be an iterable of batches, not a {type(data).__name__}."
            ) from None
        # A half-read iterator would quietly be judged on what is left of it.
        used_up = items is data and any(items is earlier for earlier in self._started)
        if items is data:
            self._started[:] = [items]
        empty = True
        if not used_up:
            for batch in map(Batch.parse, items):
                if batch.size:
                    empty = False
                    yield batch
        if empty:
            problem = "is empty or already used up" if items is data else "is empty"
            raise UsageError(
                f"{self.name}: the data {problem}. Pass a list of batches, a DataLoader, or a "
                "function that returns fresh batches each time."
            )
