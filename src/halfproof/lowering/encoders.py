"""nn.TransformerEncoder without its nested tensors.

Given a padding mask, it hands its layers a nested tensor that only their fast path can take. That
path raises under CPU autocast, and skips the children that a plan or a backend has changed.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from halfproof.lowering.forwards import Method


class WithoutNesting(Method):
    """Gives padding the values that the nested path gives it, so the outputs do not change."""

    def __init__(self, module: Any) -> None:
        super().__init__(module, "forward")
        self.was_trainable = any(weight.requires_grad for weight in module.layers[0].parameters())
        module.use_nested_tensor = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        encoder: Any = self.module
        outputs = self.call_wrapped(args, kwargs)
        padding = self._nested_padding(*args, **kwargs)
        if padding is None:
            return outputs
        zeros = outputs.new_zeros(1, 1, outputs.shape[2])
        filler = zeros if encoder.norm is None else encoder.norm(zeros)
        return filler.to(outputs.dtype).where(padding[..., None], outputs)

    def remove(self) -> None:
        super().remove()
        self.module.use_nested_tensor = True  # type: ignore[assignment]

    def _nested_padding(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor | None:
        """None where the stock encoder would not have nested its input."""
        if src_key_padding_mask is None or mask is not None or src.dim() != 3:
            return None
        needs_gradients = torch.is_grad_enabled() and (self.was_trainable or src.requires_grad)
        if needs_gradients or self.module.training or not torch.backends.mha.get_fastpath_enabled():
            return None
        padding = src_key_padding_mask.bool()
        return None if (padding[:, 1:] < padding[:, :-1]).any() else padding


def leave_fast_path(module: nn.Module, undo: ExitStack) -> None:
    """Makes one of PyTorch's transformer modules call its children."""
    is_encoder = isinstance(module, nn.TransformerEncoder)
    if is_encoder and type(module).forward is nn.TransformerEncoder.forward:
        if module.use_nested_tensor:
            undo.callback(WithoutNesting(module).install().remove)
    elif isinstance(module, nn.TransformerEncoderLayer):  # any hook turns its fast path off
        undo.callback(module.register_forward_pre_hook(_do_nothing).remove)


def _do_nothing(module: nn.Module, args: Any) -> None:
    return None
