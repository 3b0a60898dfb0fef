"""Functions of class labels: their losses, and one-hot vectors."""

from __future__ import annotations

import math

from gradkiln._core.data_sizes import size_from
from gradkiln._core.frames import at_users_line
from gradkiln._core.recorder import Operand, create
from gradkiln._core.tensors import as_dim, element_type, for_user, impl_of, read, shape_of, wrap
from gradkiln._ops.arguments import promote_types
from gradkiln._ops.autocast import follows_autocast
from gradkiln._ops.indexing import flat
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import same_shape, same_type
from gradkiln.ir.sizes import Dim, expect, holds, maximum
from gradkiln.ir.types import I64, U8, Shape, TensorType
from gradkiln.nn._options import refuse_legacy_reduction
from gradkiln.nn.functional._losses import reduced


def _rows(input: Tensor) -> tuple[Operand, Shape]:
    """Return a matrix with a column for each class, and the shape over which its rows range."""
    axis = min(input.ndim - 1, 1)
    x = read(input).permute([*(a for a in range(input.ndim) if a != axis), axis])
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1])), x.shape[:-1]


def _scores(name: str, input: Tensor, weight: Tensor | None) -> tuple[Operand, Shape]:
    if not input.ndim or not input.dtype.is_floating_point:
        raise RuntimeError(f"{name} needs floating-point scores with a class dimension, not {read(input).type}")
    scores, batch = _rows(input)
    if weight is not None and not same_type(read(weight).type, TensorType(input.dtype, scores.shape[1:])):
        raise RuntimeError(f"{name}: a weight of type {read(weight).type} does not fit {scores.shape[1]} classes")
    return scores, batch


def _labels(name: str, target: Tensor, batch: Shape, count: Dim, ignore_index: int) -> Operand:
    """Return a column of checked classes, with -1 for those to ignore."""
    shape = shape_of(target)
    if not same_shape(shape, batch) and (batch or not same_shape(shape, (1,))):
        error = RuntimeError if same_shape(shape[:1], batch[:1]) else ValueError
        raise error(f"{name}: expected targets of shape {list(batch)}, but got {list(target.shape)}")
    if target.dtype not in (I64, U8):
        raise RuntimeError(f"{name} expects int64 classes, but got {target.dtype.name}")
    classes = read(target).cast(I64).reshape((math.prod(shape),))
    ignored = classes.eq(ignore_index)
    valid = ignored | ((classes >= 0) & (classes < count))
    message = "target {} is out of bounds for {limit} classes"
    classes.emit("check", (valid, classes), {"error": "IndexError", "message": message, "limit": count})
    return ignored.where(-1, classes).reshape((*classes.shape, 1))


def _picked(table: Operand, labels: Operand, axis: int) -> Operand:
    """Return the entry that each label names, or 0 for an ignored one."""
    counted = labels >= 0
    return counted.where(table.apply("gather", counted.where(labels, 0), axis=axis), 0)


def _weighted(losses: Operand, labels: Operand, weight: Tensor | None) -> tuple[Operand, Operand]:
    """Return the losses times their classes' weights, and each row's share in a mean."""
    if weight is None:
        return losses, (labels >= 0).cast(losses.dtype)
    shares = _picked(read(weight).reshape((*shape_of(weight), 1)), labels, 0)
    return losses * shares, shares


@at_users_line
@follows_autocast
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return minus the log-probability of each int64 class in `target`. The classes lie along dimension 1."""
    refuse_legacy_reduction(size_average, reduce)
    scores, batch = _scores("nll_loss", input, weight)
    labels = _labels("nll_loss", target, batch, scores.shape[1], ignore_index)
    losses, shares = _weighted(0 - _picked(scores, labels, 1), labels, weight)
    return reduced(losses.reshape(batch), reduction, shares)


@at_users_line
@follows_autocast
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compare logits, whose classes lie along dimension 1, with int64 classes or with probabilities of their shape."""
    refuse_legacy_reduction(size_average, reduce)
    logits, batch = _scores("cross_entropy", input, weight)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0 and 1, but got {label_smoothing}")
    (classes,) = for_user(impl_of(input), (maximum(logits.shape[1], 1),))
    floor = label_smoothing / classes if label_smoothing else 0.0

    def negative_log_probabilities() -> Operand:
        unweighted = -logits.apply("log_softmax", axis=1)
        return unweighted if weight is None else unweighted * read(weight)

    if target.dtype.is_floating_point and same_shape(shape_of(target), shape_of(input)):
        dtype = promote_types(input.dtype, target.dtype)
        smooth = _rows(target)[0].cast(dtype) * (1 - label_smoothing) + floor
        losses = (negative_log_probabilities().cast(dtype) * smooth).sum([1])
        return reduced(losses.reshape(batch), reduction)
    labels = _labels("cross_entropy", target, batch, logits.shape[1], ignore_index)
    losses, shares = _weighted(logits.apply("cross_entropy", labels), labels, weight)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + (labels >= 0).where(negative_log_probabilities().sum([1]), 0) * floor
    return reduced(losses.reshape(batch), reduction, shares)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Turn int64 classes into rows of zeros with a single 1. By default the highest class is the last."""
    if element_type(tensor) is not I64:
        raise RuntimeError(f"one_hot expects int64 classes, but got {tensor.dtype.name}")
    num_classes = as_dim(num_classes)
    if holds(num_classes == -1):
        highest = flat(read(tensor)).reduce("max", [0]).zip("maximum", -1)
        num_classes = size_from(highest + 1, "the number of classes")
    if not expect(num_classes > 0, "one_hot needs at least one class"):
        raise RuntimeError(f"one_hot needs at least one class, but has {num_classes}")
    classes = read(tensor).reshape((*shape_of(tensor), 1))
    message = "one_hot: class {} is out of bounds for {limit} classes"
    valid = (classes >= 0) & (classes < num_classes)
    classes.emit("check", (valid, classes), {"error": "RuntimeError", "message": message, "limit": num_classes})
    return wrap(classes.eq(create("iota", TensorType(I64, (num_classes,)))).cast(I64))
