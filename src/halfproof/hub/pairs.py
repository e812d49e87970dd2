"""Pairs of texts as one input, for a model that scores or classifies them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from halfproof.data.examples import TextPair
from halfproof.hub.batches import Group, model_inputs, padded
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.encoder import pad_id_of, window_size
from halfproof.hub.texts import note_cut


class EncodedPairs:
    """A pair that is too long loses the end of its longer text, as it does in serving."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        pairs: Sequence[TextPair],
        max_length: int | None,
        notes: list[str],
    ) -> None:
        self._checkpoint, tokenizer = checkpoint, checkpoint.tokenizer()
        self._pad_id, self._side = pad_id_of(tokenizer, checkpoint.config), tokenizer.padding_side
        least = tokenizer.num_special_tokens_to_add(pair=True) + 2
        limit = window_size(tokenizer, checkpoint.config, max_length, least)
        texts = [pair.query for pair in pairs], [pair.document for pair in pairs]
        whole = tokenizer(*texts, truncation=False, verbose=False)["input_ids"]
        cut = [pair for pair, ids in zip(pairs, whole, strict=True) if len(ids) > limit]
        note_cut(cut, len(pairs), "pairs", limit, notes)
        self._encoded = tokenizer(*texts, truncation=True, max_length=limit)
        self.lengths = [len(ids) for ids in self._encoded["input_ids"]]

    def inputs(self, group: Group) -> dict[str, Tensor]:
        ids, types = self._encoded["input_ids"], self._encoded.get("token_type_ids")
        inputs = model_inputs([ids[at] for at in group], self._pad_id, self._side)
        if types:
            inputs["token_type_ids"] = padded((types[at] for at in group), 0, self._side)
        return inputs

    def model(self) -> Any:
        return self._checkpoint.scorer("SequenceClassification", self._pad_id)
