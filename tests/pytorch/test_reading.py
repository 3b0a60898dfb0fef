"""The reader of PyTorch's graphs and their evaluation, against PyTorch itself."""

import math
import pickle
import weakref

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")

from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from gradkiln._pytorch.evaluation import evaluate  # noqa: E402
from gradkiln._pytorch.operators import OPERATORS  # noqa: E402
from gradkiln._pytorch.reading.reader import read  # noqa: E402

aten = torch.ops.aten


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def exported(function, *args, dims=None):
    module = function if isinstance(function, torch.nn.Module) else Model(function)
    return torch.export.export(module, args, dynamic_shapes=dims and {"args": dims}).graph_module


def traced(function, *args, mode="fake"):
    return make_fx(Model(function), tracing_mode=mode, pre_dispatch=True)(*(x.detach().clone() for x in args))


def graph_of(module, **options):
    graph, lacking = read(module, **options)
    assert not lacking
    return pickle.loads(pickle.dumps(graph))


def ours(x):
    return gk.tensor(x.detach().numpy(), requires_grad=x.requires_grad) if isinstance(x, torch.Tensor) else x


def assert_same(results, expected):
    expected = expected if isinstance(expected, tuple | list) else [expected]
    for result, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, torch.Tensor):
            assert result.dtype.name == str(wanted.dtype).removeprefix("torch.")
            result, wanted = result.detach().double().numpy(), wanted.detach().double().numpy()
            np.testing.assert_allclose(result, wanted, rtol=2e-5, atol=1e-6, strict=True)
        else:
            assert (type(result), result) == (type(wanted), wanted)


