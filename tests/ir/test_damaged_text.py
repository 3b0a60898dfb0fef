"""IR text with random damage is refused with a line, or is a graph that compiles to what the interpreter gives."""

import functools
import os
import random
import re

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln._backend.compiling import compile_graph
from gradkiln._capture.entry import capture_call
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.op import IRError
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.storage import address_of

EXAMPLES = int(os.environ.get("GRADKILN_TEST_EXAMPLES", "80"))
VOCABULARY = """
    -1 0 1 2 3 -9 99999999999999999999 0.5 -0.0 nan inf 1e999 true f32 i64 bool f16 [] [0] [1,0] [-1] [0,0] [0.5]
    "" "x" "\\u12" % %0 %1 , ( ) [ ] < > { } = : * + # in at view sum empty é \0 <[2]*[]+0> [<[2]*[1]+0>]
"""
WORDS = VOCABULARY.split()


def differentiated(function):
    return lambda x: gk.autograd.grad(function(x.requires_grad_()).square().sum(), x)[0]


PROGRAMS = [
    (lambda x: (x.cumsum(1).sort(0).values[:, gk.tensor([2, 0])], x.amax(0).half(), x[0].mul_(2)), (2, 3)),
    (differentiated(lambda x: F.cross_entropy(F.layer_norm(x @ x.t(), (2,)), (x[:, 0] > 0).long())), (2, 3)),
    (differentiated(lambda x: gk.cat(x.split([1, 2], 1)[::-1], 1).softmax(1).gather(1, (x > 0).long())), (2, 3)),
    (differentiated(lambda x: F.conv2d(x, x[:, :, :2, :2], padding=1, stride=2)), (1, 2, 3, 3)),
    (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (1, 16, 2)),
]


@functools.cache
def texts():
    graphs = [capture_call(function, (gk.zeros(shape),)).graph for function, shape in PROGRAMS]
    stages = [*graphs, *(run_passes(graph, stage) for graph in graphs for stage in ("simplify", "memory"))]
    return [format_graph(graph, locations=False) for graph in stages]


def damaged(rng):
    tokens = re.findall(r'"[^"]*"|[-%\w.@]+|\s+|.', rng.choice(texts()))
    # Most other damage is a syntax error, and these reach the type rules.
    values = [place for place in range(len(tokens)) if "=" in tokens[place - 2 : place] and tokens[place] != " "]
    numbers = [place for place, token in enumerate(tokens) if token.isdigit()]
    place, kind = rng.choice(rng.choice([values, values, numbers, range(len(tokens))])), rng.random()
    end = tokens.index("]", place) + 1 if tokens[place] == "[" else place + 1
    tokens[place:end] = [rng.choice(WORDS if kind < 0.8 else tokens)] if kind < 0.95 else []
    return "".join(tokens)


def outcome(run):
    try:
        return run()
    except (IndexError, RuntimeError) as error:
        assert not isinstance(error, IRError)
        return type(error)


def check_compiled(graph):
    rng = np.random.default_rng(0)
    ours, theirs = ([] for _ in range(2))
    for value in graph.inputs:
        ours.append(array := np.asarray(rng.standard_normal(value.type.shape)).astype(value.type.dtype.numpy))
        theirs.append(array.copy())
    run, expected = compile_graph(graph), outcome(lambda: interpret(graph, theirs))
    results = outcome(lambda: [storage.array for storage in run(list(map(address_of, ours)))])
    if isinstance(expected, type):
        assert results is expected
        return
    for result, wanted in zip([*results, *ours], [*expected, *theirs], strict=True):
        # What an `empty` holds is NaN to the interpreter, and anything to a kernel.
        known = np.isfinite(wanted).ravel()
        np.testing.assert_allclose(result.ravel()[known], wanted.ravel()[known], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("seed", range(4))
def test_damaged_text_is_refused_or_compiles(seed):
    rng, accepted = random.Random(seed), 0
    for _ in range(3 * EXAMPLES):
        text = damaged(rng)
        try:
            graph = parse_graph(text)
        except IRError as error:
            assert re.match(r"line \d+: \S|the text ends|a value|node \d+|kernels must|only an input", str(error))
            continue
        assert format_graph(parse_graph(format_graph(graph))) == format_graph(graph)
        if text not in texts() and accepted < EXAMPLES // 10:
            accepted += 1
            check_compiled(graph)
    assert accepted
