"""Runs passes on IR text, and checks each time that the meaning stays."""

import textwrap

import numpy as np
from comparing import assert_same
from hardening import GuardedProgram
from plan_checker import check_plan

from gradkiln.ir.interpreter import interpret
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.ir.verifier import verify
from gradkiln.passes.pipeline import PASSES, run_passes


def graph_of(body):
    return parse_graph(f"graph {{\n{body}\n}}")


def assert_text(graph, body):
    assert format_graph(graph) == "graph {\n" + textwrap.indent(textwrap.dedent(body).strip(), "  ") + "\n}\n"


def example_inputs(graph):
    rng = np.random.default_rng(0)
    return [
        np.asarray(rng.normal(size=shape) if dtype.is_floating_point else rng.integers(0, 2, shape)).astype(dtype.numpy)
        for dtype, shape in (value.type for value in graph.inputs)
    ]


def _effects(graph, run):
    arrays = example_inputs(graph)
    return [output.ravel() for output in run(arrays)], arrays


def after(stage, body):
    """Return the graph after `stage`, once the interpreter and native code agree that it means the same."""
    graph = result = graph_of(body)
    for name, run_pass in PASSES.items():
        verify(result := run_pass(result))
        if name == stage:
            break
    expected = _effects(graph, lambda arrays: interpret(graph, arrays))
    assert_same(_effects(graph, lambda arrays: interpret(result, arrays)), expected)
    check_plan(planned := run_passes(graph))
    assert_same(_effects(graph, GuardedProgram(planned)), expected)
    return result


def ops(graph):
    return [node.op.name for node in graph.nodes]


def kernels(graph):
    return [" ".join(node.op.name for node in nodes) for nodes in graph.kernels()]


def copies(graph):
    return [node.attrs["why"] for node in graph.nodes if node.op.name == "copy"]
