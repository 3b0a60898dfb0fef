"""Layer and batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln._core.grad_mode import no_grad
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops.arguments import integers
from gradkiln._tensor import Tensor
from gradkiln.ir.types import Shape, TensorType


def _check(name: str, input: Tensor, shape: Shape, **others: Tensor | None) -> None:
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"{name} is not implemented for {input.dtype.name}")
    expected = TensorType(input.dtype, shape)
    for role, other in others.items():
        if other is not None and read(other).type != expected:
            raise RuntimeError(f"{name}: expected {role} of type {expected}, but got {read(other).type}")


def _affine(y: Operand, weight: Tensor | None, bias: Tensor | None, shape: Shape) -> Tensor:
    y = y if weight is None else y * read(weight).reshape(shape)
    return wrap(y if bias is None else y + read(bias).reshape(shape))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last dimensions mean 0 and variance 1, and then scale and shift each element."""
    shape = integers([normalized_shape])
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(f"layer_norm: an input of shape {list(input.shape)} does not end in {list(shape)}")
    _check("layer_norm", input, shape, weight=weight, bias=bias)
    axes = tuple(range(input.ndim - len(shape), input.ndim))
    return _affine(read(input).apply("normalize", axes=axes, eps=float(eps)), weight, bias, shape)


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
    channels = input.size(1)
    _check(
        "batch_norm", input, (channels,), running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    x, axes, shape = read(input), (0, *range(2, input.ndim)), (channels, *(1,) * (input.ndim - 2))
    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("batch_norm needs running_mean and running_var in evaluation mode")
        mean, variance = (read(statistic.detach()).reshape(shape) for statistic in (running_mean, running_var))
        return _affine((x - mean) * (1 / (variance + eps).apply("sqrt")), weight, bias, shape)
    if input.numel() == channels:
        raise ValueError(f"expected more than 1 value per channel when training, but got shape {list(input.shape)}")
    result = _affine(x.apply("normalize", axes=axes, eps=float(eps)), weight, bias, shape)
    with no_grad():
        for running, statistic in ((running_mean, input.mean), (running_var, input.var)):
            if running is not None and input.numel():
                running.lerp_(statistic(axes), momentum)
    return result
