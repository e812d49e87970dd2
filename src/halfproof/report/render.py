"""The report as terminal text and as Markdown. Users' names and labels stay text in both."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from tabulate import tabulate

from halfproof.baselines import compare
from halfproof.record.document import Document
from halfproof.record.formatting import capped
from halfproof.report import answers, changes, operators, sources, summary, tables
from halfproof.report.brief import answer_lines, before_and_after, ending, wrapped
from halfproof.report.headline import status
from halfproof.report.tables import Table
from halfproof.text import printable, printable_lines

_MOST_REMARKS = 8
_LONGEST_LINE = 400
# A comment on GitHub holds 65,536 characters.
_MOST_CHARACTERS = 60_000
_MOST_LINES = 60
_LONGEST_TABLE = 12_000
_LONGEST_CODE = 8_000  # of all the answers together
_PADDING = re.compile(r" +(?=\|)|(?<=\|)(?<!\\\|) +")  # beside a bar that is not escaped


def terminal(document: Document, report: str = "", *, each_operator: bool = False) -> str:
    """Every table in full, however wide. The verdict comes last, where it stays on the screen."""
    rows, ops = operators.split(document.results)
    blocks = [terminal_lines(summary.setting(document))]
    blocks += map(terminal_table, tables.details(rows))
    remarks = operators.remarks(ops)
    if each_operator:
        blocks += map(terminal_table, operators.details(ops))
        blocks.append(terminal_lines(operators.notes(ops)))
    else:
        blocks += map(
            terminal_table, operators.details([op for op in ops if op.rivals or op.speedups])
        )
        remarks = capped(remarks, _MOST_REMARKS)
    if ops:
        blocks += [terminal_table(operators.overview(ops)), terminal_lines(remarks)]
    if rows:
        blocks.append(terminal_table(summary.overview(rows)))
    if document.comparison:
        blocks.append("\n".join(before_and_after(document.comparison)))
    blocks.append(terminal_lines(_against_baseline(document)))
    blocks.append("\n".join(answer_lines(answers.answers(rows))))
    blocks.append("\n".join(ending(document, report)))
    return "\n\n".join(filter(None, blocks))


def terminal_merged(runs: Mapping[str, Document]) -> str:
    models = summary.merged_overview(runs)
    blocks = [terminal_table(models)] if models.rows else []
    for name, document in runs.items():
        blocks.append(terminal_lines([f"{name}: {status(document)[1]}"]))
        _, ops = operators.split(document.results)
        if ops:
            blocks.append(terminal_table(operators.overview(ops)))
    return "\n\n".join(blocks)


def terminal_table(table: Table) -> str:
    return f"{terminal_lines([table.title])}\n{_grid(table, 'simple', printable)}"


def terminal_lines(lines: Iterable[str]) -> str:
    return "\n".join(wrapped(lines))


def markdown(runs: Mapping[str, Document]) -> str:
    """Short enough for a pull request: the rest is in report.html."""
    if len(runs) == 1:
        (document,) = runs.values()
        rows, _ = operators.split(document.results)
        blocks = [
            f"## halfproof: {_escaped(status(document)[1])}",
            *_outcome(document, _answers(document) if rows else ""),
        ]
        if rows:
            judged = sources.table(rows)
            blocks.append(
                _folded(
                    "Checkpoints, data and libraries",
                    [judged] if judged.rows else [],
                    _room(blocks),
                )
            )
            details = [summary.overview(rows), *tables.details(rows)]
            blocks.append(_folded("Every configuration, and its tables", details, _room(blocks)))
    else:
        models = summary.merged_overview(runs)
        blocks = ["## halfproof", _section(models) if models.rows else ""]
        for name, document in runs.items():
            heading = _escaped(f"{name}: {status(document)[1]}")
            blocks += [f"### {heading}", *_outcome(document)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _outcome(document: Document, overview: str = "") -> list[str]:
    rows, ops = operators.split(document.results)
    alerts = capped(document.problems, _MOST_REMARKS) + capped(document.notes, _MOST_REMARKS)
    return [
        _bullets([summary.counts(document), *alerts]),
        _comparison(document),
        overview,
        _bullets(capped(tables.remarks(rows), _MOST_REMARKS)),
        _section(operators.overview(ops)) if ops else "",
        _bullets(capped(operators.remarks(ops), _MOST_REMARKS)),
        _escaped(". ".join(capped(summary.setting(document), _MOST_REMARKS))),
    ]


def _comparison(document: Document) -> str:
    """It comes first, since what a pull request changed is what its reviewer asks."""
    if document.comparison is None:
        return ""
    table = changes.table(document.comparison)
    blocks = [_section(table), changes.LEGEND] if table.rows else []
    return "\n\n".join([*blocks, _bullets(_against_baseline(document))])


def _answers(document: Document) -> str:
    codes = [
        f"{_bullets([f'{title}:'])}\n\n{_fenced(code)}"
        for title, code in answers.code_by_title(document).items()
    ]
    return "\n\n".join([_section(answers.table(document)), *_within(_LONGEST_CODE, codes)])


def _fenced(code: str) -> str:
    # The fence is longer than any run of backticks in the code, which therefore cannot end it.
    longest = max(map(len, re.findall(r"`+", code)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}python\n{printable_lines(code)}\n{fence}"


def _against_baseline(document: Document) -> list[str]:
    comparison = document.comparison
    return compare.in_words(comparison, most=_MOST_REMARKS) if comparison else []


def _bullets(lines: Iterable[str]) -> str:
    short = (line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "..." for line in lines)
    # A line may start with a name, and a name may look like the start of a list.
    return "\n".join(
        re.sub(r"^-  *(\d*)([-+.)])", r"- \1\\\2", f"- {_escaped(line)}") for line in short
    )


def _section(table: Table) -> str:
    grid = _grid(Table(table.title, table.headers, table.rows[:_MOST_LINES]), "github", _escaped)
    # Markdown needs none of the padding that lines the columns up.
    header, rule, *lines = _PADDING.sub(" ", grid).split("\n")
    shown = _within(_LONGEST_TABLE, lines)
    more = len(table.rows) - len(shown)
    rest = f"\n\nAnd {more} more, in report.html." if more > 0 else ""
    grid = "\n".join([header, re.sub(r"-{4,}", "---", rule), *shown])
    return f"#### {_escaped(table.title)}\n\n{grid}{rest}"


def _folded(title: str, details: Sequence[Table], room: int) -> str:
    sections = _within(room, map(_section, details))
    if len(sections) < len(details):
        sections.append("The rest is in report.html.")
    body = "\n\n".join(sections)
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>" if body else ""


def _room(blocks: Iterable[str]) -> int:
    return _MOST_CHARACTERS - sum(map(len, blocks))


def _within(room: int, texts: Iterable[str]) -> list[str]:
    """As many of the first texts as fit in that many characters."""
    kept = []
    for text in texts:
        room -= len(text) + len("\n\n")
        if room < 0:
            break
        kept.append(text)
    return kept


def _grid(table: Table, form: str, clean: Callable[[str], str]) -> str:
    alignment = ["right" if numeric else "left" for numeric in table.numeric]
    return tabulate(
        [[clean(cell) for cell in row] for row in table.rows],
        [clean(header) for header in table.headers],
        tablefmt=form,
        disable_numparse=True,
        colalign=alignment if table.rows else None,
    )


def _escaped(text: str) -> str:
    """Escapes Markdown and HTML. An underscore inside a word is not markup, and is left alone."""
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
