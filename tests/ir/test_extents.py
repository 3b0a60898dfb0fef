"""Symbols that a node defines: their text, their rules, their meaning, and their way through the passes."""

import numpy as np
import pytest
from plan_checker import check_plan

from gradkiln.ir.interpreter import interpret
from gradkiln.ir.op import IRError
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.ir.specialisation import specialise
from gradkiln.passes.pipeline import PASSES, run_passes

# It returns the first `count` of the positions, their running sum times `count`, and twice `x`, which it also keeps.
PREFIX = """graph {
  symbol m(min=0, max=99, hint=8)
  symbol n(min=0, max=99, hint=4, at_most=[m]) from data
  input %x: i64[m]
  input %count: i64[]
  %twice: i64[m] = add(%x, %x)
  define_size(%count, symbol=n) at "model.py":7
  %positions: i64[n] = iota()
  %first: i64[n] = view(%twice, layout=<[n] * [1] + 0>)
  %sums: i64[n] = cumsum(%first, axis=0)
  %product: i64[n] = mul(%sums, %positions)
  %size: i64[m] = full_symbolic(value=n)
  %scaled: i64[m] = mul(%twice, %size)
  write %x = %twice
  return %product, %scaled
}
"""
IN_A_BODY = """graph {
  symbol n(min=0, max=99, hint=4) from data
  input %counts: i64[3]
  %totals: i64[3] = scan(%counts, carried=0, sliced=1, length=3, reverse=false, shapes=[[]]) body {
    input %count: i64[]
    define_size(%count, symbol=n)
    %positions: i64[n] = iota()
    %total: i64[1] = sum(%positions, axes=[0])
    return %total
  }
  return %totals
}
"""


@pytest.mark.parametrize("stage", PASSES)
def test_every_stage_has_the_same_meaning_and_its_text_reads_back(stage):
    text = format_graph(run_passes(parse_graph(PREFIX), stage))
    graph = parse_graph(text)
    assert format_graph(graph) == text
    assert [list(map(str, symbols)) for symbols in (graph.symbols, graph.defined_symbols())] == [["m"], ["n"]]
    for count in (0, 1, 3, 5):
        x = np.arange(5)
        product, scaled = interpret(graph, [x, np.array(count)])
        assert product.tolist() == [i * i * (i + 1) for i in range(count)]
        assert x.tolist() == [0, 2, 4, 6, 8] and scaled.tolist() == (x * count).tolist()


@pytest.mark.parametrize("count", [-1, 6])
def test_a_size_out_of_its_bounds_fails_and_changes_nothing(count):
    x = np.arange(5)
    with pytest.raises(RuntimeError, match=rf"from data at model\.py:7 is {count}, which is out of range"):
        interpret(parse_graph(PREFIX), [x, np.array(count)])
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_a_plan_writes_state_after_the_definition_and_has_a_segment_for_it():
    summed = PREFIX.replace("return %product", "%total: i64[1] = sum(%product, axes=[0])\n  return %total")
    graph = run_passes(parse_graph(summed))
    check_plan(graph)
    (definition,) = (node for node in graph.nodes if node.op.defines_size)
    assert graph.kernels()[definition.kernel] == [definition]
    assert graph.writes[graph.inputs[0]].node.kernel > definition.kernel
    assert [str(buffer.nbytes) for buffer, segment in graph.segments().items() if segment == 1] == ["8*n"]


def test_a_specialised_graph_refuses_other_data():
    graph = run_passes(parse_graph(PREFIX))
    fixed = specialise(graph, graph.hints())
    check_plan(fixed)
    assert interpret(fixed, [np.arange(8), np.array(4)])[0].tolist() == [0, 2, 12, 36]
    with pytest.raises(RuntimeError, match="specialised to a size of 4, but the data gives 3"):
        interpret(fixed, [np.arange(8), np.array(3)])


def test_a_definition_that_nothing_mentions_is_dead():
    graph = run_passes(parse_graph(PREFIX.replace("return %product, %scaled", "return")), "simplify")
    assert not graph.defined_symbols() and "from data" not in format_graph(graph)


def test_a_body_defines_its_symbol_on_each_trip():
    assert interpret(parse_graph(IN_A_BODY), [np.array([3, 0, 5])])[0].tolist() == [3, 0, 10]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (PREFIX.replace("  %twice:", "  %early: i64[n] = iota()\n  %twice:"), "n before its definition"),
        (IN_A_BODY.replace("  return %totals", "  %late: i64[n] = iota()\n  return %totals"), "outside the body"),
        (PREFIX.replace("  %positions:", "  define_size(%count, symbol=n)\n  %positions:"), "defined twice"),
        (PREFIX.replace("symbol=n", "symbol=m"), "declared to come from data"),
        (PREFIX.replace("symbol=n", "symbol=n+1"), "declared to come from data"),
        (PREFIX.replace("define_size(%count", "define_size(%x"), "expected one i64"),
    ],
)
def test_bad_definitions_are_refused(text, problem):
    with pytest.raises(IRError, match=problem):
        parse_graph(text)
