"""An ONNX file, in ONNX Runtime."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from halfproof.candidates.audit import Audit
from halfproof.candidates.candidate import Candidate
from halfproof.candidates.exported import Exported, File, Loaded
from halfproof.candidates.exported_inputs import Feed, Port
from halfproof.candidates.graph_work import TIMED_PASSES
from halfproof.errors import UsageError
from halfproof.hardware.precision import Precision

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ON_CUDA = frozenset({_CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"})
_SESSION_KEYWORDS = ("providers", "provider_options", "disabled_optimizers")
_ERRORS_ONLY = 3


def onnx_candidate(
    file: File,
    precision: Precision | str | None = None,
    *,
    name: str | None = None,
    baseline: Candidate | None = None,
    **keywords: Any,
) -> Candidate:
    """An .onnx file as ONNX Runtime runs it. With no precision, it must be FP32.

    A keyword is one of `InferenceSession`, an attribute of `SessionOptions`, or a session config
    entry such as "session.x64quantprecision". The threads are always as many as PyTorch's.
    """
    if isinstance(keywords.get("providers"), str):
        keywords["providers"] = [keywords["providers"]]
    return Onnx(file, precision, name, baseline, keywords)


class Onnx(Exported):
    runtime, suffix = "onnxruntime", ".onnx"

    @property
    def devices(self) -> tuple[str, ...]:  # type: ignore[override]
        """Those of its providers, so that no row names a device that it did not run on."""
        if self._providers:
            return ("cuda",) if _ON_CUDA.intersection(self._providers) else ("cpu",)
        can_use_cuda = self.why_unavailable() or _CUDA in _runtime().get_available_providers()
        return ("cpu", "cuda") if can_use_cuda else ("cpu",)

    @property
    def _providers(self) -> list[str]:
        return _names(self.keywords.get("providers") or ())

    def why_unavailable(self) -> str | None:
        try:
            available = _runtime().get_available_providers()
            import_module("onnx")
        except ImportError as error:
            return f"{error}. Install the extra halfproof[onnx], or onnx and onnxruntime-gpu."
        if missing := [each for each in self._providers if each not in available]:
            build = "onnxruntime-gpu" if missing[0] in _ON_CUDA else "a build that has it"
            return f"this ONNX Runtime has no {missing[0]}. Install {build}."
        return None

    def loading(self, file: str) -> str:
        return f"onnxruntime.InferenceSession({file})"

    def load(self, device: torch.device, threads: int) -> Loaded:
        if self.file.suffix.lower() == ".ort":
            raise UsageError(
                f"{self._shown} is in the ORT format, whose graph the audit cannot read. Give the "
                ".onnx file that it was made from."
            )
        keywords = dict(self.keywords)
        if not self._providers:
            # Its CUDA provider rounds FP32 to TF32 unless told not to.
            cuda = {"device_id": device.index or 0, "use_tf32": int(self.precision.name == "tf32")}
            keywords["providers"] = [(_CUDA, cuda)] if device.type == "cuda" else [_CPU]
        # Its threads spin within a call, as they will in service, but not while a rival is timed.
        pinned = {"intra_op_num_threads": threads, "session.force_spinning_stop": "1"}
        return _Session(self.file, {"log_severity_level": _ERRORS_ONLY} | keywords | pinned)


class _Session(Loaded):
    def __init__(self, file: Path, keywords: Mapping[str, Any]) -> None:
        self._file, self._keywords = file, keywords
        self._session = _opened(file, keywords)
        self.inputs = [_port(each, file) for each in self._session.get_inputs()]
        self.outputs = [each.name for each in self._session.get_outputs()]
        for each in self._session.get_outputs():
            _dtype(each)

    def run(self, feed: Feed) -> list[Tensor]:
        return [torch.from_numpy(each) for each in self._session.run(None, feed)]

    def audit(self, feed: Feed) -> Audit:
        from halfproof.candidates.onnx_audit import Executed, with_every_node_named

        if compilers := set(self._session.get_providers()) - {_CPU, _CUDA}:
            self.run(feed)
            return Audit(unknown=compilers)  # they turn the graph into kernels that tell nothing
        source = with_every_node_named(self._file)
        with TemporaryDirectory(prefix="halfproof-") as folder:
            optimised = Path(folder, "optimised.onnx")
            profiled = {
                "enable_profiling": True,
                "profile_file_prefix": str(Path(folder, "profile")),
                "optimized_model_filepath": str(optimised),
                "session.optimized_model_external_initializers_file_name": "weights",
                "session.model_external_initializers_file_folder_path": str(self._file.parent),
            }
            session = _opened(source.SerializeToString(), {**self._keywords, **profiled})
            try:
                executed = Executed(source, optimised)
                for _ in range(TIMED_PASSES if executed.has_unknown_operators else 1):
                    session.run(None, feed)
            finally:
                profile = Path(session.end_profiling())
            events = json.loads(profile.read_text(encoding="utf-8"), strict=False)
        uses_tf32 = session.get_provider_options().get(_CUDA, {}).get("use_tf32") == "1"
        return executed.audit(events, feed, tf32_provider=_CUDA if uses_tf32 else None)


def _runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_module("onnxruntime")


def _names(providers: Iterable[Any]) -> list[str]:
    return [each if isinstance(each, str) else each[0] for each in providers]


def _opened(model: Path | bytes, keywords: Mapping[str, Any]) -> Any:
    settings = dict(keywords)
    arguments = {key: settings.pop(key) for key in _SESSION_KEYWORDS if key in settings}
    with _options(settings.pop("sess_options", None), settings) as options:
        session = _runtime().InferenceSession(model, options, enable_fallback=0, **arguments)
    for name in _names(arguments["providers"]):
        if name not in session.get_providers():
            raise RuntimeError(f"{name} did not start, and the CPU would have stood in for it.")
    return session


@contextmanager
def _options(own: Any, settings: Mapping[str, Any]) -> Iterator[Any]:
    """The user's own options cannot be copied, so they are changed and put back."""
    options = own or _runtime().SessionOptions()
    with ExitStack() as undo:
        for key, value in settings.items():
            if "." in key:
                before = "0" if key.endswith("spinning_stop") else ""
                with suppress(RuntimeError):
                    before = options.get_session_config_entry(key)
                options.add_session_config_entry(
                    key, str(int(value) if isinstance(value, bool) else value)
                )
                undo.callback(options.add_session_config_entry, key, before)
            elif isinstance(getattr(type(options), key, None), property):
                undo.callback(setattr, options, key, getattr(options, key))
                setattr(options, key, value)
            else:  # InferenceSession would ignore it
                raise UsageError(
                    f"ONNX Runtime has no keyword {key}. Give {', '.join(_SESSION_KEYWORDS)}, "
                    "sess_options, one of its attributes, or a session config entry."
                )
        if own is None:
            undo.pop_all()
        yield options


def _port(argument: Any, file: Path) -> Port:
    shape = tuple(size if isinstance(size, int) else None for size in argument.shape)
    if not shape:  # the session tells the same of a scalar and of an open rank
        graph = import_module("onnx").load(file, load_external_data=False).graph
        declared = next(each for each in graph.input if each.name == argument.name)
        if not declared.type.tensor_type.HasField("shape"):
            return Port(argument.name, _dtype(argument), None)
    return Port(argument.name, _dtype(argument), shape)


def _dtype(argument: Any) -> torch.dtype:
    name = argument.type.removeprefix("tensor(").removesuffix(")")
    if not re.fullmatch(r"float|float16|double|bool|u?int(8|16|32|64)", name):
        raise TypeError(f"{argument.name} is a {argument.type}. Export it as a NumPy number type.")
    return getattr(torch, name)
