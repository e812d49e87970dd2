"""Queries and documents, each embedded alone, and searched by similarity."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfproof.errors import SetupError, UsageError, require_one_of
from halfproof.progress import inner_progress_bar
from halfproof.stats.top_k import Relevances, TopK
from halfproof.tasks.base import IGNORED, logits
from halfproof.tasks.batch import Batch
from halfproof.tasks.examples import by_example
from halfproof.tasks.fingerprint import Fingerprint
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.runner import ModelCall, ModelRunner, require_call
from halfproof.tasks.search.documents import Documents, DocumentSource
from halfproof.tasks.search.top_k import RankedLists, RankedTask, document_index, relevant

_MOST_SCORES_AT_ONCE = 2**24
_LONGEST_TEXT = 60
_PARTS = ("relevant", "exclude", "missing")
_ONLY_QUERIES = (
    "only queries are judged in this precision, against an index that FP32 made. Keep embedding "
    "documents with the FP32 model."
)


@dataclass(frozen=True)
class _Index:
    """The documents as one side embeds them."""

    embeddings: Tensor
    duplicates: list[int]
    order: bytes  # a digest of the documents, in the order that they were read
    nonfinite_cause: str


class Retrieval(RankedTask):
    """Takes embeddings `[B, D]`. Each side embeds the documents with its own model, once.

    A query's target is the index of its relevant document, a list of them, or a mapping from index
    to relevance, and it gates on nDCG at `k`. With targets of None it gates on overlap, the share
    of FP32's top `k` that is kept. Targets of `{"exclude": indices}`, with or without `"relevant"`,
    take documents out of each query's search, such as the query itself. Under `"missing"`, each
    query may list the relevances of documents that are not there, which count as never found.

    documents: batches of inputs: a list, a DataLoader, or a function that returns them.
    similarity: "cosine" or "dot", taken in FP32 as a vector index does. Or a function from queries'
        and documents' embeddings, in the model's own dtype, to scores `[B, N]`.
    document_call: embeds the documents, where the case's call does not.
    document_text: gives the text of the document at an index, for failure messages.
    document_ids: what failure messages call each document, in place of its index.
    duplicates: the index of the document that each further one is a copy of. They are numbered
        after those in the batches, and tie with their originals on both sides.
    fp32_index: the low precision embeds only the queries, and searches FP32's embeddings.
    """

    def __init__(
        self,
        documents: DocumentSource,
        k: int = 10,
        *,
        similarity: str | Callable[[Tensor, Tensor], Tensor] = "cosine",
        document_call: ModelCall | None = None,
        document_text: Callable[[int], str] | None = None,
        document_ids: Sequence[object] | None = None,
        duplicates: Sequence[int] = (),
        fp32_index: bool = False,
    ) -> None:
        super().__init__(k)
        if not callable(similarity):
            require_one_of("similarity", similarity, ("cosine", "dot"))
        require_call("document_call", document_call)
        self._documents = Documents(documents, document_call)
        self._similarity = similarity
        self._document_text = document_text
        self._document_ids = None if document_ids is None else list(document_ids)
        self._duplicates = duplicates
        self._fp32_index = fp32_index
        self.quotes_text = document_text is not None
        self.caveats = [_ONLY_QUERIES] if fp32_index else []

    def other_batches(self) -> Iterable[Batch]:
        return () if self._fp32_index else self._documents

    def fp32_batches(self) -> Iterable[Batch]:
        return self._documents if self._fp32_index else ()

    def name_of(self, document: int) -> str:
        name = super().name_of(document)
        if self._document_ids is not None:
            name = f"document {self._document_ids[document]}"
        if self._document_text is None:
            return name
        text = str(self._document_text(document))
        text = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
        return f"{name} ({text!r})"

    def has_targets(self, batch: Batch) -> bool:
        return "relevant" in _targets(batch)[0]

    def labelled(self, batch: Batch, fp32: Predictions) -> Batch:
        """The batch with a target for each query, so that diagnosis can take some of them."""
        return replace(batch, targets=_targets(batch))

    def run(self, model: ModelRunner, batch: Batch) -> RankedLists:
        queries = self._embedded(model, batch)
        index = self._index(model)
        count = len(index.embeddings) + len(index.duplicates)
        targets = _targets(batch)
        excluded = [_indices(target.get("exclude"), count) for target in targets]
        extremes = []  # each query's least and greatest score, which show a NaN or an infinity
        lists: list[TopK] = []
        for some in queries.split(max(_MOST_SCORES_AT_ONCE // count, 1)):
            scores = self._scores(some, index.embeddings)
            if index.duplicates:
                scores = torch.cat([scores, scores[:, index.duplicates]], 1)
            extremes.append(torch.stack(scores.aminmax(dim=1), 1))
            for row in scores.numpy():
                row[excluded[len(lists)]] = -np.inf
                lists.append(TopK.of(row, self.k))
        relevances = None
        if "relevant" in targets[0]:
            relevances = [
                _with_missing(_relevances(target["relevant"], left_out, count), target, self.k)
                for target, left_out in zip(targets, excluded, strict=True)
            ]
        return RankedLists(
            [torch.cat(extremes)],
            lists,
            relevances,
            nonfinite_cause=index.nonfinite_cause,
            sketched=queries,  # they must fit a stored index, however well the search does
        )

    def _index(self, model: ModelRunner) -> _Index:
        """The index that this side's queries search."""
        if self._fp32_index and model.reference:
            model = model.reference
        if _Index not in model.cache:
            model.cache[_Index] = self._new_index(model)
        index: _Index = model.cache[_Index]
        return index

    def _new_index(self, model: ModelRunner) -> _Index:
        parts = []
        read = Fingerprint()
        broken: list[int] = []
        label = "Embedding documents" if model.reference else "Embedding documents in FP32"
        with inner_progress_bar(label, self._documents, self._documents.batch_count) as batches:
            for batch in batches:
                read.add(batch)
                parts.append(self._embedded(model, batch))
                is_finite = parts[-1].isfinite().reshape(batch.size, -1).all(1)
                broken += torch.tensor(batch.targets)[~is_finite].tolist()
        fp32 = model.reference.cache.get(_Index) if model.reference else None
        if fp32 and read.order != fp32.order:
            raise SetupError(
                "The documents differ from one reading to the next, so their indices do not "
                "pair. Do not shuffle or augment them."
            )
        shapes = {part.shape[1:] for part in parts}
        if len(shapes) > 1:
            raise UsageError(f"The embeddings need one shape, not {sorted(map(list, shapes))[:2]}.")

        embeddings = torch.cat(parts)
        duplicates = _indices(self._duplicates, len(embeddings))
        count = len(embeddings) + len(duplicates)
        if self._document_ids is not None and len(self._document_ids) != count:
            raise UsageError(
                f"There are {count:,} documents, but {len(self._document_ids):,} document_ids."
            )
        nonfinite_cause = ""
        if broken:
            nonfinite_cause = f"the embedding of {self.name_of(broken[0])} is not finite"
        return _Index(embeddings, duplicates, read.order, nonfinite_cause)

    def _embedded(self, model: ModelRunner, batch: Batch) -> Tensor:
        outputs = model.outputs(batch)
        if isinstance(outputs, Mapping):  # as sentence-transformers returns them
            outputs = outputs.get("sentence_embedding", outputs)
        embeddings = logits(outputs).detach()
        if len(embeddings) != batch.size or not (
            embeddings.dim() == 2 or callable(self._similarity)
        ):
            raise UsageError(
                f"Retrieval needs embeddings [{batch.size} examples, width], but the model returns "
                f"{list(embeddings.shape)}. Pool them in the case's call."
            )
        # A copy, since they may be a view of every token's state, or be written over.
        dtype = embeddings.dtype if callable(self._similarity) else torch.float32
        embeddings = embeddings.to("cpu", dtype, copy=True)
        return F.normalize(embeddings, eps=1e-30) if self._similarity == "cosine" else embeddings

    def _scores(self, queries: Tensor, documents: Tensor) -> Tensor:
        if not callable(self._similarity):
            if queries.shape[1] != documents.shape[1]:
                raise UsageError(
                    f"The queries' embeddings are {queries.shape[1]} wide, and the documents' "
                    f"{documents.shape[1]}."
                )
            return queries @ documents.T
        if self._fp32_index:
            queries = queries.to(documents.dtype)
        scores = torch.as_tensor(self._similarity(queries, documents))
        if scores.shape != (len(queries), len(documents)):
            raise UsageError(
                f"similarity must return scores [{len(queries)} queries, {len(documents)} "
                f"documents], not {list(scores.shape)}."
            )
        return scores.detach().to("cpu", torch.float64, copy=True)


