"""Activations. Where one has a kink, its gradient there takes the side that PyTorch's does."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import element_type, read, shape_of, write
from gradkiln._ops.arguments import check_fits
from gradkiln._ops.autocast import follows_autocast
from gradkiln._ops.pointwise import elementwise
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import broadcasts_to
from gradkiln.ir.types import BOOL, F32, U8, DType

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _require_floats(name: str, input: Tensor) -> None:
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"{name} is not implemented for {input.dtype.name}")


def activate(
    name: str, compute: Callable[[Operand], Operand], input: Tensor, inplace: bool = False, *, integers: bool = False
) -> Tensor:
    """Apply `compute` to each element of a tensor of floats, or also of `integers`."""
    if not integers or input.dtype is BOOL:
        _require_floats(name, input)
    if not inplace:
        return elementwise(compute, input)
    write(input, compute(read(input)))
    return input


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return the positive part of each element."""
    return input.relu_() if inplace else input.relu()


def relu_(input: Tensor) -> Tensor:
    """The in-place form of `relu`."""
    return relu(input, inplace=True)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Scale the negative elements by `negative_slope`."""
    return activate("leaky_relu", lambda x: (x > 0).where(x, x * negative_slope), input, inplace)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """The in-place form of `leaky_relu`."""
    return leaky_relu(input, negative_slope, inplace=True)


@follows_autocast
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Scale the negative elements by `weight`: one slope in all, or one for each channel of dimension 1."""
    _require_floats("prelu", input)
    channels, count = shape_of(input)[1] if input.ndim > 1 else 1, math.prod(shape_of(weight))
    if weight.ndim > 1 or not broadcasts_to((count,), (channels,)) or weight.dtype is not input.dtype:
        raise RuntimeError(f"prelu: a weight of type {read(weight).type} does not fit an input {read(input).type}")
    slopes = weight.reshape((count, *(1,) * (input.ndim - 2)) if input.ndim else ())
    return elementwise(lambda x, slope: (x > 0).where(x, x * slope), input, slopes)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """Replace the elements that do not exceed `threshold` by `value`."""
    check_fits(threshold, F32 if element_type(input).is_narrow else input.dtype)
    check_fits(value, input.dtype)
    return activate("threshold", lambda x: (x <= threshold).where(x.full(value), x), input, inplace, integers=True)


def threshold_(input: Tensor, threshold: float, value: float) -> Tensor:
    """The in-place form of `threshold`."""
    return _threshold(input, threshold, value, inplace=True)


# The function and its parameter share a name.
_threshold = threshold


def _clipped(x: Operand, low: float, high: float) -> Operand:
    """Unlike `clamp`, this passes no gradient at the bounds themselves."""
    return (x <= low).where(x.full(low), (x >= high).where(x.full(high), x))


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Limit each element to the range from `min_val` to `max_val`."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} exceeds max_val {max_val}")
    if element_type(input) is U8 and min_val < 0:
        raise RuntimeError(f"hardtanh: uint8 cannot hold min_val {min_val}")
    for bound in (min_val, max_val):
        check_fits(bound, input.dtype)
    return activate("hardtanh", lambda x: _clipped(x, min_val, max_val), input, inplace, integers=True)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """The in-place form of `hardtanh`."""
    return hardtanh(input, min_val, max_val, inplace=True)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Limit each element to the range from 0 to 6."""
    return hardtanh(input, 0, 6, inplace)


def _ramp(x: Operand) -> Operand:
    return _clipped(x + 3, 0, 6) / 6


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Rise in a straight line from 0 at -3 to 1 at 3."""
    return activate("hardsigmoid", _ramp, input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return each element times its `hardsigmoid`."""
    return activate("hardswish", lambda x: x * _ramp(x), input, inplace)


def exponential_unit(x: Operand, alpha: float, rate: float = 1) -> Operand:
    """Replace each negative `x` by `alpha * (exp(rate * x) - 1)`."""
    positive = x > 0
    # An overflow in the branch not taken would turn its zero gradient into NaN.
    return positive.where(x, (positive.where(0, x) * rate).apply("expm1") * alpha)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Replace each negative `x` by `alpha * (exp(x) - 1)`."""
    return activate("elu", lambda x: exponential_unit(x, alpha), input, inplace)


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """The in-place form of `elu`."""
    return elu(input, alpha, inplace=True)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Replace each negative `x` by `alpha * (exp(x / alpha) - 1)`, whose slope at 0 is 1."""
    if not alpha:
        raise RuntimeError("celu divides by alpha, which must not be 0")
    return activate("celu", lambda x: exponential_unit(x, alpha, 1 / alpha), input, inplace)


def celu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """The in-place form of `celu`."""
    return celu(input, alpha, inplace=True)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return the multiple of `elu` that keeps a mean of 0 and a variance of 1."""
    return activate("selu", lambda x: exponential_unit(x, _SELU_ALPHA) * _SELU_SCALE, input, inplace)


def selu_(input: Tensor) -> Tensor:
    """The in-place form of `selu`."""
    return selu(input, inplace=True)


def log1p_exp(x: Operand) -> Operand:
    """Return `log(1 + exp(x))` without overflow. Both terms branch alike, so every derivative is right at 0."""
    positive = x > 0
    return positive.where(x, 0) + positive.where(-x, x).exp().apply("log1p")


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` exceeds `threshold`."""
    return activate("softplus", lambda x: (x * beta > threshold).where(x, log1p_exp(x * beta) / beta), input)


def logsigmoid(input: Tensor) -> Tensor:
    """Return the logarithm of the sigmoid, computed stably."""
    return activate("logsigmoid", lambda x: -log1p_exp(-x), input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x * tanh(softplus(x))` for each element."""
    return activate("mish", lambda x: x * log1p_exp(x).apply("tanh"), input, inplace)


def softsign(input: Tensor) -> Tensor:
    """Return `x / (1 + |x|)` for each element."""
    return elementwise(lambda x: x / (x.apply("abs") + 1), input, floating=True)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return each element times its sigmoid."""
    return activate("silu", lambda x: x * x.apply("sigmoid"), input, inplace)


def _tanh_gelu(x: Operand) -> Operand:
    return x * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") * 0.5 + 0.5)


def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    """Return the Gaussian error linear unit: exact, or with `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', but got {approximate!r}")
    return activate("gelu", _tanh_gelu if approximate == "tanh" else lambda x: x.apply("gelu"), input)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """Multiply the first half of `dim` by the sigmoid of the second half."""
    _require_floats("glu", input)
    if not input.ndim or input.size(dim) % 2:
        raise RuntimeError(f"glu cannot halve dimension {dim} of shape {list(input.shape)}")
    return elementwise(lambda value, gate: value * gate.apply("sigmoid"), *input.chunk(2, dim))


def _class_dim(input: Tensor, dim: int | None, stacklevel: int) -> int:
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warnings.warn(f"no dimension was given, so dim={dim} is assumed; pass it explicitly", stacklevel=stacklevel)
    return dim


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """Turn scores along `dim` into probabilities. Without `dim`, guess it from the rank, and warn."""
    return input.softmax(_class_dim(input, dim, _stacklevel), dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """Return the logarithm of `softmax`, computed stably."""
    return input.log_softmax(_class_dim(input, dim, _stacklevel), dtype)
