"""The files that a pytest run writes, so that none is ever left over from an earlier run."""

import json
import re
from argparse import Namespace
from pathlib import Path

from halfproof.choices import DEVICES, PRECISIONS
from halfproof.report.document import FILE_NAME, Document, to_json, write_whole

DEFAULT_FOLDER = "halfproof-report"


class Outputs:
    def __init__(self, options: Namespace, working_folder: Path) -> None:
        self._options, self._working_folder = options, working_folder
        self.folder = working_folder / (options.halfproof_report or DEFAULT_FOLDER)

    @property
    def has_old_results(self) -> bool:
        return (self.folder / FILE_NAME).is_file()

    @property
    def expected(self) -> bool:
        """Whether the command line shows that someone will read them, even if no test runs."""
        options = self._options
        if options.collectonly:
            return False
        if options.halfproof_report or options.halfproof_require or options.halfproof_baseline:
            return True
        marks = set(re.findall(r"\w+", options.markexpr)) & {"halfproof", *PRECISIONS, *DEVICES}
        return self.has_old_results and bool(marks or self._path("benchmark_json"))

    def open(self, unfinished: Document) -> None:
        """Replaces every old file, and so raises OSError now if the new ones cannot be made."""
        from halfproof.report.files import append_to_step_summary

        self.save_everything(unfinished)
        # pytest writes these last, and pytest-benchmark only if something was timed.
        for option, empty in (("benchmark_json", '{"benchmarks": []}\n'), ("xmlpath", "")):
            if path := self._path(option):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(empty)
        append_to_step_summary("")

    def save_rows(self, document: Document) -> None:
        """Quick enough to follow every test: json's compiled encoder cannot indent."""
        write_whole(self.folder / FILE_NAME, json.dumps(document, allow_nan=False))

    def save_everything(self, document: Document) -> None:
        from halfproof.report.files import write_report
        from halfproof.report.runs import Runs

        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / FILE_NAME, to_json(document))
        write_report(self.folder, Runs({"": document}, {}))

    def close(self, document: Document) -> None:
        from halfproof.report.files import append_to_step_summary
        from halfproof.report.render import markdown

        self.save_everything(document)
        append_to_step_summary(markdown({"": document}))

    def _path(self, option: str) -> Path | None:
        given = getattr(self._options, option, None)  # its plugin may be switched off
        return self._working_folder / Path(given).expanduser() if given else None
