"""An OpenVINO IR or an ONNX file, in OpenVINO on the CPU."""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfproof.candidates.audit import Audit
from halfproof.candidates.candidate import Candidate
from halfproof.candidates.exported import Exported, File, Loaded
from halfproof.candidates.exported_inputs import Feed, Port
from halfproof.candidates.graph_work import precision_named
from halfproof.candidates.openvino_audit import audit_of
from halfproof.errors import UsageError
from halfproof.hardware.precision import Precision
from halfproof.text import literal

_HINT = "INFERENCE_PRECISION_HINT"
_HINTS = {"bf16": "bf16", "fp16": "f16"}
_FOR_THE_AUDIT = {"PERF_COUNT": True, "SNIPPETS_MODE": "DISABLE", "CACHE_DIR": ""}
_FORMATS = {".xml": "ir", ".onnx": "onnx"}
_TELEMETRY = "openvino_telemetry"


def openvino_candidate(
    file: File,
    precision: Precision | str | None = None,
    *,
    name: str | None = None,
    baseline: Candidate | None = None,
    config: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Candidate:
    """An .xml or .onnx file as OpenVINO runs it on the CPU. With no precision, it must be FP32.

    Keywords, or `config`, are OpenVINO's properties. The precision sets INFERENCE_PRECISION_HINT,
    which only a quantised file may change from f32. The threads are always as many as PyTorch's.
    """
    return Openvino(file, precision, name, baseline, {**(config or {}), **keywords})


class Openvino(Exported):
    runtime, suffix, devices = "openvino", ".xml", ("cpu",)

    def why_unavailable(self) -> str | None:
        try:
            _runtime()
        except ImportError as error:
            return (
                f"{error}. Install it with pip install --no-deps openvino, which leaves out the "
                "package that sends usage data."
            )
        return None

    @property
    def _hint(self) -> str:
        """Left to itself, it takes BF16 wherever the CPU has it."""
        hint = self.keywords.get(_HINT, _HINTS.get(self.precision.name, "f32"))
        return hint if isinstance(hint, str) else hint.get_type_name()

    def loading(self, file: str) -> str:
        return f'openvino.compile_model({file}, "CPU", {{"{_HINT}": {literal(self._hint)}}})'

    def load(self, device: torch.device, threads: int) -> Loaded:
        properties, hinted = {_HINT: self._hint} | self.keywords, precision_named(self._hint)
        if _HINT in self.keywords and not self.precision.stored and hinted != self.precision.name:
            raise UsageError(f"{self.name} is {self.precision.name}, but its {_HINT} is {hinted}.")
        pinned = {
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # or it takes fewer threads than that
            "ENABLE_CPU_PINNING": False,  # or it pins the thread that PyTorch runs on too
        }
        return _Compiled(self.file, properties | pinned)


class _Compiled(Loaded):
    def __init__(self, file: Path, properties: Mapping[str, Any]) -> None:
        self._file, self._properties, self._core = file, dict(properties), _runtime().Core()
        # Or each of its readers would try the file, and log why it failed.
        frontends, form = _runtime().frontend.FrontEndManager(), _FORMATS.get(file.suffix.lower())
        if form is None or not frontends.load_by_framework(form).supported(str(file)):
            raise ValueError(f"it is not a whole {' or '.join(_FORMATS)} model.")
        compiled = self._core.compile_model(self._read(), "CPU", self._properties)
        self._request = compiled.create_infer_request()
        self.inputs = [_port(each, index) for index, each in enumerate(compiled.inputs)]
        self.outputs = [_name(each, index) for index, each in enumerate(compiled.outputs)]

    def run(self, feed: Feed) -> list[Tensor]:
        results = self._request.infer(list(feed.values()), share_inputs=True)
        return [torch.from_numpy(each) for each in results.to_tuple()]

    def audit(self, feed: Feed) -> Audit:
        """The copy is compiled for the batch's shapes, or its graph would hold no sizes.

        Nor are its matmuls merged into subgraphs, which tell neither their sizes nor their types.
        """
        model = self._read()
        model.reshape({index: list(array.shape) for index, array in enumerate(feed.values())})
        profiled = self._properties | _FOR_THE_AUDIT
        return audit_of(model, self._core.compile_model(model, "CPU", profiled), feed)

    def _read(self) -> Any:
        """NumPy has no BF16, so such an input or output is FP32 outside."""
        openvino, model = _runtime(), self._core.read_model(self._file)
        edges = openvino.preprocess.PrePostProcessor(model)
        for edge, ports in ((edges.input, model.inputs), (edges.output, model.outputs)):
            for index, port in enumerate(ports):
                if port.element_type == openvino.Type.bf16:
                    edge(index).tensor().set_element_type(openvino.Type.f32)
        return edges.build()


def _runtime() -> Any:
    """Importing it sends usage data, if it finds the package for that."""
    if _TELEMETRY in sys.modules:
        return import_module("openvino")
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]


def _port(port: Any, index: int) -> Port:
    dtype = torch.from_numpy(np.empty(0, port.element_type.to_dtype())).dtype
    if (shape := port.partial_shape).rank.is_dynamic:
        return Port(_name(port, index), dtype, None)
    sizes = tuple(size.get_length() if size.is_static else None for size in shape)
    return Port(_name(port, index), dtype, sizes)


def _name(port: Any, index: int) -> str:
    """It may have none, or a tracer's numbers beside the one that a person gave."""
    names = sorted(port.names, key=lambda name: (not name.isidentifier(), name))
    return names[0] if names else f"#{index}"
