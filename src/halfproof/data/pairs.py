"""Reads pairs of texts: a query, a document and perhaps a label in each row."""

from collections.abc import Iterable, Sequence

from halfproof.data.columns import DOCUMENT, PAIR_LABEL, QUERY, SLICE, TEXT, normalize_name
from halfproof.data.examples import Text, TextPair, Value, place, whole_label
from halfproof.data.non_text_formats import refuse_trec
from halfproof.data.numbers import as_numbers, is_number
from halfproof.data.source import Source
from halfproof.data.table import holds_table, read_table
from halfproof.data.text_columns import text_columns
from halfproof.errors import UsageError


def holds_pairs(source: Source) -> bool:
    """Whether a model that takes either single texts or pairs should read pairs from this file."""
    options = source.options
    if options.query_column is not None or options.document_column is not None:
        return True
    if options.text_column is not None or not holds_table(source):
        return False
    try:
        table = read_table(source)
    except UsageError:
        return False  # it may be a file of tags, and the reader of single texts says what is wrong
    names = [table.header[index] for index in text_columns(table)] if table.header else []
    queries = QUERY.matches(names, None)
    documents = DOCUMENT.matches(names, None)
    if not queries or not documents or queries == documents:
        return False
    one = names[queries[0]]
    other = names[documents[0]]
    # Beside `query`, a column called `text` may be the document or the model's whole input.
    if TEXT.matches([one, other], None) and normalize_name(other) not in ("document", "text_pair"):
        raise table.error(
            f"{one!r} and {other!r} may be a pair of texts. If so, give --query-column {one!r}. "
            "If the model reads only one, give it as --text-column."
        )
    return True


def read_pairs(
    source: Source, labels: bool = True, *, may_lack_labels: bool = False
) -> list[TextPair]:
    """Reads the pairs. Each label is "" if the file has none, or if `labels` is false.

    may_lack_labels: whether some rows may leave their label empty.
    """
    options = source.options
    table = read_table(source)
    refuse_trec(source)
    table.refuse_lone_object()
    query = table.require(QUERY, options.query_column)
    document = table.require(DOCUMENT, options.document_column)
    if query == document:
        raise table.error(
            "the model reads a query and a document, but this is one text a row. Give "
            "--query-column and --document-column."
        )
    label = table.find(PAIR_LABEL, options.label_column) if labels else None
    if label in (query, document):
        raise table.error("--label-column is the column of a text.")
    slice_column = table.find(SLICE, options.slice_column)
    unread = text_columns(table, besides=[query, document, label, slice_column])
    if unread and options.document_column is None:
        raise table.error(
            f"{table.name(unread[0])} holds texts too, but a pair has only two. To leave it out, "
            "name those as --query-column and --document-column. To judge it, save a row for each "
            "query and document."
        )
    queries = table.read(query, QUERY)
    documents = table.read(document, DOCUMENT)
    found = [""] * len(queries)
    if label is not None:
        found = table.read(label, PAIR_LABEL, may_be_empty=may_lack_labels)
    rows = zip(queries, documents, found, table.lines, table.slices(), strict=True)
    return [
        TextPair(query, document, whole_label(label), source.path, line, slice=name)
        for query, document, label, line, name in rows
    ]


def queries_of(pairs: Iterable[TextPair]) -> list[Text]:
    """Each distinct query, where it first appears."""
    queries: dict[str, Text] = {}
    for pair in pairs:
        query = Text(pair.query, "", pair.path, pair.line, slice=pair.slice)
        first = queries.setdefault(pair.query, query)
        if first.slice != pair.slice:
            raise UsageError(
                f"{place(pair)}: this query is in the slice {pair.slice!r:.60}, but in "
                f"{first.slice!r:.60} at {place(first)}. A query is scored as a whole, so "
                "--slice-column must be the same in all its rows."
            )
    return list(queries.values())


def relevances(source: Source, pairs: Sequence[TextPair]) -> list[float]:
    """Each pair's label as a relevance: a number from 0, with true as 1 and false as 0."""
    flags = {"true": "1", "false": "0"}
    values = [Value(flags.get(pair.label.lower(), pair.label), pair.line) for pair in pairs]
    if not any(is_number(value.text) for value in values):
        raise source.error(
            values[0].line,
            f"the label {values[0].text!r:.60} is not a relevance, which is a number, true or "
            "false. Name the relevances with --label-column, or give --no-labels.",
        )
    numbers = as_numbers(source, values)
    for pair, number in zip(pairs, numbers, strict=True):
        if not 0 <= number < float("inf"):
            raise source.error(pair.line, f"a relevance must be 0 or more, not {pair.label!r:.60}.")
    return numbers
