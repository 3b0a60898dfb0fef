"""The schedule of a contraction and its epilogue: matrix products, batched or transposed, and convolutions alike.

A block computes one tile of the result. It copies a slice of each operand's terms to shared memory, and fetches the
next into registers while it multiplies. Rows, columns and terms are each a list of axes, so no patch is ever copied.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from gradkiln.codegen.cuda.emitter import Word, power_of_two
from gradkiln.codegen.cuda.point import Frame, Grid, Point, dot, unravel
from gradkiln.codegen.cuda.schedules.register_tile import Sums, spread
from gradkiln.codegen.loops.kernel import Access, Gemm

# The rows and columns of a tile, the largest first. Sixteen by sixteen threads share one.
_TILES = ((128, 128), (128, 64), (64, 64), (32, 64), (32, 32))
_SIDE = 16
# About as many blocks as a large device has multiprocessors.
_ENOUGH_BLOCKS = 128
# One chain of roundings takes this many terms. Deeper products add up several, in twice the registers.
_CHAIN = 4096
# Padding that keeps a slice's rows aligned, and lets threads write its columns to different banks.
_PADDING = 4


class _Operand:
    """The part of an operand that a block needs: `size` rows or columns from `first`, a slice of terms at a time."""

    def __init__(
        self,
        batch: Point,
        access: Access,
        axes: Mapping[int, int],
        steps: Sequence[int],
        first: Word,
        shape: tuple[int, int, int],
    ) -> None:
        fn, (threads, self.size, terms) = batch.fn, shape
        self._memory, self._steps = batch.frame.params[access.param], steps
        self._shared = fn.shared(terms * (self.size + _PADDING), self._memory.dtype)
        along = abs(access.strides[list(axes)[-1]]) if axes else math.inf
        if abs(steps[-1]) < along:
            self._share = list(spread(fn, threads, self.size, terms))
        else:
            self._share = [(index, term) for term, index in spread(fn, threads, terms, self.size)]
        # Beyond the edge a tile repeats the last row or column, whose results are never stored.
        last = math.prod(axes.values()) - 1
        self._starts = [batch.at(unravel((first + i).at_most(last), axes)).offset(access) for i, _ in self._share]
        self._fetched = [fn.variable(fn.constant(0, self._memory.dtype)) for _ in self._share]

    def fetch(self, first: Word, depth: Mapping[int, int], is_ragged: bool) -> None:
        """Load the slice from a first term on into registers, with zeros beyond the last term."""
        count = math.prod(depth.values())
        for (_, term), start, register in zip(self._share, self._starts, self._fetched, strict=True):
            indices = unravel((first + term).at_most(count - 1) if is_ragged else first + term, depth)
            element = self._memory.load(start + dot(first.fn, indices, self._steps))
            register.set((first + term < count).select(element, 0) if is_ragged else element)

    def publish(self) -> None:
        """Move the fetched slice to shared memory."""
        for (index, term), register in zip(self._share, self._fetched, strict=True):
            self._shared.store(term * (self.size + _PADDING) + index, register.get())

    def element(self, term: Word, index: Word) -> Word:
        """Read the published slice."""
        return self._shared.load(term * (self.size + _PADDING) + index)


def _tile(matrices: int, rows: int, columns: int, is_heavy: bool) -> tuple[int, int]:
    """Return the largest tile that still gives every multiprocessor a block."""
    for height, width in _TILES[2 * is_heavy :]:
        height, width = min(height, power_of_two(rows)), min(width, power_of_two(columns))
        if matrices * -(-rows // height) * -(-columns // width) >= _ENOUGH_BLOCKS:
            break
    return height, width


def emit_product(frame: Frame, number: int, product: Gemm) -> Grid:
    """Write the body of a kernel whose value `number` is `product`."""
    fn, sizes = frame.fn, dict(enumerate(frame.kernel.domain.sizes))
    left, right = product.left.strides, product.right.strides
    columns = {axis: size for axis, size in sizes.items() if not left[axis] and (right[axis] or axis == len(sizes) - 1)}
    rows = {axis: size for axis, size in sizes.items() if not right[axis] and axis not in columns}
    batch = {axis: size for axis, size in sizes.items() if axis not in rows and axis not in columns}
    depth = dict(enumerate(product.depth))
    matrices, m, n, k = (math.prod(axes.values()) for axes in (batch, rows, columns, depth))
    is_deep = k > _CHAIN and product.dtype.is_floating_point
    height, width = _tile(matrices, m, n, is_deep or product.dtype.itemsize > 4)
    down, across = min(max(height // 2, 1), _SIDE), min(max(width // 2, 1), _SIDE)
    terms, threads = min(power_of_two(k), 8 if height > 64 else 16, max(down * across, 4)), down * across

    place = unravel(fn.block, {0: matrices, 1: -(-m // height), 2: -(-n // width)})
    matrix, top, first = Point(frame, unravel(place[0], batch)), place[1] * height, place[2] * width
    a = _Operand(matrix, product.left, rows, product.steps[0], top, (threads, height, terms))
    b = _Operand(matrix, product.right, columns, product.steps[1], first, (threads, width, terms))
    sums = Sums(fn, product.dtype, (height, width), down, across)
    earlier = [fn.variable(fn.constant(0, product.dtype)) for _ in sums] if is_deep else []
    for operand in (a, b):
        operand.fetch(fn.constant(0), depth, k % terms > 0)
    with fn.loop(0, k, terms) as start:
        a.publish()
        b.publish()
        fn.barrier()
        with fn.when(start + terms < k):
            for operand in (a, b) if k > terms else ():
                operand.fetch(start + terms, depth, k % terms > 0)
        sums.add(terms, lambda row, term: a.element(term, row), b.element)
        fn.barrier()
        with fn.when(((start + terms) % (_CHAIN // 4)).eq(0)):
            for before, (_, _, total) in zip(earlier, sums, strict=False):
                before.set(before.get() + total.get())
                total.set(0)

    # A loop over the results keeps one copy of the epilogue, and needs them where it can index them.
    results = fn.local(math.prod(sums.counts), product.dtype)
    for slot, (_, _, total) in enumerate(sums):
        results.store(slot, total.get() + earlier[slot].get() if earlier else total.get())
    with fn.loop(0, sums.counts[0]) as i, fn.when((row := top + sums.index(0, i)) < m):
        line = matrix.at(unravel(row, rows))
        with fn.loop(0, sums.counts[1]) as j, fn.when((column := first + sums.index(1, j)) < n):
            point = line.at(unravel(column, columns))
            point.known[number] = results.load(i * sums.counts[1] + j)
            point.store(frame.kernel.stores)
    return Grid(matrices * -(-m // height) * -(-n // width), threads)
