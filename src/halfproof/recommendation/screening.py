"""A brief timing of a configuration, which decides its place in the search.

The fastest of several was also the luckiest, so no verdict rests on these timings.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

from halfproof.candidates.configuration import Configuration
from halfproof.check.session import Session, open_session
from halfproof.check.timed_work import EMULATED_EXAMPLES, TimedWork, first_examples
from halfproof.hardware import machine
from halfproof.isolation.own_process import in_own_process_if_needed
from halfproof.isolation.runner import CandidateError, Runner
from halfproof.record.rows import Speedup
from halfproof.record.verdicts import Cause, Outcome
from halfproof.tasks.batch import Batch
from halfproof.tasks.case import Case
from halfproof.timing.benchmark import Stopwatch, benchmark_passes, unjudged

_SECONDS_TO_TEST_EMULATION = 0.2


class Screener:
    """Times configurations against one copy of stock FP32. Get one from `open_screener`."""

    def __init__(self, case: Case, session: Session) -> None:
        self._case = case
        self._session = session
        self._batches = list(islice(case.batches(), case.timed_batches))
        self._stock = session.reference(self._batches[0])
        self._stock_stopwatch = self._stopwatch(self._stock, self._batches)

    def screen(self, configuration: Configuration, seconds: float) -> Speedup | Outcome:
        """A rough speed-up over stock FP32, or else the reason why the configuration is out."""
        if configuration.candidate.needs_own_process:
            afresh = partial(_screen_afresh, self._case, configuration, seconds)
            return in_own_process_if_needed(configuration, afresh)
        return self.screen_here(configuration, seconds)

    def screen_here(self, configuration: Configuration, seconds: float) -> Speedup | Outcome:
        runner = self._session.runner(configuration.candidate)
        try:
            if self._is_slow_emulation(runner):
                reason = f"this {configuration.device_type} only emulates {configuration.precision}"
                return Outcome(Cause.NO_HARDWARE, f"{reason}, which is slow.")
            return _speedup(self._stock_stopwatch, self._stopwatch(runner, self._batches), seconds)
        except CandidateError as error:
            return Outcome(Cause.ERROR, str(error))

    def _is_slow_emulation(self, runner: Runner) -> bool:
        """Emulation can be 30 times slower than FP32, so it is first tried on a few examples.

        It is not always slow: a model that mostly waits for memory gains from smaller weights.
        """
        candidate = runner.candidate
        if machine.is_native(candidate.precision.name, runner.device):
            return False
        if candidate.is_user_supplied:  # it may take only whole batches
            return False
        few = first_examples(self._batches[0], EMULATED_EXAMPLES, self._stock)
        stock, own = (self._stopwatch(each, [few]) for each in (self._stock, runner))
        return _speedup(stock, own, _SECONDS_TO_TEST_EMULATION).value < 1

    def _stopwatch(self, runner: Runner, batches: Sequence[Batch]) -> Stopwatch:
        return Stopwatch(TimedWork(self._case, batches).pass_of(runner), runner.device)


def _speedup(stock: Stopwatch, own: Stopwatch, seconds: float) -> Speedup:
    speedup, _ = unjudged(benchmark_passes(stock, own, seconds))
    return speedup


@contextmanager
def open_screener(case: Case, where: Configuration) -> Iterator[Screener]:
    """A screener on that configuration's device and threads."""
    with open_session(case, where) as session:
        yield Screener(case, session)


def _screen_afresh(case: Case, configuration: Configuration, seconds: float) -> Speedup | Outcome:
    with open_screener(case, configuration) as screener:
        return screener.screen_here(configuration, seconds)
