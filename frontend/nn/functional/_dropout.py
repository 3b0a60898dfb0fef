"""Dropout of elements and of whole channels."""

from __future__ import annotations

import warnings

from gradkiln._core.recorder import Operand
from gradkiln._ops.random import default_generator, uniform
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F32, TensorType
from gradkiln.nn.functional._activations import activate
from gradkiln.nn.functional._sizes import shown_shape


def check_probability(p: float) -> None:
    """Refuse a number that is no probability."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def dropped(x: Operand, p: float, shared: int = 0) -> Operand:
    """Zero elements with probability `p`, and keep the expectation. The last `shared` dimensions share one draw."""
    check_probability(p)
    kept = uniform(TensorType(F32, x.shape[: len(x.shape) - shared] + (1,) * shared), default_generator(x.device)) >= p
    return x * (kept.cast(x.dtype) * (1 / (1 - p) if p < 1 else 0))


def _dropout(input: Tensor, p: float, training: bool, inplace: bool, shared: int) -> Tensor:
    check_probability(p)
    return activate("dropout", lambda x: dropped(x, p, shared), input, inplace) if p and training else input


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """If `training`, zero each element with probability `p` and scale the rest. Otherwise return `input` itself."""
    return _dropout(input, p, training, inplace, 0)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Apply `dropout` to whole channels of `(batch, channels, length)` or `(channels, length)`."""
    if input.ndim not in (2, 3):
        raise RuntimeError(f"dropout1d expects 2 or 3 dimensions, but got shape {list(input.shape)}")
    return _dropout(input, p, training, inplace, 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Apply `dropout` to whole channels of `(batch, channels, height, width)`."""
    if input.ndim < 2:
        raise RuntimeError(f"dropout2d needs a batch and channels, but got shape {list(input.shape)}")
    if input.ndim != 4:
        warnings.warn(f"dropout2d takes dimension 1 of shape {shown_shape(input)} for the channels", stacklevel=2)
    return _dropout(input, p, training, inplace, input.ndim - 2)
