"""Retrains the taggers and rewrites their reference scores: python -m models.train [NAME ...]

The run is seeded and uses one thread, so it repeats exactly on the same CPU and torch.
"""

import argparse
import json
from dataclasses import dataclass, replace

import torch
from safetensors.torch import save_file

import halfproof as hp
from models import hkcancor, taggers


@dataclass(frozen=True)
class Recipe:
    epochs: int
    learning_rate: float
    weight_decay: float
    hidden_share: float  # hiding a few characters teaches a model what to do with unknown ones


RECIPES = {
    "gru-ner": Recipe(epochs=16, learning_rate=5e-3, weight_decay=0.1, hidden_share=0.03),
    "bert-ner": Recipe(epochs=12, learning_rate=3e-3, weight_decay=0.03, hidden_share=0.005),
}
BATCH = 32


def train(name: str) -> None:
    recipe = RECIPES[name]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = taggers.untrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=recipe.weight_decay, fused=True)
    steps = recipe.epochs * len(hkcancor.batches("train", BATCH))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, recipe.learning_rate, total_steps=steps, pct_start=0.1
    )
    for epoch in range(recipe.epochs):
        losses = []
        for ids, labels in hkcancor.batches("train", BATCH, seed=epoch):
            hidden = (torch.rand(ids.shape) < recipe.hidden_share) & (ids != hkcancor.PAD)
            loss = model.loss(ids.masked_fill(hidden, hkcancor.UNKNOWN), labels)
            optimizer.zero_grad()
            # Batches are grouped by length. Weigh every token alike, not every batch.
            (loss * (ids != hkcancor.PAD).sum() / 1000).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"{name} epoch {epoch + 1}: loss {sum(losses) / len(losses):.4f}", flush=True)
    save_file(model.state_dict(), taggers.WEIGHTS / f"{name}.safetensors")


def record_scores(name: str) -> None:
    scores = {}
    for split in ("dev", "test"):
        case = replace(taggers.case(name, split), reference=None)
        metrics = hp.check_accuracy(case, "fp32").metrics
        scores[split] = {metric: round(score.fp32, 5) for metric, score in metrics.items()}
    print(name, scores)
    (taggers.WEIGHTS / f"{name}.json").write_text(json.dumps(scores, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=" or ".join(RECIPES))
    names = parser.parse_args().names or list(RECIPES)
    if unknown := set(names) - set(RECIPES):
        parser.error(f"no recipe for {', '.join(sorted(unknown))}")
    for name in names:
        train(name)
        record_scores(name)
