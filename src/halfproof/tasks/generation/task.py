"""Generating with the real cache, judged by FP32's replay of the same tokens."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from halfproof.errors import UsageError
from halfproof.record.limits import require_positive
from halfproof.tasks.accumulator import Pair, Unscored
from halfproof.tasks.base import Task, logits, refuse_metrics
from halfproof.tasks.batch import Batch
from halfproof.tasks.examples import peaks
from halfproof.tasks.generation.divergence import (
    Decode,
    GeneratedText,
    TokenSums,
    compare_texts,
    judge_generation,
)
from halfproof.tasks.next_token import divergence, tied
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.runner import ModelCall, ModelRunner
from halfproof.tasks.statistics import StatisticsAccumulator

# Every step after the first runs the same operators, and watching them is slow.
_FEWEST_TIMED_TOKENS = 8  # with fewer, a timing is mostly of reading the prompt
_WATCHED_TOKENS = 8
_CACHES = ("past_key_values", "cache", "cache_params")
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
_PROTOCOL = (
    "Generation needs a generate like that of transformers, which returns sequences and logits. "
    "Judge a loop of your own with hp.Case(..., hp.LanguageModel(), call=loop)."
)


class _Generated(NamedTuple):
    sequences: Tensor  # what the decoder was given, and then the new tokens
    logits: tuple[Tensor, ...]  # for each step, `[prompts, vocabulary]`
    scores: tuple[Tensor, ...]  # the same, after the penalties and bans that decoding applies
    lengths: list[int]  # of each new text, with the token that ended it


@dataclass(frozen=True, eq=False)
class _Texts(Predictions):
    texts: list[GeneratedText]  # one for each prompt


class Generation(Task):
    """Each side generates greedily, and one FP32 pass without a cache scores the same tokens.

    The inputs are `model.generate`'s, with a decoder's prompts padded on the left. A case's `call`
    stands in for `generate`. `decode` turns ids into text, for the list of the worst.
    """

    unit = "tokens"
    takes_max_drop = False

    def __init__(
        self, max_new_tokens: int = 64, max_kl: float = 0.005, *, decode: Decode | None = None
    ) -> None:
        if not isinstance(max_new_tokens, int) or max_new_tokens < 2:
            raise UsageError(
                f"max_new_tokens must be 2 or more, so that the cache is read, not "
                f"{max_new_tokens!r}."
            )
        require_positive("max_kl", max_kl)
        self.max_new_tokens = max_new_tokens
        self.max_kl = max_kl
        self.decode = decode or _as_ids

    def watched_call(self, call: ModelCall | None) -> ModelCall:
        return partial(_generate_exactly, call, min(self.max_new_tokens, _WATCHED_TOKENS))

    def timed_call(self, call: ModelCall | None) -> ModelCall:
        return partial(_generate_counted, call, self.max_new_tokens)

    def with_half_the_work(self) -> Self | None:
        if self.max_new_tokens < 2 * _FEWEST_TIMED_TOKENS:
            return None
        shorter = copy(self)
        shorter.max_new_tokens //= 2
        return shorter

    def units_in(self, batch: Batch) -> int:
        return batch.size * self.max_new_tokens

    def run(self, model: ModelRunner, batch: Batch) -> Predictions:
        generate = partial(_generate_with_logits, model.case_call, self.max_new_tokens)
        model.scratch.clear()
        generated = model.outputs(batch, generate)
        rows = range(len(generated.lengths))
        texts = [_scored_text(generated, row, model, batch) for row in rows]
        ids = torch.full((batch.size, self.max_new_tokens), -1)
        for row, text in enumerate(texts):
            ids[row, : len(text.ids)] = torch.tensor(text.ids)
        # The KL only has to be finite. This is NaN where it is not, and 0 elsewhere.
        broken = 0 * torch.tensor([text.sums.kl for text in texts])
        # The first step's greatest logit shows a change that is too small to alter a text.
        return _Texts([ids, broken], texts, sketched=peaks(generated.logits[0], batch.size))

    def compare(self, fp32: _Texts, low: _Texts, batch: Batch) -> Sequence[Pair]:
        return [
            compare_texts(before, after, self.max_kl, self.decode)
            for before, after in zip(fp32.texts, low.texts, strict=True)
        ]

    def new_accumulator(self) -> StatisticsAccumulator:
        refuse_metrics(self)
        return StatisticsAccumulator(partial(judge_generation, self.max_kl))


class SampledGeneration(Generation):
    """Generates from a sample of the prompts. A batch's targets say whether it is of the sample.

    Each other prompt gets one forward pass, since an overflow may strike only a few inputs.
    """

    def run(self, model: ModelRunner, batch: Batch) -> Predictions:
        if batch.targets.all():
            return super().run(model, batch)
        generated = model.outputs(batch, partial(_generate_with_logits, model.case_call, 1))
        return Predictions([peaks(generated.logits[0], batch.size)])

    def compare(self, fp32: Any, low: Any, batch: Batch) -> Sequence[Pair]:
        if batch.targets.all():
            return super().compare(fp32, low, batch)
        return [Unscored()] * batch.size


def _scored_text(
    generated: _Generated, row: int, model: ModelRunner, batch: Batch
) -> GeneratedText:
    """One prompt's new tokens, with how their logits differ from FP32's for the same tokens."""
    length = generated.lengths[row]
    raw = torch.stack([step[row] for step in generated.logits[:length]])
    scores = torch.stack([step[row] for step in generated.scores[:length]])
    # A banned token may hold nearly all the mass, and would hide the choice that was made.
    penalties = (scores.float() - raw).where(raw.isfinite(), 0)
    own = raw + penalties
    start = generated.sequences.shape[1] - len(generated.logits)
    sequence = generated.sequences[row, : start + length]
    replayed = _fp32_logits(model, batch, row, sequence, length)
    kl, same_top = divergence(replayed + penalties, own)
    sums = TokenSums(length, float(kl.sum()), float(same_top.sum()), float(tied(own).sum()))
    return GeneratedText(sequence[start:].tolist(), sums)


def _fp32_logits(
    model: ModelRunner, batch: Batch, row: int, sequence: Tensor, length: int
) -> Tensor:
    """FP32's replay of one side's text. A text that both sides have just written gets only one."""
    fp32 = model.reference or model
    key = (row, *sequence.tolist())
    inputs, replayed = fp32.scratch.get(key, (None, None))
    if inputs is not batch.inputs:
        replayed = fp32.outputs(batch.take([row]), partial(_replay, sequence, length))
    if model is fp32:
        fp32.scratch[key] = batch.inputs, replayed.clone()  # a model may write over its outputs
    return replayed


def _generate(call: ModelCall | None, model: Any, inputs: dict[str, Any], **options: Any) -> Any:
    if call is None and not hasattr(model, "generate"):
        raise TypeError(f"it has no generate. {_PROTOCOL}")
    options |= GREEDY
    taken = [name for name in options if inputs.get(name, options[name]) != options[name]]
    if taken:
        raise ValueError(f"Generation sets {taken[0]} itself. Take it out of the inputs.")
    if not _has_encoder(model) and "input_ids" not in inputs:
        raise ValueError("a decoder's prompts must be given as input_ids.")
    if not _has_encoder(model) and not inputs["attention_mask"][:, -1].all():
        raise ValueError(
            "a prompt is padded on the right, so the model would continue the padding. Set the "
            "tokenizer's padding_side to 'left'."
        )
    return call(model, **inputs | options) if call else model.generate(**inputs | options)


def _generate_exactly(
    call: ModelCall | None, tokens: int, model: Any, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Generates exactly `tokens` new tokens, so that both sides do the same work."""
    inputs = _named(model, args, kwargs)
    for name in ("stop_strings", "stopping_criteria", "min_new_tokens", "max_new_tokens"):
        inputs.pop(name, None)
    if getattr(getattr(model, "generation_config", None), "stop_strings", None):
        inputs["stop_strings"] = None
    generated = _generate(call, model, inputs, max_new_tokens=tokens, min_new_tokens=tokens)
    return getattr(generated, "sequences", generated)


