"""`hp.recommend`: checks its options, runs the search, and saves the answer."""

import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import shorten
from typing import Any

from halfproof.candidates import BACKENDS
from halfproof.candidates.candidate import Candidate
from halfproof.candidates.configuration import Configuration
from halfproof.check.enough_data import warn_if_too_small
from halfproof.check.fp32_cache import Fp32Cache
from halfproof.check.gate import DEFAULT_MAX_DROP, Policy, max_drop_for
from halfproof.check.reproduce import address_of
from halfproof.check.session import open_session
from halfproof.check.skips import reason_to_skip_case
from halfproof.errors import UsageError, require_one_of
from halfproof.hardware.machine import describe_machine
from halfproof.progress import progress_line
from halfproof.recommendation import saving
from halfproof.recommendation.answer import answer_of
from halfproof.recommendation.attempt import Attempt
from halfproof.recommendation.budget import Budget
from halfproof.recommendation.configurations import configurations_to_try
from halfproof.recommendation.proof import Jobs
from halfproof.recommendation.search import Search
from halfproof.recommendation.steps import Listener, Steps
from halfproof.record.document import Document, new_document
from halfproof.record.limits import Limit, require_positive
from halfproof.record.recommendation import BUDGET, MIN_SPEEDUP, PRECISIONS, Recommendation
from halfproof.tasks.case import Case
from halfproof.text import printable, terminal_width


def recommend(
    case: Case | Sequence[Case],
    *,
    candidates: Sequence[Candidate] = (),
    precisions: Collection[str] = PRECISIONS,
    backends: Collection[str] = BACKENDS,
    device: str = "cpu",
    threads: int | None = None,
    max_drop: Limit = DEFAULT_MAX_DROP,
    min_speedup: float = MIN_SPEEDUP,
    budget: float = BUDGET,
    progress: bool = False,
    save: str | os.PathLike[str] | None = None,
) -> Recommendation:
    """Finds the fastest configuration that is proven safe, in about `budget` seconds.

    Print the result to read it. Several cases are taken as jobs of one model: a configuration must
    pass them all, and the last one is timed. `save` is a folder for the model that was judged, the
    code that loads it, a pytest gate for it, and the evidence.
    """
    cases: Sequence[Any] = [case]
    if isinstance(case, Sequence) and not isinstance(case, str):
        cases = case
    jobs = {}
    for each in cases:
        address = address_of(each)
        jobs[each] = Policy(max_drop=max_drop, model_arguments=[address] if address else [])
    stock = Configuration.of("fp32", device=device, threads=threads)
    options = RecommendOptions(candidates, precisions, backends, min_speedup, budget, progress)
    if save is not None:
        saving.require_saveable(Path(save))
    document, chosen = find_answer(jobs, stock, options)
    if save is not None:
        for warning in saving.save(Path(save), chosen, jobs, document).warnings:
            warnings.warn(printable(warning), stacklevel=2)
    assert document.recommendation is not None
    return document.recommendation


@dataclass(frozen=True)
class RecommendOptions:
    candidates: Sequence[Candidate]
    precisions: Collection[str]
    backends: Collection[str]
    min_speedup: float
    budget: float
    progress: bool
    as_source: bool = False  # try only what can be written out as plain PyTorch

    def __post_init__(self) -> None:
        _require_names("precision", self.precisions, PRECISIONS)
        _require_names("backend", self.backends, BACKENDS)
        is_list = isinstance(self.candidates, list | tuple)
        if not is_list or not all(isinstance(each, Candidate) for each in self.candidates):
            raise UsageError(f"candidates must be a list of hp.Candidate, not {self.candidates!r}.")
        require_positive("budget", self.budget)
        require_positive("min_speedup", self.min_speedup)
        if self.min_speedup < 1:
            raise UsageError(
                "min_speedup must be 1 or more, since nothing slower than stock FP32 is "
                "recommended."
            )


def _require_names(kind: str, given: Collection[str], known: Sequence[str]) -> None:
    if isinstance(given, str):
        raise UsageError(f"{kind}s must be a list, such as [{given!r}].")
    for name in given:
        require_one_of(kind, name, known)


def find_answer(
    jobs: Jobs, stock: Configuration, options: RecommendOptions
) -> tuple[Document, Configuration]:
    """The results, with their recommendation, and the configuration that it names.

    `stock` is stock FP32, on the device and with the threads to time on.
    """
    for case in jobs:
        if skipped := reason_to_skip_case(case, stock):
            raise UsageError(f"Nothing can run: {skipped.reason}")
    if not jobs or len({case.name for case in jobs}) < len(jobs):
        raise UsageError("Give one case, or several cases that have different names.")

    for case, policy in jobs.items():
        warn_if_too_small(case, max_drop_for(case, stock, policy))

    budget = Budget(options.budget)
    cache = Fp32Cache()
    shared_jobs = {
        _built_once(case, stock): replace(policy, fp32_cache=cache) for case, policy in jobs.items()
    }
    cases = list(shared_jobs)
    configurations = configurations_to_try(
        cases[-1],
        stock,
        candidates=options.candidates,
        precisions=options.precisions,
        backends=options.backends,
        as_source=options.as_source,
    )
    with _narration(options.progress) as tell:
        search = Search(Steps(shared_jobs, stock, options.min_speedup, budget, tell))
        search.run(configurations)

    document = new_document(describe_machine(), search.rows, complete=True)
    chosen = search.winner.configuration if search.winner else stock
    return replace(document, recommendation=answer_of(search, cases)), chosen


def _built_once(case: Case, stock: Configuration) -> Case:
    """The case with a model that each check copies, since building one can take a long time."""
    model = case.build()
    if model is case.model:
        return case
    with_instance = replace(case, model=model)
    try:
        with open_session(with_instance, stock) as session:
            session.reference(next(case.batches()))
    except UsageError:  # some models cannot be copied, and only their function can make another
        return case
    return with_instance


@contextmanager
def _narration(shown: bool) -> Iterator[Listener]:
    """Shows the step that is running on a status line, and prints each result above that."""
    with progress_line("Starting", shown) as line:

        def tell(attempt: Attempt, step: str, result: str | None) -> None:
            subject = f"{step} of {attempt.name}"
            if result is None:
                line.set_description_str(printable(subject))
            elif shown:
                text = shorten(f"{subject}: {result}", terminal_width())
                line.write(printable(text), file=sys.stderr)

        yield tell
