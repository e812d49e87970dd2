"""Helpers that add a note to a text model's row when examples are unlabelled, repeated or cut."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol, TypeVar

from halfproof.data.examples import Example, place
from halfproof.data.source import Source
from halfproof.errors import UsageError
from halfproof.hub.kind import CaseRequest

T = TypeVar("T")

NO_LABELS = (
    "the data has no labels, so FP32's own answers stand in for them. If it has, name their "
    "column with {option}."
)


def are_labelled(
    request: CaseRequest, found: Iterable[tuple[Source, bool]], option: str, notes: list[str]
) -> bool:
    """Whether to judge by the data's labels. Raises if only some of the files have them.

    found: each file, and whether it has labels. It is not iterated under --no-labels.
    """
    if request.no_labels:
        return False
    is_labelled = all_labelled(found)
    if not is_labelled:
        notes.append(NO_LABELS.format(option=option))
    return is_labelled


def all_labelled(found: Iterable[tuple[Source, bool]]) -> bool:
    """Whether the files have labels. Raises if only some of them do."""
    paths = {has_labels: source.path for source, has_labels in found}
    if len(paths) > 1:
        raise UsageError(
            f"{paths[True]} has labels, but {paths[False]} has none. To judge both by FP32's own "
            "answers, give --no-labels."
        )
    return True in paths


def distinct(
    items: Sequence[T], key: Callable[[T], Hashable], noun: str, notes: list[str]
) -> list[T]:
    """Drops repeats, which would narrow the interval with no new evidence."""
    kept: dict[Hashable, T] = {}
    for item in items:
        kept.setdefault(key(item), item)
    repeats = len(items) - len(kept)
    if repeats:
        notes.append(f"{repeats:,} of {len(items):,} {noun} repeat others, and count once.")
    return list(kept.values())


def note_cut(cut: Sequence[Example], total: int, noun: str, limit: int, notes: list[str]) -> None:
    if cut:
        notes.append(
            f"{len(cut):,} of {total:,} {noun} are cut to {limit:,} tokens, as in serving (see "
            f"{place(cut[0])}). --max-length sets that."
        )


class Sliced(Protocol):
    @property
    def slice(self) -> str: ...


def slices_of(examples: Iterable[Sliced]) -> list[str] | None:
    """`Case.slices`, from the --slice-column."""
    names = [example.slice for example in examples]
    return names if any(names) else None


def describe_example(examples: Sequence[Example], position: int) -> str:
    """An example's text after its file and line, since batching by length loses their order."""
    example = examples[position]
    return f"{example.path.name}:{example.line}: {example.text}"
