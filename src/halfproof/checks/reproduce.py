"""The command that runs one check again."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from halfproof.case import Case
from halfproof.choices import MODES
from halfproof.results import Result

AnyResult = TypeVar("AnyResult", bound=Result)


def with_reproduction(result: AnyResult, case: Case, **limits: object) -> AnyResult:
    """Adds the command, or the Python call if no module has the case as a global."""
    if address := _address(case):
        return replace(result, reproduce=command(result, [address], **limits))
    keywords = "".join(f", {key}={value!r}" for key, value in (_settings(result) | limits).items())
    keywords = keywords.replace("=Relative(", "=hp.Relative(") + ", plan=plan" * bool(result.plan)
    return replace(
        result, reproduce=f"hp.check_{result.kind}(case, {result.precision!r}{keywords})"
    )


def command(result: Result, model: Sequence[str], **limits: object) -> str:
    words = ["halfproof", "check", *model, "--only", result.kind, "--precision", result.precision]
    for key, value in (_settings(result) | limits).items():
        words += [f"--{key.replace('_', '-')}", str(value)]
    for key in ("keep_fp32", "fp32_output"):
        for name in result.plan[key] if result.plan else ():
            words += [f"--{key.replace('_', '-')}", name]
    return shlex.join(words)


def _settings(result: Result) -> dict[str, object]:
    mode = result.mode if result.mode in MODES else None
    given = {"mode": mode, "backend": result.backend, "device": result.device}
    unsaid = (None, "autocast", "native", "cpu")
    return {k: v for k, v in (given | {"threads": result.threads}).items() if v not in unsaid}


def _address(case: Case) -> str | None:
    """Finds a global that holds the case. Modules are listed as they finish loading."""
    for module_name, module in list(sys.modules.items()):
        namespace = getattr(module, "__dict__", {})
        name = next((key for key, value in list(namespace.items()) if value is case), None)
        if name is None or not namespace.get("__file__"):
            continue
        file = Path(namespace["__file__"]).resolve()
        if file == Path(*module_name.split(".")).with_suffix(".py").resolve():
            return f"{module_name}:{name}"
        return f"{file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file}:{name}"
    return None
