"""The two trained taggers on HKCanCor: their weights, and their cases."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

import halfproof as hp
from models import hkcancor
from models.bert_ner import BertConfig, BertTagger
from models.gru_ner import GruConfig, GruTagger

WEIGHTS = Path(__file__).parent / "weights"


def untrained(name: str) -> GruTagger | BertTagger:
    sizes = hkcancor.vocabulary_size(), len(hkcancor.LABELS)
    return GruTagger(GruConfig(*sizes)) if name == "gru-ner" else BertTagger(BertConfig(*sizes))


def trained(name: str) -> GruTagger | BertTagger:
    model = untrained(name)
    model.load_state_dict(load_file(WEIGHTS / f"{name}.safetensors"))
    return model.eval()


def case(name: str, split: str = "test", batch_size: int = 50) -> hp.Case:
    return hp.Case(
        name,
        model=partial(trained, name),
        data=partial(hkcancor.batches, split, size=batch_size),
        task=hp.Tagging(hkcancor.LABELS, show=hkcancor.NAME_TYPES),
        reference=json.loads((WEIGHTS / f"{name}.json").read_text())[split],
        timed_batches=10,
        checkpoint=WEIGHTS / f"{name}.safetensors",
    )
