"""Joins queries and documents by their qrels, and counts whatever does not join."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from halfproof.data.examples import whole_label
from halfproof.data.search.qrels import Qrel
from halfproof.data.search.texts import SearchText
from halfproof.errors import UsageError


@dataclass(frozen=True)
class Query:
    """A query, and what it should find. Documents go by their positions in the corpus."""

    text: SearchText
    excluded: int | None = None  # the query itself, since finding that is no test
    relevant: dict[int, float] = field(default_factory=dict)
    missing: list[float] = field(default_factory=list)  # relevances of documents that are not there


def judged_queries(
    queries: Mapping[str, SearchText],
    documents: Mapping[str, SearchText],
    qrels: Sequence[Qrel],
    notes: list[str],
) -> list[Query]:
    """The queries that the qrels judge, in the order of their file."""
    _note_unmatched([(qrel.query, qrel) for qrel in qrels], queries, "query", notes)
    qrels = [qrel for qrel in qrels if qrel.query in queries]
    _note_unmatched([(qrel.document, qrel) for qrel in qrels], documents, "document", notes)

    relevances: dict[str, dict[str, float]] = {qrel.query: {} for qrel in qrels}
    for qrel in qrels:
        if qrel.relevance > 0:
            relevances[qrel.query][qrel.document] = qrel.relevance
    positions = {document: position for position, document in enumerate(documents)}
    judged = [
        _query(text, relevances[text.id], positions)
        for text in queries.values()
        if text.id in relevances
    ]

    if len(judged) < len(queries):
        notes.append(
            f"{len(queries) - len(judged):,} of {len(queries):,} queries are not in the qrels, and "
            "are left out."
        )
    excluding = sum(query.excluded is not None for query in judged)
    if excluding:
        notes.append(
            f"{excluding:,} of {len(judged):,} queries have a document's id, and as in BEIR do not "
            "search that document."
        )
    return judged


def _query(text: SearchText, relevances: dict[str, float], positions: dict[str, int]) -> Query:
    # In Quora and ArguAna, the document with a query's id is that query. But where the qrels call
    # it relevant, the ids only say that the two belong together.
    excluded = None if text.id in relevances else positions.get(text.id)
    relevant = {positions[name]: grade for name, grade in relevances.items() if name in positions}
    missing = [grade for name, grade in relevances.items() if name not in positions]
    return Query(text, excluded, relevant, missing)


def _note_unmatched(
    named: list[tuple[str, Qrel]], texts: Mapping[str, SearchText], noun: str, notes: list[str]
) -> None:
    """Counts the ids that are not among `texts`, and raises if that is all of them.

    named: each id, with the row that names it.
    """
    unmatched = [(name, qrel) for name, qrel in named if name not in texts]
    if not unmatched:
        return
    name, qrel = unmatched[0]
    example = f"{name!r:.60} ({qrel.path}, line {qrel.line})"
    alike = next((other for other in texts if _as_resaved(other) == _as_resaved(name)), None)
    advice = "" if alike is None else f" Ids are compared as text, so that is not {alike!r:.60}."
    if len(unmatched) == len(named):
        known = next(iter(texts.values()))
        raise UsageError(
            f"No {noun} has any of the ids in the qrels, such as {example}. The first in "
            f"{known.path} is {known.id!r:.60}.{advice}"
        )
    count, total = len(dict(unmatched)), len(dict(named))
    notes.append(
        f"{count:,} of {total:,} {noun} ids in the qrels match no {noun}, such as "
        f"{example}.{advice}"
    )


def _as_resaved(name: str) -> str:
    """The id without what a spreadsheet changes: 007 and 7.0 are both 7."""
    return whole_label(name).lstrip("0").casefold()
