"""Convolution over any number of spatial axes, and its two gradients, which close the set under differentiation.

Each relates an image `[batch, channels, *S]`, filters `[features, channels / groups, *K]` and a response
`[batch, features, *P]`. Given two of them, an op computes the third, whose spatial sizes are the attribute `size`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.op import VJP, Backward, Op, require
from gradkiln.ir.ops import channels_last, winograd
from gradkiln.ir.ops.channels_last import Windows
from gradkiln.ir.ops.movement import separate_parts, strided
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import Array, Shape, TensorType

_IMAGE, _FILTERS, _RESPONSE = range(3)
_NAMES = "conv_image", "conv_filters", "conv"


class _Geometry(NamedTuple):
    """For NumPy's im2col, all three as matrices for each group, such that `response = filters @ patches`.

    The batch is the last axis, which makes long runs to copy.
    """

    padded: Shape
    # The image within its padding, and the patches of that as `[channels, *K, *P, batch]`.
    interior: Layout
    patches: Layout
    patch_matrix: Shape
    filter_matrix: Shape
    response: Shape
    response_matrix: Shape

    @staticmethod
    def of(shapes: list[Shape], stride: Shape, padding: Shape, dilation: Shape, groups: int) -> _Geometry:
        (batch, channels, *sizes), (features, _, *kernel), (_, _, *points) = shapes
        padded = (channels, *(size + 2 * pad for size, pad in zip(sizes, padding, strict=True)), batch)
        interior = dense(padded)
        channel, *units, _ = interior.strides
        for axis, (size, pad) in enumerate(zip(sizes, padding, strict=True), 1):
            interior = interior.sliced(axis, pad, size)
        taps, steps = ([n * unit for n, unit in zip(ns, units, strict=True)] for ns in (dilation, stride))
        patches = Layout((channels, *kernel, *points, batch), (channel, *taps, *steps, 1))
        rows, depth, columns = features // groups, channels // groups * math.prod(kernel), batch * math.prod(points)
        matrices = (groups, depth, columns), (groups, rows, depth)
        return _Geometry(padded, interior, patches, *matrices, (features, *points, batch), (groups, rows, columns))


def _shapes(wanted: int, a: Shape, b: Shape, size: Shape, groups: int) -> list[Shape]:
    """Return the shapes of the image, the filters and the response, from the two that are given, in that order."""
    if wanted == _IMAGE:
        return [(b[0], a[1] * groups, *size), a, b]
    if wanted == _FILTERS:
        return [a, (b[1], a[1] // groups, *size), b]
    return [a, b, (a[0], b[0], *size)]


def _response_parts(image: Expr, filters: Expr, size: Shape, windows: Windows) -> Expr:
    if side := winograd.best_side(image, filters, size, windows):
        return winograd.response(image, filters, size, windows.padding, side)
    return channels_last.response(image, filters, size, windows)


def _image_parts(filters: Expr, response: Expr, size: Shape, windows: Windows) -> Expr:
    swapped = filters.permute((1, 0, *range(2, len(filters.shape))))
    if side := winograd.best_side(response, swapped, size, windows):
        padding = tuple(k - 1 - pad for k, pad in zip(filters.shape[2:], windows.padding, strict=True))
        return winograd.response(response, swapped.flip(2).flip(3), size, padding, side)
    return channels_last.image_gradient(filters, response, size, windows)


def _record(wanted: int, parts: Callable[[Expr, Expr, Shape, Windows], Expr]) -> Op:
    """Return the op that computes the image, the filters or the response, and that `parts` decomposes."""

    def infer(
        a: TensorType, b: TensorType, *, size: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
    ) -> TensorType:
        require(a.dtype is b.dtype and groups > 0, "expected one element type, and a positive number of groups")
        image, filters, response = shapes = _shapes(wanted, a.shape, b.shape, size, groups)
        fits = image[:2] == (response[0], filters[1] * groups) and response[1] == filters[0] and not filters[0] % groups
        require(fits, "the batch, channels or features differ")
        for n, k, p, step, pad, gap in zip(
            image[2:], filters[2:], response[2:], stride, padding, dilation, strict=True
        ):
            in_range = k > 0 and n >= 0 and p >= 0 and min(step, gap) > 0 and pad >= 0
            require(in_range, "a size or a setting is out of range")
            require((p - 1) * step + (k - 1) * gap < n + 2 * pad, "a patch reaches outside the padded image")
        return TensorType(a.dtype, shapes[wanted])

    def evaluate(a: Array, b: Array, *, size: Shape, **settings: Any) -> Any:
        shapes = _shapes(wanted, a.shape, b.shape, size, settings["groups"])
        geometry = _Geometry.of(shapes, **settings)
        padded = np.zeros(geometry.padded, a.dtype)
        if wanted == _IMAGE:
            product = a.reshape(geometry.filter_matrix).mT @ np.moveaxis(b, 0, -1).reshape(geometry.response_matrix)
            for place, part in separate_parts(geometry.patches):
                strided(padded, place)[...] += strided(product, part)
            return np.ascontiguousarray(np.moveaxis(strided(padded, geometry.interior), -1, 0))
        strided(padded, geometry.interior)[...] = np.moveaxis(a, 0, -1)
        patches = strided(padded, geometry.patches).reshape(geometry.patch_matrix)
        if wanted == _FILTERS:
            return (np.moveaxis(b, 0, -1).reshape(geometry.response_matrix) @ patches.mT).reshape(shapes[wanted])
        response = (b.reshape(geometry.filter_matrix) @ patches).reshape(geometry.response)
        return np.ascontiguousarray(np.moveaxis(response, -1, 0))

    def decompose(a: Expr, b: Expr, *, size: Shape, **settings: Any) -> Expr:
        return parts(a, b, size, Windows(**settings))

    roles = [role for role in range(3) if role != wanted]

    def gradient(step: Backward) -> list[Expr | None]:
        """With the result's gradient in the result's place, each operand's is the op that computes that operand."""
        known = dict(zip(roles, step.operands, strict=True)) | {wanted: step.grads[0]}
        grads: list[Expr | None] = []
        for role, type, needed in zip(roles, step.types, step.needed, strict=True):
            a, b = (known[other] for other in range(3) if other != role)
            grads.append(a.apply(_NAMES[role], b, **{**step.attrs, "size": type.shape[2:]}) if needed else None)
        return grads

    # Each operand's gradient reads the other operand.
    vjp = VJP(gradient, lambda needed: [1 - place for place in range(2) if needed[place]])
    return Op(_NAMES[wanted], Kind.COMPOSITE, infer, evaluate, vjp, decompose)


RECORDS = (
    _record(_RESPONSE, _response_parts),
    _record(_IMAGE, _image_parts),
    _record(_FILTERS, channels_last.filters_gradient),
)
