"""From the shapes of a call's inputs to its symbols and the shapes of its outputs. codegen/c/shapes.c does the same."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gradkiln.ir.sizes import SizeError
from gradkiln.ir.types import MAX_BYTES, Shape
from gradkiln.runtime.artifact.manifest import Axis, Entry, Port, Source
from gradkiln.runtime.storage import Storage

# The values of a size program, at least those that ports refer to.
Values: TypeAlias = Sequence[int] | Mapping[int, int]
# Takes the symbols and gives those values, or raises `SizeError`. Those that come from data mean nothing.
Evaluator: TypeAlias = Callable[[tuple[int, ...]], Values]
# Takes what a back end's runner does. Beside the results it gives those values, if any output is sized by data.
EntryRunner: TypeAlias = Callable[[Sequence[int], Sequence[int], Container[int]], tuple[list[Storage], Values]]
# How a `SizeError` ends. It tells the symbols, where the caller wants the axes.
_SYMBOLS = re.compile(r", with \w+ = -?\d+(?:, \w+ = -?\d+)*$")


def is_unbounded(highest: int) -> bool:
    """Whether a bound only reflects the limit on every size."""
    return highest > MAX_BYTES // 2


def spell_range(lowest: int, highest: int, step: int = 1) -> str:
    """Return the sizes that an axis may have, in words."""
    ends = f"at least {lowest}" if is_unbounded(highest) else f"from {lowest} to {highest}"
    return ends if step == 1 else f"{ends} in steps of {step}"


def spell_missed_range(axis: Axis, *, is_above: bool) -> str:
    """Return what to tell a caller whose size an axis cannot have."""
    if is_above and is_unbounded(axis.highest):
        return f"at most {axis.highest}"
    return spell_range(axis.lowest, axis.highest, axis.step)


def spell_axis(port: Port, number: int) -> str:
    """Return how a message speaks of an axis of an input."""
    place = port.name if port.is_number else f"{port.name}.shape[{number}]"
    name = next((axis.name for axis in port.axes if axis.number == number), place)
    return place if name == place else f"{place} ({name})"


def spell_sizes(port: Port) -> list[str]:
    """Return the size of each axis, or its name if it varies."""
    names = {axis.number: axis.name for axis in port.axes}
    return [names.get(number, str(size)) for number, size in enumerate(port.shape)]


def spell_type(port: Port) -> str:
    """Return a port's type as the IR writes it, with the names of the axes that vary."""
    return "int" if port.is_number else f"{port.dtype}[{','.join(spell_sizes(port))}]"


def spell_use(port: Port) -> str:
    """Return what follows a port's type, if a caller must know more."""
    return ", written" if port.written else ", sized by the data" if port.is_sized_by_data else ""


def sized_shape(port: Port) -> Shape:
    """Return a port's shape, with what stands for each axis that varies in the size program."""
    sizes = {axis.number: axis.size for axis in port.axes}
    return tuple(sizes.get(number, size) for number, size in enumerate(port.shape))


def axis_of(entry: Entry, source: Source) -> Axis:
    """Return the axis that gives a symbol its value."""
    return next(axis for axis in entry.inputs[source.input].axes if axis.number == source.axis)


def _shapes_at(shapes: Sequence[Shape], values: Values) -> list[Shape]:
    return [tuple([values[~size] if size < 0 else size for size in shape]) for shape in shapes]


class Fit(NamedTuple):
    """The shapes of a call, and the values of its symbols."""

    inputs: list[Shape]
    sizes: tuple[int, ...]
    outputs: list[Shape]


class Fitter:
    """Checks the shapes of an entry point's calls. It remembers only the last."""

    def __init__(self, entry: Entry, evaluate: Evaluator) -> None:
        self._entry, self._evaluate = entry, evaluate
        self._sources = [(source, axis_of(entry, source)) for source in entry.symbols]
        self._inputs, self._outputs = (list(map(sized_shape, ports)) for ports in (entry.inputs, entry.outputs))
        self._last: Fit | None = None

    def fit(self, shapes: list[Shape]) -> Fit:
        """Return what follows from inputs of these shapes, whose ranks are right, or raise `ValueError`."""
        last = self._last
        if last is None or last.inputs != shapes:
            last = self.at([shapes[source.input][source.axis] for source, _ in self._sources])
            if last.inputs != shapes:
                raise self._disagreement(shapes, last.inputs)
            self._last = last
        return last

    def at(self, lengths: Sequence[int]) -> Fit:
        """Return the call in which the axes that give the symbols have these lengths, or raise `ValueError`."""
        symbols = []
        for (source, axis), length in zip(self._sources, lengths, strict=True):
            symbol, remainder = divmod(length - source.constant, axis.step)
            if remainder or not axis.lowest <= length <= axis.highest:
                raise self._out_of_range(source, axis, length)
            symbols.append(symbol)
        sizes = tuple(symbols)
        try:
            values = self._evaluate(sizes)
        except SizeError as error:
            raise self._error(_SYMBOLS.sub("", str(error)), lengths) from None
        return Fit(_shapes_at(self._inputs, values), sizes, self.outputs(values))

    def outputs(self, values: Values) -> list[Shape]:
        """Return the shapes of the outputs. Where they come from data, that takes the values that a call has left."""
        return _shapes_at(self._outputs, values)

    def _error(self, problem: str, lengths: Sequence[int] = ()) -> ValueError:
        entry = self._entry
        pairs = zip(entry.symbols, lengths, strict=False)
        given = ", ".join(f"{spell_axis(entry.inputs[s.input], s.axis)} = {length}" for s, length in pairs)
        return ValueError(f"{entry.name}: {problem}, with {given}" if given else f"{entry.name}: {problem}")

    def _out_of_range(self, source: Source, axis: Axis, length: int) -> ValueError:
        expected = spell_missed_range(axis, is_above=length > axis.highest)
        subject = spell_axis(self._entry.inputs[source.input], source.axis)
        return self._error(f"expected {subject} to be {expected}, but it is {length}")

    def _disagreement(self, shapes: list[Shape], expected: list[Shape]) -> ValueError:
        port, number, length, needed = next(
            (port, number, length, needed)
            for port, given, wanted in zip(self._entry.inputs, shapes, expected, strict=True)
            for number, (length, needed) in enumerate(zip(given, wanted, strict=True))
            if length != needed
        )
        varies = any(axis.number == number for axis in port.axes)
        lengths = [shapes[source.input][source.axis] for source in self._entry.symbols] if varies else []
        return self._error(f"expected {spell_axis(port, number)} to be {needed}, but it is {length}", lengths)
