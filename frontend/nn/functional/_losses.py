"""Loss functions."""

from __future__ import annotations

import math
import warnings

from gradkiln._core.tensors import read, wrap
from gradkiln._tensor import Tensor
from gradkiln.ir.types import I64, U8


def _reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if reduction == "sum" else losses


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Return the squared differences, reduced by "mean", "sum" or "none"."""
    if input.shape != target.shape:
        warnings.warn(f"mse_loss broadcasts shapes {list(input.shape)} and {list(target.shape)}", stacklevel=2)
    return _reduced((input - target).square(), reduction)


def _class_losses(logits: Tensor, classes: Tensor, ignore_index: int) -> Tensor:
    """Return the loss of each row, which is 0 for an ignored one."""
    target, count = read(classes), logits.shape[1]
    ignored = target.eq(ignore_index)
    valid = ignored | ((target >= 0) & (target < count))
    message = f"target {{}} is out of bounds for {count} classes"
    target.emit("check", (valid, target), {"error": "IndexError", "message": message})
    column = ignored.where(-1, target).reshape((len(classes), 1))
    return wrap(read(logits).apply("cross_entropy", column).reshape(target.shape))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compare logits, whose classes lie along dimension 1, with int64 classes or with probabilities of their shape."""
    if not input.ndim or not input.dtype.is_floating_point:
        raise RuntimeError(f"cross_entropy needs floating-point logits with a class dimension, not {read(input).type}")
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0 and 1, but got {label_smoothing}")
    axis = min(input.ndim - 1, 1)
    order = [*(a for a in range(input.ndim) if a != axis), axis]
    *batch, count = input.permute(order).shape
    if weight is not None and (weight.shape != (count,) or weight.dtype is not input.dtype):
        raise RuntimeError(f"cross_entropy: a weight of type {read(weight).type} does not fit {count} classes")
    logits = input.permute(order).reshape(math.prod(batch), count)

    def surprises() -> Tensor:
        return -logits.log_softmax(1) * (1 if weight is None else weight)

    if target.shape == input.shape and target.dtype.is_floating_point:
        smooth = target.permute(order).reshape(logits.shape) * (1 - label_smoothing) + label_smoothing / max(count, 1)
        return _reduced((surprises() * smooth).sum(1).reshape(batch), reduction)
    if list(target.shape) != batch and (batch or target.shape != (1,)):
        error = ValueError if target.shape[:1] != input.shape[:1] else RuntimeError
        raise error(
            f"cross_entropy: logits {list(input.shape)} need targets of shape {batch}, not {list(target.shape)}"
        )
    if target.dtype not in (I64, U8):
        raise RuntimeError(f"cross_entropy expects int64 classes, but got {target.dtype.name}")
    classes = target.long().reshape(len(logits))
    losses, counted = _class_losses(logits, classes, ignore_index), classes != ignore_index
    shares = counted.to(input.dtype)
    if weight is not None:
        shares = weight.index_select(0, classes.where(counted, 0)) * shares
        losses = losses * shares
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + surprises().sum(1).where(counted, 0) * (
            label_smoothing / max(count, 1)
        )
    return _reduced(losses.reshape(batch), reduction, shares)
