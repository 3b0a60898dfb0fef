"""Losses that compare two tensors element by element."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from gradkiln._core.data_sizes import common_shape
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import shape_of, wrap
from gradkiln._ops.arguments import common_dtype, operand_as
from gradkiln._ops.autocast import follows_autocast
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import broadcasts_to, same_shape
from gradkiln.ir.types import I64, TensorType
from gradkiln.nn._options import refuse_legacy_reduction
from gradkiln.nn.functional._activations import log1p_exp
from gradkiln.nn.functional._sizes import shown_shape

# Binary cross-entropy stays finite at probabilities of 0 and 1 through these two floors, which are PyTorch's.
_LEAST_LOG = -100
_LEAST_VARIANCE = 1e-12


def reduced(losses: Operand, reduction: str, weights: Operand | None = None) -> Tensor:
    """Return the losses, their sum, or their mean, which divides by the sum of `weights` if there are any."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if reduction == "none":
        return wrap(losses)
    total = _total(losses)
    return wrap(total if reduction == "sum" else total / (losses.type.numel if weights is None else _total(weights)))


def _total(x: Operand) -> Operand:
    return x.sum(range(len(x.shape))).reshape(())


def _pair(name: str, input: Tensor, target: Tensor) -> tuple[Operand, Operand]:
    type = TensorType(common_dtype((input, target)), common_shape([shape_of(input), shape_of(target)]))
    if not type.dtype.is_floating_point:
        raise NotImplementedError(f"{name} is not implemented for {type.dtype.name}")
    return operand_as(input, type), operand_as(target, type)


def _distances(
    name: str, cost: Callable[[Operand], Operand], input: Tensor, target: Tensor, weight: Tensor | None = None
) -> tuple[Operand, Operand | None]:
    """Return the weighted cost of each difference, and the weights."""
    if not same_shape(shape_of(input), shape_of(target)):
        warnings.warn(f"{name} broadcasts shapes {shown_shape(input)} and {shown_shape(target)}", stacklevel=4)
    x, y = _pair(name, input, target)
    if weight is None:
        return cost(x - y), None
    if not same_shape(shape_of(weight), shape_of(input)):
        raise ValueError(f"{name}: the weight has shape {list(weight.shape)}, but the input {list(input.shape)}")
    weights = operand_as(weight, x.type)
    return cost(x - y) * weights, weights


@follows_autocast
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Return the squared differences, reduced by "mean", "sum" or "none"."""
    refuse_legacy_reduction(size_average, reduce)
    losses, weights = _distances("mse_loss", lambda d: d * d, input, target, weight)
    return reduced(losses, reduction, weights)


@follows_autocast
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Return the absolute differences, reduced by "mean", "sum" or "none"."""
    refuse_legacy_reduction(size_average, reduce)
    losses, weights = _distances("l1_loss", lambda d: d.apply("abs"), input, target, weight)
    return reduced(losses, reduction, weights)


def _smooth_abs(difference: Operand, width: float) -> Operand:
    size = difference.apply("abs")
    if not width:
        return size
    near = size < width
    small = near.where(difference, 0)
    return near.where(small * small * (0.5 / width), size - 0.5 * width)


@follows_autocast
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """Return a loss that is quadratic in differences below `beta`, and has slope 1 beyond."""
    refuse_legacy_reduction(size_average, reduce)
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss needs beta >= 0, but got {beta}")
    return reduced(_distances("smooth_l1_loss", lambda d: _smooth_abs(d, beta), input, target)[0], reduction)


@follows_autocast
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Return half the square of differences below `delta`, and a line of slope `delta` beyond."""
    if delta <= 0:
        raise RuntimeError(f"huber_loss needs delta > 0, but got {delta}")
    losses, _ = _distances("huber_loss", lambda d: _smooth_abs(d, delta) * delta, input, target, weight)
    return reduced(losses, reduction)


def _binary_pair(name: str, input: Tensor, target: Tensor) -> tuple[Operand, Operand]:
    if not same_shape(shape_of(input), shape_of(target)):
        raise ValueError(f"{name}: the target has shape {list(target.shape)}, but the input {list(input.shape)}")
    return _pair(name, input, target)


def _scaled(losses: Operand, weight: Tensor | None) -> Operand:
    if weight is None:
        return losses
    if not broadcasts_to(shape_of(weight), losses.shape):
        raise RuntimeError(f"a weight of shape {list(weight.shape)} does not broadcast to {list(losses.shape)}")
    return losses * operand_as(weight, losses.type)


def _floored(log: Operand) -> Operand:
    return (log < _LEAST_LOG).where(_LEAST_LOG, log)


@follows_autocast
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Compare probabilities with target probabilities. No logarithm counts for less than -100."""
    refuse_legacy_reduction(size_average, reduce)
    p, y = _binary_pair("binary_cross_entropy", input, target)
    if input.dtype is not target.dtype:
        raise RuntimeError(f"binary_cross_entropy: the target is {target.dtype.name}, but the input {input.dtype.name}")
    for role, values in (("input", p), ("target", y)):
        valid = (values >= 0) & (values <= 1)
        message = f"binary_cross_entropy: all elements of {role} should be between 0 and 1"
        values.emit("check", (valid, valid.cast(I64)), {"error": "RuntimeError", "message": message})
    fixed = Operand(p.data, p.type)
    saturated = fixed * (1 - fixed) < _LEAST_VARIANCE
    inner = saturated.where(fixed, p)
    losses = (y - 1) * _floored((-inner).apply("log1p")) - y * _floored(inner.apply("log"))
    # This adds 0, but gives a saturated probability a large finite gradient where the logarithms' would overflow.
    push = saturated.where(p - fixed, 0) * ((fixed - y) / _LEAST_VARIANCE)
    return reduced(_scaled(losses + push, weight), reduction)


@follows_autocast
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Compare the sigmoid of logits with target probabilities, stably. `pos_weight` scales the positive class."""
    refuse_legacy_reduction(size_average, reduce)
    x, y = _binary_pair("binary_cross_entropy_with_logits", input, target)
    if not target.dtype.is_floating_point:
        raise RuntimeError(f"binary_cross_entropy_with_logits needs a floating-point target, not {target.dtype.name}")
    return reduced(_scaled(_scaled(y * log1p_exp(-x), pos_weight) + (1 - y) * log1p_exp(x), weight), reduction)


@follows_autocast
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """Return the divergence of log-probabilities from a target. "batchmean" divides the sum by the batch size."""
    refuse_legacy_reduction(size_average, reduce)
    if not (input.dtype.is_floating_point and target.dtype.is_floating_point):
        raise RuntimeError(f"kl_div needs floating-point tensors, not {input.dtype.name} and {target.dtype.name}")
    if reduction == "mean":
        warnings.warn("kl_div: 'mean' divides by the number of classes too; 'batchmean' does not", stacklevel=3)
    x, y = _pair("kl_div", input, target)
    losses = y.exp() * (y - x) if log_target else y * (y.eq(0).where(1, y).apply("log") - x)
    if reduction == "batchmean":
        return wrap(_total(losses) / (shape_of(input)[0] if input.ndim else 1))
    return reduced(losses, reduction)
