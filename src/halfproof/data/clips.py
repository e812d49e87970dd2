"""A folder of sound clips, and a clip as a speech model hears it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfproof.data.folders import Media, files_under
from halfproof.data.metadata import TRANSCRIPTION, Metadata
from halfproof.data.source import ReadOptions
from halfproof.errors import UsageError

_BLOCK_FRAMES = 2**18


def list_clips(path: Path, options: ReadOptions) -> list[Media]:
    """Those that a table names, or a folder's metadata. With neither, all the folder's files."""
    if metadata := Metadata.find(path, options):
        return metadata.read(TRANSCRIPTION, options.text_column)
    if not (clips := [Media(file) for file in files_under(path)]):
        raise UsageError(f"{path} holds no clips.")
    return clips


def load_clip(path: Path, rate: int) -> NDArray[np.float32]:
    """The mean of its channels, at `rate` samples a second."""
    import soxr

    with _opened(path) as sound:
        mono = sound.read(dtype="float32", always_2d=True).mean(1)
        return mono if sound.samplerate == rate else soxr.resample(mono, sound.samplerate, rate)


def check_clip(path: Path, max_seconds: float) -> float:
    """Decodes it all, since a header says nothing of damage. Returns its length in seconds."""
    with _opened(path) as sound:
        seconds: float = sound.frames / sound.samplerate
        if not seconds:
            raise ValueError("it holds no sound")
        if seconds > max_seconds:
            raise ValueError(
                f"it lasts {seconds:,.1f} s, over this model's limit of {max_seconds:,g}. Split it"
            )
        while len(block := sound.read(_BLOCK_FRAMES, dtype="float32")):
            if not np.isfinite(block).all():
                raise ValueError("some of its samples are NaN or infinite")
    return seconds


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import soundfile

    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise UsageError(
            f"Cannot read {path}: {error.error_string.rstrip('.')}. A clip must be a whole file "
            "that libsndfile opens, such as WAV, FLAC, Ogg or MP3."
        ) from None
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {reason}.") from None
