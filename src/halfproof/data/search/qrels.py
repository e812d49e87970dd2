"""Reads qrels, which say how relevant each judged document is to each query.

BEIR's have a header and three columns: query-id, corpus-id and score. TREC's have no header and
four: the query, an iteration that means nothing here, the document and the relevance.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from halfproof.data.columns import ColumnRole
from halfproof.data.examples import Value
from halfproof.data.non_text_formats import most_lines_match
from halfproof.data.numbers import as_numbers, is_number
from halfproof.data.search.texts import DOCUMENT_ID, QUERY_ID
from halfproof.data.source import Source
from halfproof.data.table import Table, read_table

_QUERY = replace(QUERY_ID, names=("query", "topic"))
_DOCUMENT = replace(DOCUMENT_ID, names=("document", "doc"))
_RELEVANCE = ColumnRole(
    "relevance", "it the name relevance", ("score", "rel", "label", "grade"), ("relevance",)
)
_ROLES = (_QUERY, _DOCUMENT, _RELEVANCE)
_TREC_QRELS = re.compile(r"\S+ (Q?0|[\d.]+) \S+ -?[\d.]+")
_TREC_RUN = re.compile(r"\S+ Q?0 \S+ \d+ \S+ \S+")


@dataclass(frozen=True, slots=True)
class Qrel:
    """One row. A document is relevant if its relevance is above 0."""

    query: str
    document: str
    relevance: float
    path: Path
    line: int


def read_qrels(sources: Iterable[Source]) -> list[Qrel]:
    """The rows of all the files. One that is repeated counts once."""
    found: dict[tuple[str, str], Qrel] = {}
    for source in sources:
        for qrel in _read(source):
            first = found.setdefault((qrel.query, qrel.document), qrel)
            if first.relevance != qrel.relevance:
                raise source.error(
                    qrel.line,
                    f"query {qrel.query!r:.60} and document {qrel.document!r:.60} have the "
                    f"relevance {qrel.relevance:g} here, but {first.relevance:g} at {first.path}, "
                    f"line {first.line}. Keep one.",
                )
    return list(found.values())


def _read(source: Source) -> list[Qrel]:
    if most_lines_match(source, _TREC_RUN):
        raise source.error(1, "this is a TREC run, which holds a ranker's scores. Give the qrels.")
    if most_lines_match(source, _TREC_QRELS):  # any run of spaces and tabs separates its cells
        source = replace(source, options=replace(source.options, delimiter="space"))
    table = read_table(source, *(name for role in _ROLES for name in role.preferred + role.names))
    table.refuse_lone_object()
    # One word above a column of numbers passes for a header, but ids may be of both kinds.
    if table.header and is_number(table.header[-1]):
        table = _with_header_as_row(table)
    queries, documents, cells = (
        table.read(column, role) for column, role in zip(_columns(table), _ROLES, strict=True)
    )
    relevances = _numbers(source, list(map(Value, cells, table.lines)))
    rows = zip(queries, documents, relevances, table.lines, strict=True)
    return [
        Qrel(query, document, relevance, source.path, line)
        for query, document, relevance, line in rows
    ]


def _with_header_as_row(table: Table) -> Table:
    columns = [[first, *rest] for first, rest in zip(table.header, table.columns, strict=True)]
    return replace(table, header=[], lines=[table.line, *table.lines], columns=columns)


def _columns(table: Table) -> list[int]:
    """The column of each of `_ROLES`."""
    if table.header:
        return [table.require(role, None) for role in _ROLES]
    if table.width not in (3, 4):
        raise table.error(
            "a row of qrels has 3 cells, which are a query's id, a document's id and a relevance, "
            f"or TREC's 4. This has {table.width}."
        )
    return [0, table.width - 2, table.width - 1]


def _numbers(source: Source, values: list[Value]) -> list[float]:
    for value in values:
        # `is_number` also takes NaN, N/A and the like.
        if not (is_number(value.text) and re.search(r"\d", value.text)):
            raise source.error(value.line, f"the relevance {value.text!r:.60} is not a number.")
    return as_numbers(source, values)
