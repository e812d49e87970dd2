"""The cases that every run of the suite judges."""

import torch

import halfproof as hp
from models import taggers
from models.bert_block import BertBlock, BlockConfig


def seeded_block() -> BertBlock:
    """Untrained, with BERT's own initialisation. It is here for speed at real width."""
    block, generator = BertBlock(BlockConfig()), torch.Generator().manual_seed(0)
    for layer in block.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=0.02, generator=generator)
            torch.nn.init.normal_(layer.bias, std=0.02, generator=generator)
    return block


def seeded_tokens() -> list[tuple[torch.Tensor, None]]:
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(8, 128, BlockConfig.width, generator=generator), None)]


gru_ner = taggers.case("gru-ner")
bert_ner = taggers.case("bert-ner")
bert_block = hp.Case("bert-block", model=seeded_block, data=seeded_tokens, task=hp.Outputs())

CASES = (gru_ner, bert_ner, bert_block)
