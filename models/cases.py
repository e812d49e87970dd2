"""The cases that every run of the suite judges."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import torch

import halfproof as hp
from models import taggers
from models.bert_block import BertBlock, BlockConfig

Test = Callable[..., None]


def seeded_block() -> BertBlock:
    """Untrained, with BERT's own initialisation. It is here for speed at real width."""
    block, generator = BertBlock(BlockConfig()), torch.Generator().manual_seed(0)
    for layer in block.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=0.02, generator=generator)
            torch.nn.init.normal_(layer.bias, std=0.02, generator=generator)
    return block


def seeded_tokens(batch_size: int = 8) -> list[tuple[torch.Tensor, None]]:
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(batch_size, 128, BlockConfig.width, generator=generator), None)]


gru_ner = taggers.case("gru-ner")
bert_ner = taggers.case("bert-ner")
bert_block = hp.Case("bert-block", model=seeded_block, data=seeded_tokens, task=hp.Outputs())

CASES = (gru_ner, bert_ner, bert_block)

# A GPU finishes those batches faster than Python launches their kernels, so a speed check would
# count only the launches, and autocast adds some. These give an H100 milliseconds of FP32 work.
gru_ner_on_gpu = taggers.case("gru-ner", batch_size=2048)
bert_ner_on_gpu = taggers.case("bert-ner", batch_size=2048)
bert_block_on_gpu = replace(bert_block, data=partial(seeded_tokens, 64))


def every_way(*, threads: Sequence[int] | None = None) -> Callable[[Test], Test]:
    """`hp.parametrize` for the cases. With `threads` it is for their speed."""
    on_cpu = partial(hp.parametrize, devices=["cpu"], threads=threads)
    marks = [on_cpu(bert_ner, bert_block), on_cpu(gru_ner, precisions=["fp32", "bf16"])]
    # The fused GRU has no FP16 form, so that benchmark would be of a stock GRU against a tuned one.
    marks.append(on_cpu(gru_ner, precisions=["fp16"], backends=["native"] if threads else None))
    if torch.cuda.is_available():
        on_gpu = partial(hp.parametrize, devices=["cuda"], threads=threads)
        marks.append(on_gpu(bert_ner_on_gpu, bert_block_on_gpu))
        # There autocast runs a GRU in FP16, whatever it is asked for.
        marks.append(on_gpu(gru_ner_on_gpu, modes=["cast"]))
    return lambda test: reduce(lambda marked, mark: mark(marked), marks, test)
