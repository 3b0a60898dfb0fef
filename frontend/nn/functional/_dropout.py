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


def dropout_mask(x: Operand, p: float, shared: int = 0) -> Operand:
    """Draw which elements to keep. The last `shared` dimensions share one draw."""
    check_probability(p)
    return uniform(TensorType(F32, x.shape[: len(x.shape) - shared] + (1,) * shared), default_generator(x.device)) >= p


def masked_and_scaled(x: Operand, kept: Operand, p: float) -> Operand:
    """Zero the elements that a mask of probability `p` does not keep, and scale the rest to keep the expectation."""
    return x * (kept.cast(x.dtype) * (1 / (1 - p) if p < 1 else 0))


def dropped(x: Operand, p: float, shared: int = 0) -> Operand:
    """Zero elements with probability `p`, and keep the expectation. The last `shared` dimensions share one draw."""
    return masked_and_scaled(x, dropout_mask(x, p, shared), p)


def shared_dropout(input: Tensor, p: float, training: bool, inplace: bool, shared: int) -> Tensor:
    """Apply `dropout`, with one draw for the last `shared` dimensions."""
    check_probability(p)
    return activate("dropout", lambda x: dropped(x, p, shared), input, inplace) if p and training else input


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """If `training`, zero each element with probability `p` and scale the rest. Otherwise return `input` itself."""
    return shared_dropout(input, p, training, inplace, 0)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Apply `dropout` to whole channels of `(batch, channels, length)` or `(channels, length)`."""
    if input.ndim not in (2, 3):
        raise RuntimeError(f"dropout1d expects 2 or 3 dimensions, but got shape {list(input.shape)}")
    return shared_dropout(input, p, training, inplace, 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Apply `dropout` to whole channels of `(batch, channels, height, width)`."""
    if input.ndim < 2:
        raise RuntimeError(f"dropout2d needs a batch and channels, but got shape {list(input.shape)}")
    if input.ndim != 4:
        warnings.warn(f"dropout2d takes dimension 1 of shape {shown_shape(input)} for the channels", stacklevel=2)
    return shared_dropout(input, p, training, inplace, input.ndim - 2)
