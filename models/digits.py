"""A pretrained ResNet that reads handwritten digits. To refit its head: python -m models.digits"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import halfproof as hp
from models.taggers import WEIGHTS

BACKBONE = "microsoft/resnet-18"
HEAD = WEIGHTS / "resnet18-digits.safetensors"
SPLITS = {"train": slice(None, 797), "test": slice(797, None)}
BATCH = 8


def batches(split: str) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    from transformers import AutoImageProcessor

    processor, digits = AutoImageProcessor.from_pretrained(BACKBONE), load_digits()
    grey = torch.tensor(digits.images[SPLITS[split]] * 255 / 16).byte()
    labels = torch.tensor(digits.target[SPLITS[split]])
    for images, targets in zip(grey.split(BATCH), labels.split(BATCH), strict=True):
        rgb = images[..., None].expand(-1, -1, -1, 3).numpy()
        yield dict(processor(list(rgb), return_tensors="pt")), targets


def backbone() -> Any:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(BACKBONE, dtype=torch.float32).eval()


def classifier() -> nn.Module:
    model = backbone()
    model.config.num_labels = 10
    model.classifier[1] = nn.Linear(model.config.hidden_sizes[-1], 10)
    model.classifier[1].load_state_dict(load_file(HEAD))
    return model


def case(name: str, reference: dict[str, float]) -> hp.Case:
    return hp.Case(name, classifier, partial(batches, "test"), hp.Classification(), reference)


@torch.no_grad()
def fit_head() -> None:
    resnet, features, labels = backbone().resnet, [], []
    for inputs, targets in batches("train"):
        features.append(resnet(**inputs).pooler_output.flatten(1))
        labels.append(targets)
    fit = LogisticRegression(max_iter=1000).fit(torch.cat(features), torch.cat(labels))
    head = {"weight": fit.coef_, "bias": fit.intercept_}
    save_file({name: torch.tensor(part).float().contiguous() for name, part in head.items()}, HEAD)


if __name__ == "__main__":
    fit_head()
