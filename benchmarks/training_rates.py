"""How often healthy training loops pass, and faulty ones fail with their own cause.

    OMP_NUM_THREADS=1 python -m benchmarks.training_rates [WORD ...]

Each loop takes 30 steps, from five seeds and at two batch sizes. With words, only the loops whose
names hold one of them run. It needs peft, transformers and torchao.
"""

import copy
import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from sklearn.datasets import load_digits
from tabulate import tabulate
from torch import Tensor, nn
from torchao.optim import _AdamW  # type: ignore[import-untyped]
from transformers import GPT2Config, GPT2LMHeadModel

import halfproof as hp

STEPS, SEEDS, BATCHES = 30, range(5), (8, 32)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CONTEXT = 16

DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.data).float() / 16, torch.tensor(DIGITS.target)
TEXT = torch.tensor(list(DIGITS.DESCR.encode("ascii", "ignore")))


def digits_loss(model: nn.Module, batch: int) -> Tensor:
    rows = torch.randint(len(IMAGES), (batch,))
    images = IMAGES[rows].to(next(model.parameters()).dtype)
    return F.cross_entropy(model(images).float(), LABELS[rows])


def text_loss(model: nn.Module, batch: int) -> Tensor:
    ids = TEXT[torch.randint(len(TEXT) - CONTEXT, (batch, 1)) + torch.arange(CONTEXT)]
    logits = model(input_ids=ids).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = convolution(width, width), convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.second(F.relu(self.first(x))))


def resnet() -> nn.Module:
    stem = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), convolution(1, 16, stride=2), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    return nn.Sequential(stem, Residual(16), Residual(16), head)


def gpt() -> nn.Module:
    sizes: dict[str, Any] = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=128, bos_token_id=0, eos_token_id=0, **sizes))


