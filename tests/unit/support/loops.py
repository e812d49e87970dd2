"""Small models, and a training loop that can be given each known fault."""

from contextlib import nullcontext
from functools import cache, partial

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import halfproof as hp

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@cache
def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return x.float() / 16, y


def batches(steps, size=32):
    x, y = digits()
    return [(x[rows], y[rows]) for rows in torch.randint(len(x), (steps, size))]


def autocast(precision):
    return torch.autocast("cpu", DTYPES[precision]) if precision != "fp32" else nullcontext()


def mlp():
    return nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 10))


def relu_mlp():
    """With Adam, one ReLU that rounding flips sends many weights another way."""
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*layers)


def transformer():
    """A third of its attention's fused bias has no true gradient."""
    layers = [nn.TransformerEncoderLayer(32, 2, 64, 0.1, "gelu", batch_first=True) for _ in "ab"]
    rows = nn.Unflatten(1, (8, 8))
    return nn.Sequential(rows, nn.Linear(8, 32), *layers, nn.Flatten(), nn.Linear(256, 10))


def cnn():
    """The biases before its norms have no true gradient."""
    layers = [
        layer
        for inputs, outputs in ((1, 8), (8, 16))
        for layer in (nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU())
    ]
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *layers, nn.Flatten(), nn.Linear(256, 10))


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.gru(x.view(-1, 8, 8))[0][:, -1])


MODELS = {"mlp": mlp, "transformer": transformer, "cnn": cnn, "gru": Gru}
OPTIMIZERS = {
    "adam": partial(torch.optim.AdamW, lr=1e-3),
    "sgd": partial(torch.optim.SGD, lr=1e-2, momentum=0.9),
}


def train(
    precision,
    build=mlp,
    make_optimizer=OPTIMIZERS["adam"],
    *,
    steps=12,
    scale=2.0**16,
    loss_weight=1.0,
    low_weights=False,
    unscale=True,
    round_the_loop=False,
):
    """A `scale` of None is no scaler."""
    stored = DTYPES[precision] if low_weights else torch.float32
    model = build().to(stored)
    optimizer = make_optimizer(model.parameters())
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=precision == "fp16" and bool(scale))
    with autocast(precision if round_the_loop else "fp32"):
        for x, y in batches(steps):
            optimizer.zero_grad()
            with autocast("fp32" if low_weights else precision):
                loss = F.cross_entropy(model(x.to(stored)).float(), y) * loss_weight
            scaler.scale(loss).backward()
            if unscale:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()


def training(*args, seed=0, **kwargs):
    return hp.Training("digits", lambda precision: train(precision, *args, **kwargs), seed=seed)
