"""Score predicted tags, labels or numbers, and judge a low-precision run against an FP32 one."""

import argparse
import json
from dataclasses import asdict

from halfproof.cli.read_options import add_read_arguments, flag, given_read_options
from halfproof.data.predictions.detect_task import (
    CLASSIFICATION,
    REGRESSION,
    TAGGING,
    TASKS,
    task_of,
)
from halfproof.data.source import ReadOptions, Source
from halfproof.errors import UsageError
from halfproof.record.fields import strict_json
from halfproof.record.limits import parse_limit
from halfproof.record.verdicts import exit_status

_OTHER_TASKS_OPTIONS = {
    TAGGING: ("label_column",),
    CLASSIFICATION: ("token_column", "tag_column"),
    REGRESSION: ("token_column", "tag_column", "tag_names"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "gold", metavar="GOLD", help="the right answers; if given alone, with the predictions too"
    )
    parser.add_argument("predicted", metavar="PREDICTED", nargs="?", help="predictions, in FP32")
    parser.add_argument(
        "low", metavar="PREDICTED_LOW", nargs="?", help="predictions, in low precision"
    )
    parser.add_argument("--task", choices=TASKS, help="default: from GOLD, if it leaves no doubt")
    parser.add_argument(
        "--max-drop",
        metavar="LIMIT",
        help="the drop to allow: 0.01 (the default), or a share of FP32's score such as 1%%; for "
        "regression it is always a share",
    )
    parser.add_argument(
        "--predicted-column", metavar="COLUMN", help="the predictions' column or key"
    )
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    of_inputs = ("text_column", "query_column", "document_column", "slice_column")
    add_read_arguments(parser, omit=of_inputs)


def run(args: argparse.Namespace) -> int:
    # NumPy is slow to import.
    from halfproof.cli.score_tags import score_tags
    from halfproof.cli.score_values import score_labels, score_numbers
    from halfproof.cli.scored import note

    limit = parse_limit(args.max_drop or "0.01")
    given = given_read_options(args)
    if args.max_drop is not None and args.low is None:
        raise UsageError("--max-drop limits the drop from PREDICTED to PREDICTED_LOW. Give both.")
    paths = (path for path in (args.gold, args.predicted, args.low) if path is not None)
    gold, *runs = (Source.open(path, ReadOptions(**given)) for path in paths)
    task = args.task or task_of(gold, len(runs))
    for name in _OTHER_TASKS_OPTIONS[task]:
        if name in given:
            raise UsageError(f"{flag(name)} is not for {task}. Leave it out, or check --task.")
    score = {TAGGING: score_tags, CLASSIFICATION: score_labels, REGRESSION: score_numbers}[task]
    scored = score(gold, runs, args.predicted_column)

    report = {"task": task, **scored.sides[0], **scored.sizes}  # for --json
    parts = [scored.heading]  # for the terminal
    if not args.low:
        parts.append(scored.table(scored.sides[0]))
    else:
        finding = scored.judge(limit)
        outcome = finding.outcome
        judged = {
            "changed": scored.changed,
            "verdict": outcome.verdict,
            "cause": outcome.cause,
            "reason": outcome.reason,
            "metrics": {name: asdict(each) for name, each in finding.metrics.items()},
        }
        # `results` is where `halfproof check --json` has its verdicts, so one script reads both.
        row = {"kind": "accuracy", "examples": scored.examples, **judged}
        report |= {"low": scored.sides[1], **judged, "results": [row]}
        verdict = ", ".join(filter(None, (outcome.verdict, outcome.cause)))
        parts += [
            f"FP32: {scored.table(scored.sides[0])}",
            f"Low precision: {scored.table(scored.sides[1])}",
            "\n".join([f"{verdict}: {outcome.reason}", *scored.changes]),
        ]
        if not scored.changed:
            note(f"no {scored.noun} changed. Check that {args.low} was made in low precision.")
    print(json.dumps(strict_json(report), indent=2) if args.json else "\n\n".join(parts))
    return exit_status([report["verdict"]]) if args.low else 0
