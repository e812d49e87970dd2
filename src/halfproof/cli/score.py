"""Score predicted tags as conlleval does, and judge a low-precision run against an FP32 one."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from halfproof.cli.read_options import add_read_arguments, given_read_options
from halfproof.data.align import Chunks, align
from halfproof.data.columns import PREDICTED, TAG, Role
from halfproof.data.examples import Sentence
from halfproof.data.ids import ASK_FOR_NAMES, tag_id
from halfproof.data.read import first_lines, read_sentences
from halfproof.data.slashes import holds_slashes
from halfproof.data.source import ReadOptions, Source
from halfproof.errors import UsageError
from halfproof.record.limits import Limit, parse_limit
from halfproof.record.verdicts import exit_status
from halfproof.text import printable

if TYPE_CHECKING:
    from halfproof.tasks.matches import MatchAccumulator

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "gold", metavar="GOLD", help="gold tags; alone, its last two columns are gold and predicted"
    )
    parser.add_argument("predicted", metavar="PREDICTED", nargs="?", help="predicted tags, in FP32")
    parser.add_argument(
        "low", metavar="PREDICTED_LOW", nargs="?", help="the same model's tags in low precision"
    )
    parser.add_argument(
        "--max-drop", default="0.01", metavar="LIMIT", help="0.01 (the default), or 1%% of FP32"
    )
    parser.add_argument(
        "--predicted-column", metavar="COLUMN", help="the predicted tags' column or key"
    )
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    add_read_arguments(parser, omit=("text_column", "label_column"))


def run(args: argparse.Namespace) -> int:
    from halfproof.tasks.matches import MatchAccumulator, MatchPair  # NumPy is slow to import

    limit = parse_limit(args.max_drop)
    gold, *predictions = _read(args)
    wanted, *found = (_chunks(gold, side) for side in (gold, *predictions))
    pairs = [
        MatchPair(right, fp32, low, places=len(sentence.tags))
        for sentence, right, fp32, low in zip(gold, wanted, found[0], found[-1], strict=True)
    ]
    accumulator = MatchAccumulator()
    for pair in pairs:
        accumulator.add(pair)

    report = _scores(accumulator, side=0)
    report |= {"sentences": len(gold), "tokens": sum(len(sentence.tags) for sentence in gold)}
    if args.low:
        report |= {
            "low": _scores(accumulator, side=1),
            "changed": sum(pair.changed for pair in pairs),
        }
        report |= _verdict(accumulator, limit)
        if not report["changed"]:
            _note(f"no chunk changed. Check that {args.low} was made in low precision.")
    print(json.dumps(report, indent=2, allow_nan=False) if args.json else _text(report))
    return exit_status([report["verdict"]]) if args.low else 0


def _read(args: argparse.Namespace) -> list[list[Sentence]]:
    """The gold sentences, and then those of each run."""
    options = ReadOptions(**given_read_options(args))
    if args.predicted is None:
        return _read_combined(Source.open(args.gold, options), args.predicted_column)

    gold = _named(Source.open(args.gold, options), TAG)
    options = replace(options, tag_column=args.predicted_column or options.tag_column)
    paths = filter(None, (args.predicted, args.low))
    return [gold, *(_named(Source.open(path, options), PREDICTED) for path in paths)]


def _read_combined(source: Source, predicted_column: str | None) -> list[list[Sentence]]:
    def column(choice: str | int) -> list[Sentence]:
        options = replace(source.options, tag_column=choice)
        return _named(replace(source, options=options), PREDICTED)

    advice = "Give a PREDICTED file too, or --tag-column and --predicted-column."
    chosen = source.options.tag_column
    if holds_slashes(source):
        raise UsageError(f"{source.path} has one tag for each word. Give a PREDICTED file too.")
    if source.format in ("jsonl", "conllu") and not (chosen and predicted_column):
        raise UsageError(f"{source.path} has no usual place for predictions. {advice}")
    gold, predicted = column(chosen or -2), column(predicted_column or -1)
    gold_tags, predicted_tags = (
        {tag for s in side for tag in s.tags} for side in (gold, predicted)
    )
    # Without this, a file of tokens and gold tags would score 0 and look like a bad model.
    if not (chosen and predicted_column) and not gold_tags & predicted_tags:
        raise source.error(gold[0].line, f"the last two columns have no tag in common. {advice}")
    if bool(chosen) != bool(predicted_column) and gold == predicted:
        raise UsageError(f"{source.path}: that column would be scored against itself. {advice}")
    return [gold, predicted]


def _named(source: Source, role: Role) -> list[Sentence]:
    sentences = read_sentences(source, role)
    for tag, line in first_lines(sentences).items():
        if tag_id(tag) is not None:
            raise source.error(line, f"the tag {tag} is an id. {ASK_FOR_NAMES}")
    return sentences


def _chunks(gold: list[Sentence], predicted: list[Sentence]) -> list[Chunks]:
    aligned = align(gold, predicted)
    if lines := aligned.differing_lines:
        _note(
            f"{len(lines):,} tokens of {predicted[0].path} are not the gold file's, the first on "
            f"line {lines[0]}. They are scored by position."
        )
    return aligned.chunks


def _scores(accumulator: MatchAccumulator, side: int) -> Report:
    correct, found, gold = accumulator.totals()[side]
    classes = {
        name: {**sides[side], "gold": count}
        for name, (count, *sides) in accumulator.class_scores().items()
    }
    counts = {"gold": gold, "found": found, "correct": correct}
    return {**accumulator.scores()[side], **counts, "classes": classes}


def _verdict(accumulator: MatchAccumulator, limit: Limit) -> Report:
    from halfproof.tasks.judging import judge_accuracy

    finding = judge_accuracy(accumulator, limit)
    return {
        "verdict": finding.outcome.verdict,
        "cause": finding.outcome.cause,
        "reason": finding.outcome.reason,
        "metrics": {name: asdict(score) for name, score in finding.metrics.items()},
    }


def _text(report: Report) -> str:
    parts = [f"{report['tokens']:,} tokens in {report['sentences']:,} sentences"]
    if "low" not in report:
        return "\n\n".join([*parts, _table(report)])
    outcome = ", ".join(filter(None, (report["verdict"], report["cause"])))
    parts += [f"FP32: {_table(report)}", f"Low precision: {_table(report['low'])}"]
    changed = f"{report['changed']:,} of {report['sentences']:,} sentences changed."
    return "\n\n".join([*parts, f"{outcome}: {report['reason']}\n{changed}"])


def _table(scores: Report) -> str:
    from tabulate import tabulate

    headers = ("precision", "recall", "f1", "gold")
    named = [("all", scores), *scores["classes"].items()]
    rows = [[name, *(each[header] for header in headers)] for name, each in named]
    counts = "{gold:,} gold chunks, {found:,} found, {correct:,} correct".format_map(scores)
    return f"{counts}\n{tabulate(rows, ('', *headers), floatfmt='.4f')}"


def _note(text: str) -> None:
    print(printable(f"Note: {text}"), file=sys.stderr)
