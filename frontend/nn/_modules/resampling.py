"""Layers that pool, resize or pad."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from gradkiln._ops.rearranging import pad
from gradkiln._tensor import Tensor
from gradkiln.nn._modules.module import Module
from gradkiln.nn.functional._convolution import Sizes
from gradkiln.nn.functional._pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from gradkiln.nn.functional._resampling import interpolate, pixel_shuffle


class _Pool(Module):
    _RANK: ClassVar[int]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode

    def extra_repr(self) -> str:
        """Return the settings."""
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = dilation
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Any:
        """Take the largest element of each window."""
        windows = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return max_pool(self._RANK, input, *windows, self.return_indices)


class MaxPool1d(_MaxPool):
    """Max pooling over the last dimension."""

    _RANK = 1


class MaxPool2d(_MaxPool):
    """Max pooling over the last two dimensions."""

    _RANK = 2


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad
        self.divisor_override: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        """Average each window."""
        windows = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool(self._RANK, input, *windows, self.count_include_pad, self.divisor_override)


class AvgPool1d(_AvgPool):
    """Average pooling over the last dimension."""

    _RANK = 1


class AvgPool2d(_AvgPool):
    """Average pooling over the last two dimensions."""

    _RANK = 2

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        self.divisor_override = divisor_override


class _AdaptiveAvgPool(Module):
    _RANK: ClassVar[int]

    def __init__(self, output_size: Any) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        """Average down to `output_size`."""
        return adaptive_avg_pool(self._RANK, input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling of the last dimension to a given size."""

    _RANK = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling of the last two dimensions to a given size."""

    _RANK = 2


class _AdaptiveMaxPool(Module):
    _RANK: ClassVar[int]

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size = output_size
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Tensor:
        """Take the largest elements, down to `output_size`."""
        return adaptive_max_pool(self._RANK, input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling of the last dimension to a given size."""

    _RANK = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling of the last two dimensions to a given size."""

    _RANK = 2


class Upsample(Module):
    """Resizes to a size, or by a factor; see `functional.interpolate`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size = size
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        """Resize the spatial dimensions."""
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class PixelShuffle(Module):
    """Trades channels for resolution."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        """Spread groups of channels over squares of pixels."""
        return pixel_shuffle(input, self.upscale_factor)


class _Pad2d(Module):
    _MODE: ClassVar[str]

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = (padding,) * 4 if isinstance(padding, int) else tuple(padding)

    def forward(self, input: Tensor) -> Tensor:
        """Pad the left, right, top and bottom."""
        return pad(input, self.padding, self._MODE)


class ZeroPad2d(_Pad2d):
    """Surrounds an image with zeros."""

    _MODE = "constant"


class ReflectionPad2d(_Pad2d):
    """Surrounds an image with its mirror images."""

    _MODE = "reflect"
