"""Graphs that compute with their own shapes. Each is compiled once, and held to ONNX Runtime at several sizes."""

import numpy as np
import onnx
import pytest
from comparing import assert_same
from onnx_models import assert_serves_all, by_onnxruntime, loaded, normal, parsed

import gradkiln as gk
from gradkiln.ir.sizes import SizeSymbol, provable, size_of, value_at
from gradkiln.ir.types import F32
from gradkiln.onnx._quotients import floor, quotient

CONSTANTS = {
    "zero": 0, "one": 1, "two": 2, "three": 3, "seven": 7, "first": [0], "second": [1], "rest": [-1],
    "far": [2**63 - 1], "half": np.float32(0.5), "most": np.float32(0.7), "third": np.float32(3),
    "nought": np.float32(0), "unit": np.float32(1), "table": normal(1, 64), "margins": [0, 5, 0, 0],
    "scales": np.float32([1.25, 1.125]),
}  # fmt: skip
SIZES = (3, 10), (1, 1), (2, 20), (5, 7), (4, 33)


def graph(nodes, opset=18):
    """Return a model of `x`, in which `s` is its shape, `m` and `n` its sizes, and `ms` and `ns` vectors of those."""
    sizes = "s = Shape(x) m = Gather(s, zero) n = Gather(s, one) ms = Unsqueeze(m, first) ns = Unsqueeze(n, first)"
    return parsed(f"g (float[m,n] x) => (y) {{ {sizes} {nodes} }}", opset, CONSTANTS)


def filled(nodes):
    """Return nodes that make a tensor whose size is what `nodes` compute as `k`."""
    return f"{nodes} ks = Reshape(k, rest) y = ConstantOfShape(ks)"


WITHOUT_FACTS = {
    "sizes as results": "size = Size(x) k = Mul(s, size) y = Cast<to=6>(k)",
    "sizes as operands": "f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)",
    "sizes compared": "y = Less(m, n)",
    "sizes as an index": "k = Sub(n, one) y = Gather<axis=1>(x, k)",
    "a product": filled("k = ReduceProd<keepdims=0>(s)"),
    "a sum of extremes": filled("a = Min(m, n) b = Max(n, seven) k = Add(a, b)"),
    "a quotient that is truncated": filled("d = Sub(n, seven) q = Div(d, two) k = Add(q, seven)"),
    "remainders": filled("d = Sub(n, seven) a = Mod(d, three) b = Mod<fmod=1>(d, three) c = Sub(a, b) k = Abs(c)"),
    "a clipped power": filled("p = Pow(n, two) k = Clip(p, three, seven)"),
    "the expand of PyTorch": """to = Concat<axis=0>(ms, ms, rest) rank = Shape(to)
        ones = ConstantOfShape<value=int64[1] {1}>(rank) minus = Neg(ones) kept = Equal(to, minus)
        sizes = Where(kept, ones, to) y = Expand(x, sizes)""",
    "ranges": "a = Range(m, n, two) minus = Neg(three) b = Range(n, zero, minus) y = Concat<axis=0>(a, b)",
    "tiles": "least = Neg(far) reversed = Slice(s, rest, least, first, rest) y = Tile(x, reversed)",
    "padding": "pads = Concat<axis=0>(ns, first, second, ms) y = Pad(x, pads, half)",
    "a tail": "y = Slice(x, rest, far, second)",
    "a reversal": "least = Neg(far) y = Slice(x, rest, least, second, rest)",
    "a split by sizes": """z = Concat<axis=1>(x, x) parts = Concat<axis=0>(ns, ns)
        a, b = Split<axis=1>(z, parts) y = Mul(a, b)""",
    "a split into parts": """z = Pad(x, margins) a, b, c = Split<axis=1, num_outputs=3>(z)
        y = Concat<axis=1>(c, a, b)""",
    "the largest": "k = Min(ms, ns) y, at = TopK(x, k)",
    "one-hot": """i = Range(zero, m, one) d = Add(m, n) values = Constant<value_floats=[0.0, 2.0]>()
        y = OneHot(i, d, values)""",
    "an identity": "y = EyeLike<k=1>(x)",
    "a triangle": "k = Sub(m, n) y = Trilu(x, k)",
    "an exclusive sum": "y = CumSum<exclusive=1, reverse=1>(x, one)",
}  # fmt: skip


@pytest.mark.parametrize("name", WITHOUT_FACTS)
def test_shape_arithmetic_that_holds_for_all_sizes_records_no_fact(name):
    sizes = SIZES if name == "sizes as an index" else (*SIZES, (0, 4), (4, 0))
    assert assert_serves_all(graph(WITHOUT_FACTS[name]), *([normal(*shape)] for shape in sizes)) == []


def through_floats(nodes):
    return filled(f"f = Cast<to=1>(n) {nodes} k = Cast<to=7>(g)")


