"""Models that give one score to a query and a document."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfproof.data.examples import TextPair
from halfproof.data.pairs import queries_of, read_pairs, relevances
from halfproof.data.source import open_sources
from halfproof.errors import UsageError
from halfproof.hub.batches import group_by_length, order_of, timed_first
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.kind import CaseRequest, ModelKind
from halfproof.hub.notes import are_labelled, describe_example, distinct, slices_of
from halfproof.hub.pairs import pair_scorer
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.tasks.runner import ModelCall
from halfproof.tasks.search.ranking import Ranking
from halfproof.tasks.search.top_k import RankedLists


class _Reranking(Ranking):
    """Names each document by its file and line."""

    def read(self, outputs: Any, batch: Batch) -> RankedLists:
        (queries,) = batch.inputs
        return replace(super().read(outputs, batch), names=[query["names"] for query in queries])


def _scores(call: ModelCall, model: Any, queries: list[dict[str, Any]]) -> list[Tensor]:
    """Each query's documents run in batches of like length, and come back in the file's order."""
    return [
        torch.cat([call(model, **batch)[:, 0] for batch in query["batches"]])[query["order"]]
        for query in queries
    ]


def _case(checkpoint: Checkpoint, request: CaseRequest) -> Case:
    if (checkpoint.text_scores or checkpoint.config.num_labels) != 1:
        raise UsageError(f"{checkpoint.name} does not give one score, so it ranks nothing.")
    sources = open_sources(request.paths, request.read_options)
    notes: list[str] = []
    files = [(source, read_pairs(source, not request.no_labels)) for source in sources]
    found = ((source, bool(pairs[0].label)) for source, pairs in files)
    is_labelled = are_labelled(request, found, "--label-column", notes)
    grades: dict[TextPair, float] = {}
    if is_labelled:
        for source, pairs in files:
            grades |= dict(zip(pairs, relevances(source, pairs), strict=True))
    pairs = [pair for _, some in files for pair in some]
    pairs = distinct(pairs, lambda pair: (pair.query, pair.document), "pairs", notes)

    by_query = defaultdict(list)
    for index, pair in enumerate(pairs):
        by_query[pair.query].append(index)
    lists = list(by_query.values())  # for each query, the positions of its pairs
    scored = [rows for rows in lists if len(rows) > 1]
    if not scored:
        raise UsageError(
            "No query has two documents, so there is nothing to rank. To judge the scores "
            "themselves, write an hp.Case with hp.Regression."
        )
    if is_labelled:
        # A lone document is always first, which would water down the drop.
        grades |= {pairs[rows[0]]: 0.0 for rows in lists if len(rows) == 1}
        scored = [rows for rows in scored if any(grades[pairs[index]] for index in rows)]
        if not scored:
            raise UsageError("No query has a relevant document. Check --label-column.")
    unscored = len(lists) - len(scored)
    if unscored:
        reason = "only one document or no relevant one" if is_labelled else "only one document"
        notes.append(
            f"{unscored:,} of {len(lists):,} queries have {reason}, so they are only checked "
            "for NaN."
        )

    encoded, call = pair_scorer(checkpoint, pairs, request.max_length, notes)
    tokens = [sum(encoded.lengths[index] for index in rows) for rows in lists]
    order, timed_batches = timed_first(group_by_length(tokens, 1), tokens)

    def batch(rows: list[int]) -> tuple[Any, Any]:
        groups = group_by_length([encoded.lengths[index] for index in rows], request.batch_size)
        query = {
            "batches": [encoded.inputs([rows[index] for index in group]) for group in groups],
            "order": torch.tensor([index for group in groups for index in group]).argsort(),
            "names": [f"document {pairs[index].path.name}:{pairs[index].line}" for index in rows],
        }
        targets = torch.tensor([[grades[pairs[index]] for index in rows]]) if is_labelled else None
        return ([query],), targets

    queries = queries_of(pairs)
    return Case(
        request.name,
        model=encoded.model(),
        data=[batch(lists[index]) for (index,) in order],
        task=_Reranking(),
        call=partial(_scores, call),
        timed_batches=timed_batches,
        order=order_of(order),
        slices=slices_of(queries),
        example_text=partial(describe_example, queries),
        notes=notes,
    )


RANKING = ModelKind(
    task="ranking",
    models="rerankers",
    recognises=lambda checkpoint: checkpoint.text_scores == 1,
    build=_case,
    options=("max_length", "no_labels"),
)
