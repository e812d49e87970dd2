"""Sentence embeddings, with the pooling, prompts and similarity of sentence-transformers."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfproof.data.search.texts import SearchText
from halfproof.errors import UsageError
from halfproof.hub.batches import group_by_length, order_of, timed_first
from halfproof.hub.checkpoint import EMBEDDER, Checkpoint
from halfproof.hub.kind import CaseRequest, ModelKind
from halfproof.hub.notes import describe_example, slices_of
from halfproof.hub.search_data import SearchData, read_search_data
from halfproof.hub.sentence_models import Preprocessed, load
from halfproof.tasks.case import Case
from halfproof.tasks.search.retrieval import Retrieval

_NOUNS = {"query": "queries", "document": "documents", None: "texts"}


def _case(checkpoint: Checkpoint, request: CaseRequest) -> Case:
    notes: list[str] = []
    search = read_search_data(request, notes)
    if len(search.documents) < (3 if search.queries_are_documents else 2):
        raise UsageError(
            "A query needs two documents or more to choose from. A plain text file has a text on "
            "each line."
        )
    model = load(checkpoint, EMBEDDER, request.max_length)
    if checkpoint.wrapper != EMBEDDER:
        notes.append("the model names no pooling, so sentence-transformers' default is judged.")

    query_texts = [query.text for query in search.queries]
    originals, copies = _split_off_copies(search.documents)
    if search.queries_are_documents and not _has_routes(model):
        queries = documents = _Batches(model, None, query_texts, request.batch_size, notes)
    else:
        queries = _Batches(model, "query", query_texts, request.batch_size, notes)
        documents = _Batches(model, "document", originals, request.batch_size, notes)

    # The task numbers the documents as they are batched, and then the copies.
    numbered = [originals[position] for position in documents.order] + copies
    index_of = {document: index for index, document in enumerate(numbered)}
    indices = [index_of[document] for document in search.documents]
    original_of = {original.text: index_of[original] for original in originals}

    similarity = model.similarity_fn_name
    if similarity not in ("cosine", "dot"):
        similarity = partial(_similarity_in_fp32, model.similarity)
    task = Retrieval(
        documents,
        similarity=similarity,
        document_call=documents.call,
        document_text=lambda index: numbered[index].text,
        document_ids=[document.name for document in numbered],
        duplicates=[original_of[copy.text] for copy in copies],
        fp32_index=request.fp32_index,
    )
    targets = _targets(search, indices)
    data = [
        (inputs, {name: [part[position] for position in group] for name, part in targets.items()})
        for inputs, group in zip(queries, queries.groups, strict=True)
    ]
    return Case(
        # Baselines and waivers go by the name, and this is another way to ship the model.
        f"{request.name}:fp32-index" if request.fp32_index else request.name,
        model=model,
        data=data,
        task=task,
        call=queries.call,
        timed_batches=queries.timed_batches,
        order=queries.order,
        slices=slices_of(query_texts),
        example_text=partial(_describe_query, query_texts),
        notes=notes,
    )


def _split_off_copies(documents: list[SearchText]) -> tuple[list[SearchText], list[SearchText]]:
    """The first document with each text, and those that repeat one under another id.

    Were a copy embedded in a batch of its own, rounding would decide which of the two came first.
    """
    originals: dict[str, SearchText] = {}
    copies = []
    for document in documents:
        if originals.setdefault(document.text, document) is not document:
            copies.append(document)
    return list(originals.values()), copies


def _targets(search: SearchData, indices: list[int]) -> dict[str, list[Any]]:
    """All the queries' targets. `indices` has the task's index of each document in the corpus."""
    queries = search.queries
    excluded = [None if query.excluded is None else indices[query.excluded] for query in queries]
    targets: dict[str, list[Any]] = {"exclude": excluded}
    if search.is_labelled:
        targets["relevant"] = [
            {indices[position]: grade for position, grade in query.relevant.items()}
            for query in queries
        ]
        if any(query.missing for query in queries):
            targets["missing"] = [query.missing for query in queries]
    return targets


def _describe_query(queries: Sequence[SearchText], position: int) -> str:
    query = queries[position]
    return f"query {query.id}: {query.text}" if query.id else describe_example(queries, position)


def _has_routes(model: Any) -> bool:
    """Whether queries and documents take different modules, so that one role judges only half."""
    from sentence_transformers.base.modules import Router

    return any(isinstance(module, Router) for module in model)


class _Batches:
    """The batches of the queries or of the documents, and the call that embeds them.

    Each batch is tokenized as it is read, since a corpus's tokens take several times its text.

    role: "query" or "document" to embed as `encode_query` or `encode_document` does, or None to
        embed as `encode` does.
    """

    def __init__(
        self,
        model: Any,
        role: str | None,
        texts: list[SearchText],
        batch_size: int | None,
        notes: list[str],
    ) -> None:
        self._prepared = Preprocessed(model, texts, role, _NOUNS[role], notes)
        lengths = self._prepared.lengths
        self.groups, self.timed_batches = timed_first(group_by_length(lengths, batch_size), lengths)
        self.order = order_of(self.groups)
        pooling = deepcopy(nn.Sequential(*list(model)[1:]))
        self.call = _Embed(self._prepared.task, model.truncate_dim, pooling)

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._prepared.inputs, self.groups)


@dataclass(frozen=True)
class _Embed:
    task: dict[str, str]
    width: int | None
    pooling: nn.Module  # the modules after the transformer, in FP32

    def __call__(self, model: Any, /, **features: Any) -> Tensor:
        outputs = model(dict(features), **self.task)
        if outputs["sentence_embedding"] is None:  # the library's own exports leave out the pooling
            tokens = outputs["token_embeddings"].float()
            outputs = self.pooling.to(tokens.device)(features | {"token_embeddings": tokens})
        return outputs["sentence_embedding"][:, : self.width]


def _similarity_in_fp32(similarity: Any, queries: Tensor, documents: Tensor) -> Tensor:
    """Compares embeddings in FP32, as a vector index does."""
    return similarity(queries.to(torch.float32), documents.to(torch.float32))


RETRIEVAL = ModelKind(
    task="retrieval",
    models="sentence embedders",
    recognises=lambda checkpoint: checkpoint.wrapper == EMBEDDER,
    build=_case,
    options=("documents", "qrels", "fp32_index", "max_length", "no_labels"),
)
