"""Layers that give their input mean 0 and variance 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from gradkiln._ops.arguments import integers
from gradkiln._ops.creation import ones, tensor, zeros
from gradkiln._tensor import Tensor
from gradkiln.ir.types import DType
from gradkiln.nn import functional
from gradkiln.nn._modules.module import Module
from gradkiln.nn.parameter import Parameter


class LayerNorm(Module):
    """Normalises over the last dimensions, and then scales and shifts each element."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = integers([normalized_shape])
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        for name, make, wanted in (("weight", ones, True), ("bias", zeros, bias)):
            data = make(self.normalized_shape, dtype=dtype, device=device)
            self.register_parameter(name, Parameter(data) if elementwise_affine and wanted else None)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each row."""
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        """Return the settings."""
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class _BatchNorm(Module):
    _RANKS: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        for name, make in (("weight", ones), ("bias", zeros)):
            self.register_parameter(name, Parameter(make(num_features, dtype=dtype, device=device)) if affine else None)
        for name, make in (("running_mean", zeros), ("running_var", ones)):
            self.register_buffer(name, make(num_features, dtype=dtype, device=device) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", tensor(0) if track_running_stats else None)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel: by the batch in training mode, and otherwise by the running statistics."""
        if input.ndim not in self._RANKS:
            raise ValueError(f"expected {' or '.join(f'{n}D' for n in self._RANKS)} input (got {input.ndim}D input)")
        tracks = self.training and self.track_running_stats and self.num_batches_tracked is not None
        momentum: Any = self.momentum
        if momentum is None:
            momentum = 1 / (self.num_batches_tracked + 1).double() if tracks else 0.0
        mean, var = (self.running_mean, self.running_var) if tracks or not self.training else (None, None)
        by_batch = self.training or self.running_mean is None
        result = functional.batch_norm(input, mean, var, self.weight, self.bias, by_batch, momentum, self.eps)
        if tracks:
            self.num_batches_tracked.add_(1)
        return result

    def extra_repr(self) -> str:
        """Return the settings."""
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}"


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of `(batch, channels)` or `(batch, channels, length)`."""

    _RANKS = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of `(batch, channels, height, width)`."""

    _RANKS = (4,)
