"""The case of a model that generates from prompts."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from halfproof.data.examples import Example
from halfproof.hub.batches import group_by_length, model_inputs, spread, timed_first
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.encoder import pad_id_of
from halfproof.hub.kind import Request
from halfproof.hub.texts import described, distinct
from halfproof.tasks.case import Case
from halfproof.tasks.generation import Generation

OPTIONS = ("max_length", "max_new_tokens", "max_kl", "max_prompts")
NEW_TOKENS = 64
_PROMPTS = 64
_BATCH_SIZE = 8


class Prompt(NamedTuple):
    source: Example
    ids: list[int]


def sampled(prompts: Sequence[Prompt], request: Request, notes: list[str]) -> list[Prompt]:
    """Generating is slow, and each prompt gives many tokens' worth of evidence."""
    prompts = distinct(prompts, lambda prompt: tuple(prompt.ids), "prompts", notes)
    count = min(request.max_prompts or _PROMPTS, len(prompts))
    if count < len(prompts):
        notes.append(
            f"{count:,} of {len(prompts):,} prompts are used, from all through the data. "
            "--max-prompts sets that."
        )
    return [prompts[at] for at in spread(len(prompts), count)]


def generation_case(
    checkpoint: Checkpoint,
    request: Request,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    new_tokens: int,
    notes: list[str],
) -> Case:
    limit = {} if request.max_kl is None else {"max_kl": request.max_kl}
    task = Generation(new_tokens, **limit, decode=tokenizer.decode)
    has_encoder = checkpoint.config.is_encoder_decoder
    pad_id, side = pad_id_of(tokenizer, checkpoint.config), "right" if has_encoder else "left"
    lengths = [len(prompt.ids) + new_tokens for prompt in prompts]
    groups = group_by_length(lengths, request.batch_size or _BATCH_SIZE)
    groups, _ = timed_first(groups, lengths)
    # Training often leaves the cache off in the configuration, but nothing is served so.
    options = {"use_cache": True, "pad_token_id": pad_id}
    return Case(
        request.name,
        model=checkpoint.model("Seq2SeqLM" if has_encoder else "CausalLM"),
        data=[
            (model_inputs([prompts[at].ids for at in group], pad_id, side) | options, None)
            for group in groups
        ],
        task=task,
        example_text=partial(described, [prompts[at].source for group in groups for at in group]),
        notes=notes,
    )
