"""What differs around two runs: the libraries, the commit, and each model's files."""

from collections.abc import Mapping

from halfproof.record.document import Document
from halfproof.record.formatting import name_of
from halfproof.record.rows import USER_SUPPLIED
from halfproof.record.sources import File


def changed_versions(old: Document, new: Document) -> list[str]:
    then, now = (run.machine["versions"] | {"commit": run.run.commit} for run in (old, new))
    changes = differences(then, now)
    # What only one run names has not changed. An earlier release's rows name none of these.
    before, after = _named_by_rows(old), _named_by_rows(new)
    shared = [name for name in after if name in before and name not in now]
    return changes + differences(*({name: run[name] for name in shared} for run in (before, after)))


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    def shown(value: object) -> str:
        return ", ".join(value) if isinstance(value, tuple) else str(value or "none")

    return [
        f"{name} went from {shown(old.get(name))} to {shown(new.get(name))}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]


def _named_by_rows(run: Document) -> dict[str, str]:
    """The version of each library and file that the run's rows name."""
    found: dict[str, str] = {}
    for row in sorted(run.results, key=name_of):  # not as they finished, which xdist shuffles
        sources = row.sources
        if sources is None:
            continue
        found |= sources.versions
        if sources.checkpoint:
            found[f"the checkpoint of {row.case}"] = _version(sources.checkpoint, sources.revision)
        if sources.data:
            found[f"the data of {row.case}"] = ", ".join(map(_version, sources.data))
        # halfproof's own exports are made anew in each run, and follow from the checkpoint.
        if sources.candidate and row.mode == USER_SUPPLIED:
            found[f"the file of {row.backend}"] = ", ".join(map(_version, sources.candidate))
    return found


def _version(file: File, revision: str | None = None) -> str:
    identity = file.identity(revision)
    return f"{file.path} ({identity})" if identity else file.path
