"""Builds the case of a model that generates from prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from halfproof.data.examples import Example, Text
from halfproof.hub.batches import (
    BatchIndices,
    group_by_length,
    model_inputs,
    order_of,
    spread_evenly,
    timed_first,
)
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.kind import CaseRequest
from halfproof.hub.notes import describe_example, distinct, slices_of
from halfproof.hub.tokenizing import pad_id_of
from halfproof.tasks.case import Case
from halfproof.tasks.generation.task import GREEDY, SampledGeneration

OPTIONS = ("max_length", "max_new_tokens", "max_kl", "max_prompts")
NEW_TOKENS = 64
_PROMPTS = 64
_BATCH_SIZE = 8


class Prompt(NamedTuple):
    source: Example
    ids: list[int]
    has_room: bool = True  # whether the window leaves room to generate after it


def _sampled(prompts: Sequence[Prompt], request: CaseRequest, notes: list[str]) -> list[int]:
    """The positions of the prompts to generate from.

    A sample is enough: generating is slow, and each prompt gives many tokens of evidence.
    """
    fitting = [index for index, prompt in enumerate(prompts) if prompt.has_room]
    count = min(request.max_prompts or _PROMPTS, len(fitting))
    if count < len(fitting):
        notes.append(
            f"{count:,} of {len(fitting):,} prompts are used, from all through the data, and the "
            "others get one forward pass, to look for NaN. --max-prompts sets that."
        )
    return [fitting[index] for index in spread_evenly(len(fitting), count)]


def generation_case(
    checkpoint: Checkpoint,
    request: CaseRequest,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    new_tokens: int,
    notes: list[str],
) -> Case:
    """Generates from a sample of the prompts. The others get one forward pass, to look for NaN."""
    prompts = distinct(prompts, lambda prompt: tuple(prompt.ids), "prompts", notes)
    sampled = _sampled(prompts, request, notes)
    others = sorted(set(range(len(prompts))) - set(sampled))
    limit = {} if request.max_kl is None else {"max_kl": request.max_kl}
    task = SampledGeneration(new_tokens, **limit, decode=tokenizer.decode)
    has_encoder = checkpoint.config.is_encoder_decoder
    pad_id = pad_id_of(tokenizer, checkpoint.config)
    side = "right" if has_encoder else "left"
    model = checkpoint.model("Seq2SeqLM" if has_encoder else "CausalLM")
    call = partial(_with_tokenizer, tokenizer) if model.generation_config.stop_strings else None

    def inputs_of(rows: list[list[int]]) -> dict[str, Any]:
        # Training often leaves the cache off in the configuration, but serving always uses it.
        return model_inputs(rows, pad_id, side) | {"use_cache": True, "pad_token_id": pad_id}

    size = request.batch_size or _BATCH_SIZE
    if not request.batch_size and not _can_batch(model, inputs_of, prompts[0].ids):
        size = 1
        notes.append("prompts run one at a time, since this model does not take a padded batch.")

    def groups_of(positions: list[int]) -> list[BatchIndices]:
        if not positions:
            return []
        lengths = [len(prompts[index].ids) + new_tokens for index in positions]
        groups, _ = timed_first(group_by_length(lengths, size), lengths)
        return [[positions[index] for index in group] for group in groups]

    def batch(group: BatchIndices) -> tuple[dict[str, Any], torch.Tensor]:
        is_sampled = torch.tensor([index in sampled for index in group])
        return inputs_of([prompts[index].ids for index in group]), is_sampled

    groups = groups_of(sampled) + groups_of(others)
    return Case(
        request.name,
        model=model,
        data=list(map(batch, groups)),
        task=task,
        call=call,
        order=order_of(groups),
        slices=slices_of(prompt.source for prompt in prompts),
        example_text=partial(_describe_prompt, prompts, tokenizer),
        notes=notes,
    )


def _describe_prompt(prompts: Sequence[Prompt], tokenizer: Any, position: int) -> str:
    """A decoder's prompt may be one stretch of a long text, so it is shown as it was cut."""
    source, ids, _ = prompts[position]
    if isinstance(source, Text):
        source = replace(source, text=tokenizer.decode(ids, skip_special_tokens=True))
    return describe_example([source], 0)


def _with_tokenizer(tokenizer: Any, model: Any, /, **inputs: Any) -> Any:
    return model.generate(**inputs, tokenizer=tokenizer)


def _can_batch(
    model: Any, inputs_of: Callable[[list[list[int]]], dict[str, Any]], ids: list[int]
) -> bool:
    """Whether padding a prompt in a batch leaves its first logits as they were.

    Some models ignore the mask or count the padding's positions, and some take no batch at all.
    """
    options = {"max_new_tokens": 1, "min_length": 0, "stop_strings": None, **GREEDY}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def first_logits(*rows: list[int]) -> torch.Tensor:
        generated = model.generate(**inputs_of(list(rows)), **options)
        return generated.logits[0][0].log_softmax(0)

    try:
        alone = first_logits(ids[:2])
        padded = first_logits(ids[:2], (ids * 8)[:8])
    except (ValueError, IndexError, RuntimeError):
        return False  # if it cannot run at all, the check says so
    return torch.allclose(alone, padded, atol=1e-3)
