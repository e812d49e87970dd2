"""nn.GRU on the fused kernel in gru.cpp."""

from copy import deepcopy
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from halfproof.kernels.panels import DEPTH, panels_obstacle, to_panels
from halfproof.kernels.tuned import Tuned


class FusedGRU(Tuned, nn.GRU):
    weight_ih_l0: Tensor

    @staticmethod
    def obstacle(dtype: torch.dtype) -> str | None:
        return panels_obstacle(dtype) or _disagreement_with_stock(dtype)

    def forward(self, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        data = input.data if isinstance(input, PackedSequence) else input
        dtype = self.usable_dtype(data, self.weight_ih_l0)
        # The stock module also knows how to complain about a bad shape.
        if dtype is None or data.dim() not in (2, 3) or data.shape[-1] != self.input_size:
            return nn.GRU.forward(self, input, hx)
        return self._run(input, hx, dtype)

    def _run(self, input: Any, hx: Tensor | None, dtype: torch.dtype) -> tuple[Any, Tensor]:
        if isinstance(input, PackedSequence):
            y, last = self._layers(input.data, input.batch_sizes, hx, input.sorted_indices, dtype)
            return PackedSequence(y, *input[1:]), last
        if input.dim() == 2:
            hx = None if hx is None else hx.unsqueeze(1)
            y, last = self._layers(input, torch.ones(len(input), dtype=torch.long), hx, None, dtype)
            return y, last.squeeze(1)
        x = input.transpose(0, 1) if self.batch_first else input
        steps, batch = x.shape[:2]
        y, last = self._layers(x.flatten(0, 1), torch.full((steps,), batch), hx, None, dtype)
        y = y.unflatten(0, (steps, batch))
        return y.transpose(0, 1) if self.batch_first else y, last

    def _layers(
        self,
        x: Tensor,
        batch_sizes: Tensor,
        hx: Tensor | None,
        order: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        if hx is not None:
            self.check_hidden_size(hx, self.get_expected_hidden_size(x, batch_sizes))
            hx = hx.float().contiguous()
        weights = self.packed(dtype, self._pack)
        return torch.ops.halfproof.gru.default(x, batch_sizes, order, hx, weights, self.hidden_size)

    def _pack(self, dtype: torch.dtype) -> list[Tensor]:
        def stacked(kind: str, layer: int) -> Tensor:
            """[directions, 3, hidden, ...], with the gates in the order reset, update, new."""
            suffixes = ("", "_reverse")[: 1 + self.bidirectional]
            if kind.startswith("bias") and not self.bias:
                return torch.zeros(len(suffixes), 3, self.hidden_size, dtype=torch.float32)
            parts = [getattr(self, f"{kind}_l{layer}{suffix}") for suffix in suffixes]
            return torch.stack(parts).unflatten(1, (3, self.hidden_size))

        return [
            packed
            for layer in range(self.num_layers)
            for packed in (
                _panels(stacked("weight_ih", layer).to(dtype)),
                _panels(stacked("weight_hh", layer).to(dtype)),
                _biases(stacked("bias_ih", layer), stacked("bias_hh", layer)),
            )
        ]


def _panels(weights: Tensor) -> Tensor:
    """From [directions, 3, hidden, inputs]. Each gate is padded to the state's padded width."""
    return to_panels(F.pad(weights, (0, 0, 0, -weights.shape[2] % DEPTH)).flatten(1, 2))


def _biases(from_input: Tensor, from_state: Tensor) -> Tensor:
    """The new gate's two biases stay apart, because the reset gate scales only the state's."""
    summed = (from_input + from_state)[:, :2]
    biases = torch.cat([summed, from_input[:, 2:], from_state[:, 2:]], 1)
    return F.pad(biases, (0, -biases.shape[2] % DEPTH)).contiguous()


@cache
@torch.inference_mode(False)
@torch.no_grad()
def _disagreement_with_stock(dtype: torch.dtype) -> str | None:
    """The kernel is compiled on the user's machine, so check each build before trusting it."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        stock = nn.GRU(37, 45, num_layers=2, bidirectional=True, dtype=torch.float32)
        x = torch.randn(5, 19, 37, dtype=torch.float32)
        fused: Any = deepcopy(stock)
        fused.__class__ = FusedGRU
        y = fused._run(x, None, dtype)[0]
    error = float((y - stock.double()(x.double())[0]).abs().max())
    if not error <= (1e-5 if dtype == torch.float32 else 2e-2):
        return f"the fused GRU failed its self-check here, by {error:.2g}"
    return None
