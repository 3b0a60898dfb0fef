"""Operators whose results have sizes that come from data."""

from __future__ import annotations

from typing import Literal

import numpy as np

from gradkiln._capture.control.entry import while_loop
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops.creation import arange, ones_like, zeros
from gradkiln._ops.indexing import require
from gradkiln._ops.pointwise import maximum, minimum
from gradkiln._ops.rearranging import stack
from gradkiln._ops.scatter_reductions import scatter_reduce
from gradkiln._ops.selections import nonzero, unique
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import dense
from gradkiln.ir.types import BOOL, I64, Array, TensorType
from gradkiln.onnx._operators.record import Selection, Statistic, Stored, Translations
from gradkiln.onnx._values import as_tensor


def _nonzero(x: Selection) -> Tensor | Array:
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(np.argwhere(x).T, np.int64)
    rows: Tensor = nonzero(as_tensor(x))
    return rows.T


def _compress(x: Tensor, condition: Selection, *, axis: int | None = None) -> Tensor:
    kept = as_tensor(_nonzero(condition)).flatten()
    return x.flatten().index_select(0, kept) if axis is None else x.index_select(axis, kept)


def _unique(x: Stored, *, axis: int | None = None, sorted: int = 1, outputs: int) -> tuple[Tensor, ...]:
    x, axis = (x.detach().flatten(), 0) if axis is None else (x.detach(), axis)
    values, inverse, counts = unique(x, return_inverse=True, return_counts=True, dim=axis)
    first = scatter_reduce(counts, 0, inverse, arange(x.size(axis)), "amin", include_self=False)
    if sorted:
        return values, first, inverse, counts
    order = first.argsort()
    return values.index_select(axis, order), first[order], order.argsort()[inverse], counts[order]


def _ranges(boxes: Tensor, is_centred: int) -> list[tuple[Tensor, Tensor]]:
    """Return where boxes start and end, along each of the two axes."""
    pairs = zip(boxes[:, :2].unbind(1), boxes[:, 2:].unbind(1), strict=True)
    return [(a - b / 2, a + b / 2) if is_centred else (minimum(a, b), maximum(a, b)) for a, b in pairs]


def _overlap(ranges: list[tuple[Tensor, Tensor]], others: Operand) -> Operand:
    """Return each box's intersection over union with the one that `others` gives for it."""

    def theirs(x: Operand) -> Operand:
        return x.apply("gather", others, axis=0)

    ends = [(read(start), read(end)) for start, end in ranges]
    height, width = (b.zip("minimum", theirs(b)) - a.zip("maximum", theirs(a)) for a, b in ends)
    area, shared = (ends[0][1] - ends[0][0]) * (ends[1][1] - ends[1][0]), height * width
    return ((height > 0) & (width > 0)).where(shared / (area + theirs(area) - shared), 0)


def _suppress(
    boxes: Statistic,
    scores: Statistic,
    most: Tensor | None = None,
    iou_threshold: Statistic | None = None,
    score_threshold: Statistic | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    """In each round, every class of every sample keeps its best box that is left, and drops those that overlap it."""
    if scores.ndim != 3 or boxes.shape != (scores.size(0), scores.size(2), 4):
        raise RuntimeError(f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    rounds = zeros((), dtype=I64) if most is None else most.reshape(())
    allowed = zeros(()) if iou_threshold is None else iou_threshold.detach().reshape(())
    require((allowed >= 0) & (allowed <= 1), "iou_threshold must lie between 0 and 1")
    is_candidate = ones_like(scores, dtype=BOOL) if score_threshold is None else scores > score_threshold.reshape(())
    sample, kind, box = nonzero(is_candidate, as_tuple=True)
    # By class and then by score, as the result is. Each sort keeps the order of ties.
    groups, order = sample * scores.size(1) + kind, scores.detach()[sample, kind, box].argsort(descending=True)
    order = order[groups[order].argsort()]
    sample, kind, box, groups = sample[order], kind[order], box[order], groups[order]
    ranges, classes = _ranges(boxes.detach()[sample, box], center_point_box), read(scores).type.shape[:2]

    def advanced(number: Tensor, is_left: Tensor, is_kept: Tensor) -> tuple[Tensor, ...]:
        left, group = read(is_left), read(groups)
        # The first of a group that is left has the greatest negated place.
        place, none = group.indices(0), group.full(-(2**62), TensorType(I64, (classes[0] * classes[1],)))
        peaks = none.apply("scatter_max", group, left.where(-place, -(2**62)), layout=dense(none.shape), axis=0)
        best = -peaks.apply("gather", group, axis=0)
        is_best = left & best.eq(place)
        is_dropped = is_best | (_overlap(ranges, best) > read(allowed))
        return number + 1, wrap(left & ~is_dropped), wrap(read(is_kept) | is_best)

    everything = ones_like(box, dtype=BOOL)
    first = zeros((), dtype=I64), everything, ~everything
    _, _, is_kept = while_loop(lambda number, is_left, _: (number < rounds) & is_left.any(), advanced, first)
    return stack([sample, kind, box], 1)[is_kept]


TRANSLATIONS: Translations = {
    "Compress": _compress,
    "NonMaxSuppression": _suppress,
    "NonZero": _nonzero,
    "Unique": _unique,
}
