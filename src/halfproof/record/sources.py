"""What a row was measured on: its files, its libraries and its batches."""

from dataclasses import dataclass, field
from typing import Annotated

from halfproof.record.fields import About, Count

_SHOWN_DIGITS = 12


@dataclass(frozen=True)
class File:
    """A file or a folder. It has no size or digest if it could not be read."""

    path: Annotated[str, About("Relative to the project, or only the name if it lies outside.")]
    size: Annotated[Count | None, About("In bytes.")] = None
    sha256: str | None = None

    def identity(self, revision: str | None = None) -> str:
        """The start of its digest, and any revision, for a reader."""
        return ", ".join(filter(None, [(self.sha256 or "")[:_SHOWN_DIGITS], revision]))


@dataclass(frozen=True)
class Sources:
    checkpoint: Annotated[File | None, About("For a model on a hub, `path` is its name.")] = None
    revision: str | None = None
    data: tuple[File, ...] = ()
    candidate: Annotated[tuple[File, ...], About("The files of an exported model.")] = ()
    versions: Annotated[dict[str, str], About("Of the libraries that ran it.")] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class Workload:
    """The batches on which a row's work and memory were counted, since both depend on them."""

    examples: Annotated[Count, About("Those that the audit ran.")] = 0
    digest: Annotated[Count, About("16 bits, which are too few to look an input up by.")] = 0

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(self.examples + other.examples, (self.digest + other.digest) % 2**16)
