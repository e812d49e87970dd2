"""nn.GRU on the fused kernel in gru.cpp."""

from copy import deepcopy
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from halfproof.kernels.build import library_problem
from halfproof.kernels.tuned import Tuned

_PANEL, _DEPTH = 64, 32  # as in gru.cpp


class FusedGRU(Tuned, nn.GRU):
    @staticmethod
    def obstacle(dtype: torch.dtype) -> str | None:
        if dtype == torch.float16:
            return "the fused GRU has no FP16 form"
        if not torch.backends.mkldnn.enabled:
            return "oneDNN is switched off"
        return library_problem() or _disagreement_with_stock(dtype)

    def forward(self, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        data = input.data if isinstance(input, PackedSequence) else input
        dtype = self.usable_dtype(data, self.get_parameter("weight_ih_l0"))
        # The stock module also knows how to complain about a bad shape.
        if dtype is None or data.dim() not in (2, 3) or data.shape[-1] != self.input_size:
            return nn.GRU.forward(self, input, hx)
        return self._run(input, hx, dtype)

    def _run(self, input: Any, hx: Tensor | None, dtype: torch.dtype) -> tuple[Any, Tensor]:
        if isinstance(input, PackedSequence):
            y, last = self._layers(input.data, input.batch_sizes, hx, input.sorted_indices, dtype)
            return input._replace(data=y), self.permute_hidden(last, input.unsorted_indices)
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
        shape = self.get_expected_hidden_size(x, batch_sizes)
        if hx is None:
            hx = x.new_zeros(shape, dtype=torch.float32)
        else:
            self.check_hidden_size(hx, shape)
            hx = self.permute_hidden(hx.float(), order)
        layers = self.packed(dtype, self._parameters.values(), self._pack)
        x, lasts = x.to(dtype), []
        for initial, weights in zip(hx.chunk(self.num_layers), layers, strict=True):
            x, last = torch.ops.halfproof.gru_layer(x, batch_sizes, initial, *weights)
            lasts.append(last)
        return x, torch.cat(lasts)

    def _pack(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor, Tensor]]:
        def stacked(kind: str, layer: int) -> Tensor:
            """[directions, 3, hidden, ...], with the gates in the order reset, update, new."""
            suffixes = ("", "_reverse")[: 1 + self.bidirectional]
            if kind.startswith("bias") and not self.bias:
                return torch.zeros(len(suffixes), 3, self.hidden_size, dtype=torch.float32)
            parts = [getattr(self, f"{kind}_l{layer}{suffix}") for suffix in suffixes]
            return torch.stack(parts).unflatten(1, (3, self.hidden_size))

        return [
            (
                _panels(stacked("weight_ih", layer).to(dtype)),
                _panels(stacked("weight_hh", layer).to(dtype)),
                _biases(stacked("bias_ih", layer), stacked("bias_hh", layer)),
            )
            for layer in range(self.num_layers)
        ]


def _panels(weights: Tensor) -> Tensor:
    """[directions, 3, hidden, inputs] as zero-padded panels of columns."""
    hidden, inputs = weights.shape[2:]
    columns = F.pad(weights, (0, -inputs % _DEPTH, 0, -hidden % _DEPTH)).flatten(1, 2)
    panels = F.pad(columns, (0, 0, 0, -columns.shape[1] % _PANEL)).unflatten(1, (-1, _PANEL))
    # BF16 instructions multiply two neighbours along the inner dimension at once.
    together = 1 if weights.dtype == torch.float32 else 2
    return panels.unflatten(3, (-1, together)).transpose(2, 3).contiguous()


def _biases(from_input: Tensor, from_state: Tensor) -> Tensor:
    """The new gate's two biases stay apart, because the reset gate scales only the state's."""
    summed = (from_input + from_state)[:, :2]
    biases = torch.cat([summed, from_input[:, 2:], from_state[:, 2:]], 1)
    return F.pad(biases, (0, -biases.shape[2] % _DEPTH))


@cache
@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _disagreement_with_stock(dtype: torch.dtype) -> str | None:
    """BRGEMM is internal to PyTorch, so check it on this CPU and release before trusting it."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        stock = nn.GRU(37, 45, num_layers=2, bidirectional=True, dtype=torch.float32)
        x = torch.randn(5, 19, 37, dtype=torch.float32)
        fused: Any = deepcopy(stock)
        fused.__class__ = FusedGRU
        try:
            y = fused._run(x, None, dtype)[0]
        except RuntimeError:
            return f"oneDNN has no {dtype} micro-kernel on this CPU"
    error = float((y - stock.double()(x.double())[0]).abs().max())
    if not error <= (1e-5 if dtype == torch.float32 else 2e-2):
        return f"the fused GRU failed its self-check here, by {error:.2g}"
    return None
