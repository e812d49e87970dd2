"""Builds the case of a text model that sees a long example as several windows."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfproof.hub.batches import group_by_length, order_of, padded, timed_first
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.kind import CaseRequest
from halfproof.hub.notes import describe_example, slices_of
from halfproof.hub.tokenizing import Encoded, WindowEncoder
from halfproof.tasks.base import IGNORED, Task, logits
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.tasks.classification import Classification
from halfproof.tasks.predictions import Predictions


class WindowedClassification(Classification):
    """A text's scores are the mean of its windows' logits."""

    def read(self, outputs: Any, batch: Batch) -> Predictions:
        return super().read(by_example(outputs, batch, len(self.labels or ())).mean(1), batch)


def windowed_case(
    checkpoint: Checkpoint,
    request: CaseRequest,
    head: str,
    encoder: WindowEncoder,
    examples: Iterable[Encoded],
    task: Task,
    notes: Sequence[str],
    **options: Any,
) -> Case:
    examples = list(examples)
    lengths = [example.tokens for example in examples]
    # An example of several windows is a batch by itself, so that its rows can be rejoined.
    alone = {index for index, example in enumerate(examples) if len(example.windows) > 1}
    order, timed_batches = timed_first(group_by_length(lengths, request.batch_size, alone), lengths)
    groups = [[examples[index] for index in group] for group in order]
    # Padding on the left would move the positions that a tagger or a language model sees.
    side = encoder.tokenizer.padding_side if checkpoint.config.model_type == "xlnet" else "right"

    def batch(group: list[Encoded]) -> tuple[dict[str, Tensor], Tensor]:
        rows = [window for example in group for window in example.windows]
        targets = padded((example.targets for example in group), IGNORED, side)
        return encoder.inputs(rows, side), targets

    if head == "CausalLM":
        example_text = partial(_describe_block, examples, encoder)
    else:
        example_text = partial(describe_example, [example.source for example in examples])
    return Case(
        request.name,
        model=checkpoint.scorer(head, encoder.pad_id),
        data=list(map(batch, groups)),
        task=task,
        timed_batches=timed_batches,
        order=order_of(order),
        slices=slices_of(example.source for example in examples),
        example_text=example_text,
        notes=notes,
        **options,
    )


def by_example(outputs: Any, batch: Batch, labels: int) -> Tensor:
    """Regroups the windows' logits as `[examples, positions, labels]`.

    A label that only the data has gets a score of -inf, so it is never predicted.
    """
    scores = logits(outputs).float()
    scores = scores.reshape(batch.size, -1, scores.shape[-1])
    return F.pad(scores, (0, labels - scores.shape[-1]), value=-torch.inf)


def _describe_block(blocks: Sequence[Encoded], encoder: WindowEncoder, position: int) -> str:
    block = blocks[position]
    return f"{block.source.path.name}: {encoder.tokenizer.decode(block.windows[0])}"
