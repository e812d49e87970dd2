"""The documents that `Retrieval` searches, read afresh for each side."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
from torch import Tensor

from halfproof.errors import SetupError
from halfproof.tasks.batch import Batch
from halfproof.tasks.runner import ModelCall

DocumentSource = Iterable[Any] | Callable[[], Iterable[Any]]

_ADVICE = (
    "Pass a list of batches of inputs, a DataLoader, or a function that returns fresh batches."
)


class Documents:
    """Batches whose targets are their indices, so that a fingerprint covers their order."""

    def __init__(self, source: DocumentSource, call: ModelCall | None) -> None:
        if isinstance(source, Iterator):
            raise SetupError(
                f"Each side reads the documents, and would use up an iterator. {_ADVICE}"
            )
        if not callable(source):
            _require_batches(source)
        self._source = source
        self._call = call

    @property
    def batch_count(self) -> int | None:
        try:
            return len(self._source) if isinstance(self._source, Sized) else None
        except TypeError:  # a DataLoader over a stream
            return None

    def __iter__(self) -> Iterator[Batch]:
        count = 0
        try:
            source = self._source() if callable(self._source) else self._source
            for item in _require_batches(source):
                is_pair = isinstance(item, tuple | list) and len(item) == 2 and item[1] is None
                batch = Batch.parse(item if is_pair else (item, None))
                size = batch.size
                if size:
                    yield Batch(batch.inputs, list(range(count, count + size)), self._call)
                    count += size
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(
                f"Reading the documents raised {type(error).__name__}: {error}"
            ) from error
        if not count:
            raise SetupError(f"The documents are empty or already used up. {_ADVICE}")


def _require_batches(source: Any) -> Iterable[Any]:
    is_one_batch = isinstance(source, Tensor | np.ndarray | Mapping | str)
    if is_one_batch or not isinstance(source, Iterable):
        raise SetupError(f"The documents must be batches, not a {type(source).__name__}. {_ADVICE}")
    return source
