"""What the passes make of branches and loops."""

import os

import numpy as np
import pytest
from control_graphs import random_graph
from plan_checker import check_plan

from gradkiln.ir.interpreter import interpret
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.passes.pipeline import PASSES


def outcome(graph, inputs):
    inputs = [array.copy() for array in inputs]
    return np.concatenate([array.ravel() for array in (*interpret(graph, inputs), *inputs)])


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRADKILN_TEST_EXAMPLES", 40))))
def test_each_pass_keeps_the_meaning_of_a_random_graph(seed):
    graph, inputs = random_graph(seed)
    expected = outcome(graph, inputs)
    for run in PASSES.values():
        before = format_graph(graph)
        graph, given = run(graph), graph
        assert format_graph(given) == before
        graph = parse_graph(format_graph(graph))
        np.testing.assert_allclose(outcome(graph, inputs), expected, rtol=1e-3, atol=1e-4)
    check_plan(graph)
