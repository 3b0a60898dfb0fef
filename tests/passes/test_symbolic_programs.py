"""Random graphs of views, writes, sums and products over symbolic sizes, through every pass."""

import math
import os
import random

import pytest
from hardening import hardened
from symbolic_graphs import check_passes

from gradkiln.ir.graph import Builder, Graph
from gradkiln.ir.layout import dense
from gradkiln.ir.sizes import SizeSymbol, minimum, provable, size_of, upper_bound
from gradkiln.ir.specialisation import specialise
from gradkiln.ir.types import F64, TensorType
from gradkiln.passes.backward import backward

EXAMPLES = int(os.environ.get("GRADKILN_TEST_EXAMPLES", "80"))
LARGEST = 20_000


def region(rng, shape):
    """Return a random slice along one axis."""
    axis = rng.randrange(len(shape))
    size = shape[axis]
    slices = [(size - 1, size, -1), (0, (size + 1) // 2, 2), (size // 2, size - size // 2, 1), (0, minimum(size, 3), 1)]
    if provable(size >= 1):
        slices += [(0, 1, 1), (size - 1, 1, 1), (1, size - 1, 1), (0, size - 1, 1)]
    return dense(shape).sliced(axis, *rng.choice(slices))


def step(rng, x, earlier):
    rank = len(x.shape)
    axis = rng.randrange(rank)
    alike = rng.choice([y for y in earlier if y.shape == x.shape])
    part = region(rng, x.shape)
    choices = [
        lambda: x.view(part),
        lambda: x.permute(rng.sample(range(rank), rank)),
        lambda: x.reshape((*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])),
        lambda: x.reshape(tuple(rng.sample(x.shape, rank))),
        lambda: x.broadcast((rng.choice(earlier[0].shape), *x.shape)),
        lambda: x * alike,
        lambda: (x + alike).apply("tanh"),
        lambda: x - x.sum([axis]) * 0.1,
        lambda: x.sum([axis]) / (x.shape[axis] + 1),
        lambda: x.apply("softmax", axis=axis),
        lambda: x.apply("cumsum", axis=axis).apply("sin"),
        lambda: x.apply("concat", alike, axis=axis),
        lambda: x.apply("update", alike.view(part) * 0.5, layout=part),
        lambda: x.apply("update", x.view(part).flip(axis), layout=part),
        lambda: x.full(0).apply("update", x.view(part), layout=part),
        lambda: (x @ alike.transposed()).apply("tanh") if rank > 1 else x,
        lambda: (x.transposed() @ alike).apply("tanh") if rank > 1 else x,
    ]
    return rng.choice(choices)()


def program(rng):
    symbols = [SizeSymbol(name, least := rng.choice([0, 1, 1, 2]), 9, rng.randint(least, 9)) for name in "mn"]
    m, n = map(size_of, symbols)
    shape = [m, n, *rng.choice([(), (4,), (1,), (n + 1,)])]
    signature = Graph(symbols=tuple(symbols))
    for _ in range(2):
        signature.add_input(TensorType(F64, tuple(shape)))
        shape = rng.choice([shape, shape[::-1]])
    builder = Builder(signature)
    values = list(builder.symbols.values())
    for _ in range(rng.choice([4, 8, 14])):
        result = step(rng, rng.choice(values[-3:]), values)
        if upper_bound(result.type.numel) <= LARGEST:
            values.append(result)
    graph = builder.graph
    graph.outputs = [values[-1].value, rng.choice(values).value]
    if rng.random() < 0.5:
        graph.writes[graph.inputs[0]] = [x for x in values if x.type.numel == values[0].type.numel][-1].value
    return graph


@pytest.mark.parametrize("seed", range(EXAMPLES // 2))
@pytest.mark.table
def test_a_random_graph_means_the_same_after_each_pass(seed):
    rng = random.Random(seed)
    graph = program(rng)
    m, n = graph.symbols
    points = [(m.lowest, n.lowest), (m.lowest, 9), (9, n.lowest), (9, 9), (2, 3), (7, 6)]
    with hardened(as_if_large=seed % 2):
        check_passes(backward(graph), points, lambda bindings: backward(specialise(graph, bindings)))
