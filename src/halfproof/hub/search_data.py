"""What an embedder searches, from whichever of texts, pairs or a benchmark's files were given."""

from dataclasses import dataclass, replace

from halfproof.data.pairs import holds_pairs, queries_of, read_pairs, relevances
from halfproof.data.search.benchmark import Query, judged_queries
from halfproof.data.search.folder import SearchFiles, with_folder_opened
from halfproof.data.search.qrels import read_qrels
from halfproof.data.search.texts import SearchText, by_id, read_documents, read_queries
from halfproof.data.source import Source, open_in_parts, open_sources
from halfproof.errors import UsageError
from halfproof.hub.kind import CaseRequest
from halfproof.hub.notes import are_labelled, distinct


@dataclass(frozen=True)
class SearchData:
    queries: list[Query]
    documents: list[SearchText]
    is_labelled: bool = False
    queries_are_documents: bool = False  # each text is searched for among the others


def read_search_data(request: CaseRequest, notes: list[str]) -> SearchData:
    options = request.read_options
    given = SearchFiles(request.paths, request.documents, request.qrels)
    files = with_folder_opened(given, wants_qrels=not request.no_labels)
    if files.qrels and not files.documents:
        raise UsageError("--qrels names documents by their ids. Give those as --documents.")
    sources = open_sources(files.queries, options)
    qrels = read_qrels(open_sources(files.qrels, options))
    corpus = [
        document
        for path in files.documents
        for part in open_in_parts(path, options)
        for document in read_documents(part, needs_ids=bool(qrels))
    ]
    if qrels:
        texts = [text for source in sources for text in read_queries(source, needs_ids=True)]
        documents = by_id(corpus)
        queries = judged_queries(by_id(texts), documents, qrels, notes)
        if request.no_labels:
            return SearchData(queries, list(documents.values()))
        return _labelled(queries, list(documents.values()), "the qrels", notes)

    # Beside --documents, a column's option may be for a file of only queries or only documents.
    unnamed = replace(options, query_column=None, document_column=None) if corpus else options
    if any(holds_pairs(replace(source, options=unnamed)) for source in sources):
        return _from_pairs(request, sources, corpus, notes)
    texts = [text for source in sources for text in read_queries(source, needs_ids=False)]
    if not corpus:
        texts = distinct(texts, _text, "texts", notes)
        return SearchData(_queries(texts, texts), texts, queries_are_documents=True)
    if texts[0].id and corpus[0].id and not request.no_labels:
        notes.append("there are no --qrels, so FP32's own lists stand in for them.")
    texts = distinct(texts, _text, "queries", notes)
    corpus = distinct(corpus, _text, "documents", notes)
    return SearchData(_queries(texts, corpus), corpus)


def _from_pairs(
    request: CaseRequest, sources: list[Source], corpus: list[SearchText], notes: list[str]
) -> SearchData:
    """Each query searches the documents of all the pairs, and those of `corpus`."""
    files = [(source, read_pairs(source, not request.no_labels)) for source in sources]
    pairs = [pair for _, some in files for pair in some]
    documents = [SearchText(pair.document, "", pair.path, pair.line) for pair in pairs]
    documents = distinct(documents + corpus, _text, "documents", notes=[])  # pairs repeat them
    queries = _queries(list(map(SearchText.of, queries_of(pairs))), documents)
    found = ((source, bool(some[0].label)) for source, some in files)
    if not are_labelled(request, found, "--label-column", notes):
        return SearchData(queries, documents)

    by_text = {query.text.text: query for query in queries}
    positions = _positions(documents)
    for source, some in files:
        for pair, grade in zip(some, relevances(source, some), strict=True):
            if grade:
                by_text[pair.query].relevant[positions[pair.document]] = grade
    return _labelled(queries, documents, "--label-column", notes)


def _labelled(
    queries: list[Query], documents: list[SearchText], labels: str, notes: list[str]
) -> SearchData:
    """labels: where the relevances came from, for a message."""
    unscored = sum(not query.relevant for query in queries)
    if unscored == len(queries):
        raise UsageError(f"No query has a relevant document. Check {labels}.")
    if unscored:
        notes.append(
            f"{unscored:,} of {len(queries):,} queries have no relevant document, so they are only "
            "checked for NaN."
        )
    return SearchData(queries, documents, is_labelled=True)


def _queries(texts: list[SearchText], documents: list[SearchText]) -> list[Query]:
    """A query for each text, which does not search a document with that very text."""
    positions = _positions(documents)
    return [Query(text, excluded=positions.get(text.text)) for text in texts]


def _positions(documents: list[SearchText]) -> dict[str, int]:
    return {document.text: position for position, document in enumerate(documents)}


def _text(text: SearchText) -> str:
    return text.text
