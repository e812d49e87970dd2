"""Loads a model whose backbone is one of timm's ResNets, such as DETR, where timm is not installed.

timm needs torchvision, which must be built for the very same torch, so halfproof does not depend on
it. transformers has the same ResNets, with other names for their weights.
"""

from importlib.util import find_spec
from typing import Any

from halfproof.errors import UsageError
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.loaders import Subconfig

_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_RESNETS: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": [2, 2, 2, 2], **_BASIC},
    "resnet34": {"depths": [3, 4, 6, 3], **_BASIC},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
}
# Each of these patterns is applied in turn.
_WEIGHT_NAMES = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    **{rf"model\.layer{at + 1}": f"model.encoder.stages.{at}.layers" for at in range(4)},
    **{rf"\.conv{at + 1}": f".layer.{at}.convolution" for at in range(3)},
    **{rf"\.bn{at + 1}": f".layer.{at}.normalization" for at in range(3)},
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def backbone_keywords(checkpoint: Checkpoint, notes: list[str]) -> dict[str, Any]:
    """What `from_pretrained` needs to do without timm. It is empty if timm is there or unused."""
    backbone: Any = getattr(checkpoint.config, "backbone_config", None)
    if getattr(backbone, "model_type", None) != "timm_backbone" or find_spec("timm"):
        return {}
    is_dilated = backbone.output_stride not in (None, 32)
    if backbone.backbone not in _RESNETS or is_dilated:
        raise UsageError(
            f"{checkpoint.name} needs timm for its backbone: pip install timm, with the build of "
            "torchvision that goes with your torch."
        )
    notes.append(
        f"timm is not installed, so the backbone's weights run in transformers' own "
        f"{backbone.backbone}. If you serve it with timm, install that."
    )
    config = {
        **_RESNETS[backbone.backbone],
        "num_channels": backbone.num_channels,
        "out_indices": [index % 5 for index in backbone.out_indices],  # the stem, and four stages
    }
    return {"backbone_config": Subconfig("ResNetConfig", config), "key_mapping": _WEIGHT_NAMES}
