"""Nodes that own subgraphs: their text, their meaning, and inlining."""

import numpy as np
import pytest

from gradkiln._backend.compiling import compile_graph
from gradkiln.ir.interpreter import evaluate_node, interpret
from gradkiln.ir.op import IRError
from gradkiln.ir.ops import OPS
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.ir.verifier import verify
from gradkiln.passes.backward import backward
from gradkiln.passes.inline import inline
from gradkiln.runtime.storage import address_of

NESTED = """\
graph {
  input %x: f32[3]
  %0: f32[3], %1: f32[3] = call(%x, why="outer") at "model.py":4 body {
    input %2: f32[3]
    %3: f32[3] = exp(%2) at "model.py":1
    %4: f32[3] = call(%3, %2, why="inner") body {
      input %5: f32[3]
      input %6: f32[3]
      %7: f32[3] = mul(%5, %6) at "model.py":2
      return %7
    }
    return %4, %2
  }
  %8: f32[3] = add(%0, %1)
  return %8
}
"""
X = np.array([0.5, -1, 2], np.float32)


def test_the_text_reads_back():
    assert format_graph(parse_graph(NESTED)) == NESTED


def test_the_interpreter_shows_its_evaluator_the_nodes_within():
    seen = []

    def apply(node, operands):
        seen.append(node.op.name)
        return evaluate_node(node, operands)

    np.testing.assert_allclose(interpret(parse_graph(NESTED), [X], apply=apply)[0], np.exp(X) * X + X)
    assert seen == ["exp", "mul", "add"]


def test_inlining_keeps_each_nodes_line():
    verify(flat := inline(parse_graph(NESTED)))
    assert [(node.op.name, node.location and node.location.line) for node in flat.nodes] == [
        ("exp", 1),
        ("mul", 2),
        ("add", None),
    ]


def test_a_call_compiles_and_has_a_gradient():
    seed = np.ones(3, np.float32)
    value, gradient = compile_graph(backward(parse_graph(NESTED)))([address_of(X), address_of(seed)])
    np.testing.assert_allclose(value.array, np.exp(X) * X + X, rtol=1e-6)
    np.testing.assert_allclose(gradient.array, np.exp(X) * (X + 1) + 1, rtol=1e-6)


def test_a_call_is_dead_only_if_nothing_within_it_is_an_effect():
    def kept(line):
        text = f"graph {{\ninput %x: f32[3]\ncall(%x) body {{\ninput %y: f32[3]\n{line}\nreturn\n}}\nreturn\n}}"
        return len(parse_graph(text).without_dead_code().nodes)

    assert kept("%0: f32[3] = neg(%y)") == 0
    assert kept("%0: f32[3] = barrier(%y, ranks=1)") == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mul(%5, %6)", "mul(%5, %x)", "line 9: %x is not defined"),
        ("add(%0, %1)", "add(%0, %3)", "line 14: %3 is not defined"),
        ("call(%3, %2,", "call(%3,", r"the body takes \(f32\[3\], f32\[3\]\)"),
        ("return %4, %2", "return %4", "not what the line declares"),
        ("return %7", "write %5 = %7\nreturn %7", "writes to an input"),
        ('"inner") body', '"inner") other', "line 11: call"),
        ("    }\n    return", "    } body {\n    return", "body is given twice"),
        (', why="inner") body', ") why", "why cannot be a subgraph"),
        ("  return %8\n}\n", "", "ends before"),
    ],
)
def test_a_faulty_subgraph_is_named(old, new, message):
    with pytest.raises(IRError, match=message):
        parse_graph(NESTED.replace(old, new))


def test_endless_nesting_is_refused():
    with pytest.raises(IRError, match="at most 100 deep"):
        parse_graph("graph {\n" + "call() body {\n" * 5000)


def test_a_node_in_front_comes_first_by_its_serial_number_too():
    graph = parse_graph("graph {\ninput %x: f32[3]\ninput %y: f32[3]\n%0: f32[3] = exp(%x)\nreturn %0\n}")
    graph.define(graph.inputs[0], OPS["neg"], graph.inputs[1:], {})
    verify(graph)
    seed = np.ones(3, np.float32)
    np.testing.assert_allclose(interpret(backward(graph), [X, seed])[1], -np.exp(-X))
    graph.nodes[0].serial = graph.nodes[1].serial + 1
    with pytest.raises(IRError, match="serial number"):
        verify(graph)
