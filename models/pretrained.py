"""Pretrained Hugging Face models on public data. Nothing is fetched until a case is asked for."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import halfproof as hp
from models import digits
from models.cases import Test

CARDS = Path(__file__).parents[1] / "datasets"


@dataclass(frozen=True)
class Pretrained:
    model: str
    card: str
    reference: dict[str, float] | None  # measured in FP32, where there are labels
    options: dict[str, Any] = field(default_factory=dict)  # for hp.hub_case
    # Makes the name and the text of a file that stands in for the card's own.
    derive: Callable[[list[Path]], tuple[str, str]] | None = None
    timed_options: dict[str, Any] = field(default_factory=dict)  # so that timing fits its budget


def sentences_with_names(files: list[Path]) -> tuple[str, str]:
    """F1's interval rests on the names, and these sentences have them all in half of the words."""
    sentences = (each for file in files for each in file.read_text("utf-8").split("\n\n"))
    named = [each for each in sentences if re.search(r"(?m)^\d+\t[^\t]+\tB-", each)]
    return "sentences-with-names.iob2", "\n\n".join(named) + "\n"


def first_chapters(count: int, files: list[Path]) -> tuple[str, str]:
    (book,) = files
    _, *chapters = re.split(r"(?m)^(?=CHAPTER )", book.read_text("utf-8"))
    return "first-chapters.txt", "".join(chapters[:count])


def known_items(files: list[Path]) -> tuple[str, str]:
    """Every third word of a review is a query that should find it."""
    lines = (line for file in files for line in file.read_text("utf-8").split("\n"))
    texts = dict.fromkeys(line.partition("\t")[0].strip() for line in lines)
    long = [text for text in texts if len(text.split()) >= 6]
    rows = [
        {"query": " ".join(text.split()[::3]), "document": text, "label": "1"} for text in long[::2]
    ]
    return "known-items.json", json.dumps(rows)


PRETRAINED = {
    "bert-base-ner": Pretrained(
        "dslim/bert-base-NER",
        "uner_english",
        {"f1": 0.7811},
        {"label_map": {"MISC": "O"}},
        derive=sentences_with_names,
    ),
    "distilbert-sst2": Pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "uci_sentiment",
        {"accuracy": 0.928},
    ),
    "distilgpt2": Pretrained(
        "distilbert/distilgpt2", "alice", {"perplexity": 29.624}, derive=partial(first_chapters, 6)
    ),
    "minilm-search": Pretrained(
        "sentence-transformers/all-MiniLM-L6-v2",
        "uci_sentiment",
        {"ndcg": 0.726},
        derive=known_items,
    ),
    "smollm2-generation": Pretrained(
        "HuggingFaceTB/SmolLM2-135M",
        "alice",
        None,
        {"task": "generation", "max_prompts": 32, "max_new_tokens": 32},
        derive=partial(first_chapters, 1),
        timed_options={"batch_size": 2, "max_new_tokens": 8},
    ),
}
DIGITS = "resnet18-digits"
NAMES = (*PRETRAINED, DIGITS)


def every_way(*, timed: bool = False) -> Callable[[Test], Test]:
    """`hp.parametrize` for the models, which it loads. A precision that is emulated is skipped."""
    cases = [replace(case(name, timed=timed), skip_emulated=True) for name in NAMES]
    low = hp.parametrize(*cases, precisions=["bf16", "fp16"])
    # Stock FP32 needs no row. Every other row runs it, and holds it to the model's reference.
    tuned = hp.parametrize(*cases, precisions=["fp32"], backends=["onednn"], devices=["cpu"])
    return lambda test: low(tuned(test))


def case(name: str, *, timed: bool = False) -> hp.Case:
    return _case(name, timed and name in PRETRAINED and bool(PRETRAINED[name].timed_options))


@cache
def _case(name: str, timed: bool) -> hp.Case:
    if name == DIGITS:
        return digits.case(name, {"accuracy": 0.943})
    entry = PRETRAINED[name]
    card = tomllib.loads((CARDS / f"{entry.card}.toml").read_text("utf-8"))
    files = [fetch(**file) for file in card["files"]]
    options = entry.options | (entry.timed_options if timed else {})
    with TemporaryDirectory() as folder:
        if entry.derive:
            file_name, text = entry.derive(files)
            derived = Path(folder, file_name)
            derived.write_text(text, "utf-8")
            files = [derived]
        return hp.hub_case(entry.model, files, name=name, reference=entry.reference, **options)


def fetch(path: str, url: str, sha256: str) -> Path:
    """The copy in $HALFPROOF_DATA/data if there is one, or else a cached download."""
    folder = os.environ.get("HALFPROOF_DATA")
    if folder and (local := Path(folder, "data", path)).is_file():
        if hashlib.sha256(local.read_bytes()).hexdigest() != sha256:
            raise hp.UsageError(f"{local} does not have the SHA-256 on its card, {sha256}.")
        return local

    import pooch

    cached = Path(pooch.os_cache("halfproof"), "data", path)
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", cached.name, cached.parent))
    except (OSError, ValueError) as error:
        raise hp.UsageError(
            f"Cannot fetch {url}: {error}\nA copy at $HALFPROOF_DATA/data/{path} would do."
        ) from error
