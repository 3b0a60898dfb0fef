"""Fill parameters in place, without history."""

from __future__ import annotations

import math

from gradkiln._core.grad_mode import no_grad
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import wrap
from gradkiln._ops.creation import eye
from gradkiln._ops.random import Generator, generator_for, rand, randn, uniform
from gradkiln._ops.rearranging import cat
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F64, TensorType

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
_GAINS: dict[str, float] = {**dict.fromkeys(_LINEAR, 1), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
# Beyond this many standard deviations, float64 can hardly tell the normal distribution function from 1.
_FARTHEST_TAIL = 6


def _require_rank(name: str, tensor: Tensor, least: int, most: float = math.inf) -> None:
    if not least <= tensor.ndim <= most:
        wanted = f"at least {least}" if tensor.ndim < least else f"at most {most}"
        raise ValueError(f"{name} needs {wanted} dimensions, but got shape {list(tensor.shape)}")


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn uniformly from `a` to `b`."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn from a normal distribution."""
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with one number."""
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return constant_(tensor, 1)


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with the identity."""
    _require_rank("eye_", tensor, 2, 2)
    return tensor.copy_(eye(tensor.shape[0], tensor.shape[1]))


@no_grad()
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fill a convolution's weight so that each group passes on as many of its channels as it can."""
    _require_rank("dirac_", tensor, 3, 5)
    outputs, inputs, *window = tensor.shape
    if outputs % groups:
        raise ValueError(f"dirac_: {outputs} output channels do not divide into {groups} groups")
    tensor.zero_()[(..., *(size // 2 for size in window))] = eye(outputs // groups, inputs).repeat(groups, 1)
    return tensor


@no_grad()
def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Fill a matrix from a normal distribution, and zero the fraction `sparsity` of each column."""
    _require_rank("sparse_", tensor, 2, 2)
    ranks = rand(tensor.shape, generator=generator, dtype=F64, device=tensor.device).argsort(0)
    return normal_(tensor, 0, std, generator).masked_fill_(ranks < math.ceil(sparsity * len(tensor)), 0)


def _inverse_erf(y: Operand) -> Operand:
    """Start from Winitzki's closed form, which is good to three digits, and refine it by Newton's method."""
    log = ((1 - y) * (y + 1)).apply("log")
    middle = log / 2 + 2 / (math.pi * 0.147)
    x = ((middle * middle - log / 0.147).apply("sqrt") - middle).apply("abs").apply("sqrt") * y.apply("sign")
    for _ in range(2):
        x = x - (x.apply("erf") - y) * (x * x).exp() * (math.sqrt(math.pi) / 2)
    return x


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fill with numbers drawn from the part of a normal distribution that lies from `a` to `b`."""
    if not tensor.dtype.is_floating_point or a > b or std <= 0:
        raise RuntimeError(f"trunc_normal_ needs floats, a <= b and std > 0, not {tensor.dtype.name}, {a}, {b}, {std}")
    if max(a - mean, mean - b) > _FARTHEST_TAIL * std:
        raise NotImplementedError(f"trunc_normal_: {a} to {b} is over {_FARTHEST_TAIL} deviations from the mean")
    scale = std * math.sqrt(2)
    # Staying short of -1 and 1 keeps the inverse finite.
    low, high = (math.erf((bound - mean) / scale) * (1 - 2**-52) for bound in (a, b))
    levels = uniform(TensorType(F64, tuple(tensor.shape)), generator_for(generator, tensor.device)) * (high - low) + low
    return tensor.copy_(wrap(_inverse_erf(levels) * scale + mean).clamp(a, b))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor on a weight's deviation that makes up for an activation. `param` is a leaky slope."""
    if nonlinearity == "leaky_relu":
        if isinstance(param, bool) or not isinstance(param, int | float | None):
            raise ValueError(f"the negative slope must be a number, but got {param!r}")
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"there is no gain for the nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """The name is PyTorch's, which many models call although it is private."""
    _require_rank("a weight with a fan-in and a fan-out", tensor, 2)
    window = math.prod(tensor.shape[2:])
    return tensor.shape[1] * window, tensor.shape[0] * window


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', but got {mode!r}")
    fan_in, fan_out = _calculate_fan_in_and_fan_out(tensor)
    fan = fan_in if mode.lower() == "fan_in" else fan_out
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))


def _uniform_with_std(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill uniformly, with a variance of `gain ** 2` over the mean of the fan-in and the fan-out."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill from a normal distribution with the variance of `xavier_uniform_`."""
    return normal_(tensor, 0, _xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fill uniformly, with a variance of the activation's squared gain over the fan that `mode` names."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fill from a normal distribution with the variance of `kaiming_uniform_`."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def _orthonormal(rows: Tensor) -> Tensor:
    """Gram and Schmidt's process by halves, so that most of the work is in large products."""
    if len(rows) == 1:
        return rows / rows.norm()
    upper, lower = rows.chunk(2)
    upper = _orthonormal(upper)
    for _ in range(2):  # the second projection removes what rounding left after the first
        lower = lower - lower @ upper.T @ upper
    return cat([upper, _orthonormal(lower)])


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Fill with `gain` times random orthonormal rows, or columns if those are fewer. Later dimensions are columns."""
    _require_rank("orthogonal_", tensor, 2)
    if not tensor.dtype.is_floating_point:
        raise NotImplementedError(f"orthogonal_ is not implemented for {tensor.dtype.name}")
    if not tensor.numel():
        return tensor
    rows, columns = len(tensor), tensor.numel() // len(tensor)
    basis = _orthonormal(randn(sorted((rows, columns)), generator=generator, dtype=F64, device=tensor.device)) * gain
    return tensor.copy_((basis if rows <= columns else basis.T).reshape(tensor.shape))
