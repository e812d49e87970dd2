"""The case of a model that generates from prompts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from halfproof.data.examples import Example
from halfproof.hub.batches import group_by_length, model_inputs, spread, timed_first
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.encoder import pad_id_of
from halfproof.hub.kind import Request
from halfproof.hub.texts import described, distinct
from halfproof.tasks.case import Case
from halfproof.tasks.generation import GREEDY, Generation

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
    model = checkpoint.model("Seq2SeqLM" if has_encoder else "CausalLM")
    call = partial(_with_tokenizer, tokenizer) if model.generation_config.stop_strings else None

    def inputs_of(rows: list[list[int]]) -> dict[str, Any]:
        # Training often leaves the cache off in the configuration, but nothing is served so.
        return model_inputs(rows, pad_id, side) | {"use_cache": True, "pad_token_id": pad_id}

    size = request.batch_size or _BATCH_SIZE
    if not request.batch_size and not _can_batch(model, inputs_of, prompts[0].ids):
        size = 1
        notes.append("prompts run one at a time, since this model does not take a padded batch.")
    groups, _ = timed_first(group_by_length(lengths, size), lengths)
    return Case(
        request.name,
        model=model,
        data=[(inputs_of([prompts[at].ids for at in group]), None) for group in groups],
        task=task,
        call=call,
        example_text=partial(described, [prompts[at].source for group in groups for at in group]),
        notes=notes,
    )


def _with_tokenizer(tokenizer: Any, model: Any, /, **inputs: Any) -> Any:
    return model.generate(**inputs, tokenizer=tokenizer)


def _can_batch(
    model: Any, inputs_of: Callable[[list[list[int]]], dict[str, Any]], ids: list[int]
) -> bool:
    """Some models ignore the mask or count the padding's positions, and some decode only alone."""
    options = {"max_new_tokens": 1, "min_length": 0, "stop_strings": None, **GREEDY}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def first_logits(*rows: list[int]) -> torch.Tensor:
        generated = model.generate(**inputs_of(list(rows)), **options)
        return generated.logits[0][0].log_softmax(0)

    try:
        alone, padded = first_logits(ids[:2]), first_logits(ids[:2], (ids * 8)[:8])
    except (ValueError, IndexError, RuntimeError):
        return False  # if it cannot run at all, the check says so
    return torch.allclose(alone, padded, atol=1e-3)
