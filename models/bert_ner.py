"""A character tagger: a small BERT-style encoder.

Positions are a learned bias on attention by distance, as in T5. The corpus is too small to teach
absolute position embeddings which characters are neighbours.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.bert_block import BertBlock, BlockConfig


@dataclass(frozen=True)
class BertConfig:
    vocabulary: int
    labels: int
    layers: int = 2
    width: int = 256
    heads: int = 4
    reach: int = 8  # distances past this share one bias


class BertTagger(nn.Module):
    """Takes ids `[B, T]`, padded with 0. Returns scores `[B, T, L]`."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        block = BlockConfig(config.width, config.heads, inner=4 * config.width)
        self.reach = config.reach
        self.embed = nn.Embedding(config.vocabulary, config.width, padding_idx=0)
        self.distance_bias = nn.Parameter(_each_head_on_a_neighbour(config))  # [heads, distances]
        self.norm = nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(block.dropout)
        self.blocks = nn.ModuleList(BertBlock(block) for _ in range(config.layers))
        self.head = nn.Linear(config.width, config.labels)
        nn.init.normal_(self.embed.weight, std=0.05)

    def forward(self, ids: Tensor) -> Tensor:
        position = torch.arange(ids.shape[1], device=ids.device)
        distance = (position - position[:, None]).clamp(-self.reach, self.reach)  # [T, T]
        bias = self.distance_bias[:, distance + self.reach]  # [heads, T, T]
        bias = bias.where((ids != 0)[:, None, None, :], -torch.inf)  # [B, heads, T, T]
        x = self.dropout(self.norm(self.embed(ids)))
        for block in self.blocks:
            x = block(x, bias)
        return self.head(x)

    def loss(self, ids: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(ids).flatten(0, 1), labels.flatten(), label_smoothing=0.05)


def _each_head_on_a_neighbour(config: BertConfig) -> Tensor:
    """Heads start out looking 1 back, 1 ahead, 2 back, 2 ahead, and so on."""
    head = torch.arange(config.heads)[:, None]
    offset = (head // 2 + 1) * (head % 2 * 2 - 1)
    return -3.0 * (torch.arange(-config.reach, config.reach + 1) - offset).abs() / offset.abs()
