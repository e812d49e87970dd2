"""Reads files of queries and of documents, with their ids where they have any."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from halfproof.data.columns import DOCUMENT, QUERY, SLICE, TEXT, ColumnRole, normalize_name
from halfproof.data.examples import Text, place
from halfproof.data.inputs import read_inputs_as
from halfproof.data.source import Column, Source
from halfproof.data.table import Table, holds_table, read_table
from halfproof.data.text_columns import holds_turns, text_column, text_columns
from halfproof.errors import UsageError

# No option picks these columns, and messages say "Give {option}."
QUERY_ID = ColumnRole(
    "query's id", "it the name query_id", ("id",), ("qid", "q_id", "query_id", "topic_id")
)
DOCUMENT_ID = ColumnRole(
    "document's id",
    "it the name doc_id",
    ("id",),
    ("docid", "doc_id", "docno", "document_id", "corpus_id", "pid", "passage_id"),
)
_TITLE = ColumnRole("title", "only one the name title", ("title",))


@dataclass(frozen=True, slots=True)
class SearchText(Text):
    """A query or a document. Its id is text, so 007 is not 7, and is "" if the file has none."""

    id: str = ""

    @classmethod
    def of(cls, text: Text) -> Self:
        return cls(text.text, text.label, text.path, text.line, slice=text.slice)

    @property
    def name(self) -> str:
        """What a failure calls it."""
        return self.id or f"{self.path.name}:{self.line}"


def read_queries(source: Source, needs_ids: bool) -> list[SearchText]:
    return _read(source, QUERY, QUERY_ID, source.options.query_column, needs_ids)


def read_documents(source: Source, needs_ids: bool) -> list[SearchText]:
    """Reads a corpus. A title goes before its text, as in BEIR, unless a column is chosen."""
    # Only queries are sliced, so a corpus need not have that column.
    source = replace(source, options=replace(source.options, slice_column=None))
    return _read(source, DOCUMENT, DOCUMENT_ID, source.options.document_column, needs_ids)


def by_id(texts: Iterable[SearchText]) -> dict[str, SearchText]:
    """The texts by their ids. One that is listed twice counts once."""
    found: dict[str, SearchText] = {}
    for text in texts:
        first = found.setdefault(text.id, text)
        if first.text != text.text:
            raise UsageError(
                f"{place(text)}: the id {text.id!r:.60} is also that of another text, at "
                f"{place(first)}. Give each its own id."
            )
    return found


def _read(
    source: Source, role: ColumnRole, id_role: ColumnRole, chosen: Column, needs_ids: bool
) -> list[SearchText]:
    if needs_ids and not holds_table(source):
        raise source.error(
            1,
            f"qrels name each {role.noun} by its id, but this has no columns. Give a table of ids "
            "and texts. If it is one, give its --delimiter or --format.",
        )
    if needs_ids or _has_ids_or_titles(source, role, id_role):
        table = read_table(source, *id_role.preferred)
        return list(_rows(table, role, id_role, chosen, needs_ids))
    return list(map(SearchText.of, read_inputs_as(source, role, chosen)))


def _has_ids_or_titles(source: Source, role: ColumnRole, id_role: ColumnRole) -> bool:
    if not holds_table(source):
        return False
    try:
        table = read_table(source, *id_role.preferred)
    except UsageError:
        return False  # it may be a file of tags, and the reader of plain texts says what is wrong
    columns = text_columns(table)
    if not columns or any(holds_turns(table, column) for column in columns):
        return False
    has_titles = role is DOCUMENT and _TITLE.matches(table.header, None)
    return bool(has_titles or id_role.matches(table.header, None))


def _rows(
    table: Table, role: ColumnRole, id_role: ColumnRole, chosen: Column, needs_ids: bool
) -> Iterator[SearchText]:
    id_column = _id_column(table, id_role, needs_ids)
    options = table.source.options
    # With no --documents, --query-column asks for pairs, so a message must not advise it.
    if chosen is None and (options.text_column is not None or (role is QUERY and not needs_ids)):
        role, chosen = TEXT, options.text_column
    has_titles = role is DOCUMENT and chosen is None
    title_column = table.find(_TITLE, None) if has_titles else None
    # BEIR keeps URLs, authors and a topic's narrative there, and embeds none of them.
    metadata = [at for at, name in enumerate(table.header) if normalize_name(name) == "metadata"]
    besides = [id_column, title_column, table.find(SLICE, options.slice_column), *metadata]
    if title_column is not None and set(range(table.width)) <= set(besides):
        column, title_column = title_column, None  # the titles are all that there is
    else:
        column = text_column(table, role, chosen, besides)

    texts = table.read(column, role, may_be_empty=True)
    if title_column is not None:
        titles = table.read(title_column, _TITLE, may_be_empty=True)
        texts = [f"{title} {text}".strip() for title, text in zip(titles, texts, strict=True)]
    if not any(texts):
        raise UsageError(f"{table.source.path} holds no examples.")
    ids = [""] * len(texts)
    if id_column is not None:
        ids = table.read(id_column, id_role, may_be_empty=not needs_ids)
    if needs_ids and not all(texts):
        _refuse_lone_ids(table, ids)
    for text_id, text, line, name in zip(ids, texts, table.lines, table.slices(), strict=True):
        if text or needs_ids:  # published qrels do name empty documents
            yield SearchText(text, "", table.source.path, line, text_id, slice=name)


def _refuse_lone_ids(table: Table, ids: list[str]) -> None:
    """A line with no delimiter is a stray one, and not a row whose text is empty."""
    lines = table.source.text.split("\n")
    for text_id, line in zip(ids, table.lines, strict=True):
        if lines[line - 1].strip(" ") == text_id:
            raise table.source.error(line, f"{text_id!r:.60} is one cell, not an id and a text.")


def _id_column(table: Table, role: ColumnRole, is_needed: bool) -> int | None:
    if "_id" in table.header:  # BEIR's, beside which an `id` is something else
        return table.header.index("_id")
    if not table.header and table.width > 1:  # as MS MARCO publishes them
        return 0
    if is_needed:
        return table.require(role, None)
    return next(iter(role.matches(table.header, None)), None)
