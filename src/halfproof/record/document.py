"""The results file, from which every table is rendered. results.schema.json describes it."""

import json
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any
from uuid import uuid4

from halfproof.errors import UsageError
from halfproof.record.verdicts import Verdict

SCHEMA = 1
FILE_NAME = "results.json"
MAX_BYTES = 256 * 2**20

KEY = ("kind", "case", "precision", "mode", "backend", "device", "threads", "plan")
RED = (Verdict.FAIL, Verdict.INCONCLUSIVE)
# What has to match for two timings to be comparable.
HARDWARE = ("cpu", "cpu_model", "cores", "instructions", "aten_isa", "onednn_max_isa", "gpus")
_COUNTS = frozenset(("schema", "cores", "threads", "examples", "gold", "changed", "index"))

Row = dict[str, Any]
Document = dict[str, Any]


class OtherJsonError(UsageError):
    """The file is JSON, and makes no claim to hold results."""


def new_document(
    machine: dict[str, Any],
    rows: Sequence[Row],
    *,
    complete: bool,
    problems: Sequence[str] = (),
    notes: Sequence[str] = (),
    unjudged: Sequence[str] = (),
    run: Mapping[str, str | None] | None = None,
) -> Document:
    """Of what left no row, `problems` made the run fail, and `unjudged` was only passed over."""
    return {
        "schema": SCHEMA,
        "run": run or describe_run(),
        "machine": machine,
        "complete": complete,
        "problems": list(problems),
        "notes": list(notes),
        "unjudged": list(unjudged),
        "comparison": None,
        "baseline": None,
        "results": list(rows),
    }


def describe_run() -> dict[str, str | None]:
    commit = None
    with suppress(OSError, subprocess.CalledProcessError):  # no git, or no repository
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        commit = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return {"date": datetime.now(UTC).isoformat(timespec="seconds"), "commit": commit}


def began(document: Document) -> datetime | None:
    try:
        date = datetime.fromisoformat(document["run"]["date"] or "")
    except ValueError:
        return None
    return date.replace(tzinfo=date.tzinfo or UTC)


def key_of(row: Row, parts: Sequence[str] = KEY) -> str:
    return json.dumps([row[part] for part in parts], sort_keys=True)


def device_kind(row: Row) -> str:
    """So that "cuda" covers "cuda:1"."""
    return str(row["device"]).partition(":")[0]


def is_timed(row: Row) -> bool:
    return "speed" in (row["kind"], row["mode"])


def judged(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["verdict"] != Verdict.SKIPPED]


def open_verdicts(rows: Iterable[Row]) -> set[Verdict]:
    """Those that no known failure waives."""
    return {row["verdict"] for row in rows if not row["waiver"]}


def objections(document: Document) -> list[str]:
    """What fails a run whatever its rows' verdicts."""
    flags = document["comparison"]["flags"] if document["comparison"] else []
    stopped = [] if document["complete"] else ["The run stopped before its last test."]
    return [*stopped, *document["problems"], *(flag["message"] for flag in flags)]


def hardware(machine: Mapping[str, Any]) -> dict[str, Any]:
    return {part: machine.get(part) or None for part in HARDWARE}


def to_json(document: Document) -> str:
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def write_whole(path: Path, text: str) -> None:
    """A reader, or a kill, never finds half a file."""
    with staged({path: text}):
        pass


@contextmanager
def staged(texts: Mapping[Path, str]) -> Iterator[None]:
    """Writes the files under other names, and puts them in place only if all goes well."""
    partials = {path: path.with_name(f".{path.name}.{uuid4().hex}.partial") for path in texts}
    try:
        for path, partial in partials.items():
            try:
                partial.write_bytes(texts[path].encode(errors="backslashreplace"))
            except OSError as error:  # a full disk's error names no file
                raise OSError(error.errno, error.strerror, str(path)) from None
        yield
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


def results_file(path: Path) -> Path:
    """A report's folder stands for the results in it."""
    return path / FILE_NAME if path.is_dir() else path


def load(path: Path) -> Document:
    """Reads and validates a results file. Keys that it leaves out get the schema's defaults."""
    from fastjsonschema import JsonSchemaValueException

    path = results_file(path)
    not_json: list[str] = []  # NaN and Infinity, which other programs' files may well hold
    document = _parsed(path, not_json.append)
    if not isinstance(document, dict) or not {"schema", "results"} <= document.keys():
        raise OtherJsonError(f"{path} does not hold halfproof's results. Give a {FILE_NAME}.")
    if not_json:
        raise UsageError(f"{path} is corrupt: JSON has no {not_json[0]}.")
    if isinstance(version := document["schema"], int) and version > SCHEMA:
        raise UsageError(
            f"{path} has schema {version}, which is newer than this release's {SCHEMA}. "
            "Upgrade halfproof to read it."
        )
    try:
        return _validator()(document)
    except JsonSchemaValueException as error:
        raise UsageError(f"{path} is corrupt: {error.message.removeprefix('data.')}.") from None


def _parsed(path: Path, on_constant: Callable[[str], None]) -> Any:
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_BYTES:
                raise OSError(0, f"it is over the limit of {MAX_BYTES >> 20} MB")
            return json.load(file, parse_constant=on_constant, object_hook=_with_whole_counts)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is corrupt, or is not JSON: {error}.") from None


def _with_whole_counts(record: dict[str, Any]) -> dict[str, Any]:
    """To JSON Schema 2.0 is an integer, and pandas writes it so in a column that holds a null."""
    for name in _COUNTS.intersection(record):
        if isinstance(count := record[name], float) and count.is_integer():
            record[name] = int(count)
    return record


@cache
def _validator() -> Callable[[Document], Document]:
    import fastjsonschema

    schema = files("halfproof.record").joinpath("results.schema.json").read_text()
    return fastjsonschema.compile(json.loads(schema))
