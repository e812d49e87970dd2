"""Tag sequences to typed chunks, by conlleval's rules."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from halfproof.errors import UsageError

Span = tuple[int, int]

# BILOU and BMES spell the same positions as BIOES.
_POSITIONS = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}


@lru_cache(maxsize=4096)
def split_tag(tag: str) -> tuple[str, str]:
    """A tag's position (B, I, E, S or O) and its type. A bare B or I has the type ""."""
    if tag == "O":
        return "O", ""
    prefix, _, kind = tag.partition("-")
    if prefix not in _POSITIONS:
        raise UsageError(
            f"{tag!r} is not a chunk tag. Expected O, or a type after B-, I-, E-, S-, L- or U-."
        )
    return _POSITIONS[prefix], kind


def as_chunk_tags(labels: Sequence[str]) -> list[str]:
    """Checks a tag set. In one with no positions, such as parts of speech, a token is a chunk."""
    if not labels or not all(isinstance(label, str) for label in labels):
        raise UsageError("Tagging needs the tags' names in the order of their ids, such as B-PER.")
    # "B_PER" and "PER-B" mean positions too. Scoring those token by token would flatter them.
    positioned = any(re.search(r"^[BIESLU][-_]|[-_][BI]$", label, re.I) for label in labels)
    if not positioned and not set(labels) <= {"O", *_POSITIONS}:
        return [label if label == "O" else f"S-{label}" for label in labels]
    for label in labels:
        split_tag(label)
    return list(labels)


def chunks(tags: Iterable[str]) -> dict[Span, str]:
    """Each chunk's type, keyed by (start, end) with the end exclusive.

    Reads IOB1, IOB2, BIOES and BILOU alike. An I- that continues nothing opens a chunk.
    """
    found: dict[Span, str] = {}
    start, open_kind, index = 0, None, -1
    for index, tag in enumerate(tags):
        position, kind = split_tag(tag)
        if open_kind is not None and (position in "BSO" or kind != open_kind):
            found[start, index] = open_kind
            open_kind = None
        if open_kind is None and position != "O":
            start, open_kind = index, kind
        if position in "ES":
            found[start, index + 1] = kind
            open_kind = None
    if open_kind is not None:
        found[start, index + 1] = open_kind
    return found
