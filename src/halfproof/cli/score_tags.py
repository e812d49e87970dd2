"""`halfproof score` for tags, which are scored as conlleval does."""

from dataclasses import replace

from halfproof.cli.scored import Report, Scored, class_table, match_scores, note
from halfproof.data.align import Chunks, align
from halfproof.data.columns import PREDICTED, TAG, Role
from halfproof.data.examples import Sentence
from halfproof.data.ids import ASK_FOR_NAMES, tag_id
from halfproof.data.read import first_lines, read_sentences
from halfproof.data.slashes import holds_slashes
from halfproof.data.source import Source
from halfproof.errors import UsageError
from halfproof.tasks.matches import MatchAccumulator, MatchPair


def score_tags(source: Source, runs: list[Source], predicted_column: str | None) -> Scored:
    gold, *predictions = _read(source, runs, predicted_column)
    wanted, *found = (_chunks(gold, side) for side in (gold, *predictions))
    accumulator, changed = MatchAccumulator(), 0
    for sentence, right, fp32, low in zip(gold, wanted, found[0], found[-1], strict=True):
        accumulator.add(pair := MatchPair(right, fp32, low, places=len(sentence.tags)))
        changed += pair.changed
    tokens = sum(len(sentence.tags) for sentence in gold)
    return Scored(
        noun="chunk",
        sizes={"sentences": len(gold), "tokens": tokens},
        heading=f"{tokens:,} tokens in {len(gold):,} sentences",
        sides=match_scores(accumulator),
        table=_table,
        changed=changed,
        changes=[f"{changed:,} of {len(gold):,} sentences changed."],
        judge=accumulator.judge,
    )


def _read(gold: Source, runs: list[Source], predicted_column: str | None) -> list[list[Sentence]]:
    """The gold sentences, and then those of each run."""
    if not runs:
        return _read_combined(gold, predicted_column)
    options = replace(gold.options, tag_column=predicted_column or gold.options.tag_column)
    return [_named(gold, TAG), *(_named(replace(run, options=options), PREDICTED) for run in runs)]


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
        note(
            f"{len(lines):,} tokens of {predicted[0].path} are not the gold file's, the first on "
            f"line {lines[0]}. They are scored by position."
        )
    return aligned.chunks


def _table(scores: Report) -> str:
    counts = "{gold:,} gold chunks, {found:,} found, {correct:,} correct".format_map(scores)
    return f"{counts}\n{class_table(scores, 'all')}"
