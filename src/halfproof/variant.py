"""One way to run a model."""

import re
from dataclasses import dataclass

from halfproof.choices import BACKENDS, DEVICES, MODES, PRECISIONS, require_one_of
from halfproof.errors import UsageError


@dataclass(frozen=True)
class Variant:
    precision: str
    mode: str = "autocast"
    backend: str = "native"
    device: str = "cpu"
    threads: int | None = None

    def __post_init__(self) -> None:
        require_one_of("precision", self.precision, PRECISIONS)
        require_one_of("mode", self.mode, MODES)
        require_one_of("backend", self.backend, BACKENDS)
        require_one_of("device", self.device_type, DEVICES)
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise UsageError(f"threads must be 1 or more, not {self.threads!r}.")

    @property
    def device_type(self) -> str:
        return re.sub(r":\d+$", "", self.device)
