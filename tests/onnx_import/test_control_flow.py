"""Branches, loops and sequences, eagerly and as one compiled program, against ONNX Runtime."""

import contextlib

import numpy as np
import pytest
from comparing import assert_same
from hardening import interpreted
from onnx_models import assert_serves_all, by_onnxruntime, loaded, normal, parsed

import gradkiln as gk
from gradkiln._capture.entry import capture_call

CONSTANTS = {
    "zero": 0, "one": 1, "three": 3, "flat": [-1], "endless": 2**63 - 1, "first": [0], "yes": True,
    "nought": np.float32(0), "half": np.float32(0.5), "ten": np.float32(10), "w": normal(3, 3) / 2,
}  # fmt: skip
ROWS = "s = Shape(x) n = Gather(s, zero) total = ReduceSum<keepdims=0>(x) h0 = ReduceSum(x, first)"
# The rows of each input sum to numbers of both signs, and of several sizes.
INPUTS = [[normal(4, 3)], [-normal(4, 3)], [abs(normal(7, 3)) * 3], [normal(1, 3) / 9]]


def graph(nodes, outputs="y"):
    return parsed(f"g (float[n,3] x) => ({outputs}) {{ {ROWS} {nodes} }}", 17, CONSTANTS)


def loop(results, arguments, carried, outputs, nodes):
    return (
        f"{results} = Loop({arguments}) <body = b (int64 i, bool c, {carried}) => (bool go, {outputs}) {{ {nodes} }}>"
    )


def branch(condition, then, otherwise, result="y"):
    branches = f"then_branch = t () => (float[] a) {{ {then} }}, else_branch = e () => (float[] b) {{ {otherwise} }}"
    return f"{condition} {result} = If(p) <{branches}>"


def ops_of(model):
    return [node.op.name for node in capture_call(loaded(model), (gk.tensor(normal(100, 3)),)).graph.nodes]


POSITIVE = "p = Greater(total, nought)"
STEP = "go = Identity(c) r = Gather(x, i) m = MatMul(h, w) t = Add(m, r) h2 = Tanh(t)"
HALVING = "h2 = Mul(h, half) size = ReduceL1<keepdims=0>(h2) go = Greater(size, half)"
CHOSEN = "v = Reshape(x, flat) k = Greater(v, nought) u = Compress(v, k)"
# Each has the ops of control flow that it must become.
PROGRAMS = {
    "a branch": (branch(POSITIVE, "a = MatMul(x, w)", "b = Neg(x)"), ["cond"]),
    "branches of different sizes": (
        branch(f"{POSITIVE} m = MatMul(x, w)", "a = Concat<axis=0>(x, m)", "b = Transpose(m)"),
        ["cond"] * 2,
    ),
    "a branch that selects": (branch(POSITIVE, f"{CHOSEN} a = Neg(u)", "b = Gather(x, zero)"), ["cond"] * 2),
    "a branch on a size from data": (
        branch(f"{CHOSEN} z = Size(u) p = Less(z, three)", "a = Neg(total)", "b = ReduceSum<keepdims=0>(u)"),
        ["cond"],
    ),
    "a count from a size": (
        loop("last, y", "n, yes, h0", "float[] h", "float[] h2, float[] o", f"{STEP} o = Neg(h2)"),
        ["scan"],
    ),
    "a count from data": (
        "f = Ceil(total) k = Cast<to=7>(f) "
        + loop("y", 'k, "", h0', "float[] h", "float[] h2", "go = Identity(c) h2 = Sin(h)"),
        ["scan"],
    ),
    "a first condition from data": (POSITIVE + loop("y", "n, p, h0", "float[] h", "float[] h2", STEP), ["scan"]),
    "a while": (loop("y", "endless, yes, h0", "float[] h", "float[] h2", HALVING), ["while_loop"]),
    "a while with a limit": (loop("y", "three, yes, h0", "float[] h", "float[] h2", HALVING), ["while_loop"]),
    "a while that stacks": (
        loop("last, y", '"", yes, h0', "float[] h", "float[] h2, float[] o", f"{HALVING} o = Add(h2, x)"),
        ["while_loop", "scan"],
    ),
    "slices by the trip": (
        loop(
            "y", "n, yes, h0", "float[] h", "float[] h2",
            "go = Identity(c) j = Add(i, one) a = Unsqueeze(i, first) z = Unsqueeze(j, first) r = Slice(x, a, z) "
            "m = MatMul(h, w) h2 = Add(m, r)",
        ),
        ["scan"],
    ),
    "a tensor that grows": (
        loop("y", "three, yes, x", "float[] h", "float[] h2", "go = Identity(c) h2 = Concat<axis=0>(h, w)"),
        [],
    ),
    "a sequence that grows": (
        "none = SequenceEmpty() one_row = SequenceInsert(none, h0) parts = SplitToSequence(x) "
        + loop(
            "all", "n, yes, one_row", "seq(float[]) q", "seq(float[]) q2",
            "go = Identity(c) r = SequenceAt(parts, i) m = MatMul(r, w) q2 = SequenceInsert(q, m)",
        )
        + " y = ConcatFromSequence<axis=1>(all)",
        ["scan"],
    ),
    "a sequence that is read as it grows": (
        "start = SequenceConstruct(x, x) "
        + loop(
            "all", "three, yes, start", "seq(float[]) q", "seq(float[]) q2",
            "go = Identity(c) r = SequenceAt(q, i) m = MatMul(r, w) q2 = SequenceInsert(q, m, one)",
        )
        + " fewer = SequenceErase(all) y = ConcatFromSequence<axis=-1, new_axis=1>(fewer)",
        [],
    ),
    "a branch in a loop": (
        loop(
            "y", "n, yes, h0", "float[] h", "float[] h3",
            branch(f"{STEP} k = ReduceSum<keepdims=0>(r) p = Less(k, nought)", "a = Identity(h)", "b = Neg(h2)", "h3"),
        ),
        ["scan"],
    ),
    "a scan": (
        """columns = Transpose(x) last, y = Scan(h0, x, columns) <num_scan_inputs=2, scan_input_axes=[0, -1],
            scan_input_directions=[1, 0], scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[] h, float[] r, float[] q) => (float[] h2, float[] o) {
                m = MatMul(h, w) h2 = Add(m, r) o = Mul(h2, q) }>""",
        ["scan"],
    ),
}  # fmt: skip
# Interpreting the others tests their traces as well, and more quickly.
NATIVE = "a branch that selects", "a while that stacks", "slices by the trip"


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_program_serves_all_data(name):
    nodes, expected = PROGRAMS[name]
    model = graph(nodes)
    for inputs in INPUTS:
        assert_same([loaded(model)(*inputs)], by_onnxruntime(model, *inputs))
    with contextlib.nullcontext() if name in NATIVE else interpreted():
        assert_serves_all(model, *INPUTS)
    assert [op for op in ops_of(model) if op in ("cond", "scan", "while_loop")] == expected


