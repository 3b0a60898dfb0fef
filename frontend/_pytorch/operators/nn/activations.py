"""Activations and softmax."""

from __future__ import annotations

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._ops import reductions
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.pointwise import elementwise
from gradkiln._ops.random import rand_like
from gradkiln._pytorch.operators.nn.arguments import floats_of_one_dtype
from gradkiln._pytorch.operators.nn.gradients import backward_of, gradient_from_results, pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.ops.neural import safe_softmax
from gradkiln.ir.types import F32, DType
from gradkiln.nn import functional
from gradkiln.nn.functional._activations import activate, exponential_unit

for _name in ("gelu", "glu", "hardsigmoid", "hardswish", "mish", "silu", "softplus"):
    translates(_name)(getattr(functional, _name))
    translates(f"{_name}_backward")(backward_of(getattr(functional, _name)))

translates("celu")(functional.celu)
translates("leaky_relu")(functional.leaky_relu)
translates("log_sigmoid")(functional.logsigmoid)
translates("prelu")(functional.prelu)
translates("relu6")(functional.relu6)
translates("selu")(functional.selu)
translates("threshold")(functional.threshold)
translates("hardtanh", accepts=lambda input, low, high: low <= high)(functional.hardtanh)
translates("softmax.int special_softmax")(reductions.softmax)
translates("log_softmax.int special_log_softmax")(reductions.log_softmax)


@translates("elu")
def _elu(input: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return activate("elu", lambda x: exponential_unit(x, alpha, input_scale) * scale, input)


@translates("_prelu_kernel")
def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    return elementwise(lambda x, slope: (x > 0).where(x, x * slope), input, weight)


@translates("rrelu")
def _rrelu(input: Tensor, lower: float, upper: float, training: bool, generator: None) -> Tensor:
    return _rrelu_with_slopes(input, input, lower, upper, training, generator)[0]


@translates("rrelu_with_noise_functional")
def _rrelu_with_slopes(
    input: Tensor, slopes: Tensor, lower: float, upper: float, training: bool, generator: None
) -> tuple[Tensor, Tensor]:
    if not training:
        return functional.leaky_relu(input, (lower + upper) / 2), slopes
    drawn = (rand_like(input) * (upper - lower) + lower).masked_fill(input > 0, 1)
    return input * drawn, drawn


@translates("hardshrink")
def _hardshrink(input: Tensor, lambd: float) -> Tensor:
    return activate("hardshrink", lambda x: (x.apply("abs") <= lambd).where(0, x), input)


@translates("softshrink")
def _softshrink(input: Tensor, lambd: float) -> Tensor:
    return activate(
        "softshrink", lambda x: (x.apply("abs") <= lambd).where(0, x - (x > 0).where(x.full(lambd), -lambd)), input
    )


translates("hardshrink_backward")(backward_of(_hardshrink))
translates("softshrink_backward")(backward_of(_softshrink))


@translates("log_sigmoid_forward")
def _log_sigmoid(input: Tensor) -> tuple[Tensor, Tensor]:
    return functional.logsigmoid(input), (-input.detach().abs()).exp()


@translates("log_sigmoid_backward")
def _log_sigmoid_backward(grad: Tensor, input: Tensor, buffer: Tensor) -> Tensor:
    return pulled_back(functional.logsigmoid, grad, input)[0]


@translates("threshold_backward")
def _threshold_backward(grad: Tensor, input: Tensor, threshold: float) -> Tensor:
    return elementwise(lambda x, g: (x <= threshold).where(0, g), input, grad)


@translates("hardtanh_backward")
def _hardtanh_backward(grad: Tensor, input: Tensor, low: float, high: float) -> Tensor:
    return elementwise(lambda g, x: ((x <= low) | (x >= high)).where(0, g), grad, input)


@translates("leaky_relu_backward")
def _leaky_relu_backward(grad: Tensor, input: Tensor, slope: float, is_result: bool) -> Tensor:
    return elementwise(lambda x, g: (x > 0).where(g, g * slope), input, grad)


@translates("sigmoid_backward", accepts=floats_of_one_dtype)
def _sigmoid_backward(grad: Tensor, result: Tensor) -> Tensor:
    return elementwise(lambda g, y: gradient_from_results("sigmoid", g, y), grad, result)


@translates("tanh_backward", accepts=floats_of_one_dtype)
def _tanh_backward(grad: Tensor, result: Tensor) -> Tensor:
    return elementwise(lambda g, y: gradient_from_results("tanh", g, y), grad, result)


@translates("_softmax")
def _softmax(input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return reductions.softmax(input, dim, F32 if half_to_float else None)


@translates("_log_softmax")
def _log_softmax(input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return reductions.log_softmax(input, dim, F32 if half_to_float else None)


def _with_an_axis(tensor: Tensor) -> Operand:
    return read(tensor).reshape(shape_of(tensor) or (1,))


@translates("_safe_softmax")
def _safe_softmax(input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    scores = _with_an_axis(input).cast(dtype or input.dtype)
    return wrap(safe_softmax(scores, wrap_dim(dim, input.ndim)).reshape(shape_of(input)))


def _softmax_backward(op: str, grad: Tensor, result: Tensor, dim: int, input_dtype: DType) -> Tensor:
    g, y = _with_an_axis(grad), _with_an_axis(result)
    gradient = gradient_from_results(op, g, y, axis=wrap_dim(dim, grad.ndim))
    return wrap(gradient.reshape(shape_of(grad)).unrounded(input_dtype))


translates("_softmax_backward_data")(lambda *args: _softmax_backward("softmax", *args))
translates("_log_softmax_backward_data")(lambda *args: _softmax_backward("log_softmax", *args))
