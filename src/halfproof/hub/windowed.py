"""The case of a text model that sees a long example as several windows."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfproof.hub.batches import collate, group_by_length, timed_first
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.encoder import Encoded, Encoder
from halfproof.hub.kind import Request
from halfproof.tasks.base import Task, logits
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case


def windowed_case(
    checkpoint: Checkpoint,
    request: Request,
    head: str,
    encoder: Encoder,
    examples: Iterable[Encoded],
    task: Task,
) -> Case:
    groups, timed_batches = timed_first(group_by_length(examples, request.batch_size))
    # Padding on the left would move the positions that a tagger or a language model sees.
    side = encoder.tokenizer.padding_side if checkpoint.config.model_type == "xlnet" else "right"
    model = checkpoint.model(head)
    model.config.use_cache = False
    model.config.pad_token_id = encoder.pad_id  # a decoder classifies at the last token before it
    stream = [example for group in groups for example in group]
    return Case(
        request.name,
        model=model,
        data=[collate(group, encoder.pad_id, side) for group in groups],
        task=task,
        timed_batches=timed_batches,
        example_text=partial(_describe, stream, encoder, head == "CausalLM"),
    )


def by_example(outputs: Any, batch: Batch, labels: int) -> Tensor:
    """Scores `[examples, places, labels]`. A label that only the data has is never predicted."""
    scores = logits(outputs).float()
    scores = scores.reshape(batch.size, -1, scores.shape[-1])
    return F.pad(scores, (0, labels - scores.shape[-1]), value=-torch.inf)


def _describe(stream: Sequence[Encoded], encoder: Encoder, causal: bool, position: int) -> str:
    """Grouping by length loses the file's order, so the text comes with its place."""
    example, source = stream[position], stream[position].source
    if causal:
        return f"{source.path.name}: {encoder.tokenizer.decode(example.windows[0])}"
    return f"{source.path.name}:{source.line}: {source.text}"
