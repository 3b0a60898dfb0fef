import pytest
from ir_text import after
from plan_checker import check_plan


def chain(length):
    lines = [f"%h{i + 1}: f64[10,10] = matmul(%h{i}, %h0)" for i in range(length)]
    return "\n".join(["input %h0: f64[10,10]", *lines, f"return %h{length}"])


def products(graph):
    return [node.outputs[0] for node in graph.nodes if node.op.name == "contract"]


def test_dead_temporaries_make_room_on_whole_cache_lines():
    assert [value.buffer.offset for value in products(after("memory", chain(6)))] == [0, 832, 0, 832, 0, None]


def test_the_checker_notices_an_overlap():
    graph = after("memory", chain(3))
    products(graph)[1].buffer.offset = 768
    with pytest.raises(AssertionError, match="overlap"):
        check_plan(graph)


def test_the_checker_notices_a_value_that_is_overwritten_too_soon():
    graph = after("memory", chain(3))
    products(graph)[0].buffer = graph.inputs[0].buffer
    with pytest.raises(AssertionError, match="overwritten"):
        check_plan(graph)
