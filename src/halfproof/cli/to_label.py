"""`halfproof check --to-label`, which writes out the examples whose labels would settle it."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from halfproof.data.columns import quote_names
from halfproof.data.to_label import write_to_label
from halfproof.errors import UsageError
from halfproof.record.formatting import counted
from halfproof.record.rows import AccuracyResult

if TYPE_CHECKING:
    from halfproof.tasks.case import Case
    from halfproof.training.loop import Training


def require_writable(path: Path, case: Case | Training) -> None:
    """Raises before the check runs, so that neither its time nor anyone's labels are lost."""
    if getattr(case, "example_row", None) is None:
        raise UsageError(
            "--to-label is for an hf: classifier. For a case of your own, the positions are in "
            "result.to_label, and in the to_label of --json."
        )
    if path.exists():
        raise UsageError(f"{path} exists, and may hold labels. Give --to-label a new file.")
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}: there is no folder {path.parent}.")


def save_to_label(
    path: Path, case: Case | Training, result: AccuracyResult, encoding: str | None
) -> None:
    from halfproof.tasks.case import Case
    from halfproof.tasks.classification import Classification

    if not result.to_label:
        print(f"No example needs a label, so {path} was not written.", file=sys.stderr)
        return
    assert isinstance(case, Case)
    assert case.example_row
    assert isinstance(case.task, Classification)
    rows = write_to_label(path, map(case.example_row, result.to_label), encoding)
    classes = quote_names(list(dict.fromkeys(case.task.labels or ())))
    print(
        f"Wrote {counted(rows, 'example')} to {path}. Fill in the label column with {classes}, "
        f"and run again with:  --data {shlex.quote(str(path))}",
        file=sys.stderr,
    )
