"""The schedule of a GEMM whose A is the Kronecker product of a small factor with itself, as in Winograd's transforms.

For each index of N, the terms form a square X and the results the square `factor @ X @ factor.T`:

    for each index of N, and chunk of its last axis:           parallel
        for each column of X:
            half[:, column] = factor @ X[:, column]            into scratch memory, vectorised along the chunk
        for each row of half:
            evaluate the epilogue on half[row] @ factor.T      the same

A is never read. The factor's numbers are in the code, where its zeros take no instruction.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradkiln.codegen.cpu.context import KernelContext, Work, scaled
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.point import Point
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Gemm
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.layout import dense
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import Shape

# So many indices of the last axis keep the half-transformed squares in the L1 cache.
_CHUNK = 128
# The most rows or columns of a factor. Each takes a register.
_MOST_SIDE = 8


def is_separable(gemm: Gemm, sizes: Shape) -> bool:
    """Whether a GEMM has a factor, and its rows and terms run through that factor's Kronecker square in order."""
    axes = gemm.classify_axes(sizes)
    shape = (*axes.m.values(), *gemm.k_sizes)
    if not gemm.factor or axes.batch or is_symbolic(shape) or gemm.a.strides[-1] != 0:
        return False
    rows, columns = len(gemm.factor), len(gemm.factor[0])
    is_whole = math.prod(axes.m.values()) == rows**2 and math.prod(gemm.k_sizes) == columns**2
    is_in_order = (*(gemm.a.strides[axis] for axis in axes.m), *gemm.a_k_strides) == dense(shape).strides
    return is_whole and is_in_order and max(rows, columns) <= _MOST_SIDE


def emit_separable(ctx: KernelContext, gemm: Gemm) -> Work:
    """Write the body of a kernel whose anchor `is_separable`."""
    return _SeparableEmitter(ctx, gemm).emit()


def _weighted_sum(weights: Sequence[float], terms: Sequence[Vec]) -> Vec:
    pairs = [(weight, term) for weight, term in zip(weights, terms, strict=True) if weight]
    if not pairs:
        return terms[0].like(0).splat(terms[0].lanes)
    # A term of weight 1 starts the sum for nothing.
    (weight, total), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, term in rest:
        total = total + term if weight == 1 else total - term if weight == -1 else term.fma(weight, total)
    return total


class _SeparableEmitter:
    def __init__(self, ctx: KernelContext, gemm: Gemm) -> None:
        self.ctx = ctx
        self.gemm = gemm
        self.axes = gemm.classify_axes(ctx.kernel.domain.sizes)
        self.vector_axis = len(ctx.kernel.domain.sizes) - 1
        self.rows, self.columns = len(gemm.factor), len(gemm.factor[0])
        self.stored = [store.value for store in ctx.kernel.stores]

    def emit(self) -> Work:
        ctx, size = self.ctx, self.axes.n[self.vector_axis]
        lanes = ctx.target.lanes(self.gemm.dtype)
        outside = Point(ctx, self.vector_axis, lanes)
        outside.hoist(self.stored)
        task_axes = self.axes.n | {self.vector_axis: ceil_div(size, _CHUNK)}
        with ctx.task_loop(task_axes) as indices:
            start = indices.pop(self.vector_axis) * _CHUNK
            stop = (start + _CHUNK).at_most(size)
            square = outside.at(indices)
            half = ctx.scratch.as_type(self.gemm.dtype) + (-start)
            with ctx.fn.loop(0, self.columns) as column:
                square.vector_loop(start, stop, lambda point: self.transform_column(point, half, column))
            with ctx.fn.loop(0, self.rows) as row:
                square.vector_loop(start, stop, lambda point: self.finish_row(point, half, row))
        cycles_per_vector = 2 * self.columns + ctx.cycles_per_vector()
        return Work(math.prod(task_axes.values()), scaled(ctx.kernel.domain.numel, cycles_per_vector / lanes))

    def place(self, point: Point, half: Pointer, row: Vec | int, column: Vec | int) -> Pointer:
        """Return where a vector of the half-transformed squares lies. Scratch memory needs no mask."""
        return half + point.indices[self.vector_axis] + row * (self.columns * _CHUNK) + column * _CHUNK

    def transform_column(self, point: Point, half: Pointer, column: Vec) -> None:
        gemm, start = self.gemm, point.address(self.gemm.b)
        terms = []
        for row in range(self.columns):
            indices = unravel(column + row * self.columns, dict(enumerate(gemm.k_sizes)))
            address = start + sum(index * gemm.b_k_strides[axis] for axis, index in indices.items())
            terms.append(address.load_strided(gemm.b.strides[-1], point.lanes, point.mask))
        for row, weights in enumerate(gemm.factor):
            self.place(point, half, row, column).store(_weighted_sum(weights, terms))

    def finish_row(self, point: Point, half: Pointer, row: Vec) -> None:
        kernel = self.ctx.kernel
        terms = [self.place(point, half, row, column).load(point.lanes) for column in range(self.columns)]
        point.hoist(self.stored)
        for column, weights in enumerate(self.gemm.factor):
            result = point.at(unravel(row * self.rows + column, self.axes.m))
            result.known[kernel.values.index(self.gemm)] = _weighted_sum(weights, terms)
            result.store(kernel.stores)
