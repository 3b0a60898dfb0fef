"""Graphs with symbolic sizes keep their meaning through every pass, at every size."""

import itertools

import numpy as np
import pytest
from hardening import hardened
from ir_text import copies, graph_of, kernels, ops
from op_table import CASES
from samples import Variant, sample
from symbolic_graphs import built, check_passes, symbolic_trace

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln.ir.layout import Layout
from gradkiln.ir.op import IRError
from gradkiln.ir.sizes import SizeSymbol, minimum, size_of
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.specialisation import specialise
from gradkiln.ir.types import F32
from gradkiln.passes.backward import backward
from gradkiln.passes.pipeline import run_passes

BATCH, LENGTH = SizeSymbol("b", 1, 9, 4), SizeSymbol("n", 1, 70, 16)
CORNERS = [(1, 1), (1, 70), (9, 1), (9, 70), (3, 37)]


def check_with_gradients(graph, points, order=1):
    def differentiated(graph):
        for _ in range(order):
            graph = backward(graph)
        return graph

    return check_passes(differentiated(graph), points, lambda bindings: differentiated(specialise(graph, bindings)))


# The length of a diagonal is a minimum, and a cast that changes nothing gives a graph without inputs.
NOT_TRACEABLE = {"diagonal", "to_double"}
LEAST_SIZES = {"topk": 2, "roll": 2, "assign": 1, "slice": 1}


@pytest.mark.parametrize("case", [c for c in CASES if c.name not in NOT_TRACEABLE], ids=lambda case: case.name)
@pytest.mark.table
def test_the_op_table(case):
    dtype = "float64" if "float64" in case.dtypes else case.dtypes[0]
    letters = sorted({size for arg in case.args for size in arg.partition(":")[0].split() if size.isalpha()})
    least = LEAST_SIZES.get(case.name, 0)

    def arguments(a=3, b=5, c=4):
        return tuple(sample(case, Variant({"a": a, "b": b, "c": c}, "dense"), dtype).tensors(gk))

    # A size of which the front-end takes a root or a quotient stays fixed.
    for varying in (some for count in (3, 2, 1) for some in itertools.combinations(letters, count)):
        symbols = [SizeSymbol(letter, least, 12, hint) for letter, hint in zip(varying, (8, 6, 4), strict=False)]
        if graph := symbolic_trace(lambda *tensors: case.function(gk, *tensors), arguments, symbols):
            break
    points = [(least, 3, 2), (2, least, least), (max(least, 1),) * 3, (12, 12, 12), (3, 11, 7)]
    # `backward` cannot add up the gradients of a type that is only stored.
    check_with_gradients(graph, [point[: len(symbols)] for point in points], order=0 if dtype == "float16" else 1)


def training_step(model):
    parameters = list(model.double().parameters())

    def step(x, y):
        loss = F.cross_entropy(model(x).flatten(0, -2), y.flatten())
        grads = gk.autograd.grad(loss, parameters)
        with gk.no_grad():
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter -= grad * 0.1
        return loss.detach()

    return step


def tokens(b, n):
    return gk.zeros(b, n, dtype=gk.int64), gk.zeros(b, n, dtype=gk.int64)


def vectors(b, n):
    return gk.zeros(b, n, 16, dtype=gk.float64), gk.zeros(b, n, dtype=gk.int64)


def images(b, n):
    return gk.zeros(b, 3, 4 * n, 8, dtype=gk.float64), gk.zeros(b, dtype=gk.int64)


def mlp():
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.LayerNorm(64), nn.Linear(64, 10)), vectors


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.Sequential(nn.Embedding(20, 16), layer, nn.Linear(16, 20)), tokens


def cnn():
    first = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    second = nn.Conv2d(8, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*first, *second, nn.Flatten()), images


@pytest.mark.parametrize("as_if_large", [False, True])
@pytest.mark.parametrize("make", [mlp, transformer, cnn])
@pytest.mark.table
def test_a_training_step_serves_every_batch_and_length(make, as_if_large):
    model, arguments = make()
    graph = symbolic_trace(training_step(model), arguments, [BATCH, LENGTH])
    with hardened(as_if_large):
        check_passes(graph, CORNERS)