def _generate_counted(
    call: ModelCall | None, tokens: int, model: Any, /, *args: Any, **kwargs: Any
) -> None:
    """`_generate_exactly`, but raises if it stops early, which would make a side look faster."""
    inputs = _named(model, args, kwargs)
    given = inputs.get("decoder_input_ids" if _has_encoder(model) else "input_ids")
    prompt_length = 1 if given is None else given.shape[1]
    made = _generate_exactly(call, tokens, model, **inputs).shape[1] - prompt_length
    if made < tokens:
        raise ValueError(f"it made {made} of the {tokens} tokens that min_new_tokens asks for.")


def _generate_with_logits(
    call: ModelCall | None, tokens: int, model: Any, /, *args: Any, **kwargs: Any
) -> _Generated:
    inputs = _named(model, args, kwargs)
    options = dict.fromkeys(("output_logits", "output_scores", "return_dict_in_generate"), True)
    generated = _generate(call, model, inputs, max_new_tokens=tokens, **options)
    if not getattr(generated, "logits", None) or not hasattr(generated, "sequences"):
        raise TypeError(f"generate gave no logits. {_PROTOCOL}")
    new = generated.sequences[:, -len(generated.logits) :]
    ends = torch.isin(new, _token_ids(model, inputs, "eos_token_id").to(new.device))
    # Whatever else stopped a sequence shows only in the padding that follows.
    padding = torch.isin(new, _token_ids(model, inputs, "pad_token_id").to(new.device))
    ends |= padding.flip(1).cumprod(1).flip(1).bool()
    ends[:, -1] = True
    lengths = (ends.int().argmax(1) + 1).tolist()
    scores = getattr(generated, "scores", None) or generated.logits
    return _Generated(generated.sequences, tuple(generated.logits), tuple(scores), lengths)


