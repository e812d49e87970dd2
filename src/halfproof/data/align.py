"""Lines predictions up with gold sentences by position, as conlleval does."""

from dataclasses import dataclass
from itertools import islice

from halfproof.data.examples import Sentence, place
from halfproof.errors import UsageError


@dataclass(frozen=True)
class Aligned:
    tags: list[list[str]]  # for each gold sentence
    differing_lines: list[int]  # where a token is not the gold one


def align(gold: list[Sentence], predicted: list[Sentence]) -> Aligned:
    """Tokens may differ, since taggers rewrite them. Their number may not."""
    totals = [sum(len(sentence.tags) for sentence in side) for side in (gold, predicted)]
    if len(predicted) > 1:  # a file with no sentence breaks takes the gold file's
        for wanted, found in zip(gold, predicted, strict=False):
            if len(wanted.tags) != len(found.tags):
                raise UsageError(
                    f"{place(found)}: this sentence has {len(found.tags)} tokens, but the gold one "
                    f"({place(wanted)}) has {len(wanted.tags)}. The files must line up."
                )
    if totals[0] != totals[1]:
        raise UsageError(
            f"{predicted[0].path} has {totals[1]:,} tokens, but {gold[0].path} has {totals[0]:,}. "
            "The files must line up."
        )

    tags = (tag for sentence in predicted for tag in sentence.tags)
    gold_tokens = (token for sentence in gold for token in sentence.tokens)
    tokens = (pair for each in predicted for pair in zip(each.tokens, each.lines, strict=True))
    return Aligned(
        [list(islice(tags, len(sentence.tags))) for sentence in gold],
        [
            line
            for (token, line), wanted in zip(tokens, gold_tokens, strict=True)
            if token and token != wanted
        ],
    )
