"""HKCanCor as character-level chunks. Its card is datasets/hkcancor.toml.

`python -m models.hkcancor FILE` saves it for a machine without pycantonese, where
$HALFPROOF_CORPUS then names that file.
"""

import hashlib
import json
import os
import random
import re
import sys
import tomllib
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import halfproof as hp

CARD = tomllib.loads((Path(__file__).parents[1] / "datasets/hkcancor.toml").read_text("utf-8"))
NAME_TYPES: list[str] = list(CARD["types"]["names"].values())
LABELS = ["O", *(f"{at}-{kind}" for kind in NAME_TYPES + CARD["types"]["words"] for at in "BI")]
PAD, UNKNOWN = 0, 1
_GOLDEN_RATIO = 1.618034

Utterance = list[tuple[str, str]]  # (word, tag)
Batch = tuple[Tensor, Tensor]  # character ids and label ids, both [B, T]


def batches(split: str, size: int = 50, *, seed: int | None = None) -> list[Batch]:
    """Padded batches of utterances of like length.

    A seed shuffles them. Without one, short and long batches alternate evenly, so that the first
    few, which are the ones timed, stand for them all.
    """
    shuffler = random.Random(seed or 0)
    examples = list(_encoded(split))
    shuffler.shuffle(examples)
    examples.sort(key=lambda example: len(example[0]))
    groups = [examples[first : first + size] for first in range(0, len(examples), size)]
    if seed is None:
        order = sorted(range(len(groups)), key=lambda rank: (rank + 1) * _GOLDEN_RATIO % 1)
        groups = [groups[rank] for rank in order]
    else:
        shuffler.shuffle(groups)
    return [
        (
            pad_sequence([ids for ids, _ in group], batch_first=True, padding_value=PAD),
            pad_sequence([labels for _, labels in group], batch_first=True, padding_value=-100),
        )
        for group in groups
    ]


@cache
def vocabulary() -> dict[str, int]:
    """Ids for the characters seen at least twice in training. The rest are UNKNOWN."""
    seen = Counter(char for words in utterances("train") for word, _ in words for char in word)
    known = sorted(char for char, count in seen.items() if count > 1)
    return {char: index for index, char in enumerate(known, start=UNKNOWN + 1)}


def vocabulary_size() -> int:
    return len(vocabulary()) + UNKNOWN + 1


def utterances(split: str) -> list[Utterance]:
    wanted = CARD["split"][split]
    return [words for index, file in enumerate(_files()) if index % 10 in wanted for words in file]


@cache
def chunk_type(tag: str) -> str | None:
    """Folds the corpus's hundred tags into the card's types. Punctuation has none."""
    if tag in ("", "w"):
        return None
    folded = re.sub(r"^x?j?(?=.)|g?\d?$", "", tag.lower())
    if folded in CARD["types"]["names"]:
        return CARD["types"]["names"][folded]
    folded = {"ad": "a", "an": "a", "vd": "v"}.get(folded, folded)
    return folded if folded in CARD["types"]["words"] else "x"


@cache
def _encoded(split: str) -> list[tuple[Tensor, Tensor]]:
    known, label_ids = vocabulary(), {label: index for index, label in enumerate(LABELS)}
    examples = []
    for words in utterances(split):
        ids, labels = [], []
        for word, tag in words:
            kind = chunk_type(tag)
            for offset, char in enumerate(word):
                ids.append(known.get(char, UNKNOWN))
                labels.append(label_ids[f"{'I' if offset else 'B'}-{kind}" if kind else "O"])
        examples.append((torch.tensor(ids), torch.tensor(labels)))
    return examples


@cache
def _files() -> list[list[Utterance]]:
    if copy := os.environ.get("HALFPROOF_CORPUS"):
        stored = json.loads(Path(copy).read_bytes())
        files = [[list(map(tuple, utterance)) for utterance in file] for file in stored]
    else:
        files = _packaged()
    found = hashlib.sha256(json.dumps(files).encode()).hexdigest()
    if found != CARD["fingerprint"]:
        raise hp.UsageError(
            f"The HKCanCor in {copy or 'pycantonese'} has fingerprint {found}, but the models were "
            f"trained on {CARD['fingerprint']}, which is that of pycantonese 5.0.0."
        )
    return files


def _packaged() -> list[list[Utterance]]:
    import pycantonese

    corpus = pycantonese.hkcancor()
    tokens: Any = corpus.tokens(by_utterance=True, by_file=True)
    by_path = dict(zip(corpus.file_paths, tokens, strict=True))
    return [
        [[(token.word, token.pos or "") for token in utterance] for utterance in by_path[path]]
        for path in sorted(by_path)
    ]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_files()))
