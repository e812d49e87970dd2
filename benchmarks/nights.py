"""Can the nightly gate be trusted on this machine? Exits 1 if not.

python -m benchmarks.nights FOLDER [-m "bf16 or fp32"]

Runs the suite ten times quietly, once beside a bursty process, and once with each planted
regression, and compares the runs. Those already in FOLDER are kept. Leave the machine idle.
"""

import argparse
import multiprocessing
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import permutations
from pathlib import Path

from halfproof.judge.verdicts import Verdict
from halfproof.report.compare import compare
from halfproof.report.document import FILE_NAME, Document, Row, is_timed, judged, key_of, load
from halfproof.report.tables import name_of
from halfproof.settings import find_settings

NIGHTS = 10
ROOT = Path(__file__).parents[1]
BANDS = find_settings(ROOT).bands


def night(folder: Path, marks: str, *options: str) -> Document:
    results = folder / FILE_NAME
    if not (results.exists() and load(results)["complete"]):
        print(f"Running {folder.name}", file=sys.stderr)
        pytest = [sys.executable, "-m", "pytest", "tests/accuracy", "tests/perf", "-m", marks]
        command = [*pytest, f"--halfproof-report={folder}", *options]
        subprocess.run(command, stdout=subprocess.DEVNULL, cwd=ROOT)
    return load(results)


def busy_half_the_time() -> None:
    while True:
        until = time.perf_counter() + random.random()
        while time.perf_counter() < until:
            pass
        time.sleep(random.random())


@contextmanager
def bursty_neighbour() -> Iterator[None]:
    process = multiprocessing.Process(target=busy_half_the_time, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()


def flags(old: Document, new: Document, *kinds: str) -> list[str]:
    found = compare(old, new, "", BANDS)["flags"]
    return [flag["message"] for flag in found if not kinds or flag["kind"] in kinds]


def changed_verdicts(old: Document, new: Document) -> list[Row]:
    before = {key_of(row): row["verdict"] for row in old["results"]}
    return [row for row in new["results"] if row["verdict"] != before.get(key_of(row))]


def report(check: str, faults: list[str]) -> bool:
    print(f"{check}: {len(faults)}", *(f"  {fault}" for fault in faults), sep="\n")
    return not faults


def report_plant(name: str, kind: str, quiet: list[Document], planted: Document) -> bool:
    counts = [len(flags(old, planted, kind)) for old in quiet]
    print(f"Flags for {name}, against each quiet run: {counts}")
    return all(counts)


def main(folder: Path, marks: str) -> bool:
    quiet = [night(folder / f"quiet-{number}", marks) for number in range(NIGHTS)]
    races = [row for row in judged(quiet[0]["results"]) if row["kind"] == "speed"]
    with bursty_neighbour():
        bursty = night(folder / "bursty", marks)
    plant = "-pbenchmarks.plants", "--plant"
    slowed = night(folder / "slowdown", marks, *plant, "slowdown", "-k", "test_speed")
    spoilt = night(folder / "wrong-tags", marks, *plant, "wrong-tags", "-k", "test_accuracy")

    unsteady = [row for run in quiet for row in changed_verdicts(quiet[0], run)]
    false_flags = [flag for pair in permutations(quiet, 2) for flag in flags(*pair)]
    # Noise may leave a race inconclusive, but must not fail it.
    shaken = [
        row
        for row in changed_verdicts(quiet[0], bursty)
        if not is_timed(row) or row["verdict"] == Verdict.FAIL
    ]
    print(f"Noise bands: {BANDS.models:.0%} for models, {BANDS.operators:.0%} for operators")
    print(f"Model races judged in each run: {sum(bool(row['speedup']) for row in races)}")
    outcomes = [
        report("Verdicts that differ between quiet runs", [name_of(row) for row in unsteady]),
        report("Flags between quiet runs", false_flags),
        report("Verdicts that a bursty process changed", [name_of(row) for row in shaken]),
        report_plant("20% more time", "speed-up", quiet, slowed),
        report_plant("a fall in F1", "score", quiet, spoilt),
    ]
    return all(outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-m", dest="marks", default="bf16", help="as for pytest")
    arguments = parser.parse_args()
    sys.exit(not main(arguments.folder.absolute(), arguments.marks))
