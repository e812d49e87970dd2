"""The `halfproof` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version

from halfproof.commands import check, compare, ops, report, score, suite, tune
from halfproof.errors import UsageError, describe_exit

COMMANDS = {
    "suite": suite,
    "check": check,
    "score": score,
    "ops": ops,
    "tune": tune,
    "report": report,
    "compare": compare,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["suite"]:
        words.insert(1, "--")  # the options are pytest's
    args = _parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return COMMANDS[args.command].run(args)
    except UsageError as error:
        print(f"halfproof: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:
        raise
    except BaseException as request:  # its status would pass for a verdict
        print(f"halfproof: There is no verdict: {describe_exit(request)}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="halfproof",
        description="May this model ship in BF16 or FP16 on this machine, and is it worth it?",
        epilog="Exit status: 0 pass or skipped, 1 fail, 2 bad input, 3 inconclusive.",
    )
    parser.add_argument("--version", action="version", version=version("halfproof"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        summary = command.__doc__
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    return parser
