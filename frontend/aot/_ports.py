"""Describes the inputs and outputs of a graph for the manifest, with the axes that vary."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradkiln._core.modes import CompileError
from gradkiln.ir.graph import Graph
from gradkiln.ir.sizes import UNBOUNDED, Dim, SizeSymbol, hint, is_symbolic, provable, symbols_of
from gradkiln.ir.sizes.solving import linear_in
from gradkiln.ir.sizes.symbolic import as_polynomial
from gradkiln.ir.types import TensorType
from gradkiln.runtime.artifact.manifest import Axis, Port, Source


class Linear(NamedTuple):
    """The size `factor * symbol + constant`, whose factor is positive."""

    symbol: SizeSymbol
    factor: int
    constant: int


def as_linear(size: Dim) -> Linear | None:
    """Return a size as a function of one symbol, if it is of that form."""
    for symbol in symbols_of(size):
        found = linear_in(as_polynomial(size), symbol)
        if found and found[0] > 0 and found[1].constant is not None:
            return Linear(symbol, found[0], found[1].constant)
    return None


def range_of(size: Dim) -> tuple[int, int]:
    """Return provable bounds on the length of an axis."""
    low, high = as_polynomial(size).interval
    low, high, example = max(low, 0), min(high, UNBOUNDED), hint(size)
    if len(symbols_of(size)) > 1:
        # Intervals know nothing of the relations between symbols.
        low += bisect.bisect_left(range(low, example), True, key=lambda end: not provable(size > end))
        if provable(size < high):
            high -= bisect.bisect_left(range(high, example, -1), True, key=lambda end: not provable(size < end))
    return low, high


def spelled(size: object, labels: Mapping[str, str]) -> str:
    """Return the text of a size or of a comparison of sizes, with labels for its symbols."""
    text = str(size)

    def label(word: re.Match[str]) -> str:
        name = labels.get(word[0], word[0])
        return name if word[0] == text or re.fullmatch(r"[\w.\[\]]+", name) else f"({name})"

    return re.sub(r"[A-Za-z_]\w*", label, text)


class Leaf(NamedTuple):
    """An input or an output, whose `type` may have symbols. A number's is `u8[its value, 0]`."""

    name: str
    type: TensorType
    written: bool = False
    is_number: bool = False


def _source(symbol: SizeSymbol, inputs: Sequence[Leaf]) -> Source:
    """Return the first of the plainest axes that tell a symbol's value."""
    found = [
        ((linear.factor, abs(linear.constant)), Source(number, axis, linear.constant))
        for number, leaf in enumerate(inputs)
        for axis, size in enumerate(leaf.type.shape)
        if (linear := as_linear(size)) and linear.symbol == symbol
    ]
    if not found:
        raise CompileError(
            f"no input gives {symbol} its value: one needs an axis of a size such as {symbol} or 2*{symbol}+1"
        )
    return min(found, key=lambda pair: pair[0])[1]


class Ports:
    """Makes the ports of a graph. `labels` spell its symbols, and `name_of` an axis of an input that gives one."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Leaf],
        labels: Mapping[str, str] | None = None,
        name_of: Callable[[int, int], str] | None = None,
    ) -> None:
        self._labels = labels or {}
        self.symbols = tuple(_source(symbol, inputs) for symbol in graph.symbols)
        self._names = {inputs[s.input].type.shape[s.axis]: name_of(s.input, s.axis) for s in self.symbols if name_of}
        self.inputs = tuple(map(self.port, inputs))

    def _axis(self, number: int, size: Dim) -> Axis:
        linear = as_linear(size)
        step = linear.factor if linear else 1
        if linear and max(step, abs(linear.constant)) > UNBOUNDED:
            raise CompileError(f"an axis has the size {spelled(size, self._labels)}, with a number over {UNBOUNDED}")
        lowest, highest = range_of(size)
        lowest, highest = lowest + (hint(size) - lowest) % step, highest - (highest - hint(size)) % step
        name = self._names.get(size) or spelled(size, self._labels)
        from_data = any(symbol.from_data for symbol in symbols_of(size))
        return Axis(number, name, lowest, highest, step, from_data=from_data)

    def port(self, leaf: Leaf) -> Port:
        """Return the port of an input or an output."""
        shape = leaf.type.shape[:1] if leaf.is_number else leaf.type.shape
        axes = tuple(self._axis(number, size) for number, size in enumerate(shape) if is_symbolic(size))
        return Port(leaf.name, leaf.type.dtype.short, tuple(map(hint, shape)), leaf.written, axes, leaf.is_number)
