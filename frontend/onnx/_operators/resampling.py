"""Resizing, and sampling at a grid. Each output is a weighted sum of a few taps along each axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops.creation import constant, ones, ones_like, zeros
from gradkiln._ops.indexing import along, taken
from gradkiln._tensor import Tensor
from gradkiln.ir.types import BOOL, I64, Array
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._operators.record import Ints, Known, Translations, axes_of

_Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]  # fmt: skip
_TIE = 2.0**-23
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic(distance: Any, a: float) -> tuple[Any, Any]:
    """Return Keys' kernel as it is below a distance of 1, and from there to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return near, far


class _Resizing(NamedTuple):
    """What happens to one axis. `start` and `end` are those of the region of interest."""

    old: int
    new: int
    scale: float
    start: float
    end: float

    def sources(self, coordinates: str) -> Any:
        """Return the position in the input of each element of the output."""
        index = np.arange(float(self.new))
        scale = self.scale
        last = self.old - 1
        centred = (index + 0.5) / scale - 0.5
        match coordinates:
            case "half_pixel_symmetric":
                return self.old / 2 * (1 - self.new / (scale * self.old)) + (index + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return centred if self.new > 1 else index
            case "align_corners":
                return index * last / max(self.new - 1, 1)
            case "asymmetric":
                return index / scale
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / scale
            case "tf_crop_and_resize" if self.new > 1:
                return self.start * last + index * (self.end - self.start) * last / (self.new - 1)
            case "tf_crop_and_resize":
                return index + (self.start + self.end) * last / 2
        return centred


def _filtered(x: Operand, axis: int, sources: Array, a: float | None, stretch: float, exclude_outside: int) -> Operand:
    """Interpolate linearly, or with the coefficient `a` cubically, through a filter that is `stretch` times as wide."""
    size = x.shape[axis]
    reach = math.ceil((1 if a is None else 2) * stretch)
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - sources) / stretch
    weights = np.maximum(1 - distance, 0) if a is None else np.select([distance < 1, distance < 2], _cubic(distance, a))
    if exclude_outside:
        weights *= (taps >= 0) & (taps < size)
    total = weights.sum(0)
    weights /= np.where(total, total, 1)
    first, *rest = (
        taken(x, axis, tap.clip(0, size - 1)) * along(constant(weight).unrounded(x.dtype), x.shape, axis)
        for tap, weight in zip(taps, weights, strict=True)
    )
    return sum(rest, first)


def _resizings(
    old: list[int], roi: Array | None, scales: Array | None, sizes: Ints | None, policy: str
) -> list[_Resizing]:
    count = len(old)
    starts, ends = ([0.0] * count, [1.0] * count) if roi is None else (roi[:count].tolist(), roi[count:].tolist())
    if sizes:
        factors = [new / size if size else 1 for new, size in zip(sizes, old, strict=True)]
        if policy != "stretch":
            factors = [(min if policy == "not_larger" else max)(factors)] * count
            sizes = [math.floor(size * factors[0] + 0.5) for size in old]
    elif scales is not None and scales.size:
        factors = scales.tolist()
        # In float32, as the scales are: 0.7 of 10 is 7.
        sizes = [math.floor(np.float32(size) * scale) for size, scale in zip(old, scales, strict=True)]
    else:
        raise RuntimeError("expected scales or sizes")
    if min(factors) <= 0:
        raise RuntimeError(f"cannot resize {old} to {sizes}")
    return list(itertools.starmap(_Resizing, zip(old, sizes, factors, starts, ends, strict=True)))


def _resize(
    x: Tensor,
    roi: Known | None = None,
    scales: Known | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: _Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Tensor:
    if mode != "nearest" and not x.is_floating_point():
        raise UnsupportedError(f"{mode} resizing of {x.dtype.name} is not supported")
    chosen = axes_of(axes, x.ndim)
    result = read(x)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    old = [x.shape[axis] for axis in chosen]
    resizings = _resizings(old, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    if not crops and all(resizing.old == resizing.new for resizing in resizings):
        # Whatever the scales are, as in ONNX Runtime and PyTorch.
        return x
    outside = []
    for axis, resizing in zip(chosen, resizings, strict=True):
        if resizing == _Resizing(resizing.old, resizing.old, scale=1, start=0, end=1):
            continue
        sources = resizing.sources(coordinate_transformation_mode)
        if mode == "nearest":
            # A scale is only a float32, so a position this near to a turning point is meant to be on it.
            halves = np.rint(2 * sources) / 2
            sources = np.where(np.isclose(sources, halves, _TIE, _TIE), halves, sources)
            result = taken(result, axis, _ROUNDINGS[nearest_mode](sources).clip(0, resizing.old - 1))
        else:
            a = cubic_coeff_a if mode == "cubic" else None
            stretch = max(1 / resizing.scale, 1) if antialias else 1
            result = _filtered(result, axis, sources, a, stretch, exclude_outside)
        if crops:
            outside.append((axis, (sources < 0) | (sources > resizing.old - 1)))
    for axis, mask in outside:
        result = along(constant(mask), result.shape, axis).where(extrapolation_value, result)
    return wrap(result)


def _folded(position: Tensor, size: int, padding_mode: str, align_corners: int) -> Tensor:
    """Bring positions back into the image, unless there are zeros around it."""
    if padding_mode == "reflection" and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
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
        near, far = _cubic(distance, -0.75)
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


TRANSLATIONS: Translations = {"GridSample": _grid_sample, "Resize": _resize}
