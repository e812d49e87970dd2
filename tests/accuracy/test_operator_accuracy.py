from dataclasses import replace
from pathlib import Path

import halfproof as hp

CONVOLUTIONS = [
    replace(convolution, direction=direction, layout=layout)
    for convolution in hp.read_ops(Path(__file__).parents[2] / "datasets/convolution_features.yaml")
    for direction in ("forward", "backward-data", "backward-filter")
    for layout in ("NCHW", "NHWC")
]


@hp.parametrize(*hp.ACTIVATIONS.values())
def test_activation_on_every_value(trial):
    trial.assert_accuracy()


@hp.parametrize(*CONVOLUTIONS)
def test_convolution(trial):
    trial.assert_accuracy()
