"""What the report says about models' rows, apart from how it is laid out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from halfproof.record.formatting import (
    TRAINING_ERRORS,
    configuration_of,
    counted,
    error_in,
    explained,
    formatted,
    grouped,
    interval,
    metric_name,
    name_of,
    red_first,
    score_form,
    title_of,
    verdict_of,
)
from halfproof.record.row_types import AuditRecord, DiagnosisRecord
from halfproof.record.rows import (
    ERROR,
    AccuracyResult,
    Result,
    Score,
    SliceScore,
    SpeedResult,
    Speedup,
    Throughput,
    TrainingResult,
    of_kind,
)
from halfproof.record.verdicts import RED, Cause
from halfproof.report.rates import reconciled

_MOST_CLASSES = 200
_MOST_MODULES = 30


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def numeric(self) -> list[bool]:
        """Which columns to align on the right."""
        return [
            column > 0
            and all(re.fullmatch(r"[-\d.,%]*(e[-+]\d+)?", row[column]) for row in self.rows)
            for column in range(len(self.headers))
        ]

    def without(self, header: str) -> "Table":
        """Drops the last column of that name, if there is one."""
        matches = [column for column, each in enumerate(self.headers) if each == header]
        if not matches:
            return self
        return self.only([column for column in range(len(self.headers)) if column != matches[-1]])

    def only(self, columns: Sequence[int]) -> "Table":
        headers = [self.headers[column] for column in columns]
        return Table(
            self.title, headers, [[row[column] for column in columns] for row in self.rows]
        )


def details(rows: Sequence[Result], *, by_class: bool = True) -> Iterator[Table]:
    """The speed, accuracy and training tables of each model, precision and device."""
    for group in grouped(reconciled(rows), lambda row: (row.case, row.precision, row.device)):
        title = title_of(group[0])
        timed = [(row, row.throughput) for row in of_kind(SpeedResult, group) if row.throughput]
        scored = [row for row in of_kind(AccuracyResult, group) if row.metrics]
        if timed:
            yield _speed(title, timed)
        if scored:
            yield _accuracy(title, scored)
        shown = [(r, name) for r in scored for name, each in r.classes.items() if each.shown]
        if shown and by_class:
            yield _classes(f"{title}: by type", shown)
        harmed = [(row, each) for row in scored for each in row.slices if each.cause]
        if harmed:
            yield _slices(f"{title}: the worst slices", harmed)
        yield from (_training(title, row) for row in of_kind(TrainingResult, group) if row.metrics)


def remarks(rows: Sequence[Result]) -> list[str]:
    """Why each row that failed or stayed open did so, and every warning."""
    lines = []
    for row in red_first(rows):
        if row.verdict in RED:
            lines.append(explained(row))
        if isinstance(row, AccuracyResult) and row.diagnosis:
            lines.append(f"{name_of(row)}: {row.diagnosis['summary']}")
        lines += [f"{name_of(row)}: {warning}" for warning in row.warnings]
    return lines


def evidence(row: Result) -> Iterator[Table]:
    """The tables that stand behind one row's verdict."""
    if isinstance(row, AccuracyResult):
        if row.diagnosis:
            yield from _diagnosis(row.diagnosis)
        if row.changed_examples:
            yield _changed_examples(row)
        if row.slices:
            yield _slices("The worst slices", [(row, each) for each in row.slices])
    if isinstance(row, TrainingResult) and row.tensors:
        yield _tensors(row)
    if row.audit:
        yield from _audit(row, row.audit)
    if isinstance(row, AccuracyResult) and row.classes:
        names = sorted(row.classes, key=lambda name: -(_f1_drop(row, name) or 0))
        title = "Scores by class, the largest drop first"
        if len(names) > _MOST_CLASSES:
            title += f" ({_MOST_CLASSES} of {len(names):,})"
        yield _classes(title, [(row, name) for name in names[:_MOST_CLASSES]])


def _changed_examples(row: AccuracyResult) -> Table:
    lines = [[str(each.index), each.text or "", each.change] for each in row.changed_examples]
    title = f"The worst of the {row.changed:,} examples that changed"
    return without_empty_columns(Table(title, ["Example", "Text", "Change"], lines))


