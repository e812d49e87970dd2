"""Each model's figures beside the baseline's, whether or not any is flagged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from halfproof.baselines.outputs import Movement
from halfproof.record.document import BeforeAndAfter, Change, Flag
from halfproof.record.formatting import configuration_of, grouped, main_metric, metric_name
from halfproof.record.measurements import Figure, Slot, counts_of, figures_of
from halfproof.record.rows import AccuracyResult, ModelRow, SpeedResult, TrainingResult

# The figure that each kind of flag is about, where that has another name.
_FLAGGED = {"speed-up": "speedup", "memory": "peak"}
_OF_THE_AUDIT = ("work", "share", "stored_share")


@dataclass(frozen=True)
class ComparedRow:
    """A row of the new run, with all that the baseline has on it."""

    slot: Slot
    row: ModelRow
    figures: Mapping[str, Figure]
    counts: Mapping[str, float]
    movement: Movement | None
    flags: Sequence[Flag]


def before_and_after(rows: Sequence[ComparedRow]) -> Iterator[BeforeAndAfter]:
    """A line for each configuration and thread count. The first has the accuracy row's figures."""

    def configuration(each: ComparedRow) -> tuple[object, ...]:
        return *each.slot.configuration._replace(kind=""), each.slot.repeat

    for group in sorted(grouped(rows, configuration), key=lambda group: configuration(group[0])):
        timed = [each for each in group if each.row.is_timed]
        untimed = [each for each in group if not each.row.is_timed]
        lines = [_line([*untimed, *timed[:1]]), *(_on_more_threads(each) for each in timed[1:])]
        yield from (line for line in lines if line.figures)


def _on_more_threads(compared: ComparedRow) -> BeforeAndAfter:
    """Its work is left to the first line, which may have counted it on more examples."""
    line = _line([compared])
    own = {name: each for name, each in line.figures.items() if name not in _OF_THE_AUDIT}
    return replace(line, figures=own)


def _line(rows: Sequence[ComparedRow]) -> BeforeAndAfter:
    figures: dict[str, Change] = {}
    for each in rows:
        figures = dict(_changes(each)) | figures  # both count the work, and the first saw more
    first, last = rows[0], rows[-1].row
    kinds = {flag.kind for each in rows for flag in each.flags}
    return BeforeAndAfter(
        case=last.case,
        configuration=f"{last.precision.upper()} {configuration_of(last)}",
        device=last.device,
        threads=last.threads if last.is_timed else None,
        figures=figures,
        compared=first.movement.compared if first.movement else _none_compared(first.row),
        moved=len(first.movement.examples) if first.movement else 0,
        flagged=tuple(sorted(_FLAGGED.get(kind, kind) for kind in kinds)),
    )


def _none_compared(row: ModelRow) -> int | None:
    return 0 if isinstance(row, AccuracyResult) else None


def _changes(compared: ComparedRow) -> Iterator[tuple[str, Change]]:
    row = compared.row
    figures = figures_of(row)

    def change(name: str, label: str = "") -> Change:
        old = compared.figures.get(name)
        return Change(old.value if old else None, figures[name].value, label)

    if isinstance(row, AccuracyResult) and row.metrics and main_metric(row) in figures:
        yield "score", change(main_metric(row), metric_name(row, main_metric(row)))
    if isinstance(row, TrainingResult) and "update_error" in figures:
        yield "score", change("update_error", "Update error")
    if isinstance(row, SpeedResult) and "throughput" in figures:
        yield "throughput", change("throughput", row.unit)
    if isinstance(row, SpeedResult) and "speedup" in figures:
        yield "speedup", change("speedup")
    for name, count in counts_of(row).items():
        yield name, Change(compared.counts.get(name), count)
