"""The printer, the parser, the verifier and the interpreter."""

import numpy as np
import pytest
from ir_text import graph_of

from gradkiln.ir.graph import Graph, Location
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.op import IRError
from gradkiln.ir.ops import OPS
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.ir.types import F32, TensorType
from gradkiln.ir.verifier import verify

SIMPLE = "input %x: f32[2]\n%y: f32[2] = exp(%x)\n%z: f32[2] = neg(%y)\nwrite %x = %z\nreturn %y"


@pytest.mark.parametrize("size", [5, 40])
def test_any_name_and_number_survives_the_text(size):
    graph, data = Graph(), np.resize(np.array([np.nan, -0.0, -np.inf, 1e-45, 0.1], "f4"), size)
    first, second = (graph.add_input(TensorType(F32, ()), 'a "name"\n# é') for _ in range(2))
    graph.location = Location('C:\\a "b".py', 3)
    graph.outputs = [
        first,
        second,
        *graph.add(OPS["constant"], (), {"type": TensorType(F32, (size,)), "value": data}).outputs,
    ]
    again = parse_graph(text := format_graph(graph))
    assert format_graph(again) == text
    assert again.inputs[0].name == first.name and again.nodes[0].location == graph.location
    assert again.nodes[0].attrs["value"].tobytes() == data.tobytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y: f32[2] = exp(%z)", "line 3: %z is not defined"),
        ("%x: f32[2] = exp(%x)", "defined twice"),
        ("%y: f32[3] = exp(%x)", r"gives f32\[2\]"),
        ("%y: f32[2] = expp(%x)", "no op 'expp'"),
        ("%y: f32[2] = add(%x)", "expected 2 operands"),
        ("%y: f33[2] = exp(%x)", "expected an element type"),
        ("%y: f32[2] = view(%x, layout=<[2] * [2] + 0>)", "reaches outside"),
        ("%y: f32[2] = exp(%x, axis=1)", "axis"),
        ("%y: f32[2] = cumsum(%x, axis=0.0)", "axis to be int"),
        ("%y: f32[9999999,9999999] = iota()", "at most 1 TiB"),
        ("%y: f32[2] = exp(%x", "end of the line"),
    ],
)
def test_bad_text_is_refused_at_its_line(line, message):
    with pytest.raises(IRError, match=message):
        graph_of(f"input %x: f32[2]\n{line}\nreturn")


def test_the_verifier_finds_a_use_before_its_definition():
    graph = graph_of(SIMPLE)
    graph.nodes.reverse()
    with pytest.raises(IRError, match="before its definition"):
        verify(graph)


def test_the_interpreter_writes_inputs_and_checks_their_types():
    x = np.zeros(2, "f4")
    assert interpret(graph_of(SIMPLE), [x])[0].tolist() == [1, 1] and x.tolist() == [-1, -1]
    with pytest.raises(IRError, match="expected an input"):
        interpret(graph_of(SIMPLE), [np.zeros(2)])
