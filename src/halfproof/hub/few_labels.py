"""Gives a classifier's unlabelled examples the labels that other files have for them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from halfproof.data.examples import Text, TextPair
from halfproof.data.source import Source
from halfproof.data.to_label import (
    KEY,
    GivenLabel,
    holds_given_labels,
    key_of,
    read_given_labels,
)
from halfproof.errors import UsageError
from halfproof.record.formatting import counted

Classified = TypeVar("Classified", Text, TextPair)


def split_off_labels(sources: Sequence[Source]) -> tuple[list[Source], list[GivenLabel]]:
    """The files of examples, and the labels in the files that `--to-label` wrote."""
    of_examples = [source for source in sources if not holds_given_labels(source)]
    if not of_examples:
        raise only_labels(sources[0].path)
    of_labels = filter(holds_given_labels, sources)
    return of_examples, [label for source in of_labels for label in read_given_labels(source)]


def only_labels(path: Path) -> UsageError:
    return UsageError(
        f"{path} holds only the examples to label. Give the data that they came from too, as "
        "another --data."
    )


def labels_by_key(
    given: Iterable[GivenLabel], keys: Iterable[str], notes: list[str]
) -> dict[str, GivenLabel]:
    """The labels of the examples that have these keys. Any others get a note."""
    wanted = set(keys)
    found: dict[str, GivenLabel] = {}
    strays = []
    for each in given:
        if each.key not in wanted:
            strays.append(each)
        elif found.setdefault(each.key, each).label.casefold() != each.label.casefold():
            first = found[each.key]
            raise UsageError(
                f"{each.path}, line {each.line}: the label is {each.label!r:.60}, but the same "
                f"example is {first.label!r:.60} at {first.path}, line {first.line}."
            )
    if strays:
        notes.append(
            f"{counted(len(strays), 'label')} went unused, as the data has no such unlabelled "
            f"example (see {strays[0].path}, line {strays[0].line})."
        )
    return found


def with_labels(
    examples: Sequence[Classified], given: Sequence[GivenLabel], notes: list[str]
) -> tuple[list[Classified], dict[str, str]]:
    """The examples with every label that is known, and the place where each label first appears.

    A labelled example that another file has without a label is not a second example.
    """
    unlabelled = {_key(each): each.path for each in examples if not each.label}
    kept = []
    labels = list(given)
    for each in examples:
        if each.label and unlabelled and unlabelled.get(_key(each), each.path) != each.path:
            labels.append(GivenLabel(_key(each), each.label, each.path, each.line))
        else:
            kept.append(each)

    found = labels_by_key(labels, unlabelled, notes)
    places: dict[str, str] = {}
    for position, each in enumerate(kept):
        labeller = each if each.label else found.get(_key(each))
        if labeller:
            places.setdefault(labeller.label, f"{labeller.path}, line {labeller.line}")
            kept[position] = replace(each, label=labeller.label)
    return kept, places


def row_to_label(examples: Sequence[Text | TextPair], position: int) -> dict[str, str]:
    example = examples[position]
    return {KEY: _key(example), **_texts(example)}


def _texts(example: Text | TextPair) -> dict[str, str]:
    if isinstance(example, TextPair):
        return {"first_text": example.query, "second_text": example.document}
    return {"text": example.text}


def _key(example: Text | TextPair) -> str:
    return key_of("\0".join(_texts(example).values()).encode(errors="replace"))
