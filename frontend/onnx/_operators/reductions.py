"""Operators that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.creation import zeros_like
from gradkiln._ops.logcumsumexp import logcumsumexp
from gradkiln._ops.reductions import argmax, argmin, cumprod, cumsum, log_softmax
from gradkiln._tensor import Tensor
from gradkiln.nn import functional as F
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._operators.record import Axes, Known, Translations, axes_of

# Reduces some axes, of which there is at least one, to size 1.
_Reduce = Callable[[Tensor, list[int]], Tensor]


def _reduction(reduce: _Reduce, *, needs_floats: bool = False) -> Callable[..., Tensor]:
    def translate(x: Tensor, axes: Axes | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = axes_of(axes or ([] if noop_with_empty_axes else None), x.ndim)
        wide = x.double() if needs_floats and not x.is_floating_point() else widened(x)
        result = reduce(wide, chosen) if chosen else reduce(wide[None], [0])[0]
        shape = [size for axis, size in enumerate(result.shape) if keepdims or axis not in chosen]
        return result.reshape(shape).to(x.dtype)

    return translate


def _by(op: str) -> _Reduce:
    """Unlike PyTorch's functions, the ops take several axes, and give their identity for no elements."""
    return lambda x, axes: wrap(read(x).reduce(op, axes))


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, True)
    return x.sum(axes, True).div(math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _position(find: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def translate(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return find(x.flip(axis), axis, bool(keepdims)).neg().add(x.shape[axis] - 1)
        return find(x, axis, bool(keepdims))

    return translate


def _running(scan: Callable[[Tensor, int], Tensor], identity: int) -> Callable[..., Tensor]:
    def translate(x: Tensor, axis: Known, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        dim = wrap_dim(int(axis.item()), x.ndim)
        x = x.flip(dim) if reverse else x
        if exclusive:
            x = F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [1, 0], value=identity).narrow(dim, 0, x.size(dim))
        result = scan(x, dim).to(x.dtype)
        return result.flip(dim) if reverse else result

    return translate


def _over_classes(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def translate(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Before opset 13, the classes are all the axes from this one on.
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return translate


def _softmax(x: Tensor, axis: int) -> Tensor:
    """A row of minus infinity gives NaN, which exported attention then replaces. So that row gets no gradient."""
    scores, dim = read(x), wrap_dim(axis, x.ndim)
    if scores.edge is not None:
        # Only the history passes through the mask, so a trace without a backward pass has a plain softmax.
        masked = scores.eq(-math.inf).reduce("min", [dim]).where(-math.inf, scores)
        scores = Operand(scores.data, scores.type, masked.edge)
    return wrap(scores.apply("softmax", axis=dim))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    zeros = zeros_like(x)
    return zeros.scatter(axis, x.argmax(axis, True), 1) if x.size(axis) else zeros


TRANSLATIONS: Translations = {
    "ArgMax": _position(argmax),
    "ArgMin": _position(argmin),
    "CumProd": _running(cumprod, 1),
    "CumSum": _running(cumsum, 0),
    "Hardmax": _over_classes(_hardmax),
    "LogCumSumExp": lambda x, *, axis=0: logcumsumexp(x, axis),
    "LogSoftmax": _over_classes(log_softmax),
    "ReduceL1": _reduction(lambda x, axes: x.abs().sum(axes, True)),
    "ReduceL2": _reduction(lambda x, axes: x.norm(2, axes, True), needs_floats=True),
    "ReduceLogSum": _reduction(lambda x, axes: x.sum(axes, True).log(), needs_floats=True),
    "ReduceLogSumExp": _reduction(lambda x, axes: x.logsumexp(axes, True), needs_floats=True),
    "ReduceMax": _reduction(_by("max")),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(_by("min")),
    "ReduceProd": _reduction(_by("prod")),
    "ReduceSum": _reduction(_by("sum")),
    "ReduceSumSquare": _reduction(lambda x, axes: (x * x).sum(axes, True)),
    "Softmax": _over_classes(_softmax),
}