@pytest.mark.parametrize("name", ["branches of different sizes", "a while that stacks", "a sequence that grows"])
def test_gradients_are_those_of_eager_mode(name):
    model = loaded(graph(PROGRAMS[name][0]))

    def gradients(x):
        return gk.autograd.grad(model(x).square().sum(), [x, *model.parameters()])

    compiled = gk.compile(gradients)
    for (x,) in INPUTS[:2]:
        with interpreted():
            assert_same(compiled(gk.tensor(x, requires_grad=True)), gradients(gk.tensor(x, requires_grad=True)))


def test_a_loop_of_no_trips_stacks_nothing(jit):
    model = loaded(
        graph(loop("y, z", "zero, yes, h0", "float[] h", "float[] h2, float[] o", f"{STEP} o = Neg(h2)"), "y, z")
    )
    y, z = jit(model)(gk.ones(2, 3))
    assert y.tolist() == [[2, 2, 2]] and z.shape == (0, 1, 3)


def test_a_loop_that_is_counted_first_draws_the_same_numbers_again():
    nodes = "o = RandomUniformLike(total) h2 = Identity(h) tenfold = Mul(o, ten) go = Greater(tenfold, half)"
    model = loaded(graph(loop("last, y", '"", yes, h0', "float[] h", "float[] h2, float[] o", nodes)))
    compiled = gk.compile(model)
    for seed in range(3):
        gk.manual_seed(seed)
        expected = model(gk.ones(2, 3))
        gk.manual_seed(seed)
        assert_same(compiled(gk.ones(2, 3)), expected)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (branch(POSITIVE, "a = Neg(x)", "b = Neg(total)"), r"branches give \[f32\[4,3\]\] and \[f32\[\]\]"),
        (
            loop("y", '"", yes, x', "float[] h", "float[] h3", f"{HALVING} h3 = Concat<axis=0>(h2, h0)"),
            r"must be unrolled, since it carries f32\[4,3\], which one trip makes f32\[5,3\], but data decides",
        ),
    ],
)
def test_what_no_program_can_do_says_why(nodes, message):
    with pytest.raises(gk.CompileError, match=message):
        gk.compile(loaded(graph(nodes)))(gk.tensor(normal(4, 3)))


def test_sequences_and_optionals_as_inputs_and_outputs(jit):
    text = """g (seq(float[?]) xs, optional(float[2]) extra) => (seq(float[?]) ys, bool has) {
        has = OptionalHasElement(extra) ys = SequenceMap<body = b (float[] a) => (float[] o) { o = Neg(a) }>(xs) }"""
    model = jit(loaded(parsed(text)))
    for extra in (None, gk.ones(2)):
        ys, has = model([gk.ones(1), gk.ones(2)], extra)
        assert [y.tolist() for y in ys] == [[-1], [-1, -1]] and has.item() == (extra is not None)
    with pytest.raises(TypeError, match=r"'xs' to be list\[float32\[\?\]\], but got Tensor"):
        model(gk.ones(2))
