"""Activations and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, write
from gradkiln._ops.pointwise import elementwise
from gradkiln._ops.random import uniform
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F32, TensorType


def _activate(name: str, compute: Callable[[Operand], Operand], input: Tensor, inplace: bool = False) -> Tensor:
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"{name} is not implemented for {input.dtype.name}")
    if not inplace:
        return elementwise(compute, input)
    write(input, compute(read(input)))
    return input


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return the positive part of each element."""
    return input.relu_() if inplace else input.relu()


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Scale the negative elements by `negative_slope`."""
    return _activate("leaky_relu", lambda x: (x > 0).where(x, x * negative_slope), input, inplace)


def relu_(input: Tensor) -> Tensor:
    """The in-place form of `relu`."""
    return relu(input, inplace=True)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """The in-place form of `leaky_relu`."""
    return leaky_relu(input, negative_slope, inplace=True)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return each element times its sigmoid."""
    return _activate("silu", lambda x: x * x.apply("sigmoid"), input, inplace)


def _tanh_gelu(x: Operand) -> Operand:
    return x * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") * 0.5 + 0.5)


def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    """Return the Gaussian error linear unit: exact, or with `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', but got {approximate!r}")
    return _activate("gelu", _tanh_gelu if approximate == "tanh" else lambda x: x.apply("gelu"), input)


def dropped(x: Operand, p: float) -> Operand:
    """Zero each element with probability `p`, and scale the rest so that the expectation stays."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    kept = uniform(TensorType(F32, x.shape)) >= p
    return x * (kept.cast(x.dtype) * (1 / (1 - p) if p < 1 else 0))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """If `training`, zero each element with probability `p` and scale the rest. Otherwise return `input` itself."""
    if 0 <= p <= 1 and not (p and training):
        return input
    return _activate("dropout", lambda x: dropped(x, p), input, inplace)