def _audit(row: Result, audit: AuditRecord) -> Iterator[Table]:
    work = {f"computed in {name}": count for name, count in audit["multiply_adds"].items()}
    work |= {f"estimated, in {place}": count for place, count in audit["uncounted"].items()}
    total = sum(work.values()) or 1
    lines = [[name, f"{count:,}", f"{count / total:.1%}"] for name, count in work.items()]
    if row.stored_share is not None:
        lines.insert(0, [f"with weights stored in {row.precision}", "", f"{row.stored_share:.1%}"])
    if lines:
        found = "the precision is not verified" if row.is_unverified else "what really ran"
        yield Table(f"Audit: {found}", ["", "Multiply-adds", "Share"], lines)
    layers = audit["skipped_layers"]
    if layers:
        title = f"{counted(len(layers), 'layer')} not in {row.precision.upper()}"
        yield Table(title, ["Layer"], [[layer] for layer in layers])


def _diagnosis(diagnosis: DiagnosisRecord) -> Iterator[Table]:
    culprits = diagnosis["culprits"]
    if culprits:
        lines = [[each["module"], each["kind"], each["evidence"]] for each in culprits]
        yield Table("Diagnosis: keep these in FP32", ["Module", "Fault", "Evidence"], lines)
    # An error that is not finite is stored as null, and goes first.
    ranked = sorted(
        diagnosis["modules"], key=lambda m: (m["error"] is not None, -(m["error"] or 0))
    )
    lines = [
        [m["name"], *(formatted(x, ".3g") or "inf" for x in (m["error"], m["peak"], m["headroom"]))]
        for m in ranked[:_MOST_MODULES]
    ]
    if lines:
        headers = ["Module", "Own error", "Peak", "FP16 headroom (x)"]
        yield Table("The modules with the largest error", headers, lines)


def _speed(title: str, timed: Sequence[tuple[SpeedResult, Throughput]]) -> Table:
    first, _ = timed[0]
    precision = first.precision.upper()
    is_low = precision != "FP32"
    has_two_baselines = any(row.stock_speedup for row, _ in timed)

    headers = ["", "Configuration", "Native FP32", "FP32"]
    if is_low:
        headers += [precision, f"{precision}/FP32", "Interval"]
    else:
        headers += ["FP32/Baseline" if has_two_baselines else "FP32/Native", "Interval"]
    if has_two_baselines:
        headers += [f"{precision}/Native", "Interval"]
    headers += ["Limit", "Verdict"]

    lines = []
    for row, rates in timed:
        line = [_rate_name(row), configuration_of(row)]
        line += [formatted(rates.native_fp32, ".2f"), formatted(rates.fp32, ".2f")]
        if is_low:
            line.append(formatted(rates.value, ".2f"))
        line += _ratio_and_interval(row.speedup)
        if has_two_baselines:
            line += _ratio_and_interval(row.over_stock)
        line += [formatted(row.speedup.limit if row.speedup else None, "g"), verdict_of(row)]
        lines.append(line)

    is_emulated = all(row.cause == Cause.NO_HARDWARE for row, _ in timed)
    subject = f"emulated speed on {first.examples} examples" if is_emulated else "speed"
    return Table(f"{title}: {subject}", headers, lines)


def _ratio_and_interval(speedup: Speedup | None) -> list[str]:
    if speedup is None:
        return ["", ""]
    return [formatted(speedup.value, ".2f"), interval(speedup, ".2f")]


def _rate_name(row: SpeedResult) -> str:
    rate = "FPS" if row.unit == "examples" else f"{row.unit.capitalize()}/s"
    return f"{rate} ({counted(row.threads, 'thread')})" if row.threads else rate


def _accuracy(title: str, rows: Sequence[AccuracyResult]) -> Table:
    def figures(row: AccuracyResult, name: str) -> list[str]:
        score = _as_worsening(row.metrics[name])
        form = score_form(score, 5)
        sides = [formatted(side, form) for side in (score.fp32, score.value, score.drop)]
        if row.is_distance(name):
            sides = ["", error_in(score, 5), ""]
        return [*sides, interval(score, form), formatted(score.limit, ".3g")]

    lines = [
        [
            metric_name(row, name),
            configuration_of(row),
            *figures(row, name),
            verdict_of(row) if position == 0 else "",
        ]
        for row in rows
        for position, name in enumerate(row.metrics)
    ]
    sides = ["FP32", _side(rows[0])]
    headers = ["", "Configuration", *sides, "Worse by", "Interval", "Limit", "Verdict"]
    table = Table(f"{title}: accuracy on {rows[0].examples:,} examples", headers, lines)
    return without_empty_columns(table) if rows[0].is_distance(ERROR) else table


