"""The guards on symbolic sizes: each call reads the symbols' values, and checks the trace's facts about them."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from gradkiln._capture.guarding.guards import Guard, IsReadable
from gradkiln._capture.guarding.miss import Roots
from gradkiln._capture.guarding.sources import Attribute, Call, Constant, Item, Signature, Sized, Source, record
from gradkiln._capture.recording.dynamism import Part, SizeReport
from gradkiln._capture.recording.sizes import Origin, SymbolicSizes
from gradkiln._capture.recording.trace import Trace
from gradkiln.ir.layout import Layout
from gradkiln.ir.sizes import Fact, SizeSymbol, is_symbolic, size_of
from gradkiln.ir.sizes.polynomials import Polynomial
from gradkiln.ir.sizes.symbolic import as_size

# Where a signature has the shape, and a layout the strides.
_SHAPE_OR_STRIDES = Constant(1)


@record
class HasFact(Guard):
    """Two sizes, the source and `other`, compare as they did. `path` says so in the user's terms.

    `subjects` has the label, the traced value and the source of each symbol in them.
    """

    source: Sized
    relation: str
    other: Sized
    subjects: tuple[tuple[str, int, Source], ...]

    def reason(self) -> str:
        return f"{self.path} no longer holds"

    def now(self, roots: Roots) -> str:
        values = [(label, old, source.read(roots)) for label, old, source in self.subjects]
        return ", and ".join(f"{label} was {old} and is now {new}" for label, old, new in values if old != new)


@record
class HasLayout(Guard):
    """The tensor with this signature has the shape and the strides that the symbols' values give."""

    source: Signature
    shape: Sized
    # For each axis, its size and its stride.
    axes: tuple[tuple[Sized, Sized], ...]

    def reason(self) -> str:
        return f"{self.path} has another shape or other strides"

    def now(self, roots: Roots) -> str:
        _, shape, strides, *_ = self.source.read(roots)
        expected = tuple(stride.read(roots) if size.read(roots) > 1 else 0 for size, stride in self.axes)
        if shape != self.shape.read(roots):
            return f"its shape is now {list(shape)}, where the trace takes {list(self.shape.read(roots))}"
        return f"its strides are now {strides}, where the trace takes {expected}"


def labels_of(sizes: SymbolicSizes) -> dict[str, str]:
    """Return how to spell each symbol for the user."""
    labels = {name: origin.label for name, origin in sizes.origins.items()}
    for name, definition in sizes.scope.derived.items():
        labels[name] = f"({spelled(definition, labels)})"
    return labels


def spelled(size: object, labels: Mapping[str, str]) -> str:
    """Return the text of a size or a fact, with labels for its symbols."""
    return re.sub(r"[A-Za-z_]\w*", lambda name: labels.get(name[0], name[0]), str(size))


def size_report(trace: Trace, failure: str) -> SizeReport:
    """Say, in the user's terms, what is symbolic and what the trace has learnt of it."""
    sizes, labels = trace.sizes, labels_of(trace.sizes)
    symbols = [f"{symbol} is {labels[symbol.name]}" for symbol in sizes.scope.symbols]
    symbols += [f"{path} is an input" for path in sizes.numbers if {path, f"-{path}"}.isdisjoint(labels.values())]
    facts = tuple((spelled(fact, labels), fact.where) for fact in sizes.scope.facts)
    pins = [step for step in trace.scalars.steps.values() if step.is_pin]
    facts += tuple((f"a number from {step.subject} to be {step.result!r}", step.where) for step in pins)
    return SizeReport(tuple(symbols), facts, failure)


