"""Branches and loops in the IR: their text, their types and their meaning."""

import numpy as np
import pytest

from gradkiln.ir.interpreter import interpret
from gradkiln.ir.op import IRError
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph

COND = """\
graph {
  input %state: f32[2]
  input %x: f32[2]
  input %p: bool[]
  %new: f32[2], %y: f32[1,2] = cond(%state, %x, %p, carried=1, shapes=[[1,2]]) then {
    input %s: f32[2]
    input %a: f32[2]
    %sum: f32[2] = add(%s, %a)
    write %s = %sum
    return %a
  } otherwise {
    input %t: f32[2]
    input %b: f32[2]
    %product: f32[2] = mul(%t, %b)
    return %product
  }
  return %new, %y
}
"""
WHILE = """\
graph {
  input %x: i64[]
  input %limit: i64[]
  %first: bool[] = lt(%x, %limit)
  %last: bool[], %y: i64[] = while_loop(%first, %x, %limit, carried=2) body {
    input %going: bool[]
    input %a: i64[]
    input %most: i64[]
    %twice: i64[] = add(%a, %a)
    %again: bool[] = lt(%twice, %most)
    write %going = %again
    write %a = %twice
    return
  }
  return %y
}
"""
SCAN = """\
graph {
  symbol n(min=0, max=64, hint=3)
  input %start: f32[]
  input %xs: f32[n]
  %total: f32[], %before: f32[n] = scan(%start, %xs, carried=1, sliced=1, length=n, reverse=false, shapes=[[]]) body {
    input %s: f32[]
    input %x: f32[]
    %sum: f32[] = add(%s, %x)
    write %s = %sum
    return %s
  }
  return %total, %before
}
"""


def run(text, *inputs):
    return [result.tolist() for result in interpret(parse_graph(text), inputs)]


@pytest.mark.parametrize("text", [COND, WHILE, SCAN], ids=["cond", "while_loop", "scan"])
def test_the_text_is_read_back(text):
    assert format_graph(parse_graph(text)) == text


@pytest.mark.parametrize(("predicate", "expected"), [(True, [[4, 6], [[3, 4]]]), (False, [[1, 2], [[3, 8]]])])
def test_a_cond_runs_one_branch_and_leaves_its_operands_alone(predicate, expected):
    state = np.float32([1, 2])
    assert run(COND, state, np.float32([3, 4]), np.array(predicate)) == expected
    assert state.tolist() == [1, 2]


@pytest.mark.parametrize(("limit", "expected"), [(0, 3), (4, 6), (100, 192)])
def test_a_while_loop_runs_until_its_first_value_is_false(limit, expected):
    assert run(WHILE, np.array(3), np.array(limit)) == [expected]


def test_a_scan_stacks_its_outputs_in_the_order_of_its_rows():
    start, xs = np.array(10, np.float32), np.float32([1, 2, 3])
    assert run(SCAN, start, xs) == [16, [10, 11, 13]]
    assert run(SCAN.replace("reverse=false", "reverse=true"), start, xs) == [16, [15, 13, 10]]
    assert run(SCAN, start, xs[:0]) == [10, []]


@pytest.mark.parametrize(
    ("text", "old", "new", "problem"),
    [
        (COND, "write %s = %sum", "write %a = %sum", "writes an input that is not carried"),
        (COND, "shapes=[[1,2]]", "shapes=[[3]]", "does not fit `shapes`"),
        (COND, "shapes=[[1,2]]", "shapes=[[-1,-2]]", "a size"),
        (COND, "carried=1", "carried=3", "cannot be 3 carried"),
        (COND, "%x, %p,", "%x, %x,", r"last operand to be a bool\[\]"),
        (
            COND,
            "f32[2] = mul(%t, %b)",
            "bool[2] = lt(%t, %b)",
            r"one branch gives \(f32\[1,2\]\), and the other \(bool",
        ),
        (WHILE, "carried=2", "carried=0", "first carried value"),
        (WHILE, "    return\n", "    return %a\n", "does not fit"),
        (SCAN, "length=n", "length=3", "to have 3 rows"),
        (SCAN, "sliced=1", "sliced=2", "too few operands"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_body_that_does_not_fit_its_node_is_rejected(text, old, new, problem):
    with pytest.raises(IRError, match=problem):
        parse_graph(text.replace(old, new))