def _targets(batch: Batch) -> list[Mapping[str, Any]]:
    """For each query, whichever of `_PARTS` the batch has."""
    parts = batch.targets
    if isinstance(parts, list) and all(map(_has_parts, parts)):
        return parts
    if not isinstance(parts, Mapping):
        parts = {"relevant": parts}
    for name in parts:
        require_one_of("part of the targets", name, _PARTS)
    parts = {"exclude": [None] * batch.size} | {
        name: part for name, part in parts.items() if part is not None
    }
    return by_example(parts, batch.size, "targets")


def _has_parts(target: Any) -> bool:
    return isinstance(target, dict) and "exclude" in target


def _indices(target: Any, documents: int) -> list[int]:
    if target is None:
        return []
    values = list(target) if isinstance(target, set) else target
    return [
        document_index(each, documents) for each in np.ravel(values).tolist() if each != IGNORED
    ]


def _with_missing(present: Relevances, target: Mapping[str, Any], k: int) -> Relevances:
    """Adds the `k` most relevant missing documents, under indices that no document has.

    They count in the ideal list, as in trec_eval. A query that can find nothing is not scored.
    """
    grades = target.get("missing", ())
    if not present or not len(grades):
        return present
    best = sorted(relevant(range(len(grades)), grades).values(), reverse=True)[:k]
    return {**present, **{-1 - rank: grade for rank, grade in enumerate(best)}}


def _relevances(target: Any, excluded: list[int], documents: int) -> Relevances:
    if isinstance(target, Mapping):
        indices = [document_index(each, documents) for each in target]
        found = relevant(indices, list(target.values()))
    else:
        indices = _indices(target, documents)
        found = dict.fromkeys(indices, 1.0)
        if len(found) < len(indices):
            raise UsageError(
                "A query's targets name a document twice. Give the relevant documents' indices, "
                f"padded with {IGNORED}, not a flag for each document."
            )
    return {index: grade for index, grade in found.items() if index not in excluded}
