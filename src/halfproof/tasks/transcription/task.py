"""A text for each example, scored by word error rate."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from halfproof.errors import UsageError
from halfproof.stats.metric import Metric
from halfproof.tasks.base import MetricPredictions, Task, refuse_metrics
from halfproof.tasks.batch import Batch
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.runner import ModelRunner
from halfproof.tasks.statistics import StatisticsPair
from halfproof.tasks.transcription.hidden_scores import has_nonfinite_scores

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han are written without spaces. Were a sentence one
# word, a single error in FP32 would hide any more.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)


def words_in(text: str) -> list[str]:
    return _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFC", text)).split()


def word_errors(transcript: str, target: str) -> tuple[int, int]:
    import jiwer

    words = words_in(target)
    counts = jiwer.process_words(" ".join(words), " ".join(words_in(transcript)))
    return counts.substitutions + counts.deletions + counts.insertions, len(words)


WER = Metric(
    "wer",
    statistics=word_errors,
    score=lambda errors, words: errors / np.maximum(words, 1),  # as jiwer scores silence
    failed=lambda errors, words: (words, words),
    higher_is_better=False,
)


@dataclass(frozen=True, eq=False)
class _Transcripts(MetricPredictions):
    # On the low-precision side: of the examples in a mask, those whose decoding has hidden a NaN.
    hidden_nans: Callable[[Tensor], Tensor] | None = None

    def nonfinite(self, low: Self, examples: int) -> Tensor:
        """Looking for a hidden NaN takes a pass, so that is done only where errors rose."""
        found = super().nonfinite(low, examples)
        worse = low.statistics[0][:, 0] > self.statistics[0][:, 0]
        if low.hidden_nans and worse.any():
            found |= low.hidden_nans(worse)
        return found


def _hidden_nans(low: ModelRunner, fp32: ModelRunner, batch: Batch, among: Tensor) -> Tensor:
    broken = among & has_nonfinite_scores(low, batch)
    if broken.any():
        broken &= ~has_nonfinite_scores(fp32, batch)
    return broken


class Transcription(Task):
    """Takes a string for each example, and gates on jiwer's word error rate.

    Case and punctuation count, unless `normalize` removes them. It is applied to the transcripts
    and the targets alike. With targets of None, FP32's transcripts are the targets.
    """

    def __init__(self, *, normalize: Callable[[str], str] | None = None) -> None:
        if normalize is not None and not callable(normalize):
            raise UsageError(
                f"normalize must be a function of a text, such as str.lower, not {normalize!r}."
            )
        self.normalize = normalize

        def statistics(transcript: Any, target: Any) -> tuple[int, int]:
            return word_errors(self._normalized(transcript), self._normalized(target))

        refuse_metrics(self)
        self.metrics = (replace(WER, statistics=statistics),)

    def run(self, model: ModelRunner, batch: Batch) -> Predictions:
        transcripts = _Transcripts(**vars(self.read(model.outputs(batch), batch)))
        if model.reference is None:
            return transcripts
        hidden_nans = partial(_hidden_nans, model, model.reference, batch)
        return replace(transcripts, hidden_nans=hidden_nans)

    def predictions(self, outputs: Any, batch: Batch) -> Any:
        if isinstance(outputs, tuple) and outputs and isinstance(outputs[0], list):
            outputs = outputs[0]  # the scores follow
        texts = [outputs] if isinstance(outputs, str) else outputs
        is_listed = isinstance(texts, list | tuple | np.ndarray)
        if not is_listed or not all(isinstance(text, str) for text in texts):
            raise UsageError(
                "Transcription needs a list of strings, one for each example, but the model "
                f"returns {outputs!r:.60}. Decode in hp.Case(call=...)."
            )
        return list(map(str, texts))

    def compare(
        self, fp32: MetricPredictions, low: MetricPredictions, batch: Batch
    ) -> list[StatisticsPair | None]:
        return [
            None if target is None else self._pair(fp32, low, example)
            for example, target in enumerate(fp32.targets)
        ]

    def fitted_to(self, accumulator: Any) -> Self:
        """An example's damage is a share of its own words, which needs no scale from the data."""
        return self

    def _pair(self, fp32: MetricPredictions, low: MetricPredictions, at: int) -> StatisticsPair:
        fp32_text, low_text = fp32.predicted[at], low.predicted[at]
        fp32_errors, words = fp32.statistics[0][at].tolist()
        low_errors, low_words = low.statistics[0][at].tolist()
        has_targets = fp32.targets is not fp32.predicted

        def describe() -> str:
            change = self.describe(fp32_text, low_text, fp32.targets[at] if has_targets else None)
            return f"{change}; word errors went from {fp32_errors:.0f} to {low_errors:.0f}"

        return StatisticsPair(
            statistics={WER.name: (fp32_errors, words, low_errors, low_words)},
            changed=words_in(self._normalized(fp32_text)) != words_in(self._normalized(low_text)),
            # In words, so that a text that loops ranks above a short clip that is all wrong.
            harm=low_errors - fp32_errors,
            damage=(low_errors - fp32_errors) / max(words, 1),
            describe=describe,
            fp32_answer=None if has_targets else fp32_text,
        )

    def _normalized(self, text: Any) -> str:
        if not isinstance(text, str):
            raise UsageError(f"Transcription needs targets that are strings, not {text!r:.60}.")
        normalized: Any = self.normalize(text) if self.normalize else text
        if isinstance(normalized, list) and all(isinstance(each, list) for each in normalized):
            # jiwer's whole pipelines end in a list of each sentence's words.
            return " ".join(word for words in normalized for word in words)
        if not isinstance(normalized, str):
            raise UsageError(f"normalize must return a string, not {normalized!r:.60}.")
        return normalized
