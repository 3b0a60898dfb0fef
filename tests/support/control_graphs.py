"""Random graphs of nested branches and loops, built straight in the IR, on 4 by 4 matrices."""

import random

import numpy as np

from gradkiln.ir.graph import Builder, Graph, Symbol, Value
from gradkiln.ir.layout import dense
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import BOOL, F32, I64, TensorType

SHAPE = (4, 4)
MATRIX = TensorType(F32, SHAPE)


class _Scope:
    """One graph under construction, with the matrices that it has so far."""

    def __init__(self, rng, types, depth):
        self.rng, self.depth = rng, depth
        self.builder = Builder(Graph())
        self.graph = self.builder.graph
        self.inputs = [Symbol(self.builder, self.graph.add_input(type)) for type in types]
        self.values = [x for x in self.inputs if x.type == MATRIX]

    def pick(self, count=None):
        return self.rng.choice(self.values) if count is None else self.rng.choices(self.values, k=count)

    def grow(self):
        plain = [self.arithmetic, self.arithmetic, self.product, self.view, self.update, self.source, self.check]
        for _ in range(self.rng.randint(1, 6)):
            self.values += self.rng.choice(plain + [self.cond, self.scan, self.while_loop] * self.depth)()
        return self

    def arithmetic(self):
        return [self.pick().zip(self.rng.choice(["add", "sub", "mul"]), self.pick()).apply("tanh")]

    def product(self):
        term = self.pick() @ self.pick()
        return [self.rng.choice([term, term.transposed()]) + self.pick()]

    def view(self):
        x = self.pick()
        return [self.rng.choice([x.transposed(), x.flip(0), x.narrow(0, 1, 1).broadcast(SHAPE)])]

    def update(self):
        x = self.pick()
        for _ in range(self.rng.randint(1, 3)):
            row = dense(SHAPE).sliced(0, self.rng.randrange(4), 1)
            x = x.apply("update", self.pick().narrow(0, self.rng.randrange(4), 1), layout=row)
        return [x]

    def source(self):
        data = np.float32([self.rng.uniform(-1, 1) for _ in range(16)]).reshape(SHAPE)
        return [self.rng.choice([self.pick().full(0.5), self.pick().create("constant", MATRIX, value=data)])]

    def check(self):
        index = self.pick().indices(0)
        self.builder.emit(OPS["check"], [~self.pick().is_nan(), index], {"error": "IndexError", "message": "NaN"})
        return []

    def truth(self):
        return (self.pick().sum([0, 1]) > 0.123).reshape(())

    def body(self, types, written, outputs):
        inner = _Scope(self.rng, types, self.depth - 1).grow()
        changed = [position for position in written if self.rng.random() < 0.8]
        inner.graph.writes = {inner.inputs[position].value: inner.pick().value for position in changed}
        inner.graph.outputs = [x.value for x in inner.pick(outputs)]
        return inner

    def accumulate(self, row):
        """Add a first input, to which each trip adds terms as the gradients of weights and biases are."""
        total = result = Symbol(self.builder, Value(MATRIX))
        self.graph.inputs.insert(0, total.value)
        for _ in range(self.rng.randint(1, 3)):
            product = (self.pick().transposed() @ row).transposed()
            term = self.rng.choice([product, product + row @ self.pick(), row.sum([0]).broadcast(SHAPE), self.pick()])
            result = result + term if self.rng.random() < 0.5 else term + result
        self.graph.writes[total.value] = result.value

    def counts(self):
        return self.rng.randint(0, 2), self.rng.randint(1, 2), self.rng.randint(0, 2)

    def cond(self):
        carried, captured, outputs = self.counts()
        types = [MATRIX] * (carried + captured)
        bodies = {name: self.body(types, range(carried), outputs).graph for name in ("then", "otherwise")}
        predicate = self.truth() if self.rng.random() < 0.8 else self.pick().full(True, TensorType(BOOL, ()))
        attrs = {"carried": carried, "shapes": (SHAPE,) * outputs, **bodies}
        return self.builder.emit(OPS["cond"], [*self.pick(len(types)), predicate], attrs)

    def scan(self):
        (carried, captured, outputs), length = self.counts(), self.rng.choice([0, 1, 2, 3, 3, 3])
        rows = [self.pick().apply("concat", *self.pick(2), axis=0).reshape((3, *SHAPE)).narrow(0, 0, length)]
        inner = self.body([MATRIX] * (carried + 1 + captured), range(carried), outputs)
        body = inner.graph
        if outputs and self.rng.random() < 0.5:
            body.outputs[0] = (inner.pick() @ inner.inputs[-1].transposed()).flip(1).value
        if self.rng.random() < 0.5:
            carried += 1
            inner.accumulate(inner.inputs[carried - 1])
        attrs = {"carried": carried, "sliced": 1, "length": length, "reverse": self.rng.random() < 0.5}
        attrs |= {"shapes": (SHAPE,) * outputs, "body": body}
        results = self.builder.emit(OPS["scan"], [*self.pick(carried), *rows, *self.pick(captured)], attrs)
        weighted = (stack * (stack.indices(0).cast(F32) + 1) for stack in results[carried:])
        return [*results[:carried], *(x.sum([0]).reshape(SHAPE).apply("tanh") for x in weighted)]

    def while_loop(self):
        carried, captured, _ = self.counts()
        start = [self.truth(), self.pick().full(0, TensorType(I64, ()))]
        inner = self.body([x.type for x in start] + [MATRIX] * (carried + captured), range(2, 2 + carried), 0)
        going, trips = inner.inputs[:2]
        inner.graph.writes |= {going.value: (trips < 2).value, trips.value: (trips + 1).value}
        attrs = {"carried": 2 + carried, "body": inner.graph}
        return self.builder.emit(OPS["while_loop"], [*start, *self.pick(carried + captured)], attrs)[2:]


def random_graph(seed):
    """Return a graph that also writes its first input, and arrays for its inputs."""
    scope = _Scope(random.Random(seed), [MATRIX] * 3, depth=2).grow()
    scope.graph.outputs = [x.value for x in (scope.values[-1], *scope.pick(2))]
    scope.graph.writes = {scope.inputs[0].value: scope.pick().value}
    return scope.graph, list(np.random.default_rng(seed).uniform(-1, 1, (3, *SHAPE)).astype(np.float32))
