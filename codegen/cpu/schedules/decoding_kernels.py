"""The innermost loops of a GEMM that decodes B. Each reads a block of a panel, which has a row of words for each step.

With a float32 A, a tile is the usual rank-1 updates, on numbers that have just been decoded. With A in int8:

    for each group:
        dots = MR x NR times -zero * (the sum of the group in that row of A)         in registers
        for each word of the group:
            dots[i] = multiply_add(dots[i], broadcast(A[i, word]), B[word, 0:NR])    exact
        C[i] += dots[i] * scales * (the scale of the group in that row of A)         in the L1 cache
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradkiln.codegen.cpu.decoder import Format
from gradkiln.codegen.cpu.dot_products import multiply_add
from gradkiln.codegen.cpu.emitter import Function, Vec
from gradkiln.codegen.cpu.pointer import CACHE_LINE, Pointer
from gradkiln.codegen.cpu.schedules.microkernel import RegisterTile
from gradkiln.ir.sizes import Dim
from gradkiln.ir.types import BOOL, F32, I8, I32, I64

# Words that stream from memory are asked for so many bytes ahead, for each term in a word. On a Zen 4, 16-bit floats
# lose a tenth at the distance that suits 4-bit codes, and those lose a fifth at the distance that suits the floats.
_PREFETCH_BYTES_PER_TERM = 512


class Words(NamedTuple):
    """How a block of B is to be read. A group has `per_group` rows of words, which lie `stride` words apart.

    A table of the block has a row of NR scales for each group, and then a row of zero points if they vary. If they do
    not, `zero` is the one. Words that are `for_integers` are multiplied as bytes, which `are_bytes` already or not.
    """

    format: Format
    tile: RegisterTile
    per_group: int
    stride: int
    zero: int | None
    for_integers: bool
    are_bytes: bool = False
    are_streamed: bool = False

    @property
    def table_stride(self) -> int:
        """The elements in the table for each group."""
        return self.tile.nr * (2 if self.zero is None else 1)

    @property
    def steps(self) -> int:
        """The multiply-adds that use up one word."""
        if not self.for_integers:
            return self.format.terms
        return 1 if self.are_bytes else self.format.terms // 4

    def decoded(self) -> Words:
        """Describe the panel of bytes that `decode_panel` makes."""
        per_group = self.per_group * self.steps
        return self._replace(per_group=per_group, stride=self.tile.nr, are_bytes=True, are_streamed=False)


class Block(NamedTuple):
    """A block of a panel, of so many `groups`."""

    words: Words
    start: Pointer
    table: Pointer
    groups: Vec


class Rows(NamedTuple):
    """The strides of A's rows, and those of the rows and the groups of its scales and of its sums."""

    stride: Dim
    scales: tuple[Dim, Dim] = (0, 0)
    sums: tuple[Dim, Dim] = (0, 0)


