"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from gradkiln._ops.creation import empty
from gradkiln._ops.rearranging import pad
from gradkiln._tensor import Tensor
from gradkiln.ir.types import DType
from gradkiln.nn import init
from gradkiln.nn._modules.module import Module
from gradkiln.nn.functional._convolution import Sizes, convolve, convolve_transposed, per_axis, same_padding
from gradkiln.nn.parameter import Parameter


class _Filters(Module):
    _RANK: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}")
        if padding_mode not in (("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")):
            raise ValueError(f"{type(self).__name__} has no padding_mode {padding_mode!r}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis("kernel_size", kernel_size, self._RANK)
        self.stride = per_axis("stride", stride, self._RANK)
        self.padding: Any = padding if isinstance(padding, str) else per_axis("padding", padding, self._RANK, 0)
        self.dilation = per_axis("dilation", dilation, self._RANK)
        self.groups = groups
        self.padding_mode = padding_mode
        if isinstance(padding, str) and padding != "valid" and (padding != "same" or max(self.stride) > 1):
            raise ValueError(f"padding {padding!r} is not 'valid', nor 'same' with a stride of 1")
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = Parameter(empty(first, second // groups, *self.kernel_size, dtype=dtype, device=device))
        self.register_parameter("bias", Parameter(empty(out_channels, dtype=dtype, device=device)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly within 1 over the root of a filter's size."""
        bound = max(math.prod(self.weight.shape[1:]), 1) ** -0.5
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        """Return the settings."""
        names = "kernel_size", "stride", "padding", "dilation", "groups"
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class _Conv(_Filters):
    def forward(self, input: Tensor) -> Tensor:
        """Correlate the input with each filter."""
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Programs call and override PyTorch's method of this name."""
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            same = same_padding(self.kernel_size, self.dilation)
            amounts = same if padding == "same" else [amount for amount in reversed(padding) for _ in range(2)]
            input, padding = pad(input, amounts, self.padding_mode), 0
        return convolve(self._RANK, input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_Filters):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        settings = kernel_size, stride, padding, dilation, groups, bias, padding_mode
        super().__init__(in_channels, out_channels, *settings, device, dtype)
        self.output_padding = per_axis("output_padding", output_padding, self._RANK, 0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """Spread each element over a filter. `output_size` chooses among the sizes that the stride allows."""
        rank, extra = self._RANK, self.output_padding
        if output_size is not None:
            axes = zip(input.shape[-rank:], self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
            least = [(n - 1) * step - 2 * amount + (k - 1) * gap + 1 for n, k, step, amount, gap in axes]
            extra = tuple(wanted - n for wanted, n in zip(output_size[-rank:], least, strict=True))
            if any(not 0 <= n < step for n, step in zip(extra, self.stride, strict=True)):
                raise ValueError(f"output_size {list(output_size)} is not within a stride above {least}")
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return convolve_transposed(rank, input, self.weight, self.bias, *settings)


class Conv1d(_Conv):
    """Convolution of `(batch, channels, length)`."""

    _RANK = 1


class Conv2d(_Conv):
    """Convolution of `(batch, channels, height, width)`."""

    _RANK = 2


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`."""

    _RANK = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`."""

    _RANK = 2
