"""A plan as plain PyTorch, for where halfproof is not installed."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from torch import nn

from halfproof.hardware.machine import DTYPES
from halfproof.lowering.forwards import this_thread

_LONGEST_LIST = 80


def source_of(
    precision: str, mode: str, keep_fp32: Sequence[str], fp32_output: Sequence[str]
) -> str:
    return _template().render(
        precision=precision,
        dtype=DTYPES[precision],
        mode=mode,
        keep_fp32=keep_fp32,
        fp32_output=fp32_output,
        has_patterns=any("*" in entry for entry in keep_fp32),
    )


def prepare_in(source: str) -> Callable[[nn.Module], nn.Module]:
    """The `prepare` of what `source_of` gave, with its kept modules known to the audit."""
    names: dict[str, Any] = {"__name__": "halfproof.ship"}
    exec(compile(source, "ship.py", "exec"), names)
    names["thread"] = this_thread
    return names["prepare"]


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("halfproof.lowering", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["literal"] = _literal
    return environment.get_template("ship.py.jinja")


def _literal(names: Sequence[str]) -> str:
    """Escaped to ASCII, so that no name can end its string or look like another."""
    items = [ascii(str.__str__(name)) for name in names]
    if len(line := f"[{', '.join(items)}]") <= _LONGEST_LIST:
        return line
    return "[\n" + "".join(f"    {item},\n" for item in items) + "]"
