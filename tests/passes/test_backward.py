import numpy as np
import pytest
from flow_graphs import RECURRENT, recurrent_inputs
from ir_text import assert_text, example_inputs, graph_of, ops

from gradkiln.ir.interpreter import interpret
from gradkiln.ir.op import IRError
from gradkiln.ir.verifier import verify
from gradkiln.passes.backward import backward


def test_gradients_of_two_uses_are_added():
    graph = graph_of("""
        input %x: f32[3]
        %y: f32[3] = exp(%x)
        %z: f32[3] = mul(%y, %x)
        return %z""")
    expected = """
        input %x: f32[3]
        input %output0@GRAD: f32[3]
        %y: f32[3] = exp(%x)
        %z: f32[3] = mul(%y, %x)
        %y@GRAD: f32[3] = mul(%output0@GRAD, %x)
        %0: f32[3] = mul(%output0@GRAD, %y)
        %1: f32[3] = mul(%y@GRAD, %y)
        %x@GRAD: f32[3] = add(%0, %1)
        return %z, %x@GRAD"""
    assert_text(backward(graph), expected)


def test_a_gradient_that_never_arrives_costs_nothing():
    graph = graph_of("""
        input %x: f32[3]
        input %idle: f32[3]
        %unused: f32[3] = exp(%idle)
        %y: f32[3] = neg(%x)
        return %y""")
    result = backward(graph)
    assert ops(result) == ["exp", "neg", "neg"]
    assert [value.name for value in result.outputs] == ["y", "x@GRAD"]


def test_a_rule_that_needs_every_gradient_gets_an_absent_one():
    graph = graph_of("""
        input %x: f32[5]
        %a: f32[2], %b: f32[3] = split(%x, axis=0, sizes=[2,3])
        return %b""")
    result = backward(graph)
    assert ops(result) == ["split", "absent", "concat"]
    assert interpret(result, [np.zeros(5, "f4"), np.ones(3, "f4")])[1].tolist() == [0, 0, 1, 1, 1]


def test_composites_stay_whole_and_match_finite_differences():
    graph = graph_of("""
        input %x: f64[2,3]
        input %w: f64[3,4]
        %h: f64[2,4] = matmul(%x, %w)
        %y: f64[2,4] = softmax(%h, axis=1)
        return %y""")
    result = backward(graph)
    x, w, seed = example_inputs(result)
    direction = np.cos(np.arange(12.0)).reshape(3, 4)
    up, down = (interpret(graph, [x, w + step * direction])[0] for step in (1e-6, -1e-6))
    assert "softmax" in ops(result) and "exp" not in ops(result)
    np.testing.assert_allclose(
        (interpret(result, [x, w, seed])[2] * direction).sum(), ((up - down) * seed).sum() / 2e-6
    )


def test_gradients_of_a_narrow_float_are_added_in_float32():
    result = backward(
        graph_of("""
        input %x: f16[1]
        %wide: f16[2] = view(%x, layout=<[2] * [0] + 0>)
        %a: f32[2] = cast(%wide, dtype=f32)
        %b: f32[2] = cast(%wide, dtype=f32)
        %y: f32[2] = mul(%a, %b)
        return %y""")
    )
    verify(result)
    assert interpret(result, [np.full(1, 3, "f2"), np.ones(2, "f4")])[1].tolist() == [12]


def assert_as_finite_differences(graph, inputs):
    """Compare along one random direction. The graph's outputs must all be floats that depend on its inputs."""
    verify(both := backward(graph))
    rng = np.random.default_rng(0)
    outputs = interpret(graph, [x.copy() for x in inputs])
    seeds = [rng.normal(size=y.shape) for y in outputs]
    grads = interpret(both, [*(x.copy() for x in inputs), *seeds])[len(outputs) :]
    direction = [rng.normal(size=x.shape) for x in inputs]

    def loss(step):
        moved = [x + step * d for x, d in zip(inputs, direction, strict=True)]
        return sum((y * seed).sum() for y, seed in zip(interpret(graph, moved), seeds, strict=True))

    slope = sum((grad * d).sum() for grad, d in zip(grads, direction, strict=True))
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("length", [0, 1, 5])
@pytest.mark.parametrize("reverse", ["true", "false"])
def test_gradients_pass_through_scans_and_branches(length, reverse):
    graph = graph_of(RECURRENT.replace("f32", "f64").replace("reverse=true", f"reverse={reverse}"))
    assert_as_finite_differences(graph, [x.astype(np.float64) for x in recurrent_inputs(length, 2)])


def test_a_gradient_that_reaches_a_while_loop_is_refused():
    text = """
        input %x: f32[]
        input %go: bool[]
        %over: bool[], %y: f32[] = while_loop(%go, %x, carried=2) at "loop.py":3 body {
          input %going: bool[]
          input %a: f32[]
          %b: f32[] = exp(%a)
          %again: bool[] = lt(%b, %a)
          write %going = %again
          write %a = %b
          return
        }
        %z: f32[] = neg(%x)
        return """
    assert [value.name for value in backward(graph_of(text + "%z")).outputs] == ["z", "x@GRAD"]
    with pytest.raises(IRError, match=r"cannot pass through the while_loop at loop\.py:3"):
        backward(graph_of(text + "%y"))