class _Group:
    """Emits the reading of one group of a block."""

    def __init__(self, block: Block, number: Vec) -> None:
        self._block, self._words, self.number = block, block.words, number
        self._table = block.table + number * block.words.table_stride
        self._columns = range(0, block.words.tile.nr, block.words.tile.lanes)

    def _row(self, start: Pointer) -> list[Vec]:
        return [(start + column).load(self._words.tile.lanes) for column in self._columns]

    def scales(self) -> list[Vec]:
        return self._row(self._table)

    def zeros(self) -> list[Vec]:
        """Return the zero points as int32, which for bytes include their excess."""
        words, fn = self._words, self.number.fn
        excess = words.format.excess(fn.module.target) if words.for_integers else 0
        if words.zero is not None:
            return [fn.constant(words.zero + excess, I32)] * len(self._columns)
        return [zeros + excess for zeros in self._row(self._table.as_type(I32) + words.tile.nr)]

    def _prefetch(self, row: Pointer) -> None:
        nbytes = _PREFETCH_BYTES_PER_TERM * self._words.format.terms
        ahead = -(-nbytes // (self._words.stride * I32.itemsize)) * self._words.stride
        for column in range(0, self._words.tile.nr, CACHE_LINE // I32.itemsize):
            (row + (ahead + column)).prefetch()

    @contextlib.contextmanager
    def steps(self) -> Iterator[Iterator[tuple[Vec, Sequence[Vec]]]]:
        """Run the enclosed code for each row of words, with the position and the vectors of each step in that row."""
        words, format = self._words, self._words.format
        is_scaled = not words.for_integers and not format.dtype.is_floating_point
        scales, zeros = (self.scales(), [x.convert("sitofp", F32) for x in self.zeros()]) if is_scaled else ([], [])

        def numbers(loaded: list[Vec], term: int) -> list[Vec]:
            vectors = [format.number(x, term) for x in loaded]
            if not is_scaled:
                return vectors
            if words.zero != 0:
                vectors = [x - zero for x, zero in zip(vectors, zeros, strict=True)]
            return [x * scale for x, scale in zip(vectors, scales, strict=True)]

        with self.number.fn.loop(0, words.per_group) as word:
            position = self.number * words.per_group + word
            row = self._block.start + position * words.stride
            if words.are_streamed:
                self._prefetch(row)
            loaded = self._row(row)
            decoded: Iterator[Sequence[Vec]] = iter([loaded])
            if not words.for_integers:
                decoded = (numbers(loaded, term) for term in range(format.terms))
            elif not words.are_bytes:
                decoded = zip(*map(format.in_bytes, loaded), strict=True)
            yield ((position * words.steps + step, vectors) for step, vectors in enumerate(decoded))


_BLOCK_PARAMS = ("ptr", "ptr", "i64")


def _block_of(fn: Function, words: Words) -> Block:
    return Block(words, Pointer(fn, "%a0", I32), Pointer(fn, "%a1", F32), Vec(fn, "%a2", I64))


def decode_panel(block: Block, panel: Pointer) -> None:
    """Emit the decoding of a block into a panel of float32 or of bytes, whose rows follow one another."""
    fn = panel.fn
    fn.call(fn.module.helper("decode", (*_BLOCK_PARAMS, "ptr"), _write_decode, block.words), *block[1:], panel)


def _write_decode(fn: Function, words: Words) -> None:
    block, panel = _block_of(fn, words), Pointer(fn, "%a3", I32)
    with fn.loop(0, block.groups) as group, _Group(block, group).steps() as steps:
        for position, vectors in steps:
            for index, vector in enumerate(vectors):
                (panel + (position * words.tile.nr + index * words.tile.lanes)).store(vector)


def multiply_block(
    block: Block, a: Sequence[Pointer], rows: Rows, c: Pointer, height: Vec, heights: Sequence[int], accumulate: Vec
) -> None:
    """Emit C = A B for a tile whose `height` is one of `heights`, or C += A B if `accumulate` is true.

    `a` is where the tile starts in A, and in its scales and sums if it has any. The rows of C are NR apart.
    """
    fn = c.fn
    params = (*_BLOCK_PARAMS, "ptr", "i64", "i1", *["ptr"] * len(a))
    helper = fn.module.helper("multiply_decoding", params, _write_multiply, block.words, rows, tuple(heights))
    fn.call(helper, *block[1:], c, height, accumulate, *a)


def _write_multiply(fn: Function, words: Words, rows: Rows, heights: tuple[int, ...]) -> None:
    block, c, accumulate = _block_of(fn, words), Pointer(fn, "%a3", F32), Vec(fn, "%a5", BOOL)
    tile = words.tile
    for height in heights:
        with fn.when(Vec(fn, "%a4", I64).eq(height)):
            places = [[c + (i * tile.nr + j) for j in range(0, tile.nr, tile.lanes)] for i in range(height)]
            (_integer_tile if words.for_integers else _float_tile)(fn, block, rows, places, accumulate)
            fn.leave()


def _float_tile(fn: Function, block: Block, rows: Rows, places: list[list[Pointer]], accumulate: Vec) -> None:
    a, lanes = Pointer(fn, "%a6", F32), block.words.tile.lanes
    sums = [[fn.variable(fn.constant(0, F32, lanes)) for _ in row] for row in places]
    with fn.loop(0, block.groups) as group, _Group(block, group).steps() as steps:
        for position, vectors in steps:
            for i, totals in enumerate(sums):
                element = (a + i * rows.stride + position).load().splat(lanes)
                for vector, total in zip(vectors, totals, strict=True):
                    total.set(element.fma(vector, total.get()))
    for row, totals in zip(places, sums, strict=True):
        for place, total in zip(row, totals, strict=True):
            place.store(accumulate.select(total.get() + place.load(lanes), total.get()))


def _integer_tile(fn: Function, block: Block, rows: Rows, places: list[list[Pointer]], accumulate: Vec) -> None:
    a, a_scales, a_sums = Pointer(fn, "%a6", I8), Pointer(fn, "%a7", F32), Pointer(fn, "%a8", I32)
    lanes, factors = block.words.tile.lanes, block.words.format.factors(fn.module.target)
    with fn.when(~accumulate):
        for row in places:
            for place in row:
                place.store(fn.constant(0, F32, lanes))
    with fn.loop(0, block.groups) as number:
        group = _Group(block, number)

        def of_row(table: Pointer, strides: tuple[Dim, Dim], i: int) -> Vec:
            return (table + i * strides[0] + number * strides[1]).load()

        zeros = [-zero for zero in group.zeros()]
        sums = [of_row(a_sums, rows.sums, i) for i in range(len(places))]
        dots = [[fn.variable((zero * total).splat(lanes)) for zero in zeros] for total in sums]
        with group.steps() as steps:
            for position, vectors in steps:
                for i, totals in enumerate(dots):
                    word = ((a + i * rows.stride).as_type(I32) + position).load().splat(lanes)
                    for vector, total in zip(vectors, totals, strict=True):
                        total.set(multiply_add(total.get(), vector, word, factors))
        scales = group.scales()
        for i, (row, totals) in enumerate(zip(places, dots, strict=True)):
            a_scale = of_row(a_scales, rows.scales, i)
            for place, total, scale in zip(row, totals, scales, strict=True):
                place.store((total.get().convert("sitofp", F32) * scale).fma(a_scale, place.load(lanes)))
