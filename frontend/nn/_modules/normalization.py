"""Layers that normalise their input, and then scale and shift it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from gradkiln._ops.arguments import integers
from gradkiln._ops.creation import ones, tensor, zeros
from gradkiln._tensor import Tensor
from gradkiln.ir.types import DType, Shape
from gradkiln.nn import functional, init
from gradkiln.nn._modules.configured import Configured
from gradkiln.nn.parameter import Parameter


class _Affine(Configured):
    """A layer with an optional weight and bias of one shape."""

    def __init__(self, shape: Shape, affine: bool, bias: bool, device: Any, dtype: DType | None) -> None:
        super().__init__()
        for name, make, wanted in (("weight", ones, affine), ("bias", zeros, affine and bias)):
            self.register_parameter(name, Parameter(make(shape, dtype=dtype, device=device)) if wanted else None)

    def reset_parameters(self) -> None:
        """Set the weight to ones and the bias to zeros."""
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)


class LayerNorm(_Affine):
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
        super().__init__(integers([normalized_shape]), elementwise_affine, bias, device, dtype)
        self.normalized_shape = integers([normalized_shape])
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each row."""
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Affine):
    """Divides the last dimensions by their root mean square, and then scales each element."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(integers([normalized_shape]), elementwise_affine, False, device, dtype)
        self.normalized_shape = integers([normalized_shape])
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        """Normalise each row."""
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Affine):
    """Normalises each sample's groups of channels, and then scales and shifts each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_channels,), affine, bias, device, dtype)
        if num_channels % num_groups:
            raise ValueError(f"{num_channels} channels do not divide into {num_groups} groups")
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each group."""
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _ChannelNorm(_Affine):
    """Normalises each channel, and may keep running statistics."""

    _RANKS: ClassVar[tuple[int, ...]]
    # Checkpoints from before PyTorch had this counter, such as torchvision's ResNets, are still in use.
    _OPTIONAL_STATE = ("num_batches_tracked",)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device, dtype)
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        for name, make in (("running_mean", zeros), ("running_var", ones)):
            self.register_buffer(name, make(num_features, dtype=dtype, device=device) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", tensor(0, device=device) if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget every batch seen so far."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Reset the weight, the bias and the running statistics."""
        self.reset_running_stats()
        super().reset_parameters()

    def _check_rank(self, input: Tensor) -> None:
        if input.ndim not in self._RANKS:
            raise ValueError(f"expected {' or '.join(f'{n}D' for n in self._RANKS)} input (got {input.ndim}D input)")


class _BatchNorm(_ChannelNorm):
    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel: by the batch in training mode, and otherwise by the running statistics."""
        self._check_rank(input)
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


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of `(batch, channels)` or `(batch, channels, length)`."""

    _RANKS = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of `(batch, channels, height, width)`."""

    _RANKS = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of `(batch, channels, depth, height, width)`."""

    _RANKS = (5,)


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel of each sample by itself; out of training mode, by any running statistics."""
        self._check_rank(input)
        batched = input.ndim == self._RANKS[-1]
        x = input if batched else input.unsqueeze(0)
        if self.affine and x.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, but got shape {list(input.shape)}")
        by_input = self.training or not self.track_running_stats
        y = functional.instance_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, by_input, self.momentum or 0.0, self.eps
        )
        return y if batched else y.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Instance normalisation of `(batch, channels, length)`, or of one sample."""

    _RANKS = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Instance normalisation of `(batch, channels, height, width)`, or of one sample."""

    _RANKS = (3, 4)
