"""A plan as one file of plain PyTorch, for where halfproof is not installed."""

import ast
import hashlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from halfproof.casting import whole_model
from halfproof.casting.runtime import apply
from halfproof.casting.runtime.forwards import this_thread
from halfproof.casting.runtime.recurrent import flatten_rnns
from halfproof.hardware.machine import DTYPES

_LONGEST_LIST = 80
_CHECKSUM = "# halfproof replaces this file only while it is unedited. Its checksum is "
_FILE = '''\
"""Runs a model in {precision} ({mode} mode): `model = prepare(model)`."""

{imports}

{constants}


def prepare(model):
    """Changes an FP32 model in place, and returns it. Call it with the same FP32 inputs."""
    {steps}
    return model.eval()


{definitions}
'''
_FP32_FILE = '''\
"""Runs a model in FP32: `model = prepare(model)`."""


def prepare(model):
    """No lower precision was proven both safe and faster."""
    return model.eval()
'''
_KEPT = """\
# These modules keep their FP32 weights, take FP32 inputs, and run with autocast off.
KEEP_FP32 = {keep_fp32}
# Their outputs are cast back to DTYPE, apart from these.
FP32_OUTPUT = {fp32_output}

UsageError = ValueError"""
CAST_IN_FORWARD = (
    "# Even the model's own methods may call forward with FP32 inputs.",
    "model.forward = update_wrapper(partial(with_inputs_cast, model.forward), model.forward)",
)
_CAST_INPUTS = (*CAST_IN_FORWARD, "wrap_methods(model, with_inputs_cast)")


def fp32_source() -> str:
    return _with_checksum(_FP32_FILE)


def whole_model_source(precision: str, mode: str) -> str:
    """The file for a plan that keeps nothing in FP32."""
    functions: list[Callable[..., Any]] = [whole_model.wrap_methods, whole_model.outermost]
    if mode == "autocast":
        steps = ["wrap_methods(model, partial(under_autocast, model))"]
        functions.append(whole_model.under_autocast)
    elif mode == "cast":
        steps = ["model.to(DTYPE)", *_CAST_INPUTS]
        functions.append(whole_model.with_inputs_cast)
        if precision == "bf16":  # model.to flattens an RNN of any other dtype
            steps.append("flatten_rnns(model)")
            functions.append(flatten_rnns)
    else:
        steps = ["cast_as_loaded(model)", *_CAST_INPUTS]
        functions += [whole_model.with_inputs_cast, whole_model.cast_as_loaded]
    definitions = map(inspect.getsource, functions)
    return _file(precision, mode, [whole_model], "thread = threading.local()", steps, definitions)


def runtime_source(
    precision: str, mode: str, keep_fp32: Sequence[str], fp32_output: Sequence[str]
) -> str:
    """The file for any other plan: a copy of the code that `Plan.apply` runs."""
    modules = _with_dependencies(apply)
    constants = _KEPT.format(keep_fp32=_literal(keep_fp32), fp32_output=_literal(fp32_output))
    steps = [f'apply_plan(model, DTYPE, "{mode}", KEEP_FP32, FP32_OUTPUT)']
    return _file(precision, mode, modules, constants, steps, map(_section, modules))


def prepare_in(source: str) -> Callable[[nn.Module], nn.Module]:
    """Runs a file's source, and returns its `prepare`."""
    return run_source(source, "ship.py")["prepare"]


def run_source(source: str, file: str) -> dict[str, Any]:
    """Runs the source as that file, and returns its globals."""
    # It has no __name__, since torch.compile would try to import that.
    names: dict[str, Any] = {"__file__": file}
    exec(compile(source, file, "exec"), names)
    names["this_thread"] = this_thread  # so that the audit knows when a kept module is running
    return names


def is_unedited(source: str) -> bool:
    """Whether halfproof wrote this source, and nobody has changed it since."""
    return source == _with_checksum(source.rpartition(f"\n\n{_CHECKSUM}")[0])


def _with_checksum(source: str) -> str:
    return f"{source}\n\n{_CHECKSUM}{hashlib.sha256(source.encode()).hexdigest()[:16]}.\n"


def _file(
    precision: str,
    mode: str,
    modules: Sequence[ModuleType],
    constants: str,
    steps: Sequence[str],
    definitions: Iterable[str],
) -> str:
    source = _FILE.format(
        precision=precision.upper(),
        mode=mode,
        imports=merged_imports(modules),
        constants=f"DTYPE = {DTYPES[precision]}\n{constants}",
        steps="\n    ".join(steps),
        definitions="\n\n\n".join(definition.strip() for definition in definitions),
    )
    return _with_checksum(source)


@cache
def _imports(module: ModuleType) -> list[ast.Import | ast.ImportFrom]:
    statements = ast.parse(inspect.getsource(module)).body
    return [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]


def _with_dependencies(module: ModuleType) -> list[ModuleType]:
    """The module and all that it imports from halfproof, each after those that it imports."""
    found = []
    for statement in _imports(module):
        name = getattr(statement, "module", "")
        # The file raises ValueError in place of UsageError, which is all that it takes from errors.
        if name.startswith("halfproof.") and name != "halfproof.errors":
            found += _with_dependencies(import_module(name))
    return list(dict.fromkeys([*found, module]))


def merged_imports(modules: Iterable[ModuleType]) -> str:
    """What the modules import from the standard library, and then from torch."""
    lines, names = set(), defaultdict[str, set[str]](set)
    for module in modules:
        for statement in _imports(module):
            if isinstance(statement, ast.Import):
                lines.add(ast.unparse(statement))
            elif statement.module and not statement.module.startswith("halfproof."):
                names[statement.module].update(map(ast.unparse, statement.names))
    ordered = sorted(lines)
    ordered += [f"from {name} import {', '.join(sorted(names[name]))}" for name in sorted(names)]
    standard = [line for line in ordered if " torch" not in line]
    return "\n".join([*standard, "", *(line for line in ordered if " torch" in line)])


def _section(module: ModuleType) -> str:
    """The module's source after its imports, under its docstring as a comment."""
    heading = [f"# {line}".rstrip() for line in (inspect.getdoc(module) or "").splitlines()]
    body = inspect.getsource(module).splitlines()[_imports(module)[-1].end_lineno :]
    return "\n".join([*heading, *body])


def _literal(names: Sequence[str]) -> str:
    """Escaped to ASCII, so that no name can end its string or look like another."""
    items = [ascii(str.__str__(name)) for name in names]
    line = f"[{', '.join(items)}]"
    if len(line) <= _LONGEST_LIST:
        return line
    return "[\n" + "".join(f"    {item},\n" for item in items) + "]"
