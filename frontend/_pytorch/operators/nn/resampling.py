"""Padding and resizing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import as_dim, read, wrap
from gradkiln._ops.rearranging import pad
from gradkiln._pytorch.operators.nn.filters import ANTIALIASED, filtered
from gradkiln._pytorch.operators.nn.gradients import backward_of, pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.nn import functional
from gradkiln.nn.functional._resampling import resized, scaled_size


def _does_not_crop_a_circle(input: Any, amounts: Sequence[Any], mode: str, value: Any) -> bool:
    return mode != "circular" or all(isinstance(amount, int) and amount >= 0 for amount in amounts)


translates("pad", accepts=_does_not_crop_a_circle)(pad)
translates("pixel_shuffle")(functional.pixel_shuffle)
translates("constant_pad_nd")(lambda input, amounts, value: pad(input, amounts, value=value))
for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    _padded = functools.partial(pad, mode=_mode)
    translates(" ".join(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(_padded)
    translates(" ".join(f"{_name}_pad{rank}d_backward" for rank in (1, 2, 3)))(backward_of(_padded))


def _enter_resizing(name: str, mode: str, resize: Callable[..., Operand] = resized) -> None:
    """Enter an op, its form that takes either sizes or factors, and its backward op."""
    aligns = not mode.startswith("nearest")

    def accepts(input: Any, *settings: Any) -> bool:
        return input.dtype.is_floating_point or not aligns

    @translates(name, accepts=accepts)
    def forward(input: Tensor, sizes: Sequence[int], *settings: Any) -> Tensor:
        align_corners, *factors = settings if aligns else (False, *settings)
        x = read(input)
        for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
            x = resize(x, axis, as_dim(size), factor, mode, align_corners)
        return wrap(x)

    @translates(f"{name}.vec", accepts=accepts)
    def either(input: Tensor, sizes: Sequence[int] | None, *settings: Any) -> Tensor:
        *align_corners, factors = settings
        if sizes is not None:
            return forward(input, sizes, *align_corners, *(None for _ in sizes))
        scaled = [scaled_size(input, axis, factor) for axis, factor in enumerate(factors, 2)]
        return forward(input, scaled, *align_corners, *factors)

    @translates(f"{name}_backward")
    def backward(grad: Tensor, sizes: Sequence[int], input_shape: Sequence[int], *settings: Any) -> Tensor:
        return pulled_back(lambda x: forward(x, sizes, *settings), grad, grad.new_empty(input_shape))[0]


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _enter_resizing(f"upsample_nearest{_rank}d", "nearest")
    _enter_resizing(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
    _enter_resizing(f"upsample_{_linear}{_rank}d", _linear)
_enter_resizing("upsample_bicubic2d", "bicubic", functools.partial(filtered, antialias=False))
for _filter in ANTIALIASED:
    _enter_resizing(f"_upsample_{_filter}2d_aa", _filter, functools.partial(filtered, antialias=True))
