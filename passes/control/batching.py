"""Takes products out of a scan, where each trip has few rows, and makes one tall or deep product of all the trips.

y[t] = f(x[t] @ w)          ->  p = x @ w, before the loop
y[t] = f(...) @ w           ->  y = stack(f(...)) @ w, after it
total += a[t].T @ b[t]      ->  total += stack(a).T @ stack(b), after it: a weight's gradient
total += sum(a[t])          ->  total += sum(stack(a)), if `a` is stacked anyway: a bias's gradient
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradkiln.ir.graph import Builder, Graph, Node, Symbol, Value
from gradkiln.ir.layout import Layout, is_reshape
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import Dim
from gradkiln.ir.sizes.estimates import typical
from gradkiln.passes.control.bodies import Control, rewrite_controls

_ADD, _CAST, _MATMUL, _SCAN, _SUM = (OPS[name] for name in ("add", "cast", "matmul", "scan", "sum"))
# With more rows, a trip's own product uses the weights well enough.
_FEW_ROWS = 64
# A scan may be there to save memory. So a new stack is small, or at most so many times one that exists anyway.
_SMALL_STACK_BYTES, _MOST_GROWTH = 64 << 20, 8


class _Viewed(NamedTuple):
    """A value of a body, as the `steps` that make it from its `root`. They are views, and perhaps casts."""

    root: Value
    steps: list[Node]

    @staticmethod
    def of(value: Value, *, through_casts: bool = False) -> _Viewed:
        steps = []
        while (node := value.node) and (node.op.is_view or (through_casts and node.op is _CAST)):
            value = node.inputs[0]
            steps.append(node)
        return _Viewed(value, steps[::-1])

    @property
    def is_reshape(self) -> bool:
        return all(node.op.is_view and is_reshape(node.attrs["layout"], self.root.type.numel) for node in self.steps)

    def on(self, x: Symbol) -> Symbol:
        """Apply the steps to something like the root."""
        for node in self.steps:
            x = x.apply(node.op.name, **node.attrs)
        return x

    def on_each(self, stack: Symbol) -> Symbol:
        """Apply the steps to each row of a stack of such roots."""
        for node in self.steps:
            if node.op.is_view:
                (shape, strides, offset), row = node.attrs["layout"], node.inputs[0].type.numel
                stack = stack.view(Layout((stack.shape[0], *shape), (row, *strides), offset))
            else:
                stack = stack.cast(node.types[0].dtype)
        return stack


def _joined_rows(stack: Symbol) -> Symbol:
    """Return a stack of matrices as one, with the rows of each below those of the last."""
    trips, rows, columns = stack.shape
    return stack.reshape((trips * rows, columns))


def _tall_product(stack: Symbol, weight: Symbol) -> Symbol:
    return (_joined_rows(stack) @ weight).reshape((*stack.shape[:2], weight.shape[1]))


def _matrices(node: Node | None) -> tuple[_Viewed, _Viewed] | None:
    if not node or node.op is not _MATMUL or len(node.types[0].shape) != 2:
        return None
    # Under autocast the factors are rounded and widened again.
    return _Viewed.of(node.inputs[0], through_casts=True), _Viewed.of(node.inputs[1], through_casts=True)


class _Batcher:
    """Rewrites one scan. Its tables are by the values of the old body."""

    def __init__(self, outer: Builder, control: Control) -> None:
        self.outer, self.control = outer, control
        self.body = body = control.bodies["body"]
        self.length: Dim = control.attrs["length"]
        self.uses = Counter([*(value for node in body.nodes for value in node.inputs), *body.results()])
        first = control.first_captured
        self.weights = dict(zip(body.inputs[first:], control.captured, strict=True))
        # The stacks that lie outside. Until the scan is emitted, they are those of which it takes rows.
        self.stacks = dict(zip(body.inputs[len(control.carried) : first], control.sliced, strict=True))
        # What the scan stacks whole, with the position of that output if the old body had one.
        outputs = enumerate(map(_Viewed.of, body.outputs))
        self.returned: dict[Value, int | None] = {x.root: position for position, x in outputs if x.is_reshape}
        # How to finish each result, given what the loop gave.
        self.afterwards: dict[int, Callable[[Symbol], Symbol]] = {}
        self.dropped_terms: set[Value] = set()

    def _is_stacked(self, x: _Viewed) -> bool:
        return x.root in self.stacks or x.root in self.returned

    def _may_stack(self, value: Value, beside: Value) -> bool:
        """Whether a value's stack takes little memory, or little more than that of another."""
        nbytes = typical(value.type.nbytes)
        is_small = typical(self.length) * nbytes <= _SMALL_STACK_BYTES
        return is_small or nbytes <= _MOST_GROWTH * typical(beside.type.nbytes)

    def _stack(self, x: _Viewed) -> Symbol:
        # An output may be a reshape of the root, and then its stack has that shape.
        return x.on_each(self.stacks[x.root].reshape((self.length, *x.root.type.shape)))

    def _with_weight(self, node: Node | None) -> tuple[_Viewed, Symbol] | None:
        """If the node multiplies few rows by a weight, return the two."""
        pair = _matrices(node)
        if not node or not pair or pair[1].root not in self.weights:
            return None
        is_few = typical(node.types[0].shape[0]) <= _FEW_ROWS
        return (pair[0], pair[1].on(self.weights[pair[1].root])) if is_few else None

    def take_products_before(self) -> list[Value]:
        """Multiply the sliced operands by their weights. Return the values that are now rows of the results."""
        taken = []
        for node in self.body.nodes:
            found = self._with_weight(node)
            if found and found[0].root in self.stacks and self._may_stack(node.outputs[0], found[0].root):
                self.outer.graph.location = node.location
                self.stacks[node.outputs[0]] = _tall_product(self._stack(found[0]), found[1])
                taken.append(node.outputs[0])
        return taken

    def _sole_root(self, value: Value) -> _Viewed | None:
        """Return a value's views, if nothing else reads it or what it shows."""
        viewed = _Viewed.of(value)
        while self.uses[value] == 1 and value is not viewed.root:
            value = value.source()[0]
        return viewed if self.uses[value] == 1 and value not in self.stacks else None

    def take_product_after(self, position: int) -> None:
        """Multiply after the loop, if an output is a product with a weight."""
        output = self._sole_root(self.body.outputs[position])
        if output and (found := self._with_weight(output.root.node)) and self._may_stack(found[0].root, output.root):
            rows, weight = found
            self.returned.pop(output.root, None)
            self.returned.setdefault(rows.root)
            self.afterwards[len(self.control.carried) + position] = lambda stack: output.on_each(
                _tall_product(self._stack(rows), weight)
            ).reshape(stack.shape)

    def _terms(self, total: Value) -> list[Value]:
        """Return what each trip adds to a carried value that nothing else reads."""
        terms = [self.body.writes[total]] if total in self.body.writes else []
        for term in terms:
            if term.node and term.node.op is _ADD and self.uses[term] == 1:
                terms += term.node.inputs
        is_sum = total in terms and self.uses[total] == 1 and total.type.dtype.is_floating_point
        return [term for term in terms if is_sum and term is not total]

    def _deep_product(self, term: _Viewed) -> Callable[[], Symbol] | None:
        """Return how to sum a product over all trips, if stacking its factors takes little more memory."""
        pair = _matrices(term.root.node)
        if not pair or any(x.root in self.weights for x in pair):
            return None
        missing = [x for x in pair if not self._is_stacked(x)]
        if len(missing) == 2 or sum(typical(x.root.type.numel) for x in missing) > 2 * typical(term.root.type.numel):
            return None
        a, b = pair
        if not all(self._may_stack(x.root, (b if x is a else a).root) for x in missing):
            return None
        self.returned.update(dict.fromkeys(x.root for x in missing))
        return lambda: term.on(_joined_rows(self._stack(a).transposed()).transposed() @ _joined_rows(self._stack(b)))

    def _long_sum(self, term: _Viewed) -> Callable[[], Symbol] | None:
        """Return how to take a sum over all trips too, if its operand is stacked anyway."""
        node = term.root.node
        if not node or node.op is not _SUM or not self._is_stacked(x := _Viewed.of(node.inputs[0], through_casts=True)):
            return None
        axes = [0, *(axis + 1 for axis in node.attrs["axes"])]
        return lambda: term.on(self._stack(x).sum(axes).reshape(term.root.type.shape))

    def take_sums_after(self) -> None:
        """Add up after the loop what can be. Products come first, since they stack what a bias's gradient sums."""
        totals = self.body.inputs[: len(self.control.carried)]
        terms = [(position, term) for position, total in enumerate(totals) for term in self._terms(total)]
        sums: dict[int, list[Callable[[], Symbol]]] = {}
        for rule in (self._deep_product, self._long_sum):
            for position, term in terms:
                viewed = self._sole_root(term)
                if viewed and term not in self.dropped_terms and (whole := rule(viewed)):
                    sums.setdefault(position, []).append(whole)
                    self.dropped_terms.add(term)
        for position, wholes in sums.items():
            self.afterwards[position] = functools.partial(_plus, wholes)

    def emit(self, rows: Sequence[Value]) -> list[Symbol]:
        """Emit the scan, with further sliced `rows`, and what follows it."""
        inner, control = Builder(self.body), self.control
        new_inputs = {value: Symbol(inner, Value(value.type)) for value in rows}

        def rule(node: Node, operands: list[Symbol]) -> list[Symbol] | None:
            if node.outputs and node.outputs[0] in new_inputs:
                return [new_inputs[node.outputs[0]]]
            kept = [x for value, x in zip(node.inputs, operands, strict=True) if value not in self.dropped_terms]
            if len(kept) == len(operands):
                return None
            if not kept:
                self.dropped_terms.update(node.outputs)
            return kept or operands[:1]

        inner.translate(rule)
        body, returned = inner.finish(), {v: p for v, p in self.returned.items() if v not in self.stacks}
        further = [value for value, position in returned.items() if position is None]
        first = control.first_captured
        body.inputs[first:first] = [x.value for x in new_inputs.values()]
        body.outputs += [inner.symbols[value].value for value in further]
        sliced = [*control.sliced, *(self.stacks[value] for value in rows)]
        shapes = [*control.shapes, *(value.type.shape for value in further)]
        results = replace(control, sliced=sliced, shapes=shapes, bodies={"body": body}).emit(self.outer)
        count = len(results) - len(further)
        self.stacks.update(zip(further, results[count:], strict=True))
        self.stacks.update({v: results[len(control.carried) + p] for v, p in returned.items() if p is not None})
        return [self.afterwards[p](x) if p in self.afterwards else x for p, x in enumerate(results[:count])]


def _plus(terms: Sequence[Callable[[], Symbol]], start: Symbol) -> Symbol:
    return functools.reduce(operator.add, (term() for term in terms), start)


def _batched(builder: Builder, control: Control) -> Sequence[Symbol]:
    # A size that a trip defines means nothing outside it.
    if control.op is not _SCAN or control.bodies["body"].defined_symbols():
        return control.emit(builder)
    batcher, location = _Batcher(builder, control), builder.graph.location
    rows = batcher.take_products_before()
    for position in range(len(batcher.body.outputs)):
        batcher.take_product_after(position)
    batcher.take_sums_after()
    builder.graph.location = location
    return batcher.emit(rows)


def batch_scans(graph: Graph) -> Graph:
    """Return `graph` with products outside its own scans, where that is faster. It leaves dead code."""
    return rewrite_controls(graph, _batched)
