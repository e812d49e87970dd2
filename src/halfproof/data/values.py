"""A label or a number for each example: which column has it, and how two files line up."""

from collections import Counter
from dataclasses import replace

from halfproof.data.cells import NESTED, Table, read_cells
from halfproof.data.columns import LABEL, PREDICTED, TEXT, Role, as_number, plain
from halfproof.data.examples import Value
from halfproof.data.ids import tag_id
from halfproof.data.numbers import is_fraction, is_number
from halfproof.data.read import named
from halfproof.data.source import Column, Source
from halfproof.errors import UsageError

_TRUTH = ("gold", "truth", "ground_truth", "actual", "y_true", "true_label", "gold_label")
GOLD = replace(LABEL, noun="gold value", names=(*LABEL.names, "value"), preferred=_TRUTH)
PREDICTED_LABEL = replace(PREDICTED, noun="predicted label")

_KEYS = ("id", "idx", "file", "filename", "file_name", "path", "image")
_NO_VALUES = (*_KEYS, *TEXT.names, "index", "unnamed_0")
_CONFIDENCE = ("score", "confidence", "probability", "prob")
_NAMES = {*GOLD.names, *GOLD.preferred, *PREDICTED.preferred, *_NO_VALUES}


def read_table_of_values(source: Source, *chosen: Column) -> Table:
    names = (plain(str(name)) for name in chosen if name and as_number(name) is None)
    return read_cells(source, {*_NAMES, *names})


def values_in(source: Source, table: Table, role: Role, chosen: Column) -> list[Value]:
    at = value_column(source, table, role, chosen)
    keyed = (table.column(i) for i, name in enumerate(table.header) if i != at and _is_key(name))
    keys = next((each for each in keyed if len(set(each)) == len(each)), [None] * len(table.rows))
    values = [
        Value(cells[at], line, key) for (line, cells), key in zip(table.rows, keys, strict=True)
    ]
    for value in values:
        if value.text == NESTED:
            problem = f"the {role.noun} is a list or an object. Check {role.option}."
            raise source.error(value.line, problem)
    if not table.header and chosen is None:
        _refuse_unknown_header(source, values, role, at)
    return values


def _is_key(name: str) -> bool:
    owner, _, last = plain(name).rpartition("_")
    is_of_a_label = owner in (*GOLD.names, *GOLD.preferred, *PREDICTED.preferred, "class")
    return plain(name) in _KEYS or (last == "id" and not is_of_a_label)


def predictions_in(
    source: Source, table: Table, role: Role, chosen: Column, gold: list[Value]
) -> list[Value]:
    """In the order of the gold values."""
    found = _lined_up(source, values_in(source, table, role, chosen), gold)
    names = [
        plain(name)
        for name in table.header
        if plain(name) not in ("", *_NO_VALUES) and not _is_key(name)
    ]
    # A label beside its scores may be the predicted one, or the gold one.
    is_unclear = chosen is None and len(names) > 1 and not set(names) & set(PREDICTED.preferred)
    if is_unclear and [each.text for each in found] == [each.text for each in gold]:
        name = table.header[value_column(source, table, role, chosen)]
        problem = f"{name!r} only repeats the gold file. If it is the {role.noun}, give it as"
        raise source.error(found[0].line, f"{problem} {role.option}.")
    return found


def value_column(source: Source, table: Table, role: Role, chosen: Column) -> int:
    line, header = table.rows[0].line, table.header
    if table.width == 1 and not header:
        return 0
    if chosen is not None:
        return role.require(source, line, header, table.width, chosen)
    names = [plain(name) for name in header] or [""] * table.width
    if role is GOLD and (found := role.find(source, line, header, table.width, None)) is not None:
        return found
    # Predictions may lie beside the gold values, or another run's, so no name alone settles it.
    columns = [at for at in range(table.width) if _may_hold_values(table, at, names[at])]
    if any(names[at] in PREDICTED.preferred for at in columns) and role is not GOLD:
        columns = [at for at in columns if names[at] not in (*GOLD.names, *GOLD.preferred)]
    if role is PREDICTED_LABEL:
        columns = [at for at in columns if names[at] not in _CONFIDENCE]
    if len(columns) == 1 or table.width == 1:
        return columns[0] if columns else 0
    among = " or ".join(repr(header[at]) if header else f"column {at + 1}" for at in columns[:12])
    advice = f"Give {role.option}"
    if table.width == 2 and all(cell.isdecimal() for cell in table.column(1)) and not header:
        advice += ", or --delimiter ';' if these are numbers with a decimal comma"
    raise source.error(line, f"the {role.noun} could be {among or 'in any column'}. {advice}.")


def _may_hold_values(table: Table, at: int, name: str) -> bool:
    """Not if it counts the rows, or has texts or names that hardly ever repeat."""
    cells = table.column(at)
    if name in _NO_VALUES or _is_key(name) or not (name or any(cells)) or NESTED in cells:
        return False
    if name in (*GOLD.names, *GOLD.preferred, *PREDICTED.preferred):
        return True
    if (first := as_number(cells[0])) in (0, 1) and first is not None:
        return cells != [str(number) for number in range(first, first + len(cells))]
    return 2 * sum(map(is_number, cells)) > len(cells) or len(set(cells)) < 0.9 * len(cells)


def _refuse_unknown_header(source: Source, values: list[Value], role: Role, at: int) -> None:
    first, rest = values[0], Counter(value.text for value in values[1:])
    if first.text not in rest and not is_number(first.text) and min(rest.values(), default=0) > 1:
        raise source.error(
            first.line,
            f"only this row has the label {first.text!r:.60}. If it is a header, give it as "
            f"{role.option}. If it is an example, give {role.option} {at + 1}.",
        )


def as_labels(source: Source, values: list[Value]) -> list[str]:
    """1, 1.0 and LABEL_1 are one label, which has a name if the options give one."""
    labels: dict[str, str] = {}
    for value in values:
        if value.text in labels:
            continue
        if not value.text:
            raise source.error(value.line, "the label is missing.")
        number = None if is_fraction(value.text) else tag_id(value.text.replace(",", "."))
        labels[value.text] = (
            value.text if number is None else named(source, str(number), value.line)
        )
    return [labels[value.text] for value in values]


def _lined_up(source: Source, found: list[Value], gold: list[Value]) -> list[Value]:
    """By id if both files have those, and otherwise by position."""
    if len(found) != len(gold):
        raise UsageError(
            f"{source.path} has {len(found):,} examples, from line {found[0].line}, but the gold "
            f"file has {len(gold):,}, from line {gold[0].line}. The files must line up."
        )
    if found[0].key is None or gold[0].key is None:
        return found
    by_key = {value.key: value for value in found}
    for wanted in gold:
        if wanted.key not in by_key:
            raise UsageError(
                f"{source.path} lacks the id {wanted.key!r:.60}, from line {wanted.line} of the "
                "gold file. The files must line up."
            )
    return [by_key[wanted.key] for wanted in gold]
