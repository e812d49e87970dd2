"""A run's results, from which every table is rendered."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal

from halfproof.record.environment import Machine, RunInfo
from halfproof.record.fields import About, Boolean, Checked, Count, Finite, Stored
from halfproof.record.measurements import Night
from halfproof.record.recommendation import Recommendation
from halfproof.record.rows import Row

SCHEMA: Final = 1
FILE_NAME = "results.json"
_UNDATED = RunInfo()

_Lines = tuple[str, ...]


@dataclass(frozen=True)
class Flag:
    kind: str
    message: str


@dataclass(frozen=True)
class Change:
    before: Annotated[Finite | None, About("Null if the baseline lacks it.")]
    after: Finite
    label: Annotated[str, About("A score's name, or what a throughput counts.")] = ""


@dataclass(frozen=True)
class BeforeAndAfter:
    """One configuration of a model, at one thread count."""

    case: str
    configuration: str
    device: str
    threads: Count | None
    figures: Annotated[
        dict[str, Change],
        About("Of score, throughput, speedup, weights, peak, work, share and stored_share."),
    ]
    compared: Annotated[Count | None, About("The examples whose outputs were compared.")] = None
    moved: Annotated[Count, About("Those of them that moved by more than rounding.")] = 0
    flagged: Annotated[_Lines, About("The figures that have a flag, and any other flags.")] = ()


@dataclass(frozen=True)
class Comparison:
    baseline: str
    flags: tuple[Flag, ...] = ()
    accepted: Annotated[
        tuple[Flag, ...], About("What would have been flagged, had it not been accepted.")
    ] = ()
    figures: tuple[BeforeAndAfter, ...] = ()
    changes: _Lines = ()
    notes: _Lines = ()


@dataclass(frozen=True, kw_only=True)
class Document(Stored):
    """A run's results.json.

    Later releases may add keys without changing the version. A number that is not finite is null.
    """

    schema: Literal[1]
    run: RunInfo = _UNDATED
    machine: Machine
    complete: Annotated[Boolean, About("False if the run stopped before its last test.")]
    problems: Annotated[_Lines, About("What failed the run without leaving a row.")] = ()
    notes: Annotated[_Lines, About("What a reader should know, but did not fail the run.")] = ()
    unjudged: Annotated[
        _Lines, About("What was asked for and left no row, such as a skipped test.")
    ] = ()
    comparison: Comparison | None = None
    baseline: Annotated[
        tuple[Night, ...] | None, About("The nights that this run hands on, the oldest first.")
    ] = None
    recommendation: Annotated[
        Recommendation | None, About("Only `halfproof recommend` makes one.")
    ] = None
    results: Annotated[tuple[Row, ...], Checked(fail_fast=True)]

    def __eq__(self, other: object) -> bool:
        """Compares them as stored, since a NaN does not equal itself."""
        return isinstance(other, Document) and self.run == other.run and self._json == other._json

    @property
    def objections(self) -> list[str]:
        """What fails a run whatever its rows' verdicts."""
        flags = self.comparison.flags if self.comparison else ()
        stopped = [] if self.complete else ["The run stopped before its last test."]
        return [*stopped, *self.problems, *(flag.message for flag in flags)]


def new_document(
    machine: Mapping[str, Any],
    rows: Iterable[Row],
    *,
    complete: bool,
    problems: Iterable[str] = (),
    notes: Iterable[str] = (),
    unjudged: Iterable[str] = (),
    run: RunInfo | None = None,
) -> Document:
    """`problems` and `unjudged` describe what left no row. Only `problems` fail the run."""
    from halfproof.record.schema import MACHINE

    return Document(
        schema=SCHEMA,
        run=run or RunInfo.now(),
        machine=MACHINE.validate_python(machine),
        complete=complete,
        problems=tuple(problems),
        notes=tuple(notes),
        unjudged=tuple(unjudged),
        results=tuple(rows),
    )
