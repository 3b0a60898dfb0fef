"""Activations as layers."""

from __future__ import annotations

from typing import Any

from gradkiln._ops.creation import empty
from gradkiln._tensor import Tensor
from gradkiln.ir.types import DType
from gradkiln.nn import functional
from gradkiln.nn._modules.configured import Configured
from gradkiln.nn._modules.module import Module
from gradkiln.nn._options import refuse_options
from gradkiln.nn.init import constant_
from gradkiln.nn.parameter import Parameter


class _InPlace(Configured):
    """An activation whose one setting is whether it overwrites its input."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_InPlace):
    """The positive part."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.relu`."""
        return functional.relu(input, self.inplace)


class LeakyReLU(Configured):
    """Scales negative elements by `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope = negative_slope
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.leaky_relu`."""
        return functional.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(Configured):
    """Scales negative elements by a learnt slope: one in all, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.num_parameters = num_parameters
        self.init = init
        self.weight = Parameter(empty(num_parameters, dtype=dtype, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.prelu`."""
        return functional.prelu(input, self.weight)


class Threshold(Configured):
    """Replaces the elements that do not exceed `threshold` by `value`."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__()
        self.threshold = threshold
        self.value = value
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.threshold`."""
        return functional.threshold(input, self.threshold, self.value, self.inplace)


class Hardtanh(Configured):
    """Limits each element to a range."""

    def __init__(
        self,
        min_val: float = -1.0,
        max_val: float = 1.0,
        inplace: bool = False,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        super().__init__()
        refuse_options("use min_val and max_val instead", min_value=min_value, max_value=max_value)
        if max_val <= min_val:
            raise AssertionError(f"max_val {max_val} must exceed min_val {min_val}")
        self.min_val = min_val
        self.max_val = max_val
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.hardtanh`."""
        return functional.hardtanh(input, self.min_val, self.max_val, self.inplace)


class ReLU6(Hardtanh):
    """Limits each element to the range from 0 to 6."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)


class Hardsigmoid(_InPlace):
    """A straight line from 0 at -3 to 1 at 3."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.hardsigmoid`."""
        return functional.hardsigmoid(input, self.inplace)


class Hardswish(_InPlace):
    """Each element times its hard sigmoid."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.hardswish`."""
        return functional.hardswish(input, self.inplace)


class ELU(Configured):
    """The exponential linear unit."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha = alpha
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.elu`."""
        return functional.elu(input, self.alpha, self.inplace)


class CELU(Configured):
    """The exponential linear unit with a continuous slope."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha = alpha
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.celu`."""
        return functional.celu(input, self.alpha, self.inplace)


class SELU(_InPlace):
    """The exponential linear unit that keeps mean 0 and variance 1."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.selu`."""
        return functional.selu(input, self.inplace)


class Softplus(Configured):
    """A smooth positive part."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta = beta
        self.threshold = threshold

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.softplus`."""
        return functional.softplus(input, self.beta, self.threshold)


class LogSigmoid(Module):
    """The logarithm of the logistic function."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.logsigmoid`."""
        return functional.logsigmoid(input)


class Mish(_InPlace):
    """Each element times the hyperbolic tangent of its softplus."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.mish`."""
        return functional.mish(input, self.inplace)


class Softsign(Module):
    """Each element over 1 plus its absolute value."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.softsign`."""
        return functional.softsign(input)


class SiLU(_InPlace):
    """Each element times its sigmoid."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.silu`."""
        return functional.silu(input, self.inplace)


class GELU(Configured):
    """The Gaussian error linear unit: exact, or with `approximate="tanh"`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.gelu`."""
        return functional.gelu(input, approximate=self.approximate)


class GLU(Configured):
    """Gates the first half of `dim` by the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.glu`."""
        return functional.glu(input, self.dim)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.tanh`."""
        return functional.tanh(input)


class Sigmoid(Module):
    """The logistic function."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.sigmoid`."""
        return functional.sigmoid(input)


class Softmax(Configured):
    """Turns scores along `dim` into probabilities."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.softmax`."""
        return functional.softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(Configured):
    """Turns scores along `dim` into log-probabilities."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        """Apply `functional.log_softmax`."""
        return functional.log_softmax(input, self.dim, _stacklevel=5)
