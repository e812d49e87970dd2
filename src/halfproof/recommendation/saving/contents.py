"""What a saved folder holds."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from textwrap import wrap

from halfproof.baselines.runs import Runs
from halfproof.candidates.configuration import Configuration
from halfproof.candidates.export.candidate import Exported
from halfproof.candidates.exporting import ExportingBackend
from halfproof.check.gate import Policy
from halfproof.errors import UsageError
from halfproof.recommendation.saving.candidate import SHIP
from halfproof.recommendation.saving.folder import (
    CHECKSUMS,
    is_inside,
    own_files,
    replace_contents,
    require_replaceable,
    require_writable,
)
from halfproof.recommendation.saving.gate_file import case_arguments, gate_source
from halfproof.recommendation.saving.load_file import load_source
from halfproof.recommendation.saving.same_as_judged import checked_prepare_source
from halfproof.record.document import FILE_NAME, Document
from halfproof.record.files import to_json
from halfproof.report.page import page
from halfproof.tasks.case import Case
from halfproof.text import MAX_WIDTH, printable

_GATE = "test_gate.py"
_PAGE = "report.html"
_USUAL_NAMES = ("model.onnx", "model.xml", "model.bin", SHIP, _GATE, FILE_NAME, _PAGE)


@dataclass(frozen=True)
class Saved:
    """What `save` did. `str()` tells the user, in one line for each sentence."""

    folder: Path
    files: tuple[str, ...] = ()  # those that it wrote
    warnings: tuple[str, ...] = ()  # why it wrote none, or what the user must still fill in

    def __str__(self) -> str:
        done = [f"Saved in {self.folder}: {', '.join(self.files)}."] if self.files else []
        return "\n".join([*done, *self.warnings])


def require_saveable(folder: Path) -> None:
    """Raises if the folder cannot be written, or if saving there could replace somebody's work."""
    with _explained(folder):
        require_writable(folder)
        require_replaceable(folder, _USUAL_NAMES)


def save(
    folder: Path, winner: Configuration, jobs: Mapping[Case, Policy], document: Document
) -> Saved:
    """Saves the answer in `document`, or only its evidence if nothing is proven.

    `winner` is the very configuration that was judged, since an export's file is taken from it.
    """
    answer = document.recommendation
    assert answer is not None
    evidence = {FILE_NAME: to_json(document), _PAGE: page(Runs({"": document}, {}))}
    contents: dict[str, str | Path] = {}
    warnings = []
    with _explained(folder):
        if not answer and SHIP in own_files(folder):
            kept = f"Nothing is proven, so {folder} keeps its earlier answer and that evidence."
            return Saved(folder, warnings=(kept,))

    if answer:
        exported = _export_of(winner)
        if exported:
            backend = exported.runtime
            contents |= _model_files(exported)
            file = next(iter(contents))
            source = load_source(exported, file, answer.device, winner.candidate.notes)
        else:
            backend = "native" if winner.candidate.is_user_supplied else winner.candidate.name
            source = checked_prepare_source(winner, backend, jobs, folder / SHIP)
        contents[SHIP] = _caveats(jobs) + source
        contents[_GATE] = gate_source(folder, winner, backend, exported, jobs, answer)
        warnings = list(_left_to_fill_in(folder, source, jobs))

    contents |= evidence
    with _explained(folder):
        replace_contents(folder, contents)
    return Saved(folder, tuple(contents), tuple(warnings))


def _caveats(cases: Iterable[Case]) -> str:
    """A comment on each use of the model that was not judged, for whoever has only ship.py."""
    caveats = dict.fromkeys(caveat for case in cases for caveat in case.task.caveats)
    lines = [line for each in caveats for line in wrap(f"Note: {printable(each)}", MAX_WIDTH - 2)]
    return "".join(f"# {line}\n" for line in lines)


def _export_of(winner: Configuration) -> Exported | None:
    candidate = winner.candidate
    if isinstance(candidate, Exported):
        return candidate
    if isinstance(candidate, ExportingBackend) and candidate.exported is None:
        raise ValueError(f"{candidate!r} was never built. A new export is not the judged file.")
    return candidate.exported


def _model_files(exported: Exported) -> dict[str, Path]:
    """The model's own file and then its weights, by their names in the folder."""
    files = {f"model{exported.file.suffix.lower()}": exported.file}
    for weights in exported.weight_files():
        # OpenVINO finds its weights by the model's name. An ONNX file names its own.
        name = "model.bin"
        if "model.xml" not in files:
            name = weights.as_posix().removeprefix(f"{exported.file.parent.as_posix()}/")
        is_taken = name in ("model.onnx", SHIP, _GATE, FILE_NAME, _PAGE, CHECKSUMS)
        if is_taken or not is_inside(name):
            raise UsageError(
                f"{exported.file} keeps weights in {name}, which a saved folder cannot hold. "
                "Export it again with its weights beside it, under a name of their own."
            )
        files[name] = weights
    return files


def _left_to_fill_in(folder: Path, source: str, jobs: Mapping[Case, Policy]) -> Iterator[str]:
    if '"Fill in ship.py' in source:
        yield f"{folder / SHIP} raises until you fill in the part that it names."
    for case, policy in jobs.items():
        if not case_arguments(case, policy):
            yield (
                f"{folder / _GATE} fails until you fill in how to make the case {case.name}. "
                "That is not needed if the case is a module's global, and hp.recommend is called "
                'from another file or under `if __name__ == "__main__":`.'
            )


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot save in {folder}: {error.strerror or error}.") from error
