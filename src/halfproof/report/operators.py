"""What the report says about operator rows, of which there may be hundreds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf
from statistics import median

from halfproof.record.formatting import (
    explained,
    formatted,
    grouped,
    name_of,
    red_first,
    title_of,
    verdict_of,
)
from halfproof.record.rows import (
    NEXT_KERNEL,
    ModelRow,
    OpResult,
    Result,
    Speedup,
    of_kind,
    of_models,
)
from halfproof.record.verdicts import RED, Verdict
from halfproof.report.tables import Table, without_empty_columns

KIND_NAMES = {
    "activation": "Activations",
    "convolution": "Convolutions",
    "gemm": "GEMMs",
    "kernel": "Kernels",
}
_LONGEST_NAME = 72


def split(rows: Sequence[Result]) -> tuple[list[ModelRow], list[OpResult]]:
    return of_models(rows), of_kind(OpResult, rows)


def overview(rows: Sequence[OpResult]) -> Table:
    """One line for each kind of operator, precision and device."""
    lines = []
    for group in groups(rows):
        first = group[0]
        verdicts = Counter(map(verdict_of, red_first(group)))
        speedups = [row.speedup.value for row in group if row.speedup and row.op != "kernel"]
        lines.append(
            [
                KIND_NAMES[first.op],
                first.precision.upper(),
                first.device,
                ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()),
                str(len({row.case for row in group if row.findings}) or ""),
                _spread(speedups, ".2f"),
                _spread([row.efficiency for row in group if row.efficiency], ".0%"),
            ]
        )
    headers = ["", "Precision", "Device", "Verdicts", "Known faults", "Over FP32", "Of peak"]
    return Table("Operators (speed is judged only where a limit is set)", headers, lines)


def remarks(rows: Sequence[OpResult]) -> list[str]:
    """Why each row that failed or stayed open did so."""
    return [explained(row) for row in red_first(rows) if row.verdict in RED]


def details(rows: Sequence[OpResult]) -> Iterator[Table]:
    for group in groups(rows):
        first = group[0]
        title = title_of(first, KIND_NAMES[first.op])
        if first.op == "activation":
            alone = [row for row in group if not row.rivals]
            compared = [row for row in group if row.rivals]
            if alone:
                yield _activations(title, red_first(alone))
            if compared:
                yield _rivals(f"{title}, beside their rivals (ms)", compared)
        elif first.op == "kernel":
            yield _kernels(title, red_first(group))
        else:
            yield _matmuls(title, red_first(group))


def notes(rows: Sequence[OpResult]) -> list[str]:
    """Why cases were skipped, the known faults, what was declined, and the warnings."""
    lines = [explained(r) for r in rows if r.verdict == Verdict.SKIPPED and not r.errors]
    alone = [row for row in rows if not row.rivals]  # a sweep would repeat them for each size
    lines += [f"{name_of(row)}: known: {text}." for row in alone for text in row.findings]
    lines += [f"{name_of(row)}: declined {text}" for row in alone for text in row.declined]
    for warning in dict.fromkeys(warning for row in rows for warning in row.warnings):
        first, *others = dict.fromkeys(row.case for row in rows if warning in row.warnings)
        cases = f"{first}, and {len(others)} more" if others else first
        lines.append(f"{cases}: {warning}")
    return list(dict.fromkeys(lines))


def _activations(title: str, rows: Sequence[OpResult]) -> Table:
    lines = []
    for row in rows:
        speedup = _ratio(row.speedup)
        if row.mode == "speed" or not row.errors:
            lines.append([row.case, row.mode, "", "", "", speedup, verdict_of(row)])
            continue
        for direction, worst in row.errors.items():
            error = [formatted(worst.ulps, ",.2f"), worst.where]
            special = row.special_values.get(direction, "")
            lines.append([row.case, direction, *error, special, "", verdict_of(row)])
    headers = ["", "", "Worst ulps", "At", "Special values", "Over FP32", "Verdict"]
    return without_empty_columns(Table(title, headers, lines))


def _rivals(title: str, rows: Sequence[OpResult]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row.rivals))

    def times(row: OpResult) -> list[str]:
        seconds = (row.rivals.get(name) for name in names)
        return [formatted(each and each * 1e3, ",.3f") for each in seconds]

    lines = [[row.case, *times(row), verdict_of(row)] for row in rows]
    return Table(title, ["", *names, "Verdict"], lines)


def _kernels(title: str, rows: Sequence[OpResult]) -> Table:
    benchmarks = list(dict.fromkeys(name for row in rows for name in row.speedups))
    lines = [
        [
            row.case,
            row.mode,
            *_largest_ratio(row),
            formatted(median(row.samples) * 1e3 if row.samples else None, ",.3f"),
            *(_ratio(row.speedups.get(name)) for name in benchmarks),
            verdict_of(row),
        ]
        for row in rows
    ]
    headers = ["", "", "Error over the reference's", "In", "At", "ms"]
    headers += [*map(str.capitalize, benchmarks), "Verdict"]
    return without_empty_columns(Table(title, headers, lines))


def _largest_ratio(row: OpResult) -> list[str]:
    """A kernel's largest error, the output or gradient that has it, and the trial."""
    # A result that is not finite has no ratio.
    ratios = {name: inf if each.ratio is None else each.ratio for name, each in row.errors.items()}
    if not ratios:
        return ["", "", ""]
    name = max(ratios, key=ratios.__getitem__)
    return [f"{ratios[name]:,.2f}", name, row.errors[name].where]


def _matmuls(title: str, rows: Sequence[OpResult]) -> Table:
    lines = [
        [
            row.case,
            formatted(next((worst.ulps for worst in row.errors.values()), None), ",.2f"),
            formatted(median(row.samples) * 1e3 if row.samples else None, ",.3f"),
            formatted(row.gflops, ",.1f"),
            formatted(row.efficiency, ".0%"),
            row.bound or "",
            _ratio(row.speedup),
            _ratio(row.nhwc_speedup),
            str((row.shape or {}).get("algorithm") or ""),
            _main_kernel(row.kernel),
            formatted(row.unpinned_gflops, ",.1f"),
            _main_kernel(row.unpinned_kernel),
            verdict_of(row),
        ]
        for row in rows
    ]
    peaks = sorted({round(row.peak_gflops) for row in rows if row.peak_gflops})
    if peaks:
        ends = " to ".join(f"{peak:,}" for peak in sorted({peaks[0], peaks[-1]}))
        title += f" (measured peak: {ends} GFLOP/s)"
    headers = ["", "Ulps", "ms", "GFLOP/s", "Of peak", "Bound", "Over FP32", "NHWC/NCHW"]
    headers += ["Asked for", "Ran", "Unpinned GFLOP/s", "Unpinned ran", "Verdict"]
    return without_empty_columns(Table(title, headers, lines))


def _main_kernel(kernels: str | None) -> str:
    """The first kernel's name, cut short: a GPU kernel's template arguments can fill a screen."""
    name = (kernels or "").split(NEXT_KERNEL)[0]
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def groups(rows: Sequence[OpResult]) -> list[list[OpResult]]:
    return grouped(
        sorted(rows, key=lambda row: row.op), lambda row: (row.op, row.precision, row.device)
    )


def _ratio(speedup: Speedup | None) -> str:
    return f"{speedup.value:.2f}" if speedup else ""


def _spread(values: Sequence[float], form: str) -> str:
    """The median, and the range."""
    if len(values) < 2:
        return "".join(format(value, form) for value in values)
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
