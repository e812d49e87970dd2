"""What the kinds of speech model share: their clips, and how transcripts are compared."""

import math
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfproof.data.media.clips import check_clip, load_clip
from halfproof.data.media.folders import Media
from halfproof.data.media.transcripts import list_clips
from halfproof.hub.batches import LazyBatches, group_by_length, order_of, timed_first
from halfproof.hub.checkpoint import require_library
from halfproof.hub.kind import CaseRequest
from halfproof.hub.media import examples_in, with_progress
from halfproof.tasks.batch import Batch
from halfproof.tasks.predictions import Predictions
from halfproof.tasks.runner import ModelRunner
from halfproof.tasks.transcription.task import Transcription

Sounds = list[NDArray[np.float32]]

_FRAMES_A_SECOND = 50  # of most speech encoders, to which a frame is what a token is to BERT


class Speech(Transcription):
    """Transcription by a model that returns tokens or scores, which a subclass decodes."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(normalize=normalize_transcript)
        self.tokenizer = tokenizer

    def run(self, model: ModelRunner, batch: Batch) -> Predictions:
        """Any NaN is in the outputs themselves, so no second pass has to look for one."""
        return self.read(model.outputs(batch), batch)


def clip_batches(
    request: CaseRequest,
    rate: int,
    features: Callable[[Sounds], Any],
    max_seconds: float,
    window: float | None = None,
) -> tuple[LazyBatches, int]:
    """Checks every clip, and returns the batches and how many of them to time.

    window: the seconds that the model pads a clip to. A longer one is a batch by itself.
    """
    require_library("soundfile")
    require_library("soxr")
    clips = examples_in(request, list_clips)
    seconds = [check_clip(clip, max_seconds) for clip in with_progress(clips)]
    frames = [math.ceil(max(each, window or 0) * _FRAMES_A_SECOND) for each in seconds]
    alone = {index for index, each in enumerate(seconds) if window and each > window}
    groups, timed = timed_first(group_by_length(frames, request.batch_size or 1, alone), frames)
    batches = [[clips[index] for index in group] for group in groups]
    return LazyBatches(batches, partial(_batch, rate, features), order_of(groups)), timed


def normalize_transcript(text: str) -> str:
    """Removes case and punctuation, which models and references each write in their own way."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return "".join(" " if unicodedata.category(each)[0] == "P" else each for each in text)


def _batch(rate: int, features: Callable[[Sounds], Any], clips: list[Media]) -> Any:
    targets = None if clips[0].target is None else [clip.target for clip in clips]
    return dict(features([load_clip(clip, rate) for clip in clips])), targets
