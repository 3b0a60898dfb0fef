import pytest
from ir_text import after, graph_of, kernels

from gradkiln.ir.op import IRError
from gradkiln.passes.fuse import fuse


def test_a_product_takes_its_epilogue_but_not_its_operands():
    graph = after(
        "fuse",
        """
        input %x: f32[8,16]
        input %w: f32[16,4]
        input %b: f32[4]
        %e: f32[8,16] = exp(%x)
        %h: f32[8,4] = matmul(%e, %w)
        %bias: f32[8,4] = view(%b, layout=<[8,4] * [0,1] + 0>)
        %sum: f32[8,4] = add(%h, %bias)
        %y: f32[8,4] = tanh(%sum)
        return %y""",
    )
    assert kernels(graph) == ["exp", "contract add tanh"]


def test_a_chain_of_row_ops_is_one_kernel():
    graph = after(
        "fuse",
        """
        input %x: f32[64,300]
        %n: f32[64,300], %scale: f32[64,1] = normalize(%x, axes=[1], eps=1e-05)
        %g: f32[64,300] = gelu(%n)
        %y: f32[64,300] = softmax(%g, axis=1)
        return %y""",
    )
    assert len(kernels(graph)) == 1


def test_a_value_read_at_other_positions_is_stored():
    graph = after(
        "fuse",
        """
        input %x: f32[4,4]
        %e: f32[4,4] = exp(%x)
        %t: f32[4,4] = view(%e, layout=<[4,4] * [1,4] + 0>)
        %y: f32[4,4] = add(%e, %t)
        return %y""",
    )
    assert kernels(graph) == ["exp", "add"]


@pytest.mark.parametrize(("op", "times"), [("neg", 2), ("sin", 1)])
def test_cheap_work_is_repeated_and_dear_work_is_stored(op, times):
    graph = after(
        "fuse",
        f"""
        input %x: f64[200,200]
        %a: f64[200,200] = {op}(%x)
        %b: f64[200,200] = abs(%a)
        %c: f64[200,200] = matmul(%b, %x)
        %d: f64[200,200] = mul(%c, %a)
        %y: f64[200,200] = add(%d, %x)
        return %y""",
    )
    assert " ".join(kernels(graph)).split().count(op) == times


def test_cheap_work_on_an_input_is_repeated_by_a_kernel_that_then_reads_that_instead():
    graph = after(
        "fuse",
        """
        input %x: f64[200,200]
        input %w: f64[200,200]
        %a: f64[200,200] = neg(%x)
        %b: f64[200,200] = abs(%a)
        %c: f64[200,200] = matmul(%b, %w)
        %y: f64[200,200] = mul(%c, %a)
        return %y""",
    )
    assert " ".join(kernels(graph)).split().count("neg") == 2


def test_checks_run_first_and_in_order():
    graph = after(
        "fuse",
        """
        input %x: f32[3]
        input %i: i64[2]
        %y: f32[3] = exp(%x)
        %a: bool[2] = le(%i, %i)
        check(%a, %i, error="IndexError", message="first")
        %b: bool[2] = eq(%i, %i)
        check(%b, %i, error="IndexError", message="second")
        return %y""",
    )
    assert kernels(graph) == ["le check", "eq check", "exp"]


def test_a_graph_that_was_not_simplified_is_refused():
    with pytest.raises(IRError, match="simplified"):
        fuse(graph_of("input %x: f32[3]\n%y: f32[3] = relu(%x)\nreturn %y"))