def _as_worsening(score: Score) -> Score:
    """The score with `drop` and its bounds signed like the limit, so that positive is worse.

    A row stores FP32 minus the low precision, which is negative when an error rises.
    """
    if score.higher_is_better:
        return score

    def negated(value: float | None) -> float | None:
        return None if value is None else -value

    return replace(
        score, drop=negated(score.drop), lower=negated(score.upper), upper=negated(score.lower)
    )


def _training(title: str, row: TrainingResult) -> Table:
    lines = [
        [
            TRAINING_ERRORS.get(name, name).capitalize(),
            error_in(score, 4),
            formatted(score.limit, ".3g"),
            verdict_of(row) if position == 0 else "",
        ]
        for position, (name, score) in enumerate(row.metrics.items())
    ]
    headers = ["", "Error from FP32", "Limit", "Verdict"]
    return Table(f"{title}: training for {counted(row.steps, 'step')}", headers, lines)


def _tensors(row: TrainingResult) -> Table:
    lines = [
        [
            each.name,
            *(formatted(x, ".4f") or "inf" for x in (each.update_error, each.gradient_error)),
        ]
        for each in row.tensors
    ]
    lines += [[f"{name} (no true gradient)", "", ""] for name in row.left_out]
    return Table("Error by tensor, the worst first", ["Tensor", "Update", "First gradient"], lines)


def _classes(title: str, classes: Sequence[tuple[AccuracyResult, str]]) -> Table:
    def line(row: AccuracyResult, name: str) -> list[str]:
        entry = row.classes[name]
        scores = [entry.metrics.get(metric) for metric in ("precision", "recall", "f1")]
        return [
            name,
            configuration_of(row),
            f"{entry.gold:,}",
            " / ".join(formatted(score.fp32, ".4f") if score else "" for score in scores),
            " / ".join(formatted(score.value, ".4f") if score else "" for score in scores),
            formatted(_f1_drop(row, name), ".4f"),
        ]

    sides = [f"{side} P / R / F1" for side in ("FP32", _side(classes[0][0]))]
    count = "FP32's answers" if "agreement" in classes[0][0].metrics else "Gold"
    headers = ["", "Configuration", count, *sides, "F1 worse by"]
    return Table(title, headers, [line(*each) for each in classes])


def _slices(title: str, slices: Sequence[tuple[AccuracyResult, SliceScore]]) -> Table:
    def line(row: AccuracyResult, part: SliceScore) -> list[str]:
        score = _as_worsening(part.score)
        form = score_form(score, 4)
        return [
            part.name,
            configuration_of(row),
            f"{part.examples:,}",
            metric_name(row, part.metric) if part.metric in row.metrics else part.metric,
            *(formatted(side, form) for side in (score.fp32, score.value, score.drop)),
            formatted(score.limit, ".3g"),
            _slice_verdict(part.cause, score),
        ]

    sides = ["FP32", _side(slices[0][0]), "Worse by", "Limit for one slice", "Verdict"]
    headers = ["Slice", "Configuration", "Examples", "Metric", *sides]
    return without_empty_columns(Table(title, headers, [line(*each) for each in slices]))


def _slice_verdict(cause: Cause | None, worsening: Score) -> str:
    if cause:
        return f"{cause.verdict} ({cause})"
    is_over = worsening.limit is not None and (worsening.drop or 0) > worsening.limit
    return "over, but not proven" if is_over else ""


def _f1_drop(row: AccuracyResult, of_class: str) -> float | None:
    score = row.classes[of_class].metrics.get("f1")
    return score.drop if score else None


def without_empty_columns(table: Table) -> Table:
    columns = range(len(table.headers))
    return table.only([column for column in columns if any(row[column] for row in table.rows)])


def _side(row: Result) -> str:
    """The header of the column beside FP32's."""
    return "Candidate" if row.precision == "fp32" else row.precision.upper()
