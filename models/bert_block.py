"""One BERT encoder block: self-attention and a GELU feed-forward, each followed by a norm."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class BlockConfig:
    """The defaults are BERT-base's."""

    width: int = 768
    heads: int = 12
    inner: int = 3072
    dropout: float = 0.1


class BertBlock(nn.Module):
    """Maps `[B, T, W]` to `[B, T, W]`. `bias`, `[B, heads, T, T]`, adds to the attention scores."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.mix = nn.Linear(config.width, config.width)
        self.attention_norm = nn.LayerNorm(config.width)
        self.up = nn.Linear(config.width, config.inner)
        self.gelu = nn.GELU()
        self.down = nn.Linear(config.inner, config.width)
        self.output_norm = nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # Each is [B, heads, T, W / heads].
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        x = self.attention_norm(x + self.dropout(self.mix(attended)))
        return self.output_norm(x + self.dropout(self.down(self.gelu(self.up(x)))))
