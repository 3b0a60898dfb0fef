"""The inner routine of products and attention: a block multiplies matrices in shared memory, into registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gradkiln.codegen.cuda.emitter import Function, Variable, Word
from gradkiln.ir.types import DType

Element = Callable[[Word, Word], Word]
# Shared memory is read four neighbours at a time.
_VECTOR = 4


def spread(fn: Function, threads: int, outer: int, inner: int) -> Iterator[tuple[Word, Word]]:
    """Yield a thread's share of a matrix, with neighbouring threads along `inner`. All three are powers of two.

    Spare threads repeat the elements of others.
    """
    row, column = divmod(fn.thread % (outer * inner) if threads > outer * inner else fn.thread, inner)
    for start in range(0, outer * inner, threads):
        yield row + start // inner, column + start % inner


class Sums:
    """A matrix of sums, of which each of `down` by `across` threads keeps some rows and columns in registers.

    `down` divides the rows. Columns beyond the last repeat it.
    """

    def __init__(self, fn: Function, dtype: DType, shape: tuple[int, int], down: int, across: int) -> None:
        self.fn, self._threads = fn, (down, across)
        self.counts = shape[0] // down, -(-shape[1] // across)
        self._place = divmod(fn.thread, across)
        self.rows, self.columns = (
            [self.index(side, fn.constant(i)) for i in range(self.counts[side])] for side in (0, 1)
        )
        self._read = [c.at_most(shape[1] - 1) if shape[1] % across else c for c in self.columns]
        zero = fn.constant(0, dtype)
        self.totals = [[fn.variable(zero) for _ in self.columns] for _ in self.rows]

    def index(self, side: int, number: Word) -> Word:
        """Return the thread's row (side 0) or column (side 1) of that number."""
        run = _VECTOR if self.counts[side] % _VECTOR == 0 else 1
        place: Any = number if number.known is None else number.known
        group, within = divmod(place, run)
        index: Word = self._place[side] * run + (group * (self._threads[side] * run) + within)
        return index

    def add(self, depth: int, left: Element, right: Element) -> None:
        """Add the product of `left(row, term)` and `right(term, column)` over so many terms."""
        with self.fn.loop(0, depth) as term:
            factors = [right(term, column) for column in self._read]
            for row, totals in zip(self.rows, self.totals, strict=True):
                element = left(row, term)
                for factor, total in zip(factors, totals, strict=True):
                    total.add_product(element, factor)

    def __iter__(self) -> Iterator[tuple[Word, Word, Variable]]:
        for row, totals in zip(self.rows, self.totals, strict=True):
            yield from ((row, column, total) for column, total in zip(self.columns, totals, strict=True))
