"""Normalisation: to mean 0 and variance 1 over various dimensions, or to length 1."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradkiln._core.grad_mode import no_grad
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import as_dim, element_type, read, shape_of, wrap
from gradkiln._ops.arguments import common_dtype, integers
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import broadcast_shapes, same_shape, same_type
from gradkiln.ir.sizes import Dim, holds, possible
from gradkiln.ir.types import F32, F64, I64, Shape, TensorType
from gradkiln.nn._options import refuse_options
from gradkiln.nn.functional._precision import widened


def _check(name: str, input: Tensor, shape: Shape, **others: Tensor | None) -> None:
    if not element_type(input).is_floating_point:
        raise NotImplementedError(f"{name} is not implemented for {input.dtype.name}")
    given = {role: read(other).type for role, other in others.items() if other is not None}
    # As in PyTorch, narrow floats may be normalised with parameters and statistics that are all float32.
    is_mixed = input.dtype.is_narrow and all(type.dtype is F32 for type in given.values())
    expected = TensorType(F32 if is_mixed else input.dtype, shape)
    for role, type in given.items():
        if not same_type(type, expected):
            raise RuntimeError(f"{name}: expected {role} of type {expected}, but got {type}")


def _parameter(tensor: Tensor, x: Operand, shape: Shape) -> Operand:
    return read(tensor).unrounded(x.dtype).reshape(shape)


def _affine(y: Operand, weight: Tensor | None, bias: Tensor | None, shape: Shape) -> Tensor:
    y = y if weight is None else y * _parameter(weight, y, shape)
    return wrap(y if bias is None else y + _parameter(bias, y, shape))


def _trailing(name: str, input: Tensor, sizes: Sequence[int], **others: Tensor | None) -> tuple[Shape, Shape]:
    """Return the checked sizes of the last dimensions, and their axes."""
    shape = integers([sizes])
    if not shape or not same_shape(shape_of(input)[-len(shape) :], shape):
        raise RuntimeError(f"{name}: an input of shape {list(input.shape)} does not end in {list(shape)}")
    _check(name, input, shape, **others)
    return shape, tuple(range(input.ndim - len(shape), input.ndim))


def _per_channel(name: str, input: Tensor, **others: Tensor | None) -> Shape:
    """Return the shape in which checked values, one for each channel, broadcast over the input."""
    channels = as_dim(input.size(1))
    _check(name, input, (channels,), **others)
    return (channels, *(1,) * (input.ndim - 2))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last dimensions mean 0 and variance 1, and then scale and shift each element."""
    shape, axes = _trailing("layer_norm", input, normalized_shape, weight=weight, bias=bias)
    return _affine(read(input).apply("normalize", axes=axes, eps=float(eps)), weight, bias, shape)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide the last dimensions by their root mean square. `eps` defaults to the precision of the arithmetic."""
    shape, axes = _trailing("rms_norm", input, normalized_shape, weight=weight)
    if eps is None:
        eps = 2.0 ** (-52 if input.dtype is F64 else -23)
    x = read(input)
    return _affine(x * (1 / ((x * x).mean(axes) + eps).apply("sqrt")), weight, None, shape)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample's groups of consecutive channels, and then scale and shift each channel."""
    x, num_groups = read(input), as_dim(num_groups)
    if input.ndim < 2 or num_groups <= 0 or x.shape[1] % num_groups:
        raise RuntimeError(f"group_norm cannot divide dimension 1 of {list(input.shape)} into {num_groups} groups")
    shape = _per_channel("group_norm", input, weight=weight, bias=bias)
    groups = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups * math.prod(x.shape[2:])))
    return _affine(groups.apply("normalize", axes=(2,), eps=float(eps)).reshape(x.shape), weight, bias, shape)


def _unbiased_variance(input: Tensor, axes: Shape) -> Tensor:
    """Unlike `var`, this stays in the input's precision, and so shares its sums with the normalisation."""
    x = read(input)
    centred = x - x.mean(axes)
    return wrap((centred * centred).sum(axes) / (math.prod(x.shape[axis] for axis in axes) - 1)).squeeze(axes)


def _update(running: Tensor, found: Tensor, momentum: float, count: Dim) -> None:
    """Move a running statistic toward one that was found in `count` elements, unless there were none."""
    new = widened(running).lerp(found, momentum)
    if possible(count == 0):
        old = read(widened(running))
        new = wrap(old.full(count, TensorType(I64, ())).eq(0).where(old, read(new)))
    running.copy_(new)


def _channel_norm(
    name: str,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    axes: Shape | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalise over `axes` and update the running statistics, or without `axes` normalise by those."""
    shape = _per_channel(name, input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    x = read(input)
    if axes is None:
        if running_mean is None or running_var is None:
            raise RuntimeError(f"{name} needs running_mean and running_var in evaluation mode")
        mean, variance = (_parameter(statistic.detach(), x, shape) for statistic in (running_mean, running_var))
        # One factor and one term a channel, as in PyTorch. Frozen, both fold to constants.
        scale = 1 / (variance + eps).apply("sqrt")
        scale = scale if weight is None else scale * _parameter(weight, x, shape)
        return wrap(x * scale + (-mean * scale if bias is None else _parameter(bias, x, shape) - mean * scale))
    if holds(math.prod(x.shape[axis] for axis in axes) == 1):
        raise ValueError(f"expected more than 1 value per channel when training, but got shape {list(input.shape)}")
    result = _affine(x.apply("normalize", axes=axes, eps=float(eps)), weight, bias, shape)
    with no_grad():
        for running, statistic in ((running_mean, Tensor.mean), (running_var, _unbiased_variance)):
            if running is not None and not x.type.is_empty:
                found = statistic(widened(input), axes)
                _update(running, found if 0 in axes else found.mean(0), momentum, x.type.numel)
    return result


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of dimension 1. If `training`, use the batch and update the running statistics."""
    if same_shape(shape_of(input), (0,)):
        # It has no channels, but PyTorch lets it pass.
        return input.clone()
    axes = (0, *range(2, input.ndim)) if training else None
    return _channel_norm("batch_norm", input, running_mean, running_var, weight, bias, axes, momentum, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample: by itself if `use_input_stats`, or else by the running statistics."""
    axes = tuple(range(2, input.ndim)) if use_input_stats else None
    return _channel_norm("instance_norm", input, running_mean, running_var, weight, bias, axes, momentum, eps)


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """Divide the vectors along `dim` by their `p`-norm, or by `eps` if that is larger."""
    refuse_options("use the result of normalize", out=out)
    x = widened(input)
    return (x / x.norm(p, dim, keepdim=True).clamp(min=eps)).to(input.dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between vectors along `dim`, after broadcasting. No length is less than `eps`."""
    dtype, shape = common_dtype((x1, x2)), broadcast_shapes(shape_of(x1), shape_of(x2))
    a, b = (normalize(widened(x.to(dtype)).expand(shape), 2, dim, eps) for x in (x1, x2))
    return (a * b).sum(dim).to(dtype)