class SizeGuards:
    """Makes the guards on a finished trace's sizes, and gives other guards and the replay the sources of sizes."""

    def __init__(self, sizes: SymbolicSizes, settled: Callable[[Any], Any]) -> None:
        self._sizes = sizes
        self._settled = settled
        # By the name of each symbol.
        self._symbols: dict[str, Source] = {}
        # By the `id` of a tensor, its signature; and by that of a number among the arguments, its source.
        self._holders: dict[int, Source] = {}
        self._layouts: list[Guard] = []

    def source(self, value: Any) -> Source:
        """Return the way to the value that a size, or nested tuples such as a layout, has in each call."""
        if not self._sizes.scope.has_symbols:
            return Constant(value)
        value = self._settled(value)
        return Sized(value, self._symbols) if is_symbolic(value) else Constant(value)

    def add_from_data(self, symbol: SizeSymbol) -> Source | None:
        """Return a source for a symbol that the program defines, unless it has one. The replay fills its variable."""
        return None if symbol.name in self._symbols else self._symbols.setdefault(symbol.name, Source())

    def add_number(self, scalar: object, source: Source) -> None:
        """Note where each call finds a symbolic scalar."""
        self._holders[id(scalar)] = source

    def add_tensor(self, tensor: object, signature: Signature, path: str, layout: Layout) -> None:
        """Note where each call finds a tensor whose `layout` is symbolic, in the symbols that it was declared with."""
        self._holders[id(tensor)] = signature
        if self._sizes.is_expected(tensor):
            layout = self._settled(layout)
        pairs = zip(layout.shape, layout.strides, strict=True)
        axes = tuple((self._as_declared(size), self._as_declared(stride)) for size, stride in pairs)
        self._layouts.append(HasLayout(signature, path, None, self._as_declared(layout.shape), axes))

    def _as_declared(self, value: Any) -> Sized:
        return Sized(value, self._symbols)

    def _origin(self, origin: Origin) -> Source:
        holder = self._holders[id(origin.holder)]
        if origin.part is Part.NUMBER:
            number = Call(operator.index, (holder,))
            return Call(operator.neg, (number,)) if origin.is_negated else number
        assert isinstance(holder, Signature)
        # A signature has no stride for a unit axis, but the layout may well have one that fits the facts.
        whole = holder if origin.part is Part.SHAPE else Attribute(holder.impl, "layout")
        return Item(Item(whole, _SHAPE_OR_STRIDES), Constant(origin.axis))

    def find_symbols(self) -> None:
        """Work out where each call finds the symbols that are new. Their tensors and numbers must have been added."""
        for name, origin in self._sizes.origins.items():
            if name not in self._symbols:
                self._symbols[name] = self._origin(origin)
        for name, size in self._sizes.scope.derived.items():
            if name not in self._symbols:
                self._symbols[name] = self._as_declared(as_size(size))

    def guards(self) -> list[Guard]:
        """Return the guards, which must come before any other that uses a size."""
        scope, labels = self._sizes.scope, labels_of(self._sizes)
        # Planning the replay may have derived further symbols.
        self.find_symbols()
        found: list[Guard] = [IsReadable(self._symbols[name], label, None) for name, label in labels.items()]
        bounds = [fact for symbol in scope.declared for fact in self._bounds(symbol)]
        return found + self._layouts + [self._fact(fact, labels) for fact in (*bounds, *scope.facts)]

    def _bounds(self, symbol: SizeSymbol) -> list[Fact]:
        """Return the facts that a symbol was declared with. Even a tensor's size can be too high, if it is expanded."""
        is_number = self._sizes.origins[symbol.name].part is Part.NUMBER
        limits = [(">=", symbol.lowest)] if is_number or symbol.lowest else []
        limits += [("<=", symbol.highest)]
        return [Fact(Polynomial.of(symbol), relation, Polynomial.of(limit), None) for relation, limit in limits]

    def _fact(self, fact: Fact, labels: Mapping[str, str]) -> HasFact:
        left, right = (self._as_declared(as_size(side)) for side in (fact.left, fact.right))
        symbols = sorted(fact.left.symbols | fact.right.symbols, key=str)
        subjects = tuple((labels[symbol.name], symbol.hint, self._symbols[symbol.name]) for symbol in symbols)
        return HasFact(left, spelled(fact, labels), fact.where, fact.relation, right, subjects)

    def values(self) -> Source:
        """Return the way to the values of the graph's symbols, in their order."""
        return self.source(tuple(map(size_of, self._sizes.scope.symbols)))
