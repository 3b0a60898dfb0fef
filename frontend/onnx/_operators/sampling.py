"""Sampling at a grid. Each output is a weighted sum of a few taps along each axis."""

from __future__ import annotations

import itertools
from typing import Literal

from gradkiln._core.tensors import as_dim
from gradkiln._ops.creation import ones, ones_like, zeros
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import maximum
from gradkiln.ir.types import BOOL, I64
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._operators.record import Translations
from gradkiln.onnx._operators.resizing import cubic
from gradkiln.onnx._size_arrays import as_number


def _folded(position: Tensor, size: int, padding_mode: str, align_corners: int) -> Tensor:
    """Bring positions back into the image, unless there are zeros around it."""
    if padding_mode == "reflection":
        low, span = (0, as_number(maximum(as_dim(size) - 1, 1))) if align_corners else (-0.5, size)
        position = low + span - ((position - low) % (2 * span) - span).abs()
    return position if padding_mode == "zeros" else position.clamp(0, size - 1)


def _taps(position: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    if mode == "nearest":
        return [(position.round(), ones_like(position))]
    below = position.floor()
    part = position - below
    if mode.endswith("linear"):
        return [(below, 1 - part), (below + 1, part)]
    distances = part + 1, part, 1 - part, 2 - part
    taps = []
    for offset, distance in enumerate(distances, -1):
        tap = below + offset
        near, far = cubic(distance, -0.75)
        taps.append((tap, near if offset in (0, 1) else far))
    return taps


def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    # A cubic filter reaches past the border from within, and a tie is rounded before it is reflected. So in those modes
    # each tap is brought back, instead of the position.
    folds_taps = not mode.endswith("linear")
    axes = []
    for size, place in zip(x.shape[2:], reversed(widened(grid).flatten(1, -2).unbind(-1)), strict=True):
        position = (place + 1) / 2 * (size - 1) if align_corners else ((place + 1) * size - 1) / 2
        if folds_taps:
            taps = [(_folded(tap, size, padding_mode, align_corners), weight) for tap, weight in _taps(position, mode)]
        else:
            taps = _taps(_folded(position, size, padding_mode, align_corners), mode)
        axes.append([(size, tap, weight) for tap, weight in taps])
    images = x.flatten(2)
    terms = []
    for corner in itertools.product(*axes):
        index = zeros((), dtype=I64)
        share = ones(())
        inside = ones((), dtype=BOOL)
        for size, tap, weight in corner:
            index = index * size + tap.long().clamp(0, size - 1)
            share = share * weight
            inside = inside & (tap >= 0) & (tap < size)
        picked = images.gather(2, index[:, None].expand(-1, x.size(1), -1)).masked_fill(~inside[:, None], 0)
        terms.append(picked if mode == "nearest" else picked * share[:, None])
    return sum(terms[1:], terms[0]).to(x.dtype).unflatten(2, grid.shape[1:-1])


TRANSLATIONS: Translations = {"GridSample": _grid_sample}
