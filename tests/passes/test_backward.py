import numpy as np
from ir_text import assert_text, example_inputs, graph_of, ops

from gradkiln.ir.interpreter import interpret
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