WITH_FACTS = {
    "a flattening": "size = Mul(ms, ns) to = Concat<axis=0>(second, size) y = Reshape(x, to)",
    "a slice of a table": "row = Slice(table, first, ns, second) y = Add(x, row)",
    "a narrow integer": filled("i = Cast<to=6>(n) j = Add(i, i) k = Cast<to=7>(j)"),
    "a half": through_floats("h = Mul(f, half) g = Floor(h)"),
    "seven tenths": through_floats("g = Mul(f, most)"),
    "a third, rounded up": through_floats("h = Div(f, third) g = Ceil(h)"),
    "a ratio of sizes": through_floats("e = Cast<to=1>(m) a = Add(f, half) h = Div(a, e) g = Floor(h)"),
    "a range of floats": "f = Cast<to=1>(n) y = Range(nought, f, unit)",
    "a branch": """c = Greater(n, zero)
        y = If(c) <then_branch = t () => (a) { a = Tile(x, s) }, else_branch = e () => (b) { b = Neg(x) }>""",
    "a resizing to sizes": "to = Concat<axis=0>(ms, ms) y = Resize<mode=\"linear\">(x, , , to)",
    "a scale that may change nothing": 'y = Resize<mode="linear">(x, , scales)',
    "reflection": """back = Sub(ns, second) pads = Concat<axis=0>(first, back, first, back)
        y = Pad<mode="reflect">(x, pads)""",
}  # fmt: skip


@pytest.mark.parametrize("name", WITH_FACTS)
def test_one_program_serves_the_sizes_that_fit_its_facts(name):
    assert_serves_all(graph(WITH_FACTS[name]), *([normal(*shape)] for shape in SIZES))


@pytest.mark.parametrize("factor", [0.1, 0.3, 1 / 3, 0.6, 0.7, 0.9, 1.1, 1.2, 1.3, 2.6, 0.123456])
def test_a_size_times_a_float_is_rounded_as_in_float32(factor):
    symbol = SizeSymbol("n", 0, 100_000, 10)
    numerator, denominator = float(np.float32(factor)).as_integer_ratio()
    found = floor(quotient(size_of(symbol) * numerator, denominator), F32, provable)
    assert (found is None) == (factor in (1.3, 2.6, 0.123456))
    for n in (*range(300), *range(99_700, 100_001)) if found is not None else ():
        assert value_at(found, {symbol: n}) == np.floor(np.float32(n) * np.float32(factor))


@pytest.mark.parametrize(
    "nodes",
    [
        through_floats("g = Sqrt(f)"),
        through_floats("h = Mul(f, most) g = Ceil(h)"),
    ],
)
def test_what_has_no_rule_fixes_its_sizes_and_no_others(nodes):
    compiled = gk.compile(loaded(model := graph(nodes)), dynamic=True)
    for shape in (3, 10), (5, 10), (3, 20):
        assert_same([compiled(gk.tensor(normal(*shape)))], by_onnxruntime(model, normal(*shape)))
    assert [trace.failure for trace in gk.debug.explain(compiled).traces] == ["", ""]


def test_a_size_of_0_in_a_reshape_keeps_the_old_one():
    compiled = gk.compile(
        loaded(
            model := graph("k = Mod(n, two) ks = Unsqueeze(k, first) to = Concat<axis=0>(ks, rest) y = Reshape(x, to)")
        ),
        dynamic=True,
    )
    for shape in (3, 5), (3, 4), (2, 7), (2, 6):
        assert_same([compiled(gk.tensor(normal(*shape)))], by_onnxruntime(model, normal(*shape)))


def test_a_cache_may_be_empty():
    text = """g (float[b,t,4] x, float[b,past,4] cache) => (y, keys) {
        keys = Concat<axis=1>(cache, x) y = Attention<q_num_heads=2, kv_num_heads=2>(x, keys, keys) }"""
    sizes = (2, 3, 5), (1, 4, 0), (3, 1, 17)
    assert_serves_all(parsed(text, 23), *([normal(b, t, 4), normal(b, past, 4)] for b, t, past in sizes))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_unet_from_pytorch_takes_images_of_any_size():
    torch = pytest.importorskip("torch")
    F = torch.nn.functional

    class UNet(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = torch.nn.Conv2d(1, 2, 3, padding=1), torch.nn.Conv2d(5, 1, 1)

        def forward(self, x):
            small = self.down(F.max_pool2d(x, 2))
            doubled, smooth = F.interpolate(small, scale_factor=2), F.interpolate(small, x.shape[2:], mode="bilinear")
            dy, dx = x.shape[2] - doubled.shape[2], x.shape[3] - doubled.shape[3]
            padded = F.pad(doubled, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])
            return self.up(torch.cat([x, padded, smooth], 1))

    torch.manual_seed(0)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 2: "height", 3: "width"}}, "dynamo": False}
    torch.onnx.export(UNet(), (torch.ones(2, 1, 8, 8),), "unet.onnx", **options)
    shapes = (2, 1, 12, 20), (1, 1, 7, 9), (3, 1, 2, 33)
    assert_serves_all(onnx.load("unet.onnx"), *([normal(*shape)] for shape in shapes))
