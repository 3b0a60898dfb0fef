"""Losses. Those that are elementwise formulas, and have no twin in the front-end, are left to the decompositions."""

from __future__ import annotations

from typing import Any

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._ops.creation import arange
from gradkiln._pytorch.operators.nn.arguments import floats_of_one_dtype
from gradkiln._pytorch.operators.nn.gradients import backward_of
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import replaced
from gradkiln.ir.types import I64
from gradkiln.nn import functional
from gradkiln.nn.functional._losses import reduced
from gradkiln.nn.functional._precision import widened

# By ATen's numbers for them.
_REDUCTIONS = ("none", "mean", "sum")


@translates("cross_entropy_loss")
def _cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, smoothing: float
) -> Tensor:
    return functional.cross_entropy(input, target, weight, None, ignore_index, None, _REDUCTIONS[reduction], smoothing)


@translates("nll_loss nll_loss2d nll_loss_nd")
def _nll_loss(input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Tensor:
    return functional.nll_loss(input, target, weight, None, ignore_index, None, _REDUCTIONS[reduction])


def _shares(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Operand, Operand]:
    """Return whether each label counts, and its weight if it does."""
    labels = read(target).cast(I64)
    counted = ~labels.eq(ignore_index)
    if weight is None:
        return counted, counted.cast(input.dtype)
    shares = read(weight).apply("gather", labels.reshape((labels.type.numel,)), axis=0)
    return counted, counted.where(shares.reshape(labels.shape), 0)


@translates("nll_loss_forward nll_loss2d_forward")
def _nll_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    _, shares = _shares(input, target, weight, ignore_index)
    total = shares.sum(range(len(shares.shape))).reshape(())
    is_unreduced = _REDUCTIONS[reduction] == "none" and input.ndim > 1
    return _nll_loss(input, target, weight, reduction, ignore_index), wrap(total.full(0) if is_unreduced else total)


@translates("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Tensor:
    """A comparison, unlike the scatter that the VJP would be, fuses into the gradient of `log_softmax`."""
    axis, shape = min(input.ndim - 1, 1), shape_of(input)
    counted, shares = _shares(input, target, weight, ignore_index)
    g = read(grad) / read(total) if _REDUCTIONS[reduction] == "mean" else read(grad)
    slopes, labels = (
        x.reshape(replaced(shape, axis, 1)) for x in (counted.where(-g * shares, 0), read(target).cast(I64))
    )
    return wrap(slopes.broadcast(shape).indices(axis).eq(labels).where(slopes, 0))


@translates("mse_loss", accepts=floats_of_one_dtype)
def _mse_loss(input: Tensor, target: Tensor, reduction: int) -> Tensor:
    return functional.mse_loss(input, target, reduction=_REDUCTIONS[reduction])


@translates("smooth_l1_loss", accepts=floats_of_one_dtype)
def _smooth_l1_loss(input: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return functional.smooth_l1_loss(input, target, reduction=_REDUCTIONS[reduction], beta=beta)


@translates("huber_loss", accepts=floats_of_one_dtype)
def _huber_loss(input: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return functional.huber_loss(input, target, _REDUCTIONS[reduction], delta)


@translates("binary_cross_entropy")
def _binary_cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    target = target.reshape(input.shape)
    return functional.binary_cross_entropy(input, target, weight, reduction=_REDUCTIONS[reduction])


@translates("binary_cross_entropy_with_logits", accepts=floats_of_one_dtype)
def _binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    options: dict[str, Any] = {"reduction": _REDUCTIONS[reduction], "pos_weight": pos_weight}
    return functional.binary_cross_entropy_with_logits(input, target, weight, **options)


@translates("multi_margin_loss")
def _multi_margin_loss(
    input: Tensor, target: Tensor, p: float, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    scores, labels = widened(input if input.ndim == 2 else input.reshape(1, -1)), target.reshape(-1, 1)
    shortfalls = (margin - scores.gather(1, labels) + scores).relu() ** p
    losses = shortfalls.masked_fill(labels == arange(scores.size(1), device=input.device), 0).mean(1, keepdim=True)
    losses = losses if weight is None else losses * weight[labels]
    return reduced(read(losses.reshape(input.shape[:1] if input.ndim == 2 else ())), _REDUCTIONS[reduction]).to(
        input.dtype
    )


translates("multi_margin_loss_backward")(backward_of(_multi_margin_loss))
