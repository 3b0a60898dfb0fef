"""Sampling images at the points of a grid."""

from __future__ import annotations

from typing import Any

from gradkiln._core.tensors import read, wrap
from gradkiln._pytorch.operators.nn.arguments import floats_of_one_dtype
from gradkiln._pytorch.operators.nn.gradients import pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.nn.functional._grids import sample_grid

# The modes of interpolation and of padding, by ATen's numbers.
_MODES, _PADDINGS = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")


@translates("grid_sampler grid_sampler_2d grid_sampler_3d", accepts=floats_of_one_dtype)
def _grid_sample(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return wrap(sample_grid(read(input), read(grid), _MODES[mode], _PADDINGS[padding], align_corners))


@translates("grid_sampler_2d_backward grid_sampler_3d_backward", accepts=floats_of_one_dtype)
def _grid_sample_backward(grad: Tensor, input: Tensor, grid: Tensor, *rest: Any) -> list[Tensor]:
    *settings, _ = rest
    return pulled_back(lambda image, points: _grid_sample(image, points, *settings), grad, input, grid)
