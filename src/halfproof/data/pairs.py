"""Rows of a query, a document and perhaps a label."""

from collections.abc import Sequence
from dataclasses import replace

from halfproof.data.cells import NESTED, Table, read_cells
from halfproof.data.columns import LABEL, TEXT, Role, as_number, plain
from halfproof.data.examples import TextPair, Value, whole_label
from halfproof.data.numbers import as_numbers
from halfproof.data.source import Column, Source
from halfproof.errors import UsageError

# Beside `text_pair` a `text` is the first of the two, and beside `query` the second.
_EITHER = ("text", "sentence", "content")
QUERY = Role(
    "query",
    "--query-column",
    _EITHER,
    ("query", "question", "premise", "anchor", "sentence1", "text1", "text_a"),
)
DOCUMENT = Role(
    "document",
    "--document-column",
    _EITHER,
    ("document", "passage", "answer", "hypothesis", "sentence2", "text2", "text_b", "text_pair"),
)
# Not `score`, which is as often another ranker's.
_LABEL = replace(LABEL, names=(*LABEL.names, "gold_label", "relevance", "relevant", "grade"))


def holds_pairs(source: Source) -> bool:
    """For a model that takes single texts too."""
    options = source.options
    if options.query_column is not None or options.document_column is not None:
        return True
    if options.text_column is not None:
        return False
    try:
        table = _table(source)
    except UsageError:
        return False  # and the reader of single texts says what is wrong
    queries, documents = (role.matches(table.header, None) for role in (QUERY, DOCUMENT))
    if not queries or not documents or queries == documents:
        return False
    one, other = (table.header[at] for at in (queries[0], documents[0]))
    if TEXT.matches([one, other], None) and plain(other) not in ("document", "text_pair"):
        raise source.error(
            table.rows[0].line,
            f"{one!r} and {other!r} may be a pair of texts. If so, give --query-column {one!r}. "
            "If the model reads only one, give it as --text-column.",
        )
    return True


def read_pairs(source: Source, labels: bool = True) -> list[TextPair]:
    """Each label is "" if the file has none, or if `labels` is false."""
    options, table = source.options, _table(source)
    where = source, table.rows[0].line, table.header, table.width
    columns = {
        QUERY: QUERY.require(*where, options.query_column),
        DOCUMENT: DOCUMENT.require(*where, options.document_column),
    }
    if columns[QUERY] == columns[DOCUMENT]:
        raise source.error(
            where[1],
            "the model reads a query and a document, but this is one text a row. Give "
            "--query-column and --document-column.",
        )
    if labels and (label := _LABEL.find(*where, options.label_column)) is not None:
        if label in columns.values():
            raise source.error(where[1], "--label-column is the column of a text.")
        columns[_LABEL] = label
    pairs = []
    for line, cells in table.rows:
        for role, at in columns.items():
            if cells[at] in ("", NESTED):
                problem = "a list or an object" if cells[at] else "missing"
                raise source.error(line, f"the {role.noun} is {problem}. Check {role.option}.")
        label_text = whole_label(cells[columns[_LABEL]]) if _LABEL in columns else ""
        query, document = cells[columns[QUERY]], cells[columns[DOCUMENT]]
        pairs.append(TextPair(query, document, label_text, source.path, line))
    return pairs


def relevances(source: Source, pairs: Sequence[TextPair]) -> list[float]:
    flags = {"true": "1", "false": "0"}
    values = [Value(flags.get(pair.label.lower(), pair.label), pair.line) for pair in pairs]
    numbers = as_numbers(source, values)
    for pair, number in zip(pairs, numbers, strict=True):
        if not 0 <= number < float("inf"):
            raise source.error(pair.line, f"a relevance must be 0 or more, not {pair.label!r:.60}.")
    return numbers


def _table(source: Source) -> Table:
    options = source.options
    chosen: tuple[Column, ...] = options.query_column, options.document_column, options.label_column
    names = {plain(str(name)) for name in chosen if name and as_number(name) is None}
    names.update(_EITHER, QUERY.preferred, DOCUMENT.preferred, _LABEL.names)
    return read_cells(source, names, has_totals=False)
