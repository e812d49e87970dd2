"""Show what changed since the baseline. The exit status is 1 if anything is flagged."""

import argparse
import sys
from pathlib import Path

from halfproof.baselines.baseline import is_accepted, read_baseline
from halfproof.baselines.compare import compared, every_flag, in_words, shares_a_verdict
from halfproof.check.settings import find_settings
from halfproof.errors import NOTHING_JUDGED, UsageError
from halfproof.record.files import load, save_comparison, to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "old",
        type=Path,
        metavar="OLD",
        help="the baseline: a results.json, its folder, or a folder of past runs",
    )
    add("new", type=Path, metavar="NEW", help="the run to judge")
    add(
        "--accept",
        action="store_true",
        help="record in NEW's results that the rows which changed start a new baseline there",
    )
    add("--json", action="store_true", help="print JSON, and nothing else")


def run(args: argparse.Namespace) -> int:
    from halfproof.report.brief import before_and_after
    from halfproof.report.render import terminal_lines

    bands = find_settings(Path.cwd()).bands
    new = load(args.new)
    baseline = read_baseline(args.old, str(args.old), tonight=new)
    if baseline is None:
        raise UsageError(f"{args.old} holds no earlier run that passed. Name the file to go by.")
    if baseline.latest == new and new.run.date:
        raise UsageError(f"{args.old} and {args.new} hold the same run. Did the new one start?")
    judged = compared(new, baseline, bands, accept=args.accept)
    if args.accept:
        if not is_accepted(judged):
            raise UsageError(f"{args.new} fails, or judged nothing, so it cannot be accepted.")
        try:
            save_comparison(args.new, judged)
        except OSError as error:
            raise UsageError(f"Cannot record that {args.new} is accepted: {error}") from None

    comparison = every_flag(judged)
    if args.json:
        print(to_json(comparison).rstrip())
    else:
        blocks = ["\n".join(before_and_after(comparison)), terminal_lines(in_words(comparison))]
        print("\n\n".join(filter(None, blocks)))
    if comparison.flags:
        return 1
    if not args.accept and not shares_a_verdict(new, baseline):
        print("halfproof: Nothing was compared: no row was judged in both.", file=sys.stderr)
        return NOTHING_JUDGED
    return 0
