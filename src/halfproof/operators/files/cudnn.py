"""nvidia_libs_test's textproto files of cuDNN convolutions: benchmarks and tests."""

import re
import textwrap
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format

from halfproof.data.text import at_line
from halfproof.errors import UsageError
from halfproof.operators.files.cudnn_schema import ALGORITHMS, file_message
from halfproof.operators.shapes import SEARCHES, Convolution, Matmul

# protobuf's text parser is pure Python, and reads about this much in two seconds.
MAX_CHARACTERS = 2_000_000

Config = dict[str, Any]

_FLOATS = {"DATA_FLOAT": "fp32", "DATA_DOUBLE": "fp64", "DATA_HALF": "fp16"}
_DIRECTIONS = {"BWD_DATA": "backward-data", "BWD_FILTER": "backward-filter"}
_COMMENT_OR_STRING = re.compile(r"""#.*|"(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])*'""")


def read_textproto(path: Path, text: str) -> Iterator[Matmul]:
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{path} is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
    try:
        message = text_format.Parse(text, file_message()())
    except text_format.ParseError as error:
        with at_line(path, error.GetLine() or text.rstrip().count("\n") + 1):
            # Its message starts with the place, and may quote the whole line.
            cause = re.sub(r"^[\d:]+ : ('.*': )?", "", str(error))
            raise UsageError(textwrap.shorten(cause, 200)) from None
    entries = json_format.MessageToDict(message, preserving_proto_field_name=True)

    for line, config in _with_lines("convolution_benchmark", entries, text):
        with at_line(path, line):
            yield _convolution(config)
    for line, test in _with_lines("convolution_test", entries, text):
        reference = test.get("reference", {})
        bounds = [test.get(f"values_{end}_bound") for end in ("lower", "upper")]
        values = (-1.0, 1.0) if bounds == [None, None] else _bounds(*bounds)
        with at_line(path, line):
            for changes in [Config(), *test.get("test", ())]:
                yield _convolution(_merged(reference, changes), values)


def _with_lines(field: str, entries: Config, text: str) -> Iterator[tuple[int, Config]]:
    """protobuf keeps no places, so find where the field's name stands in the text."""
    code = _COMMENT_OR_STRING.sub("", text).split("\n")
    lines = [line for line, words in enumerate(code, 1) for _ in range(words.count(field))] or [1]
    return zip(chain(lines, repeat(lines[-1])), entries.get(field, ()), strict=False)


def _bounds(lower: float | None, upper: float | None) -> tuple[float, float]:
    return float(lower or 0), float(1 if upper is None else upper)


def _merged(reference: Config, changes: Config) -> Config:
    """As protobuf merges, except that repeated fields replace."""
    merged = dict(reference)
    for alternatives in (ALGORITHMS.keys(), {"format", "stride"}):
        if alternatives & changes.keys():
            merged = {key: value for key, value in merged.items() if key not in alternatives}
    for key, value in changes.items():
        merged[key] = _merged(merged.get(key, {}), value) if isinstance(value, dict) else value
    return merged


def _convolution(config: Config, values: tuple[float, float] = (-1.0, 1.0)) -> Convolution:
    x, weight, y, how = (config.get(k, {}) for k in ("input", "filter", "output", "convolution"))
    asked = [key for key in ALGORITHMS if key in config]
    if len(asked) > 1:
        raise UsageError(f"give one algorithm, not {' and '.join(asked)}.")
    algorithm = config[asked[0]] if asked else ""
    data_type = x.get("data_type", "DATA_FLOAT")
    layouts = [_layout(tensor or x) for tensor in (x, weight, y)]
    layout, *others = ("NHWC" if each == "NHWC" else "NCHW" for each in layouts)
    filter_layout, output_layout = (None if each == layout else each for each in others)
    pin = _algorithm_name(asked[0], algorithm) if asked else None
    limit = config.get("workspace_limit") if pin in SEARCHES else None
    unsupported = None
    if data_type not in _FLOATS or "NCHW_VECT_C" in layouts:
        unsupported = "integer and vectorised tensors are not checked"
    convolution = Convolution(
        label=config.get("label", ""),
        listed_type=_FLOATS.get(data_type, data_type.removeprefix("DATA_").lower()),
        unsupported=unsupported,
        notes=tuple(_departures(config)),
        input=tuple(x.get("dimension", ())),
        filter=tuple(weight.get("dimension", ())),
        pad=tuple(how.get("pad", ())),
        stride=tuple(how.get("filter_stride", ())),
        dilation=tuple(how.get("dilation", ())),
        groups=how.get("group_count") or 1,
        direction=next((d for key, d in _DIRECTIONS.items() if key in algorithm), "forward"),
        layout=layout,
        flip=how.get("mode", "CONVOLUTION") == "CONVOLUTION",
        values=values,
        alpha=1 - float(config.get("one_minus_alpha", 0)),
        beta=float(config.get("beta", 0)),
        algorithm=pin,
        math_type=how.get("math_type", "DEFAULT_MATH"),
        compute_type=_FLOATS.get(how.get("compute_mode", "DATA_FLOAT"), "int32"),
        filter_layout=filter_layout,
        output_layout=output_layout,
        workspace_limit=None if limit is None else int(limit),
    )
    if "dimension" in y and tuple(y["dimension"]) != convolution.output:
        raise UsageError(
            f"the output is listed as {y['dimension'][:8]}, but the input, filter and "
            f"convolution give {list(convolution.output)}."
        )
    return convolution


def _algorithm_name(field: str, value: str) -> str:
    return {"all_algos": "all", "find_algo": "find"}.get(field, value.removeprefix("CONVOLUTION_"))


def _layout(tensor: Config) -> str:
    if len(strides := tensor.get("stride", ())) > 2:
        return "NHWC" if strides[1] < strides[-1] else "NCHW"
    return tensor.get("format", "TENSOR_NCHW").removeprefix("TENSOR_")


def _departures(config: Config) -> Iterator[str]:
    if any("stride" in config.get(tensor, {}) for tensor in ("input", "output")):
        yield "The file gives strides. The tensors are dense, in the same order."
