"""Exact digests of a batch and of a model, to tell whether FP32's earlier answers still hold."""

import pickle
from hashlib import sha256
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_SCALARS = (bool, int, float, str, type(None))


def digest_of(value: object) -> bytes | None:
    """None if it holds something whose state cannot be read."""
    digest = sha256()

    class Digester(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if not isinstance(part, Tensor):
                return None
            digest.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            return str(part.dtype), tuple(part.shape), part.stride()

    try:
        Digester(SimpleNamespace(write=digest.update)).dump(value)
    except Exception:  # whatever a user's object, or a sparse tensor, raises
        return None
    return digest.digest()


def model_digest(model: nn.Module) -> bytes | None:
    """Of its structure, tensors and plain settings."""
    return digest_of(
        [
            (
                name,
                type(module).__qualname__,
                list(module.parameters(recurse=False)),
                list(module.buffers(recurse=False)),
                [item for item in vars(module).items() if isinstance(item[1], (Tensor, *_SCALARS))],
                len(module._forward_hooks) + len(module._forward_pre_hooks),
            )
            for name, module in model.named_modules()
        ]
    )
