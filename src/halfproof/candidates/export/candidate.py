"""A model in a file, which a runtime other than PyTorch runs."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from halfproof.arrays import copied
from halfproof.candidates.audit import Audit
from halfproof.candidates.candidate import Candidate, Prepared
from halfproof.candidates.export.calls import FORWARD, StandIn, function_of
from halfproof.candidates.export.folder import Folder
from halfproof.candidates.export.inputs import Feed, Feeder, Port
from halfproof.candidates.export.outputs import Structure
from halfproof.errors import SetupError, UsageError
from halfproof.hardware.precision import FP32, PRECISIONS, Precision
from halfproof.text import literal

File = str | os.PathLike[str]


class Loaded(ABC):
    """The file, ready to run."""

    inputs: Sequence[Port]
    outputs: Sequence[str]

    @abstractmethod
    def run(self, feed: Feed) -> list[Tensor]: ...

    @abstractmethod
    def audit(self, feed: Feed) -> Audit:
        """Runs a copy that tells which nodes it executes."""


class Exported(Candidate, ABC):
    """A subclass names its runtime, and writes the `code` that loads the file into it.

    Its `load` runs that very code. Before the last line, which opens the file, it adds only what
    measuring needs, such as the number of threads.
    """

    runtime: ClassVar[str]
    suffix: ClassVar[str]  # of the files that --candidate gives to this runtime
    _folder: Folder | None = None  # which a file that halfproof made must keep alive

    def __init__(
        self,
        file: File,
        precision: Precision | str | None,
        name: str | None,
        baseline: Candidate | None,
        keywords: Mapping[str, Any],
        method: str = FORWARD,
        calibration_keys: Iterable[bytes | str] = (),
    ) -> None:
        if not isinstance(file, str | os.PathLike):
            raise UsageError(f"{self.runtime} takes a file's path, not a {type(file).__name__}.")
        self.file, self.keywords = Path(file).absolute(), dict(keywords)
        super().__init__(
            f"{self.runtime}:{self._shown.as_posix()}" if name is None else name,
            precision or FP32,
            lambda model: self.prepare(model, torch.device("cpu")).forward,
            baseline=baseline,
        )
        self.method = method
        self.calibration_keys = _as_keys(calibration_keys)
        self._is_stated = precision is not None
        has_options = keywords or name or baseline or self.calibration_keys or method != FORWARD
        is_plain = not has_options and self.precision.name in PRECISIONS
        if is_plain and self.file.suffix.lower() == self.suffix:
            self.address = os.fspath(file)

    @classmethod
    def made(cls, precision: Precision, method: str) -> Self:
        """A file that halfproof is about to write, in a temporary folder of its own."""
        folder = Folder()
        name = f"model{cls.suffix}"
        made = cls(folder.path / name, precision, f"{cls.runtime}:{name}", None, {}, method)
        made._folder = folder
        return made

    @abstractmethod
    def load(self, device: torch.device, threads: int) -> Loaded: ...

    @abstractmethod
    def code(self, device: str) -> str:
        """Its last line is an expression, whose value is the runtime's own object."""

    @property
    def _shown(self) -> Path:
        """The file's path from the working directory, if it lies under that.

        A temporary file is shown as it will be once saved, by its name alone.
        """
        here = self._folder.path if self._folder else Path.cwd()
        return self.file.relative_to(here) if self.file.is_relative_to(here) else self.file

    def needed_libraries(self) -> tuple[str, ...]:
        return (self.runtime,)

    def files(self) -> list[Path]:
        others = self.weight_files() if self._can_list_weights else []
        return list(dict.fromkeys([self.file, *others]))

    def file_bytes(self) -> int | None:
        return sum(file.stat().st_size for file in self.files()) if self._can_list_weights else None

    @property
    def _can_list_weights(self) -> bool:
        """An ONNX file takes the onnx package for that, and OpenVINO runs one without it."""
        return self.file.suffix.lower() != ".onnx" or find_spec("onnx") is not None

    def weight_files(self) -> list[Path]:
        """The other files in which it keeps its weights."""
        if self.file.suffix.lower() != ".onnx":
            return list(filter(Path.is_file, [self.file.with_suffix(".bin")]))
        from onnx import external_data_helper, load

        model = load(self.file, format="protobuf", load_external_data=False)
        tensors = external_data_helper._get_all_tensors(model)
        entries = (entry for tensor in tensors for entry in tensor.external_data)
        return [self.file.parent / entry.value for entry in entries if entry.key == "location"]

    def prepare(self, model: nn.Module, device: torch.device) -> Prepared:
        if not self.file.is_file():
            raise UsageError(f"There is no file {self._shown}.")
        try:
            loaded = self.load(device, torch.get_num_threads())
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{self.runtime} cannot load {self._shown}: {gist(error)}") from error
        feeder = Feeder(str(self._shown), loaded.inputs, function_of(model, self.method))

        def audit(*args: Any, **kwargs: Any) -> Audit:
            found = loaded.audit(feeder.feed(args, kwargs))
            if not self._is_stated:
                self._require_fp32(found)
            return found

        function = _FileAsModel(str(self._shown), loaded, feeder, model, self.method, device)
        return Prepared(StandIn(function, self.method), audit=audit, method=self.method)

    def _require_fp32(self, audit: Audit) -> None:
        """Refuses a lower precision that was not stated, since its row would say fp32."""
        found = {stored or computed for computed, stored in audit.work}
        if lower := sorted((found & set(PRECISIONS)) - {FP32.name}):
            raise SetupError(
                f"{self._shown} runs in {' and '.join(lower)}. Give the precision that it is "
                f"meant to have, as in --precision {lower[0]}."
            )


class _FileAsModel:
    """Takes the model's arguments, and returns what has the structure of the model's outputs."""

    def __init__(
        self,
        file: str,
        loaded: Loaded,
        feeder: Feeder,
        model: nn.Module,
        method: str,
        device: torch.device,
    ) -> None:
        self._method = method
        self._file, self._loaded, self._feeder, self._device = file, loaded, feeder, device
        self._structure: Structure | nn.Module = model  # until one pass of it has shown that

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = [
            each.to(self._device) for each in self._loaded.run(self._feeder.feed(args, kwargs))
        ]
        if isinstance(self._structure, nn.Module):
            args, kwargs = copied((args, kwargs))
            fp32 = function_of(self._structure.to(self._device), self._method)(*args, **kwargs)
            self._structure = Structure(self._file, fp32, self._loaded.outputs, results)
        return self._structure.filled(results)


def _as_keys(given: Iterable[bytes | str]) -> frozenset[bytes]:
    """A key may be given in hexadecimal, as it is written in a file."""
    try:
        return frozenset(key if isinstance(key, bytes) else bytes.fromhex(key) for key in given)
    except (TypeError, ValueError):
        raise UsageError("calibration_keys must list keys, as bytes or in hexadecimal.") from None


def source_of(value: Any) -> str:
    """As Python source. Both runtimes read what is no number or container as its text."""
    if isinstance(value, Mapping):
        items = (f"{source_of(key)}: {source_of(part)}" for key, part in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(source_of, value))}]"
    if isinstance(value, tuple):
        parts = ", ".join(map(source_of, value))
        return f"({parts},)" if len(value) == 1 else f"({parts})"
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    return literal(value if isinstance(value, str) else str(value))


def gist(error: Exception) -> str:
    """A runtime's message, without the lines of its own source that it passed through."""
    lines = re.sub(r"(Exception from|Check .* failed at) \S+:\d+:", "", str(error)).splitlines()
    return " ".join(filter(None, map(str.strip, lines))) or type(error).__name__
