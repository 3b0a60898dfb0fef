"""Reads a graph as algebra: through views, in any order of factors, and with repeated work seen as the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradkiln.ir.graph import Node, Symbol, Value
from gradkiln.ir.interpreter import evaluate
from gradkiln.ir.layout import Layout, coalesce, compose, dense, is_reshape
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import Dim, is_symbolic
from gradkiln.ir.types import I64, Shape

# No formula nests deeper than this, and a search that went on would be slow.
_DEEPEST = 6


class Term(NamedTuple):
    """Some positions of a value."""

    root: Value
    layout: Layout

    @staticmethod
    def of(value: Value, layout: Layout | None = None) -> Term:
        """Return the term for positions of a value, by default all, past as many views as one layout can express."""
        layout = layout or dense(value.type.shape)
        while value.traits.is_view and (direct := compose(layout, value.source()[1])):
            value, layout = value.source()[0], direct
        return Term(value, layout)

    @property
    def node(self) -> Node | None:
        """The node that makes the value."""
        return self.root.node

    @property
    def shape(self) -> Shape:
        """The shape of the positions."""
        return self.layout.shape

    def is_made_by(self, op: str) -> bool:
        """Whether the value is a result of `op`."""
        return self.root.traits is OPS[op]

    def operands(self, op: str) -> list[Term]:
        """Return what the elementwise `op` makes these elements of, or nothing if another op makes them."""
        node = self.root.node
        return [Term.of(value, self.layout) for value in node.inputs] if node and self.is_made_by(op) else []

    def whole(self, kept: int = 0) -> Term | None:
        """Return the value in its own shape, if this term only reshapes it and keeps its last `kept` axes."""
        own, cut = self.root.type.shape, slice(-kept, None) if kept else slice(0)
        fits = is_reshape(self.layout, self.root.type.numel) and own[cut] == self.shape[cut]
        return Term(self.root, dense(own)) if fits else None

    def spread_from(self, op: str) -> Node | None:
        """Return the node of `op`, if this term only broadcasts its result."""
        node, own = self.root.node, self.root.type.shape
        if not node or not self.is_made_by(op) or len(own) != len(self.shape):
            return None
        fits = all(size in (1, wanted) for size, wanted in zip(own, self.shape, strict=True))
        return node if fits and coalesce(dense(own).broadcast(self.shape)) == coalesce(self.layout) else None

    def reduced(self, op: str) -> tuple[Term, tuple[int, ...]] | None:
        """Return the operand and the axes of a reduction, if this term spreads its result back over that operand."""
        node = self.spread_from(op)
        return (
            (Term.of(node.inputs[0]), node.attrs["axes"]) if node and node.inputs[0].type.shape == self.shape else None
        )

    def number(self, depth: int = _DEEPEST) -> float | None:
        """Return the number that every element is known to be."""
        node = self.root.node
        if node is None:
            return None
        if node.op.is_fill:
            return float(node.attrs.get("value", 0))
        if node.op.is_constant and self.layout.without_repeats().numel == 1 and not is_symbolic(self.layout.offset):
            return float(node.attrs["value"].flat[self.layout.offset])
        # Random bits do not fit in a float.
        if not node.op.is_elementwise or not depth or self.is_made_by("mix"):
            return None
        numbers = []
        for term in reversed(self.operands(node.op.name)):
            number = term.number(depth - 1)
            if number is None or (abs(number) > 2**52 and not term.root.type.dtype.is_floating_point):
                return None
            numbers.append(np.array([number], term.root.type.dtype.numpy))
        return float(evaluate(node.op, numbers[::-1], node.attrs)[0][0])

    def is_size(self, size: Dim) -> bool:
        """Whether every element is known to be this size."""
        if not is_symbolic(size):
            return self.number() == size
        # A size may be made as an integer and then converted.
        (source,) = [term for term in self.operands("cast") if term.root.type.dtype is I64] or [self]
        return bool(source.node and source.is_made_by("full_symbolic") and source.node.attrs["value"] == size)

    def is_like(self, other: Term, depth: int = _DEEPEST) -> bool:
        """Whether both have the same elements."""
        is_placed_alike = self.shape == other.shape and coalesce(self.layout) == coalesce(other.layout)
        return is_placed_alike and _same(self.root, other.root, depth)


def _same(a: Value, b: Value, depth: int) -> bool:
    """Tell values that are computed twice, as a mean often is."""
    if a is b or not (depth and a.node and b.node and a.node.op is b.node.op and a.type == b.type):
        return a is b
    op = a.node.op
    is_source = op.is_fill or op is OPS["full_symbolic"]
    if not (is_source or op.is_view or op.is_elementwise or op.is_reduction) or a.node.attrs != b.node.attrs:
        return False
    pairs = zip(map(Term.of, a.node.inputs), map(Term.of, b.node.inputs), strict=True)
    return all(x.is_like(y, depth - 1) for x, y in pairs)


class Product(NamedTuple):
    """`coefficient * prod(above) / prod(below)`."""

    coefficient: float
    above: list[Term]
    below: list[Term]

    @staticmethod
    def of(term: Term, depth: int = _DEEPEST) -> Product:
        """Take the multiplications and divisions of a term apart."""
        if (number := term.number()) and math.isfinite(number):
            return Product(number, [], [])
        quotient = term.operands("div")
        pair = quotient or term.operands("mul")
        if not depth or not pair or not term.root.type.dtype.is_floating_point:
            return Product(1, [term], [])
        a, b = (Product.of(operand, depth - 1) for operand in pair)
        if quotient:
            return Product(
                a.coefficient / b.coefficient if b.coefficient else math.nan, a.above + b.below, a.below + b.above
            )
        return Product(a.coefficient * b.coefficient, a.above + b.above, a.below + b.below)


def scaled(term: Term) -> tuple[float, Term]:
    """Return a number and a term whose product the term is, with as much as can be in the number."""
    coefficient, above, below = Product.of(term)
    is_plain = len(above) == 1 and not below and 1e-30 < abs(coefficient) < 1e30
    return (coefficient, above[0]) if is_plain else (1, term)


def shifted(term: Term) -> tuple[float, Term] | None:
    """Return the number and the other term, if the term is their sum."""
    pair = term.operands("add")
    for a, b in zip(pair, reversed(pair), strict=True):
        if (number := a.number()) is not None:
            return number, b
    return None


def is_near(number: float, exact: float, term: Term) -> bool:
    """Whether a number is a constant of a formula, up to the rounding of the term's element type."""
    return abs(number - exact) <= 2 * abs(exact) * float(np.finfo(term.root.type.dtype.numpy).eps)


class Match(NamedTuple):
    """A formula that was found: what goes into it, and how to make its value from the new graph's form of any term."""

    operands: Sequence[Term]
    build: Callable[[Callable[[Term], Symbol]], Symbol]
