"""Normalisation.

The `native` forms also return the mean and the inverse deviation, which their backward ops take. PyTorch's graphs give
those the input's dtype. A narrow float is too coarse for the mean, so the backward ops then compute it again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import as_dim, impl_of, read, shape_of, wrap
from gradkiln._ops.creation import empty
from gradkiln._pytorch.operators.nn.arguments import floats_of_one_dtype
from gradkiln._pytorch.operators.nn.gradients import gradient_from_results, pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.types import Shape
from gradkiln.nn import functional
from gradkiln.nn.functional._precision import widened

translates("rms_norm", accepts=floats_of_one_dtype)(functional.rms_norm)


def _statistics(x: Operand, axes: Shape, eps: float, shape: Shape) -> list[Tensor]:
    """Return the mean and the inverse deviation. Compiled, they share the sums of the normalisation itself."""
    _, scale = x.emit("normalize", (x,), {"axes": axes, "eps": float(eps)})
    return [wrap(statistic.reshape(shape)) for statistic in (x.mean(axes), scale)]


def _reduced(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _wide(tensor: Tensor, shape: Shape) -> Operand:
    return read(widened(tensor)).reshape(shape)


def _normalized(input: Tensor, shape: Shape, axes: Shape, mean: Tensor, scale: Tensor) -> tuple[Operand, Operand]:
    """Return the input, in `shape`, as the forward pass normalised it, and the factor that did so."""
    x = _wide(input, shape)
    centre, factor = (_wide(statistic, _reduced(shape, axes)) for statistic in (mean, scale))
    return (x - (x.mean(axes) if mean.dtype.is_narrow else centre)) * factor, factor


def _gradients(
    grad: Tensor,
    y: Operand,
    scale: Operand,
    axes: Shape | None,
    weight: Tensor | None,
    shared: Sequence[int],
    like: Tensor,
) -> list[Tensor]:
    """Return the gradients of the input, the weight and the bias.

    `y` was normalised over `axes`, or else by fixed statistics. The parameters are the same along the axes `shared`,
    and have the dtype and the shape of `like`.
    """
    g = _wide(grad, y.shape)
    g_y = g if weight is None else g * _wide(weight, _reduced(y.shape, shared))
    g_x = g_y * scale if axes is None else gradient_from_results("normalize", g_y, y, scale, axes=axes)
    for_input = wrap(g_x.reshape(shape_of(grad)).unrounded(grad.dtype), impl_of(grad).layout)
    return [for_input, *(wrap(x.sum(shared).reshape(shape_of(like)).unrounded(like.dtype)) for x in (g * y, g))]


def _parameter(grad: Tensor, shape: Shape, *given: Tensor | None) -> Tensor:
    """Return the first parameter that there is, or else a tensor of the type that one would have."""
    present = [tensor for tensor in given if tensor is not None]
    return present[0] if present else empty(shape, dtype=grad.dtype)


@translates("layer_norm")
def _layer_norm(
    input: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float, cudnn: bool
) -> Tensor:
    return functional.layer_norm(input, shape, weight, bias, eps)


@translates("native_layer_norm")
def _native_layer_norm(
    input: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    axes = tuple(range(input.ndim - len(shape), input.ndim))
    statistics = _statistics(read(input).detached(), axes, eps, _reduced(shape_of(input), axes))
    return [functional.layer_norm(input, shape, weight, bias, eps), *statistics]


@translates("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    shape: Shape,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Any,
) -> list[Tensor]:
    lead = input.ndim - len(shape)
    axes = tuple(range(lead, input.ndim))
    y, factor = _normalized(input, shape_of(input), axes, mean, scale)
    return _gradients(grad, y, factor, axes, weight, range(lead), _parameter(grad, shape, weight, bias))


@translates("group_norm")
def _group_norm(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, cudnn: bool
) -> Tensor:
    return functional.group_norm(input, groups, weight, bias, eps)


def _in_groups(input: Tensor, groups: int) -> Shape:
    """Return `[batch, groups, channels of a group, pixels]`."""
    batch, channels, *sizes = shape_of(input)
    return batch, as_dim(groups), channels // as_dim(groups), math.prod(sizes)


@translates("native_group_norm")
def _native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> list[Tensor]:
    shape = _in_groups(input, groups)
    statistics = _statistics(read(input).reshape((*shape[:2], math.prod(shape[2:]))), (2,), eps, shape[:2])
    return [functional.group_norm(input, groups, weight, bias, eps), *statistics]


@translates("native_group_norm_backward")
def _group_norm_backward(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    mask: Any,
) -> list[Tensor]:
    y, factor = _normalized(input, _in_groups(input, groups), (2, 3), mean, scale)
    parameter = _parameter(grad, (channels,), weight)
    # Unlike its kin, this op is inferred to give the input's gradient the dtype of the weight.
    return _gradients(grad.to(parameter.dtype), y, factor, (2, 3), weight, (0, 3), parameter)


@translates("instance_norm")
def _instance_norm(
    input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, momentum: float, eps: float, cudnn: bool
) -> Tensor:
    return functional.instance_norm(input, mean, variance, weight, bias, own, momentum, eps)


@translates("batch_norm")
def _batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool = False,
) -> Tensor:
    return functional.batch_norm(input, mean, variance, weight, bias, training, momentum, eps)


def _all_but_channels(input: Tensor) -> Shape:
    return 0, *range(2, input.ndim)


@translates("native_batch_norm _native_batch_norm_legit")
def _native_batch_norm(
    input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> list[Tensor]:
    result = _batch_norm(input, weight, bias, mean, variance, training, momentum, eps)
    if not training:
        return [result, input.new_empty(0), input.new_empty(0)]
    return [result, *_statistics(read(input).detached(), _all_but_channels(input), eps, shape_of(input)[1:2])]


@translates("_native_batch_norm_legit.no_stats")
def _untracked_batch_norm(input: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Tensor]:
    return _native_batch_norm(input, weight, bias, None, None, *settings)


@translates("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(
    input: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *settings: Any
) -> list[Tensor]:
    return _native_batch_norm(input, weight, bias, mean, variance, False, *settings)


@translates("_native_batch_norm_legit_functional")
def _functional_batch_norm(
    input: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *settings: Any
) -> list[Tensor]:
    # PyTorch infers float32 for the new statistics of a narrow float, and the parameters must be of their type.
    weight, bias = (None if parameter is None else widened(parameter) for parameter in (weight, bias))
    mean, variance = widened(mean).clone(), widened(variance).clone()
    return [*_native_batch_norm(input, weight, bias, mean, variance, *settings), mean, variance]


@translates("native_batch_norm_backward")
def _batch_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_variance: Any,
    mean: Any,
    scale: Any,
    training: bool,
    eps: float,
    mask: Any,
) -> list[Tensor]:
    axes, shape = _all_but_channels(input), shape_of(input)
    if not training:
        mean, scale = widened(running_mean), (widened(running_variance) + eps).rsqrt()
    y, factor = _normalized(input, shape, axes, mean, scale)
    return _gradients(grad, y, factor, axes if training else None, weight, axes, _parameter(grad, shape[1:2], weight))


def _norms(v: Tensor, dim: int) -> Tensor:
    """Return the length of each slice along `dim`, or of the whole if that is -1."""
    x = read(widened(v))
    axes = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    return wrap((x * x).sum(axes).apply("sqrt"))


@translates("_weight_norm", accepts=floats_of_one_dtype)
def _weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return (widened(v) * (widened(g) / _norms(v, dim))).to(v.dtype)


@translates("_weight_norm_interface", accepts=floats_of_one_dtype)
def _weight_norm_interface(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _weight_norm(v, g, dim), _norms(v, dim)


@translates("_weight_norm_interface_backward")
def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> list[Tensor]:
    return pulled_back(lambda v, g: _weight_norm(v, g, dim), grad, v, g)