def check(graph, function, *args, run=evaluate):
    """Compare the results, the writes to the arguments and the gradients."""
    given, copies = [ours(x) for x in args], [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
    results, expected = run(graph, given), function(*copies)
    assert_same(results, expected)
    assert_same(given, copies)
    if any(x.requires_grad for x in args):
        first = expected[0] if isinstance(expected, tuple | list) else expected
        weights = torch.arange(1.0, first.numel() + 1).view(first.shape)
        (results[0] * ours(weights)).sum().backward()
        (first * weights).sum().backward()
        assert_same([x.grad for x in given], [x.grad for x in copies])


def data(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture
def without(monkeypatch):
    """Take ops out of the table, so that a test of expansion stays one as the table grows."""
    return lambda names: [monkeypatch.delitem(OPERATORS, name, raising=False) for name in names.split()]


# Expansion.


def test_an_expansion_stops_at_the_table_and_keeps_no_grad_within_it(without):
    without("cosine_similarity")
    x, y = data(3, 4).requires_grad_(), data(3, 4).flip(0).requires_grad_()
    function = lambda x, y: F.cosine_similarity(x, y, eps=2.0)  # noqa: E731
    graph = graph_of(traced(function, x, y))
    assert {node.origin for node in graph.nodes} == {"cosine_similarity"}
    assert any(node.grad_enabled is False for node in graph.nodes)
    check(graph, function, x, y)


EDGES = {
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "hardtanh": lambda x: F.hardtanh(x, -3.0, 3.0),
    "sinc": torch.sinc,
    "xlogy.Tensor": lambda x: torch.xlogy(x, x.abs() + 1),
    "logaddexp": lambda x: torch.logaddexp(x, x),
}


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_decomposed_op_has_pytorchs_gradient_at_its_edges(name, compiled, without):
    without(name)
    x = torch.tensor([-3.0, -1.0, 0.0, 0.5, 3.0], requires_grad=True)
    graph = graph_of(traced(EDGES[name], x))
    run = gk.compile(lambda inputs: evaluate(graph, inputs))
    check(graph, EDGES[name], x, run=(lambda _, inputs: run(inputs)) if compiled else evaluate)


def test_cosine_windows():
    def function(x):
        hann, hamming = torch.hann_window, torch.hamming_window
        return hann(6) * x, hann(5, False, dtype=torch.float64), hann(1), hamming(4), hamming(5, False, 0.6, 0.3)

    check(graph_of(traced(function, data(6))), function, data(6))


def test_a_gradient_that_cannot_be_read_is_refused_by_name(without):
    without("hardswish hardswish_backward where.self")
    x = data(3).requires_grad_()
    (result,) = evaluate(graph_of(traced(F.hardswish, x)), [ours(x)])
    with pytest.raises(NotImplementedError, match=r"gradient of hardswish .* hardswish_backward"):
        result.sum().backward()


def test_what_an_expansion_assumes_is_checked_and_leaves_the_program_alone():
    library = torch.library.Library("gradkiln_test", "FRAGMENT")
    library.define("halve_if_long(Tensor x) -> Tensor")
    library.impl("halve_if_long", lambda x: x / 2 if x.shape[0] > 4 else x * 1, "CompositeImplicitAutograd")
    module = traced(lambda x: x.neg(), data(6), mode="symbolic")
    node = next(node for node in module.graph.nodes if node.op == "call_function")
    node.target = torch.ops.gradkiln_test.halve_if_long.default
    environment = node.meta["val"].fake_mode.shape_env
    graph = graph_of(module)
    assert not environment.guards
    check(graph, lambda x: x / 2, data(9))
    with pytest.raises(RuntimeError, match=r"halve_if_long.*serves only sizes for which s\d+ > 4"):
        evaluate(graph, [gk.ones(3)])

    environment.frozen = True
    assert "only some of the sizes" in read(module, for_dynamo=True).lacking[node]
    environment.frozen = False
    assert "_assert_scalar" not in [node.op for node in graph_of(module, for_dynamo=True).nodes]
    assert len(environment.guards) == 1


@torch.library.custom_op("gradkiln_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)
opaque.register_vmap(lambda _, dims, x: (opaque(x), dims[0]))


def test_each_lacking_op_is_named_once_with_its_reason():
    def function(x):
        chosen = torch.cond(x.sum() > 0, torch.sin, lambda x: opaque(x), (x,))
        return opaque(x).relu(), torch.fft.rfft(x).log().abs(), x.to("meta"), chosen

    assert sorted(read(exported(function, data(4))).lacking.values()) == [
        "cond (gradkiln lacks gradkiln_test.opaque within it)",
        "gradkiln_test.opaque",
        "log (gradkiln has no complex log)",
        "to.dtype_layout (a tensor is on the device meta, and not on the CPU)",
    ]


# Writes, and memory.


def in_place(x):
    y = x * 2
    y[1:].mul_(x[:-1]).masked_fill_(x[1:] > 0, 3).clamp_(max=2.5)
    y.unsqueeze_(0).transpose_(0, 2)
    y += torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    return y.squeeze_(2).cumsum_(0)


def outs(x):
    total, largest, places = torch.empty(0, dtype=torch.float64), x.new_empty(4), x.new_empty(4, dtype=torch.long)
    torch.sum(x, 0, out=total)
    torch.max(x, 1, out=(largest, places))
    torch.add(x, largest[:, None], alpha=2, out=x)
    return total, places


def view_of_channels_last(x):
    y = x.view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    return y.permute(0, 2, 3, 1).view(-1) * 1


def write_through_reshape(x):
    y = x.view(1, 3, 2, 2).clone(memory_format=torch.channels_last)
    y.permute(0, 2, 3, 1).reshape(-1)[1] = 7
    y.reshape(-1)[2] = 8
    y.permute(0, 2, 3, 1).contiguous()[0, 1, 1] = 9
    y.to(memory_format=torch.channels_last)[0, 0, 1] = 10
    y.contiguous()[0, 2] = 11
    return y


def write_to_a_result_like_its_operand(x):
    F.pad(x, (0, 0)).zero_()
    x.sum((), keepdim=True).expand(2, 2).contiguous().add_(1)
    x.new_ones(3, 3)[0].add_(1)
    F.dropout(x, 0.5, training=False)[0] += 1
    return x * 1


def write_to_an_unsafe_chunk(x):
    y = x * 2
    y.unsafe_chunk(2)[0].add_(1)
    y.unsafe_split(3)[1].add_(2)
    return y * 1


def write_to_running_statistics(x):
    source = x.new_ones(6)
    mean, variance = source[::2].contiguous(), source[1::2].contiguous()
    return F.batch_norm(x, mean, variance, training=True) * 1, source * 1, mean * 1


def strided(x):
    y = x.t().sin()
    return y.as_strided((2, 3), (1, 2), 1) + y[:, 1:].as_strided((2, 3), (3, 1))


def strided_write(x):
    y = torch.empty_strided((4, 3), (1, 6)).copy_(x)
    y.as_strided((2, 2), (6, 1), 1).mul_(2)
    return y * 1, torch.as_strided_scatter(x.detach().t(), x[0].detach(), (3,), (4,), 1)


@pytest.mark.parametrize(
    ("function", "requires_grad"),
    [
        (in_place, True), (outs, False), (view_of_channels_last, True), (write_through_reshape, True),
        (write_to_a_result_like_its_operand, False), (strided, True), (strided_write, True),
        (write_to_an_unsafe_chunk, False), (write_to_running_statistics, False),
    ],
)  # fmt: skip
def test_writes_and_views_are_pytorchs(function, requires_grad):
    x = data(4, 3).requires_grad_(requires_grad)
    graph = graph_of(traced(function, x))
    check(graph, function, x)
    compiled = gk.compile(lambda inputs: evaluate(graph, inputs))
    check(graph, function, x, run=lambda _, inputs: compiled(inputs))


def test_outputs_have_pytorchs_strides_and_share_its_memory():
    def function(x):
        y = x.view(1, 3, 2, 2).clone(memory_format=torch.channels_last)
        return y, y.permute(0, 2, 3, 1).view(-1)

    y, flat = evaluate(graph_of(traced(function, data(12))), [ours(data(12))])
    flat.zero_()
    assert y.stride()[1:] == (1, 6, 3) and not y.any()


def test_an_input_with_other_strides_is_viewed_as_the_example_was():
    function = lambda x: x.view(-1) + x.as_strided((12,), (1,))  # noqa: E731
    x = data(4, 3)
    assert_same(evaluate(graph_of(traced(function, x)), [ours(x.t().contiguous()).t()]), function(x))


def test_memory_beyond_an_input_is_lacking():
    module = make_fx(lambda x: x.as_strided((4,), (1,), 0) * 1, tracing_mode="fake")(data(8)[4:])
    assert list(read(module).lacking.values()) == ["as_strided (it reads memory beyond the tensor that it is given)"]


# Regions.


def test_regions_keep_their_meaning():
    def function(x, w):
        with torch.no_grad():
            scale = x.abs().sum()
        with torch.autocast("cpu"):
            narrow = torch.einsum("ij,kj->ik", x, w) + F.linear(x, w).relu()
            with torch.autocast("cpu", enabled=False):
                wide = x @ w.t()
        return wide * scale, narrow

    x, w = (torch.arange(6.0).view(2, 3).requires_grad_() for _ in range(2))
    check(graph_of(exported(function, x, w)), function, x, w)


def test_subgraphs_that_are_just_called_are_inlined():
    @torch.compiler.nested_compile_region
    def block(x):
        return x.sin() * 2

    def function(x):
        kept = block(block(x)).cos()
        return torch.ops.higher_order.hints_wrapper(lambda y: y + 1, (kept,), {}, hints={"outer": True})

    x = data(3).requires_grad_()
    module = torch.export.export(Model(function), (x,), strict=True).graph_module
    assert {"invoke_subgraph", "hints_wrapper"} <= {getattr(node.target, "__name__", "") for node in module.graph.nodes}
    check(graph_of(module), lambda x: ((x.sin() * 2).sin() * 2).cos() + 1, x)


def test_vmap_is_read_as_ops_on_whole_tensors():
    def function(x):
        # As in the masks of Gemma 3, whose images attend in both directions.
        is_positive, places = x[:, 0] > 0, torch.arange(x.shape[0])
        sees = lambda query, key: (is_positive[query] & is_positive[key]) | (key <= query)  # noqa: E731
        with TransformGetItemToIndex():
            mask = torch.vmap(torch.vmap(sees, (None, 0)), (0, None))(places, places)
        return mask.float() @ torch.vmap(lambda row: row.outer(row.sin()))(x).sum(1)

    graph = graph_of(exported(function, data(4, 3), dims=({0: torch.export.Dim.DYNAMIC},)))
    compiled = gk.compile(lambda inputs: evaluate(graph, inputs), dynamic=True)
    for rows in (4, 7):
        check(graph, function, data(rows, 3).requires_grad_(), run=lambda _, inputs: compiled(inputs))
    assert len(gk.debug.explain(compiled).traces) == 1


def test_a_vmap_that_cannot_be_read_is_named():
    lacking = read(exported(torch.vmap(lambda row: opaque(row)), data(4, 3))).lacking
    assert list(lacking.values()) == ["vmap (gradkiln lacks an op within it)"]
    assert torch._C._functorch.peek_interpreter_stack() is None


# Numbers.


def test_writes_views_and_expansions_make_no_needless_fact(without):
    def function(x):
        y = x[:, ::2].sin().transpose(0, 1)
        y += F.hardswish(y)
        return y.cos().transpose(0, 1).view(-1) * 1

    without("hardswish")
    graph = graph_of(traced(function, data(4, 6), mode="symbolic"))
    compiled = gk.compile(lambda inputs: evaluate(graph, inputs), dynamic=True)
    for shape in (4, 6), (3, 2), (1, 7):
        check(graph, function, data(*shape), run=lambda _, inputs: compiled(inputs))
    assert len(gk.debug.explain(compiled).traces) == 1


def test_formulas_stay_symbolic():
    def function(x):
        n = x.shape[0]
        count = torch.sym_max(n, 5) + torch.sym_min(n // 2, 3) + math.ceil(n / 4) + torch.sym_int(n * 0.5) + n**2 % 7
        return x.new_ones(count) * (n / 3) * torch.sym_sqrt(n), n + 1

    graph = graph_of(traced(function, data(6), mode="symbolic"))
    compiled = gk.compile(lambda inputs: evaluate(graph, inputs), dynamic=True)
    for n in (6, 2, 11):
        check(graph, function, data(n))
        check(graph, function, data(n), run=lambda _, inputs: compiled(inputs))
    assert len(gk.debug.explain(compiled).traces) == 1


def test_symbols_are_solved_from_derived_sizes_and_inputs_are_checked():
    function = lambda x, y: x[1:].view(-1, 2, 3).sum(1) * y[2:].sum()  # noqa: E731
    n = torch.export.Dim("n", min=2)
    graph = graph_of(exported(function, data(7, 3), data(5), dims=({0: 2 * n + 1}, {0: n + 2})))
    check(graph, function, data(11, 3), data(7))
    for x, y, message in [
        (gk.ones(11, 3), gk.ones(6), "dimension 0 of args_1 must be 7 to fit the other inputs, but is 6"),
        (gk.ones(10, 3), gk.ones(6), "dimension 0 of args_0 must be of the form"),
        (gk.ones(11, 4), gk.ones(7), "dimension 1 of args_0 must be 3"),
        (gk.ones(11), gk.ones(7), "args_0 must have 2 dimensions"),
        (gk.ones(11, 3).double(), gk.ones(7), "args_0 must have dtype float32, but has float64"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            evaluate(graph, [x, y])


def test_sizes_from_data_and_assertions_on_them():
    def function(x):
        count = (x > 0).sum().item()
        torch._check(count <= 3)
        torch._assert_async(x[0] < 5, "the first is {} too large")
        found = (x > 0).nonzero()
        return x.new_ones(count), found.new_ones(found.shape[0] * 2), x[x < 0], x.masked_select(x > 0)

    module = exported(function, torch.tensor([1.0, -1, 1, -1]))
    graph = graph_of(module)
    check(graph, function, torch.tensor([1.0, 1, 1, -1]))
    with pytest.raises(RuntimeError, match="u0 <= 3"):
        evaluate(graph, [gk.ones(4)])
    with pytest.raises(RuntimeError, match=r"the first is \{ \} too large"):
        evaluate(graph, [gk.tensor([9.0, 0, 0, 0])])
    lacking = read(module, for_dynamo=True).lacking
    assert [text.split()[0] for text in lacking.values()] == ["item", "nonzero", "index.Tensor", "masked_select"]


@pytest.mark.parametrize("for_dynamo", [False, True])
def test_a_number_that_is_only_asserted_is_checked_by_the_program(for_dynamo):
    def function(x):
        # As a multimodal model checks that its prompt has a place for each feature of an image.
        torch._check_tensor_all(x[0] < 5)
        torch._check((x > 0).sum().item() == x.shape[0])
        return x * 2

    graph = graph_of(exported(function, torch.ones(3), dims=({0: torch.export.Dim.DYNAMIC},)), for_dynamo=for_dynamo)
    compiled = gk.compile(lambda x: evaluate(graph, [x]), dynamic=True)
    assert_same(compiled(gk.ones(4)), torch.full((4,), 2.0))
    for wrong in [9.0, 1.0], [1.0, -1.0]:
        with pytest.raises(RuntimeError, match="the value that the model asserts"):
            compiled(gk.tensor(wrong))


# Locations and faults.


class Lookup(torch.nn.Module):
    def forward(self, x, index):
        return x[index].log()


class Outer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Lookup()])

    def forward(self, x, index):
        return self.layers[0](x, index)


@pytest.mark.parametrize("compiled", [False, True])
def test_errors_name_the_models_line(compiled):
    graph = graph_of(exported(Outer(), data(3), torch.tensor([0])))
    run = lambda x, index: evaluate(graph, [x, index])  # noqa: E731
    run, line = gk.compile(run) if compiled else run, f"test_reading.py:{Lookup.forward.__code__.co_firstlineno + 1}"
    with pytest.raises(IndexError, match=line):
        run(gk.ones(3), gk.tensor([3]))
    with pytest.raises(FloatingPointError, match=rf"^log at \S+{line} \(layers.0\) made a NaN"), gk.debug.find_nans():
        run(-gk.ones(3), gk.tensor([0]))


def test_a_wrong_translation_is_caught(monkeypatch):
    graph = graph_of(traced(torch.relu, data(3)))
    monkeypatch.setitem(OPERATORS, "relu", OPERATORS["relu"]._replace(translate=lambda x: x[1:]))
    with pytest.raises(RuntimeError, match=r"relu.*float32\[2\], where PyTorch inferred float32\[3\]"):
        evaluate(graph, [gk.ones(3)])


def test_a_value_is_freed_after_its_last_use(monkeypatch):
    graph, seen, alive = graph_of(traced(lambda x: x.relu().relu().relu().relu(), data(3))), [], []

    def relu(x):
        alive.append(sum(reference() is not None for reference in seen))
        seen.append(weakref.ref(result := gk.relu(x)))
        return result

    monkeypatch.setitem(OPERATORS, "relu", OPERATORS["relu"]._replace(translate=relu))
    evaluate(graph, [gk.ones(3)])
    assert alive == [0, 1, 1, 1]
