"""Each of cuDNN's convolution algorithms, called directly. Without a GPU there are no tests."""

from dataclasses import replace
from pathlib import Path

import torch

import halfproof as hp

FEATURES = hp.read_ops(Path(__file__).parents[2] / "datasets/convolution_features.yaml")
PINNED = [
    replace(convolution, direction=direction, algorithm="all")
    for convolution in FEATURES
    for direction in ("forward", "backward-data", "backward-filter")
]
PLAIN = [convolution for convolution in PINNED if convolution.label == "plain"]

if torch.cuda.is_available():
    # A feature is described to cuDNN in the same way at every precision.
    @hp.parametrize(*PINNED, precisions=["fp16"], devices=["cuda"])
    @hp.parametrize(*PLAIN, precisions=["fp32", "bf16"], devices=["cuda"])
    def test_every_cudnn_algorithm(trial):
        trial.assert_accuracy()
