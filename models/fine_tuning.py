"""Mixed-precision training of the two taggers: a few more steps, from their trained weights."""

from functools import partial

import torch

import halfproof as hp
from models import hkcancor, taggers

STEPS, BATCH, LONGEST = 10, 8, 12  # small, since a CPU may only emulate the precision
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def fine_tune(name: str, precision: str) -> None:
    model = taggers.trained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    batches = hkcancor.batches("dev", BATCH, seed=0)
    for ids, labels in [batch for batch in batches if 4 < batch[0].shape[1] <= LONGEST][:STEPS]:
        optimizer.zero_grad()
        with torch.autocast("cpu", DTYPES.get(precision), enabled=precision in DTYPES):
            loss = model.loss(ids, labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


gru_ner = hp.Training("gru-ner", partial(fine_tune, "gru-ner"))
bert_ner = hp.Training("bert-ner", partial(fine_tune, "bert-ner"))
