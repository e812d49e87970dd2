"""What the report says about operator rows, of which there may be hundreds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from halfproof.judge.verdicts import Verdict
from halfproof.report.document import Row
from halfproof.report.tables import Table, formatted, grouped, verdict_of

_NAMES = {"activation": "Activations", "convolution": "Convolutions", "gemm": "GEMMs"}
_RED = (Verdict.FAIL, Verdict.INCONCLUSIVE)
_MOST_REMARKS = 5


def split(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """The models' rows, and the operators'."""
    return [r for r in rows if r["kind"] != "op"], [r for r in rows if r["kind"] == "op"]


def overview(rows: Sequence[Row]) -> Table:
    """One line for each kind of operator, precision and device."""
    lines = []
    for group in _groups(rows):
        first, verdicts = group[0], Counter(map(verdict_of, _red_first(group)))
        speedups = [row["speedup"]["value"] for row in group if row["speedup"]]
        lines.append(
            [
                _NAMES[first["op"]],
                first["precision"].upper(),
                first["device"],
                ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()),
                str(len({row["case"] for row in group if row["findings"]}) or ""),
                _spread(speedups, ".2f"),
                _spread([row["efficiency"] for row in group if row["efficiency"]], ".0%"),
            ]
        )
    headers = ["", "Precision", "Device", "Verdicts", "Known faults", "Over FP32", "Of peak"]
    return Table("Operators (speed is judged only where a limit is set)", headers, lines)


def remarks(rows: Sequence[Row]) -> list[str]:
    """The first few rows that failed or stayed open."""
    red = [row for row in _red_first(rows) if row["verdict"] in _RED]
    lines = [_explained(row) for row in red[:_MOST_REMARKS]]
    if len(red) > _MOST_REMARKS:
        lines.append(f"And {len(red) - _MOST_REMARKS} more, in the notes on operators.")
    return lines


def details(rows: Sequence[Row]) -> Iterator[Table]:
    for group in _groups(rows):
        first = group[0]
        title = f"{_NAMES[first['op']]} at {first['precision'].upper()} on {first['device']}"
        if first["op"] == "activation":
            if alone := [row for row in group if not row["rivals"]]:
                yield _activations(title, _red_first(alone))
            if raced := [row for row in group if row["rivals"]]:
                yield _rivals(f"{title}, beside their rivals (ms)", raced)
        else:
            yield _products(title, _red_first(group))


def notes(rows: Sequence[Row]) -> list[str]:
    """What `remarks` left out, why cases were skipped, the known faults, and the warnings."""
    lines = [_explained(row) for row in _red_first(rows) if row["verdict"] in _RED][_MOST_REMARKS:]
    for row in rows:
        if row["verdict"] == Verdict.SKIPPED and not row["errors"]:
            lines.append(_explained(row))
    alone = [row for row in rows if not row["rivals"]]  # a sweep would repeat them for each size
    lines += [f"{_name(row)}: known: {text}." for row in alone for text in row["findings"]]
    lines += [f"{row['case']}: {warning}" for row in rows for warning in row["warnings"]]
    return list(dict.fromkeys(lines))


def _activations(title: str, rows: Sequence[Row]) -> Table:
    lines = []
    for row in rows:
        speedup = formatted((row["speedup"] or {}).get("value"), ".2f")
        if row["mode"] == "speed" or not row["errors"]:
            lines.append([row["case"], row["mode"], "", "", "", speedup, verdict_of(row)])
            continue
        for direction, worst in row["errors"].items():
            error = [formatted(worst["ulps"], ",.2f"), worst["where"]]
            special = row["special_values"][direction]
            lines.append([row["case"], direction, *error, special, "", verdict_of(row)])
    headers = ["", "", "Worst ulps", "At", "Special values", "Over FP32", "Verdict"]
    return _without_empty_columns(Table(title, headers, lines))


def _rivals(title: str, rows: Sequence[Row]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row["rivals"]))

    def times(row: Row) -> list[str]:
        seconds = (row["rivals"].get(name) for name in names)
        return [formatted(each and each * 1e3, ",.3f") for each in seconds]

    lines = [[row["case"], *times(row), verdict_of(row)] for row in rows]
    return Table(title, ["", *names, "Verdict"], lines)


def _products(title: str, rows: Sequence[Row]) -> Table:
    lines = [
        [
            row["case"],
            formatted(next((worst["ulps"] for worst in row["errors"].values()), None), ",.2f"),
            formatted(median(row["samples"]) * 1e3 if row["samples"] else None, ",.3f"),
            formatted(row["gflops"], ",.1f"),
            formatted(row["efficiency"], ".0%"),
            row["bound"] or "",
            *(
                formatted((row[key] or {}).get("value"), ".2f")
                for key in ("speedup", "nhwc_speedup")
            ),
            row["shape"].get("algorithm") or "",
            row["kernel"] or "",
            verdict_of(row),
        ]
        for row in rows
    ]
    if peaks := sorted({round(row["peak_gflops"]) for row in rows if row["peak_gflops"]}):
        title += f" (measured peak: {' and '.join(f'{peak:,}' for peak in peaks)} GFLOP/s)"
    headers = ["", "Ulps", "ms", "GFLOP/s", "Of peak", "Bound", "Over FP32", "NHWC/NCHW"]
    return _without_empty_columns(Table(title, [*headers, "Asked for", "Ran", "Verdict"], lines))


def _without_empty_columns(table: Table) -> Table:
    kept = [i for i in range(len(table.headers)) if any(line[i] for line in table.rows)]
    lines = [[line[i] for i in kept] for line in table.rows]
    return Table(table.title, [table.headers[i] for i in kept], lines)


def _groups(rows: Sequence[Row]) -> list[list[Row]]:
    return grouped(sorted(rows, key=lambda row: row["op"]), "op", "precision", "device")


def _red_first(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (*_RED, row["verdict"]).index(row["verdict"]))


def _spread(values: Sequence[float], form: str) -> str:
    """The median, and the range."""
    if len(values) < 2:
        return "".join(format(value, form) for value in values)
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _name(row: Row) -> str:
    return f"{row['case']} at {row['precision']} ({row['device']})"


def _explained(row: Row) -> str:
    return f"{_name(row)}: {verdict_of(row)}: {row['reason']}"