def _replay(sequence: Tensor, length: int, model: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """The logits for the last `length` tokens of one sequence, with no cache and no padding."""
    accepted = signature(model.forward).parameters
    given = sequence[None, :-1]
    inputs = {
        name: value
        for name, value in _named(model, args, kwargs).items()
        if isinstance(value, Tensor) or (name in accepted and name not in _CACHES)
    }
    if _has_encoder(model):
        inputs = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
        inputs["decoder_input_ids"] = given
    else:
        inputs = _with_new_tokens(inputs, given)
    wanted = {"use_cache": False, "logits_to_keep": length}
    inputs |= {name: value for name, value in wanted.items() if name in accepted}
    return logits(model(**inputs))[0, -length:]


def _with_new_tokens(prompt: Mapping[str, Any], ids: Tensor) -> dict[str, Any]:
    """Each input that has a value for each token gains the new tokens, and loses the padding."""
    shape = prompt["input_ids"].shape
    new = ids.shape[1] - shape[1]
    real = torch.cat([prompt["attention_mask"][0].bool(), ids.new_ones(new, dtype=torch.bool)])

    def extended(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape != shape:
            return value
        added = value[:, -1:].expand(-1, new)
        if name == "position_ids":
            added = added + torch.arange(1, new + 1, device=value.device)
        return torch.cat([value, added.to(value.dtype)], 1)[:, real]

    return {name: extended(name, v) for name, v in prompt.items()} | {"input_ids": ids[:, real]}


def _named(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The inputs as keywords, with the mask that generate would infer."""
    if len(args) > 1:
        raise TypeError("generate takes one input by position. Give the inputs as a mapping.")
    inputs = dict(
        zip([getattr(model, "main_input_name", "input_ids")], args, strict=False), **kwargs
    )
    inputs.pop("labels", None)
    if "input_ids" in inputs and inputs.get("attention_mask") is None:
        ids = inputs["input_ids"]
        pad, end = (_token_ids(model, inputs, f"{name}_token_id") for name in ("pad", "eos"))
        only_pads = pad[~torch.isin(pad, end)].to(ids.device)
        inputs["attention_mask"] = (~torch.isin(ids, only_pads)).long()
    return inputs


def _token_ids(model: Any, inputs: Mapping[str, Any], name: str) -> Tensor:
    config = inputs.get("generation_config") or getattr(model, "generation_config", None)
    ids = inputs.get(name, getattr(config, name, None))
    return torch.as_tensor([] if ids is None else ids, dtype=torch.long).flatten().cpu()


def _has_encoder(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def _as_ids(ids: list[int]) -> str:
    return " ".join(map(str, ids))
