"""Models that sentence-transformers loads, and texts as it prepares them."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from halfproof.data.examples import Text, TextPair
from halfproof.errors import UsageError
from halfproof.hub.batches import BatchIndices
from halfproof.hub.checkpoint import (
    Checkpoint,
    require_library,
    require_unquantized,
    require_vocabulary,
)
from halfproof.hub.loaders import loading, sentence_transformers_loader
from halfproof.hub.notes import note_cut
from halfproof.hub.tokenizing import require_window
from halfproof.progress import progress_bar
from halfproof.tensors import tensors_in

_UNCUT = {"text": {"truncation": False, "verbose": False}}


def load(checkpoint: Checkpoint, model_class: str, max_length: int | None) -> Any:
    """Loads the model in FP32. Do not change it, or it will not match the code in its row."""
    require_library("sentence_transformers")
    from sentence_transformers.base.modules import Transformer

    def loaded(**options: Any) -> Any:
        loader = sentence_transformers_loader(
            model_class, checkpoint.location, checkpoint.hub_keywords, **options
        )
        with loading(checkpoint.name):
            return loader.load(torch.float32)

    model = loaded()
    transformers = [module for module in model.modules() if isinstance(module, Transformer)]
    for module in transformers:
        require_unquantized(checkpoint.name, module.config)
        if module.tokenizer is not None:
            require_vocabulary(checkpoint.name, module.tokenizer)
        if max_length is not None:
            require_window(module.config, max_length)
    if transformers:
        return model if max_length is None else loaded(max_length=max_length)
    if max_length is not None:
        raise UsageError(f"--max-length does not apply to {checkpoint.name}, which has no window.")
    return loaded(cast=True)


class Preprocessed:
    """Texts or pairs as the model's `encode` or `predict` gives them to its modules.

    role: "query" or "document", for `encode_query` or `encode_document`.
    noun: what to call the examples in the note about those that are cut.
    """

    def __init__(
        self,
        model: Any,
        examples: Sequence[Text] | Sequence[TextPair],
        role: str | None,
        noun: str,
        notes: list[str],
    ) -> None:
        self.task = {"task": role} if role else {}
        prompt = model.prompts.get(role if role in model.prompts else model.default_prompt_name)
        self._preprocess = partial(model.preprocess, prompt=prompt, **self.task)
        self._items = [
            (each.query, each.document) if isinstance(each, TextPair) else each.text
            for each in examples
        ]
        indices = progress_bar(f"Tokenizing {noun}", sys.stderr.isatty(), range(len(examples)))
        self.lengths = [self._length(index) for index in indices]
        limit = max(self.lengths)
        cut = [
            examples[index]
            for index, length in enumerate(self.lengths)
            if length == limit and self._length(index, processing_kwargs=_UNCUT) > limit
        ]
        note_cut(cut, len(examples), noun, limit, notes)

    def inputs(self, group: BatchIndices) -> dict[str, Any]:
        features = dict(self._preprocess([self._items[index] for index in group]))
        # A batch's size is its first tensor's, and a static embedder lays its ids end to end.
        if "offsets" in features:
            return {"offsets": features["offsets"], **features}
        return features

    def _length(self, index: int, **options: Any) -> int:
        features = dict(self._preprocess([self._items[index]], **options))
        return max(1, *(tensor.numel() for tensor in tensors_in(features)))
