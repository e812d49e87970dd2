"""What a terminal shows by default: a few tables, each model's answer, and the verdict last."""

from collections.abc import Iterable, Sequence
from textwrap import shorten

from tabulate import tabulate

from halfproof.baselines import compare
from halfproof.record.document import Comparison, Document
from halfproof.record.formatting import capped, explained, red_first
from halfproof.record.rows import OpResult
from halfproof.record.verdicts import RED
from halfproof.report import answers, changes, operators, summary, tables
from halfproof.report.answers import Answer
from halfproof.report.configurations import ConfigurationRows
from halfproof.report.headline import status
from halfproof.report.rates import reconciled
from halfproof.report.tables import Table
from halfproof.text import MAX_WIDTH, code_block, printable, terminal_width, wrap

_FEW_CONFIGURATIONS = 2  # up to this many, every one gets its tables
_MOST_CONFIGURATIONS = 6
_MOST_COMPARED = 20
_MOST_REMARKS = 8
_LONGEST_REMARK = 180
_INDENT = "  "
_SPARE_COLUMNS = ("Known faults", "Of peak", "Device", "Interval", "Limit")  # least needed first


def brief(document: Document, report: str = "", *, explain: bool = True) -> str:
    """`report` is the page's path. `explain` gives the reason for each row that did not pass."""
    rows, ops = operators.split(reconciled(document.results))
    found = answers.answers(rows)
    blocks = [wrapped(summary.setting(document))]
    blocks += [_tables(configuration) for configuration in _worth_showing(found)]
    blocks.append(_operators(ops))
    if explain:
        red = [explained(row) for row in red_first(document.results) if row.verdict in RED]
        shortened = [shorten(line, _LONGEST_REMARK) for line in red]
        blocks.append(wrapped(capped(shortened, _MOST_REMARKS)))
    if document.comparison:
        blocks.append(before_and_after(document.comparison, most=_MOST_COMPARED))
        blocks.append(wrapped(compare.in_words(document.comparison, most=_MOST_REMARKS)))
    blocks += [answer_lines(found), ending(document, report)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def ending(document: Document, report: str) -> list[str]:
    """The run's notes and problems, the page's path, and last of all its verdict."""
    lines = wrapped([*document.notes, *document.problems])
    if report:
        lines.append(printable(f"Report: {report}"))
    return lines + wrapped([summary.counts(document), status(document)[1]])


def answer_lines(found: Iterable[Answer]) -> list[str]:
    lines = []
    for answer in found:
        facts = [answers.decision(answer), answers.speed(answer), answers.memory(answer)]
        sentence = f"{answers.model(answer)}: {', '.join(filter(None, facts))}."
        if answer.red:
            sentence += f" {answers.others(answer)}."
        lines += wrapped([sentence])
        if answers.code(answer):
            lines.append(code_block(answers.code(answer)))
    return lines


def before_and_after(comparison: Comparison, most: int | None = None) -> list[str]:
    """The table, with each line's name above its figures, and in two halves if it is too wide."""
    table = changes.table(comparison)
    if not table.rows:
        return []
    shown = Table(table.title, table.headers, table.rows[:most])
    names = [wrapped([", ".join(row[: len(changes.NAMES)])]) for row in shown.rows]
    columns = range(len(changes.NAMES), len(shown.headers))
    grids = [_lines(shown.only(columns))]
    if len(columns) > 1 and max(map(len, grids[0])) + len(_INDENT) > terminal_width():
        half = len(columns) // 2
        grids = [_lines(shown.only(part)) for part in (columns[:half], columns[half:])]

    lines = wrapped([f"{table.title}. {changes.LEGEND}"])
    for header, *figures in grids:
        lines += ["", _INDENT + header]
        for name, line in zip(names, figures, strict=False):
            if line.strip():
                lines += [*name, _INDENT + line]
    more = len(table.rows) - len(shown.rows)
    return [*lines, f"And {more} more, in the report."] if more else lines


def _worth_showing(found: Sequence[Answer]) -> list[ConfigurationRows]:
    """Every configuration if there are few, or else the answers and those that did not pass."""
    every = [each for answer in found for each in answer.configurations if _has_tables(each)]
    if len(every) <= _FEW_CONFIGURATIONS:
        return every
    chosen = [each for answer in found for each in (answer.best, *answer.red)]
    shown = [each for each in chosen if _has_tables(each) and not _is_a_healthy_loop(each)]
    return shown[:_MOST_CONFIGURATIONS]


def _has_tables(configuration: ConfigurationRows) -> bool:
    return any(tables.details(configuration.rows))


def _is_a_healthy_loop(configuration: ConfigurationRows) -> bool:
    return configuration.is_training and not configuration.red_rows


def _tables(configuration: ConfigurationRows) -> list[str]:
    first = configuration.rows[0]
    found = list(tables.details(configuration.rows, by_class=configuration.verdict in RED))
    subjects = ", ".join(table.title.rpartition(": ")[2] for table in found)
    lines = wrapped([f"{first.case}, {configuration.name} on {first.device}: {subjects}"])
    return lines + [line for table in found for line in _grid(table)]


def _operators(ops: Sequence[OpResult]) -> list[str]:
    if not ops:
        return []
    return _grid(tables.without_empty_columns(operators.overview(ops)))


def _grid(table: Table) -> list[str]:
    """The table's lines, with columns dropped until it fits. -v and the page have them all."""
    table = table.without("Configuration")
    if table.headers.count("Interval") > 1:  # the second is over stock, which the answer gives
        table = table.without(table.headers[-4]).without("Interval")
    if max(map(len, _lines(table))) > terminal_width():
        table = tables.without_empty_columns(table)
    for header in _SPARE_COLUMNS:
        if max(map(len, _lines(table))) <= MAX_WIDTH:
            break
        table = table.without(header)
    return _lines(table)


def _lines(table: Table) -> list[str]:
    def cell(header: str, text: str) -> str:
        if header == "Verdict":
            text = text.partition(" (")[0]  # the cause is given below the table
        return printable(text)

    grid = tabulate(
        [[cell(*pair) for pair in zip(table.headers, row, strict=True)] for row in table.rows],
        [printable(header) for header in table.headers],
        tablefmt="plain",
        disable_numparse=True,
        colalign=["right" if numeric else "left" for numeric in table.numeric],
    )
    return grid.splitlines()


def wrapped(lines: Iterable[str]) -> list[str]:
    return [wrap(printable(line), terminal_width()) for line in lines if line]