# The positions of pooling windows are no constant that could be folded.
@pytest.mark.parametrize(("make", "extra"), [(mlp, 0), (transformer, 0), (cnn, 1)])
def test_symbols_cost_hardly_a_kernel_and_no_copy(make, extra):
    model, arguments = make()
    graph = symbolic_trace(training_step(model), arguments, [BATCH, LENGTH])
    planned_for = {symbol: typical(size_of(symbol)) for symbol in graph.symbols}
    symbolic, fixed = run_passes(graph), run_passes(specialise(graph, planned_for))
    assert len(kernels(symbolic)) <= len(kernels(fixed)) + extra and len(copies(symbolic)) <= len(copies(fixed))


def test_hints_of_one_are_compiled_too():
    model, arguments = transformer()
    symbols = [SizeSymbol("b", 1, 9, 1), SizeSymbol("n", 1, 70, 1)]
    check_passes(symbolic_trace(training_step(model), arguments, symbols), CORNERS)


def test_frozen_weights_are_packed_for_every_batch():
    model = gk.compile(nn.Sequential(nn.Linear(100, 201), nn.ReLU()), freeze=True)
    with gk.no_grad():
        graph = symbolic_trace(model, lambda b: (gk.zeros(b, 100),), [BATCH])
    simplified = check_passes(graph, [(1,), (9,)])["simplify"]
    assert (size_of(BATCH), 3, 64) in [node.types[0].shape for node in simplified.nodes if node.op.name == "contract"]


def test_the_weight_gradients_of_an_unrolled_loop_are_stacked_for_every_batch():
    def unrolled(h, w):
        for _ in range(5):
            h = (h @ w).apply("tanh")
        return h

    stages = check_with_gradients(built(unrolled, (size_of(BATCH), 32), (32, 32)), [(1,), (9,)])
    assert ops(stages["simplify"]).count("contract") == 2 * 5 + 1


