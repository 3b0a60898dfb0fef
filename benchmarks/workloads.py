"""The workloads, written once against a PyTorch-style library `T`. Both libraries start from the same numbers."""

import itertools
import math
import zlib
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    """A model and its inputs. With an `optimizer`, the last input holds classes and a call is a training step."""

    model: object
    inputs: tuple
    optimizer: str | None = None


def _normal(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, dtype=np.float32)


def _integers(name, high, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, high, shape)


def _seeded(T, model):
    with T.no_grad():
        for name, parameter in model.named_parameters():
            value = _normal(name, *parameter.shape)
            if parameter.dim() > 1:
                parameter.copy_(T.tensor(value) / math.sqrt(parameter.shape[1]))
            else:
                parameter.copy_(T.tensor(value) * 0.05 + name.endswith("weight"))
    return model


def _mlp(T, *widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (T.nn.Linear(*pair), T.nn.ReLU())]
    return _seeded(T, T.nn.Sequential(*layers[:-1]))


def _gpt(T, vocabulary, context, width, heads, depth):
    nn, F = T.nn, T.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            parts = self.qkv(self.first_norm(x)).split(width, dim=2)
            q, k, v = (part.view(*x.shape[:2], heads, -1).transpose(1, 2) for part in parts)
            x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))
            return x + self.down(F.gelu(self.up(self.second_norm(x))))

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.place = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
            self.blocks = nn.Sequential(*(Block() for _ in range(depth)), nn.LayerNorm(width))

        def forward(self, ids):
            return F.linear(self.blocks(self.token(ids) + self.place(T.arange(ids.shape[1]))), self.token.weight)

    return _seeded(T, GPT())


def train_tiny(T):
    """An MLP of 32-64-64-4 on 32 rows, where the cost of a call dominates."""
    return Workload(_mlp(T, 32, 64, 64, 4), (_normal("x", 32, 32), _integers("y", 4, 32)), "Adam")


def train_mlp(T):
    """An MLP of 784-512-512-10 on 128 rows."""
    return Workload(_mlp(T, 784, 512, 512, 10), (_normal("x", 128, 784), _integers("y", 10, 128)), "Adam")


def train_gpt(T):
    """A GPT of the demo's size, with biases."""
    return Workload(_gpt(T, 65, 64, 128, 4, 4), (_integers("x", 65, 12, 64), _integers("y", 65, 12, 64)), "AdamW")


def kernel_matmul(T):
    """One product of 1024 by 1024 matrices."""
    return Workload(lambda a, b: a @ b, (_normal("a", 1024, 1024), _normal("b", 1024, 1024)))


def kernel_rows(T):
    """A sum, layer norm, GELU and softmax over 2048 rows of 1000."""
    F, inputs = T.nn.functional, (_normal("a", 2048, 1000), _normal("b", 2048, 1000))
    return Workload(lambda a, b: F.softmax(F.gelu(F.layer_norm(a + b, (1000,))), dim=-1), inputs)


WORKLOADS = {make.__name__: make for make in (train_tiny, train_mlp, train_gpt, kernel_matmul, kernel_rows)}
