"""What the passes make of branches and loops."""

import os

import numpy as np
import pytest
from control_graphs import random_graph
from ir_text import after, graph_of, ops
from plan_checker import check_plan

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.passes.pipeline import PASSES, run_passes


def outcome(graph, inputs):
    inputs = [array.copy() for array in inputs]
    return np.concatenate([array.ravel() for array in (*interpret(graph, inputs), *inputs)])


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRADKILN_TEST_EXAMPLES", 25))))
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
    assert not [node for node in graph.walk() if node.op.is_constant and node not in graph.nodes]


def bodies(graph):
    return [ops(body) for node in graph.nodes for body in node.subgraphs.values()]


def working(graph):
    return [node.op.name for node in graph.nodes if not node.op.is_free]


def test_work_that_does_not_vary_leaves_a_loop_and_a_view_enters_it():
    graph = after(
        "simplify",
        """
        input %s: f32[3,2]
        input %w: f32[2,3]
        %turned: f32[3,2] = view(%w, layout=<[3,2] * [1,3] + 0>)
        %end: f32[3,2] = scan(%s, %turned, carried=1, sliced=0, length=5, reverse=false, shapes=[]) body {
          input %a: f32[3,2]
          input %b: f32[3,2]
          %large: f32[3,2] = exp(%b)
          %sum: f32[3,2] = add(%a, %large)
          %new: f32[3,2] = mul(%sum, %b)
          write %a = %new
          return
        }
        return %end
        """,
    )
    assert working(graph) == ["exp", "scan"]
    assert bodies(graph) == [["add", "view", "mul"]]


def test_a_loop_keeps_only_the_values_that_its_used_results_need():
    graph = after(
        "simplify",
        """
        input %x: f32[2]
        %a: f32[2], %b: f32[2], %c: f32[2], %ys: f32[4,2] = scan(%x, %x, %x, carried=3, sliced=0, length=4, reverse=false, shapes=[[2]]) body {
          input %wanted: f32[2]
          input %needed: f32[2]
          input %idle: f32[2]
          %1: f32[2] = add(%wanted, %needed)
          %2: f32[2] = sin(%needed)
          %3: f32[2] = mul(%idle, %needed)
          write %wanted = %1
          write %needed = %2
          write %idle = %3
          return %3
        }
        return %a
        """,  # noqa: E501
    )
    assert bodies(graph) == [["add", "sin"]]


BRANCH_THAT_WRITES = """
    input %w: f32[8]
    input %g: f32[8]
    input %p: bool[]
    %new: f32[8] = cond(%w, %g, %p, carried=1, shapes=[]) then {
      input %a: f32[8]
      input %b: f32[8]
      %1: f32[8] = sub(%a, %b)
      write %a = %1
      return
    } otherwise {
      input %c: f32[8]
      input %d: f32[8]
      return
    }
    write %w = %new
    return
"""


def test_a_branch_writes_the_callers_state_in_place():
    graph = after("memory", BRANCH_THAT_WRITES)
    assert working(graph) == ["cond"]
    assert bodies(graph) == [["sub"], []]


def test_a_body_that_may_fail_works_on_a_copy_of_the_callers_state():
    check = """%ok: bool[8] = eq(%b, %b)
      %i: i64[8] = iota()
      check(%ok, %i, error="IndexError", message="NaN")
      write %a = %1"""
    graph = after("memory", BRANCH_THAT_WRITES.replace("write %a = %1", check))
    assert working(graph) == ["copy", "cond", "copy"]


def test_a_decided_branch_is_straight_code():
    assert working(
        after("simplify", BRANCH_THAT_WRITES.replace("input %p: bool[]", "%p: bool[] = full(value=true)"))
    ) == ["sub"]


def test_a_scan_multiplies_all_its_rows_at_once_and_sums_a_gradient_afterwards():
    graph = after(
        "simplify",
        """
        input %h: f32[4,8]
        input %total: f32[8,8]
        input %xs: f32[5,4,8]
        input %w: f32[8,8]
        %last: f32[4,8], %sum: f32[8,8] = scan(%h, %total, %xs, %w, carried=2, sliced=1, length=5, reverse=true, shapes=[]) body {
          input %state: f32[4,8]
          input %gradient: f32[8,8]
          input %x: f32[4,8]
          input %weight: f32[8,8]
          %product: f32[4,8] = matmul(%x, %weight)
          %mixed: f32[4,8] = add(%product, %state)
          %next: f32[4,8] = tanh(%mixed)
          %turned: f32[8,4] = view(%x, layout=<[8,4] * [1,8] + 0>)
          %term: f32[8,8] = matmul(%turned, %next)
          %more: f32[8,8] = add(%gradient, %term)
          write %state = %next
          write %gradient = %more
          return
        }
        return %last, %sum
        """,  # noqa: E501
    )
    assert working(graph) == ["contract", "scan", "contract", "add"]
    assert bodies(graph) == [["add", "tanh"]]


def test_a_stack_that_has_another_shape_is_read_in_that_of_its_rows():
    graph = graph_of(
        """
        input %s: f32[4,2]
        input %xs: f32[3,4,4]
        input %w: f32[4,5]
        %sum: f32[4,2], %a: f32[3,2,2,4], %b: f32[3,4,5] = scan(%s, %xs, %w, carried=1, sliced=1, length=3, reverse=false, shapes=[[2,2,4],[4,5]]) body {
          input %total: f32[4,2]
          input %x: f32[4,4]
          input %weight: f32[4,5]
          %h: f32[4,4] = tanh(%x)
          %product: f32[4,5] = matmul(%h, %weight)
          %cube: f32[4,2,2] = view(%h, layout=<[4,2,2] * [4,2,1] + 0>)
          %kept: f32[4,1,2] = sum(%cube, axes=[1])
          %term: f32[4,2] = view(%kept, layout=<[4,2] * [2,1] + 0>)
          %more: f32[4,2] = add(%total, %term)
          write %total = %more
          return %h, %product
        }
        return %sum, %a, %b
        """  # noqa: E501
    )
    inputs = [np.random.default_rng(0).standard_normal(value.type.shape, np.float32) for value in graph.inputs]
    simplified = PASSES["simplify"](graph)
    assert bodies(simplified) == [["tanh"]]
    np.testing.assert_allclose(outcome(simplified, inputs), outcome(graph, inputs), rtol=1e-5, atol=1e-5)


def test_a_scan_that_saves_memory_keeps_its_wide_values_within_a_trip():
    weight = gk.zeros(16, 4096, requires_grad=True)

    def chunk(_, x):
        logits = x @ weight
        logits.logsumexp(1).sum().backward()
        return None, logits.detach().tanh() @ weight.detach().T

    graph = capture_call(lambda xs: gk.scan(chunk, None, xs), (gk.zeros(512, 32, 16),)).graph
    assert run_passes(graph).arena_bytes() < 16 << 20
