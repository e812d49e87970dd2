"""Writes a report's files."""

import os
from pathlib import Path

from halfproof.report.document import write_whole
from halfproof.report.figures import to_csv
from halfproof.report.page import page
from halfproof.report.render import markdown
from halfproof.report.runs import Runs


def write_report(folder: Path, runs: Runs) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "report.md", markdown(runs.columns))
    rows = {name: document["results"] for name, document in runs.columns.items()}
    write_whole(folder / "report.csv", to_csv(rows))
    write_whole(folder / "report.html", page(runs))


def append_to_step_summary(text: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a", encoding="utf-8") as summary:
            summary.write(text and f"\n{text}")