@pytest.mark.parametrize(("factor", "sums"), [(1, 3), (64, 2)])
def test_a_long_sum_is_split_by_a_provable_factor_or_else_peeled(factor, sums):
    n = size_of(SizeSymbol("n", 1, 1 << 16, (1 << 16) // factor))
    stages = check_passes(built(lambda x: x.sum([0]), (factor * n,)), [(1,), (1001,)])
    assert ops(stages["simplify"]).count("sum") == sums


def test_spelled_out_attention_and_layer_norm_are_recognised():
    def block(q, k, v, keep):
        y = (q @ k.mT / 4).masked_fill(~keep[:, None], -np.inf).softmax(-1) @ v
        centred = y - y.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    def arguments(b, n):
        return *(gk.zeros(b, n, 16, dtype=gk.float64) for _ in range(3)), gk.ones(b, n, dtype=gk.bool)

    stages = check_passes(symbolic_trace(block, arguments, [BATCH, LENGTH]), CORNERS)
    assert {"attention", "normalize"} <= set(ops(stages["recognise"])) and "attend" in ops(stages["simplify"])


def test_a_factor_that_makes_a_mean_only_at_the_hint_is_no_layer_norm():
    def scaled(x):
        centred = x - x.sum([1]) / LENGTH.hint
        return centred / ((centred * centred).sum([1]) / LENGTH.hint + 1e-5).apply("sqrt")

    graph = built(scaled, (size_of(BATCH), size_of(LENGTH)))
    assert "normalize" not in ops(check_passes(graph, CORNERS)["recognise"])
    assert "normalize" in ops(run_passes(specialise(graph, {BATCH: 4, LENGTH: LENGTH.hint}), "recognise"))


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"),
    [(3, 1, 1, 1), (3, 2, 1, 1), (1, 2, 0, 1), (4, 3, 0, 1), (2, 2, 2, 2), (3, 2, 0, 3), (7, 2, 3, 1)],
)
def test_convolutions_of_any_image(kernel, stride, padding, dilation):
    reach = dilation * (kernel - 1) + 1 - 2 * padding
    least = max(reach, 1)
    h, w = (size_of(SizeSymbol(name, least, 40, 16)) for name in "hw")
    settings = {"stride": (stride,) * 2, "padding": (padding,) * 2, "dilation": (dilation,) * 2, "groups": 1}
    size = (h - reach) // stride + 1, (w - reach) // stride + 1
    graph = built(
        lambda x, filters: x.apply("conv", filters, size=size, **settings),
        (size_of(BATCH), 4, h, w),
        (5, 4, kernel, kernel),
    )
    small = [(1, least + extra, least + 3 - extra) for extra in range(4)]
    check_with_gradients(graph, [(1, least, least), *small, (9, 40, 40), (2, 23, 30)])


def test_winograd_is_chosen_by_the_hint_and_is_right_at_any_size():
    def graph(hint):
        n = size_of(SizeSymbol("n", 1, 40, hint))
        settings = {"size": (n, n), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
        return built(lambda x, w: x.apply("conv", w, **settings) / 200, (1, 128, n, n), (128, 128, 3, 3), dtype=F32)

    assert ops(check_passes(graph(28), [(1,), (2,), (40,), (7,)])["simplify"]).count("separable_contract") == 3
    assert "separable_contract" not in ops(run_passes(graph(3), "simplify"))


@pytest.mark.parametrize("as_if_large", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.view(Layout((3, (n + 1) // 2), (n, 2))).exp(),
        lambda x, n: x.narrow(1, 0, minimum(n, 4)).flip(1).transposed().reshape((3 * minimum(n, 4),)),
        lambda x, n: x.emit("split", [x], {"axis": 1, "sizes": (n // 3, n - n // 3)})[1].apply("cumprod", axis=1),
        lambda x, n: x.view(Layout((3, (n - 3) // 2 + 1, 3), (n, 2, 1))).reduce("max", [2]),
        lambda x, n: x.apply("float_prod", axes=(0, 1)),
    ],
    ids=["every_other", "at_most_four", "thirds", "windows", "product"],
)
@pytest.mark.table
def test_quotients_and_extremes_to_the_second_derivative(function, as_if_large):
    n = size_of(SizeSymbol("n", 3, 600, 20))
    with hardened(as_if_large):
        check_with_gradients(built(lambda x: function(x, n), (3, n)), [(3,), (4,), (5,), (600,), (33,)], order=2)


def test_the_variance_of_an_axis_that_may_be_empty():
    n = size_of(SizeSymbol("n", 0, 50, 8))
    graph = built(lambda x: x.apply("variance", axes=(1,), freedom=n), (3, n), dtype=F32)
    check_with_gradients(graph, [(0,), (1,), (50,)])


@pytest.mark.parametrize(("least", "copied"), [(8, False), (5, True)])
def test_a_write_is_in_place_only_if_it_provably_misses_what_is_read(least, copied):
    graph = graph_of(f"""
        symbol n(min={least}, max=40, hint=20)
        input %x: f32[n]
        %head: f32[4] = view(%x, layout=<[4] * [1] + 0>)
        %negated: f32[4] = neg(%head)
        %y: f32[n] = update(%x, %negated, layout=<[4] * [1] + n-4>)
        write %x = %y
    """)
    assert bool(copies(check_passes(graph, [(40,), (least,)])["alias"])) == copied


def test_an_op_that_needs_a_fixed_size_says_so():
    n, k = size_of(SizeSymbol("n", 9, 20, 10)), size_of(SizeSymbol("k", 1, 5, 3))
    windows = built(lambda x, filters: x.view(Layout((n - k + 1, k), (1, 1))), (n,), (k,))
    with pytest.raises(IRError, match="windows may overlap, their size must be fixed"):
        backward(windows)
    settings = {"size": (n - k + 1,), "stride": (1,), "padding": (0,), "dilation": (1,), "groups": 1}
    graph = built(lambda x, filters: x.apply("conv", filters, **settings), (2, 3, n), (4, 3, k))
    check_passes(graph, [(1, 9), (5, 9), (2, 20)])
    with pytest.raises(IRError, match="size of the kernel must be fixed, and cannot depend on k"):
        run_passes(backward(graph))


@pytest.mark.parametrize("hint", [1, 2])
def test_work_that_is_needless_only_at_the_hints_stays(hint):
    n = size_of(SizeSymbol("n", 1, 20, hint))
    stages = check_passes(built(lambda x: x.narrow(0, 1, n - 1).apply("cumsum", axis=0), (n,)), [(1,), (2,), (20,)])
    assert "cumsum" in ops(stages["memory"])
