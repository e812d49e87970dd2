"""Flag what got worse between two runs. The exit status is 1 if anything did."""

import argparse
from pathlib import Path

from halfproof.errors import UsageError
from halfproof.report.compare import compare, in_words
from halfproof.report.document import load, to_json
from halfproof.settings import find_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", type=Path, metavar="OLD", help="the baseline's results.json, or its folder")
    add("new", type=Path, metavar="NEW", help="the run to judge")
    add("--json", action="store_true", help="print JSON, and nothing else")


def run(args: argparse.Namespace) -> int:
    from halfproof.report.render import terminal_lines

    bands = find_settings(Path.cwd()).bands
    old, new = load(args.old), load(args.new)
    if old == new and new["run"]["date"]:
        raise UsageError(f"{args.old} and {args.new} hold the same run. Did the new one start?")
    comparison = compare(old, new, str(args.old), bands)
    print(to_json(comparison).rstrip() if args.json else terminal_lines(in_words(comparison)))
    return 1 if comparison["flags"] else 0
