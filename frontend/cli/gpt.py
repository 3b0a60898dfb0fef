"""The demo's model: a character GPT, written as any user would write it."""

from __future__ import annotations

import math

import gradkiln as gk
from gradkiln import nn
from gradkiln.nn import functional as F

LAYERS, HEADS, WIDTH, CONTEXT = 4, 4, 128, 64


class Block(nn.Module):
    """Causal self-attention and a two-layer perceptron, each added to its input."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH, bias=False)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.perceptron_norm = nn.LayerNorm(WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: gk.Tensor) -> gk.Tensor:
        """Transform `(batch, time, WIDTH)`."""
        batch, time, _ = x.shape
        parts = self.qkv(self.attention_norm(x)).split(WIDTH, dim=2)
        q, k, v = (part.view(batch, time, HEADS, -1).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).reshape(batch, time, WIDTH))
        result: gk.Tensor = x + self.down(F.gelu(self.up(self.perceptron_norm(x))))
        return result


class GPT(nn.Module):
    """Predicts the next character. The output layer shares the weights of the embedding."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                # Layers that add to the residual stream start smaller, so that its variance does not grow with depth.
                adds = name.endswith(("mix.weight", "down.weight"))
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * LAYERS) if adds else 0.02)

    def logits(self, ids: gk.Tensor) -> gk.Tensor:
        """Return logits `(batch, time, vocabulary)` for ids `(batch, time)`."""
        x = self.characters(ids) + self.positions(gk.arange(ids.shape[1], device=ids.device))
        return F.linear(self.norm(self.blocks(x)), self.characters.weight)

    def forward(self, ids: gk.Tensor, targets: gk.Tensor) -> gk.Tensor:
        """Return the mean cross-entropy of predicting `targets`."""
        return F.cross_entropy(self.logits(ids).flatten(0, 1), targets.flatten())