@cache
def pretrained_gpt() -> nn.Module:
    """A checkpoint that was saved in BF16."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = gpt()
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(200):
            text_loss(model, 16).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.bfloat16()


def lora(dtype: torch.dtype) -> nn.Module:
    base: Any = copy.deepcopy(pretrained_gpt()).to(dtype)
    config = LoraConfig(r=8, lora_dropout=0.05, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(base, config).train()


@dataclass(frozen=True)
class Loop:
    """A healthy loop under autocast, unless it is given a `fault` or 16-bit weights."""

    build: Callable[[torch.dtype], nn.Module]
    loss: Callable[[nn.Module, int], Tensor]
    optimizer: Callable[..., torch.optim.Optimizer]
    precision: str = "bf16"
    has_16_bit_weights: bool = False
    fault: str = ""

    def train(self, batch: int, precision: str) -> None:
        dtype = DTYPES[precision]
        fault = self.fault if precision != "fp32" else ""
        model = self.build(dtype)
        if self.has_16_bit_weights:
            model.to(dtype)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = self.optimizer(weights)
        scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16" and fault != "no scaler")
        uses_autocast = precision != "fp32" and not self.has_16_bit_weights
        autocast = partial(torch.autocast, "cpu", dtype) if uses_autocast else nullcontext
        loss_weight = 1e-6 if self.fault == "no scaler" else 1.0

        if fault == "a fifth more learning rate":
            optimizer.param_groups[0]["lr"] *= 1.2
        if fault == "no weight decay":
            optimizer.param_groups[0]["weight_decay"] = 0.0
        if fault == "one gradient halved":
            weights[-2].register_hook(lambda gradient: gradient / 2)
        with autocast() if fault == "autocast round the loop" else nullcontext():
            for _ in range(STEPS):
                optimizer.zero_grad()
                with autocast():
                    loss = self.loss(model, batch) * loss_weight
                scaler.scale(loss).backward()
                if fault == "clipping before unscaling":
                    nn.utils.clip_grad_norm_(weights, 1000.0)
                scaler.step(optimizer)
                scaler.update()


def adamw(rate: float, **options: Any) -> Callable[..., torch.optim.Optimizer]:
    return partial(torch.optim.AdamW, lr=rate, **options)


def torchao(rate: float, beta: float) -> Callable[..., torch.optim.Optimizer]:
    return partial(_AdamW, lr=rate, betas=(0.9, beta), bf16_stochastic_round=True)


SGD = partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4)
MLP = Loop(lambda _: mlp(), digits_loss, partial(torch.optim.Adam, lr=1e-3))
RESNET = Loop(lambda _: resnet(), digits_loss, adamw(1e-3))
GPT = Loop(lambda _: gpt(), text_loss, adamw(6e-4, betas=(0.9, 0.95), weight_decay=0.1))
HEALTHY = {
    "ReLU MLP, Adam at 1e-3": MLP,
    "ResNet, AdamW at 1e-3": RESNET,
    "ResNet, SGD at 0.01": replace(RESNET, optimizer=partial(SGD, lr=0.01)),
    "GPT, AdamW at 6e-4": GPT,
    "LoRA on a BF16 GPT, AdamW at 2e-4": Loop(lora, text_loss, adamw(2e-4)),
    "ReLU MLP in BF16, stochastic rounding at 1e-4": replace(
        MLP, optimizer=torchao(1e-4, 0.95), has_16_bit_weights=True
    ),
    "GPT in BF16, stochastic rounding at 6e-4": replace(
        GPT, optimizer=torchao(6e-4, 0.95), has_16_bit_weights=True
    ),
}


def faulty(loop: Loop) -> Iterator[tuple[str, Loop, str]]:
    """Each fault's name, the loop with that fault, and the cause that it should be given."""
    for fault, precision, cause in [
        ("no scaler", "fp16", "underflow"),
        ("clipping before unscaling", "fp16", "clipped-before-unscaling"),
        ("autocast round the loop", "bf16", "stale-cache"),
        ("a fifth more learning rate", "bf16", "drift"),
        ("one gradient halved", "bf16", "drift"),
    ]:
        yield fault, replace(loop, precision=precision, fault=fault), cause
    decaying = replace(loop, optimizer=adamw(1e-3, weight_decay=0.1), fault="no weight decay")
    yield "no weight decay", decaying, "lost-updates"
    rounded = replace(loop, optimizer=adamw(2e-4, betas=(0.9, 0.95)), has_16_bit_weights=True)
    yield "weights in BF16", rounded, "lost-updates"
    stuck = replace(loop, optimizer=torchao(6e-4, 0.999), has_16_bit_weights=True)
    yield "BF16 state with a beta of 0.999", stuck, "stuck-state"


def measure(name: str, loop: Loop, expected: str) -> list[str]:
    results = [
        hp.check_training(hp.Training(name, partial(loop.train, batch), seed=seed), loop.precision)
        for batch in BATCHES
        for seed in SEEDS
    ]
    outcomes = Counter(str(result.cause or "pass") for result in results)
    errors = [result.metrics["update_error"].value for result in results if result.metrics]
    row = [
        name,
        f"{outcomes.pop(expected, 0)} {expected}",
        ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()),
        f"{min(errors):.2g} to {max(errors):.2g}" if errors else "",
    ]
    print(*row, sep="; ", file=sys.stderr)
    return row


def main(words: list[str]) -> None:
    loops = [(name, loop, "pass") for name, loop in HEALTHY.items()]
    # This rate is usual for batches of 256.
    loops.append(("ResNet, SGD at 0.1", replace(RESNET, optimizer=partial(SGD, lr=0.1)), "pass"))
    loops += [(f"ReLU MLP: {fault}", loop, cause) for fault, loop, cause in faulty(MLP)]
    if words:
        loops = [each for each in loops if any(word in each[0] for word in words)]
    pretrained_gpt()  # outside any check, which would take these steps for the loop's own
    gc.freeze()  # each check searches the heap, which the libraries have filled
    with torch.compiler.set_stance("force_eager"):  # torchao would compile a step for each shape
        rows = [measure(*each) for each in loops]
    print(tabulate(rows, ["loop", "as expected", "otherwise", "update's error"], "github"))
    gc.unfreeze()


if __name__ == "__main__":
    main(sys.argv[1:])
