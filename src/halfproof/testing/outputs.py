"""The files that a pytest run writes, so that none is ever left over from an earlier run."""

import json
import os
import re
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from halfproof.choices import DEVICES, PRECISIONS
from halfproof.report.document import FILE_NAME, Document, results_file, to_json, write_whole

DEFAULT_FOLDER = "halfproof-report"
IF_KILLED = "If the run was killed, `halfproof report results.json` shows the rows it finished."


class Outputs:
    def __init__(self, options: Namespace, working_folder: Path) -> None:
        self._options, self._working_folder = options, working_folder
        self.folder = self._path("halfproof_report") or working_folder / DEFAULT_FOLDER
        baseline = self._path("halfproof_baseline")
        self.baseline = baseline and results_file(baseline)

    @property
    def has_old_results(self) -> bool:
        return (self.folder / FILE_NAME).is_file()

    @property
    def only_listing(self) -> bool:
        listings = ("collectonly", "showfixtures", "show_fixtures_per_test", "cacheshow")
        return any(getattr(self._options, option, None) for option in listings)

    @property
    def expected(self) -> bool:
        """Whether the command line shows that someone will read them, even if no test runs."""
        options = self._options
        if self.only_listing:
            return False
        if options.halfproof_report or options.halfproof_require or options.halfproof_baseline:
            return True
        wanted = re.sub(r"\bnot\b\s*(\w+|\([^)]*\))", "", options.markexpr)
        marks = set(re.findall(r"\w+", wanted)) & {"halfproof", *PRECISIONS, *DEVICES}
        return self.has_old_results and bool(marks or self._path("benchmark_json"))

    def open(self, unfinished: Document) -> None:
        """Replaces every old file, and so raises OSError now if the new ones cannot be made."""
        from halfproof.report.files import append_to_step_summary

        with ExitStack() as each:  # one that fails must not leave the others stale
            each.callback(append_to_step_summary, "")
            # pytest writes these last, and pytest-benchmark only if something was timed.
            each.callback(self._replace, "benchmark_json", '{"benchmarks": []}\n')
            each.callback(self._replace, "xmlpath", "")
            results = (self.folder / FILE_NAME).resolve()
            if self.baseline and self.baseline.resolve() in (results, results.parent):
                # Or a second try would pass, against the run that has just failed.
                raise OSError(f"{results} is also the baseline. Compare with a copy of it.")
            self.save_everything(unfinished)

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

    def _replace(self, option: str, text: str) -> None:
        if path := self._path(option):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def _path(self, option: str) -> Path | None:
        given = getattr(self._options, option, None)  # its plugin may be switched off
        if given and option == "xmlpath":
            given = os.path.expandvars(given)  # as pytest does, for this option alone
        return self._working_folder / Path(given).expanduser() if given else None
