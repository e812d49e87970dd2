"""Finds the case that `package.module:name` or `path/to/file.py:name` points at."""

import sys
from importlib import import_module
from pathlib import Path

from halfproof.case import Case
from halfproof.errors import UsageError


def load_case(address: str) -> Case:
    where, _, name = address.rpartition(":")
    if not where or not name.isidentifier():
        raise UsageError(
            f"{address!r} is not a model. Write package.module:case, path/to/file.py:case, or "
            "hf:NAME with --data."
        )
    sys.path.insert(0, str(Path.cwd()))
    module_name = _made_importable(Path(where)) if where.endswith(".py") else where
    try:
        module = import_module(module_name)
    except Exception as error:
        raise UsageError(f"Cannot import {where}: {type(error).__name__}: {error}") from error
    if where.endswith(".py") and Path(module.__file__ or "").resolve() != Path(where).resolve():
        raise UsageError(f"Cannot import {where}: the name {module_name} is already taken.")

    case = getattr(module, name, None)
    if not isinstance(case, Case):
        cases = [key for key, value in vars(module).items() if isinstance(value, Case)]
        raise UsageError(
            f"{where} has no hp.Case named {name!r}. Its cases: {', '.join(cases) or 'none'}."
        )
    return case


def _made_importable(file: Path) -> str:
    """Puts the folder above the file's package on the path, as pytest does. Returns its name."""
    if not file.is_file():
        raise UsageError(f"There is no file {file}.")
    file = file.resolve()
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    return ".".join(file.relative_to(root).with_suffix("").parts)
