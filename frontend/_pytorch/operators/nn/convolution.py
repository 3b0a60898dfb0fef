"""Products with weights: linear layers and convolutions."""

from __future__ import annotations

import functools
from typing import Any

from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._pytorch.operators.nn.gradients import pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.nn import functional
from gradkiln.nn.functional._convolution import Sizes, convolve, convolve_transposed

translates("linear")(functional.linear)
for _rank in (1, 2, 3):
    translates(f"conv{_rank}d conv{_rank}d.padding")(functools.partial(convolve, _rank))
    translates(f"conv_transpose{_rank}d{'.input' if _rank > 1 else ''}")(functools.partial(convolve_transposed, _rank))


@translates("convolution _convolution")
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *hints: bool,
) -> Tensor:
    rank = weight.ndim - 2
    if transposed:
        return convolve_transposed(rank, input, weight, bias, stride, padding, output_padding, groups, dilation)
    return convolve(rank, input, weight, bias, stride, padding, dilation, groups)


@translates("convolution_backward")
def _convolution_backward(grad: Tensor, input: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any) -> list[Tensor]:
    *settings, _ = rest
    for_bias = read(grad).sum([0, *range(2, grad.ndim)]).reshape(shape_of(grad)[1:2])
    return [*pulled_back(lambda x, w: _convolution(x, w, None, *settings), grad, input, weight), wrap(for_bias)]
