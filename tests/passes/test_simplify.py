import pytest
from ir_text import after, assert_text, ops

from gradkiln.ir.layout import is_reshape


def test_common_subexpressions_and_dead_code_go():
    graph = after(
        "simplify",
        """
        input %x: f32[3]
        %a: f32[3] = exp(%x)
        %b: f32[3] = exp(%x)
        %dead: f32[3] = sin(%a)
        %y: f32[3] = add(%a, %b)
        return %y""",
    )
    expected = """
        input %x: f32[3]
        %a: f32[3] = exp(%x)
        %y: f32[3] = add(%a, %a)
        return %y"""
    assert_text(graph, expected)


def test_constants_fold():
    graph = after(
        "simplify",
        """
        %i: i64[3] = iota()
        %two: i64[3] = full(value=2)
        %y: i64[3] = mul(%i, %two)
        return %y""",
    )
    assert_text(graph, "%y: i64[3] = constant(value=[0,2,4])\nreturn %y")


@pytest.mark.parametrize(
    ("op", "value", "stays"),
    [("mul", 1.0, False), ("add", -0.0, False), ("sub", 0.0, False), ("add", 0.0, True), ("mul", 0.0, True)],
)
def test_only_exact_identities_go(op, value, stays):
    body = f"input %x: f32[3]\n%c: f32[3] = full(value={value})\n%y: f32[3] = {op}(%x, %c)\nreturn %y"
    assert (op in ops(after("simplify", body))) == stays


def test_composites_decompose():
    graph = after("simplify", "input %x: f32[2,3]\n%y: f32[2,3] = softmax(%x, axis=1)\nreturn %y")
    assert [op for op in ops(graph) if op not in ("view", "full")] == ["max", "sub", "exp", "sum", "div", "mul"]


def test_views_of_views_compose():
    graph = after(
        "simplify",
        """
        input %x: f32[4,6]
        %t: f32[6,4] = view(%x, layout=<[6,4] * [1,6] + 0>)
        %row: f32[4] = view(%t, layout=<[4] * [1] + 8>)
        return %row""",
    )
    assert_text(graph, "input %x: f32[4,6]\n%row: f32[4] = view(%x, layout=<[4] * [6] + 2>)\nreturn %row")


def test_a_product_that_is_only_used_transposed_is_computed_that_way():
    graph = after(
        "simplify",
        """
        input %a: f32[6,4]
        input %b: f32[4,5]
        %c: f32[6,5] = matmul(%a, %b)
        %t: f32[5,6] = view(%c, layout=<[5,6] * [1,5] + 0>)
        return %t""",
    )
    root, layout = graph.outputs[0].source()
    assert root.node.op.name == "contract" and is_reshape(layout, 30)


def test_a_check_is_never_dead_unless_it_holds():
    body = """
        input %i: i64[2]
        %limit: i64[2] = full(value=5)
        %ok: bool[2] = lt(%{}, %limit)
        check(%ok, %i, error="IndexError", message="bad")
        %range: i64[2] = iota()
        return"""
    assert "check" in ops(after("simplify", body.format("i")))
    assert ops(after("simplify", body.replace("lt(", "le(").format("limit"))) == []


def test_a_long_sum_is_cut_into_stages():
    graph = after("simplify", "input %x: f64[262144]\n%y: f64[1] = sum(%x, axes=[0])\nreturn %y")
    assert ops(graph).count("sum") == 2


def test_nothing_is_computed_for_empty_results():
    assert ops(after("simplify", "%y: f32[0,3] = full(value=1.0)\nreturn %y")) == ["empty"]
