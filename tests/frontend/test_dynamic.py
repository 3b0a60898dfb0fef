"""`compile(dynamic=)` and `mark_dynamic`: when sizes become symbols, and that each call still equals eager mode."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
from comparing import assert_same
from hardening import interpreted

import gradkiln as gk
import gradkiln.nn as nn
import gradkiln.nn.functional as F
from gradkiln._backend.devices import HOST
from gradkiln.ir.sizes import SizeError
from gradkiln.ir.sizes.symbolic import active
from gradkiln.passes import pipeline


def traces_of(compiled):
    traces = gk.debug.explain(compiled).traces
    assert not [trace.failure for trace in traces if trace.failure]
    return traces


def checked(function, calls, **options):
    """Compare each call with eager mode, and return the traces."""
    compiled = gk.compile(function, **options)
    for args in calls:
        assert_same(compiled(*args), function(*args))
    return traces_of(compiled)


def rows(*counts, columns=4):
    return [(gk.randn(count, columns),) for count in counts]


def centred(x):
    return x - x.sum(0) / 3


@pytest.mark.parametrize(("dynamic", "traces"), [(None, 2), (True, 1), (False, 5)])
def test_the_option_has_pytorchs_meaning(dynamic, traces):
    assert len(checked(centred, rows(3, 5, 17, 1, 0), dynamic=dynamic)) == traces


def test_only_the_size_that_changed_becomes_symbolic():
    first, second, third = checked(centred, [*rows(3, 5), *rows(6, 7, columns=9), *rows(2, columns=1)])
    assert (first.symbols, second.symbols) == ((), ("s0 is x.shape[0]",))
    assert third.symbols == ("s0 is x.shape[0]", "s1 is x.shape[1]")


def test_sizes_that_happen_to_be_equal_are_not_tied():
    calls = [(gk.randn(a, b), gk.randn(c)) for a, b, c in [(4, 4, 4), (2, 3, 5), (7, 1, 2)]]
    assert len(checked(lambda x, y: (x.T * 2, y + 1), calls, dynamic=True)) == 1


def test_sizes_that_must_agree_are_tied_and_a_bad_call_gets_eager_modes_error():
    compiled = gk.compile(lambda x, y: x + y, dynamic=True)
    for count in (3, 8):
        assert compiled(gk.ones(count), gk.ones(count)).tolist() == [2.0] * count
    with pytest.raises(RuntimeError, match=r"shapes \[3\] and \[4\] do not broadcast"):
        compiled(gk.ones(3), gk.ones(4))
    assert compiled(gk.ones(3), gk.ones(1)).tolist() == [2.0] * 3
    assert [fact for fact, _ in traces_of(compiled)[0].facts] == ["y.shape[0] == x.shape[0]"]


def test_parameters_stay_static():
    compiled = gk.compile(lambda x, weight: x * weight.sum(), dynamic=True)
    compiled(gk.ones(3), nn.Parameter(gk.ones(3)))
    assert traces_of(compiled)[0].symbols == ("s0 is x.shape[0]",)


def test_a_marked_size_is_symbolic_at_once_within_its_range():
    (x,), *others = rows(3, 2, 8, 9)
    gk.mark_dynamic(x, 0, min=2, max=8)
    first, second = checked(centred, [(x,), *others])
    assert first.symbols == ("s0 is x.shape[0]",)
    assert second.cause == "x.shape[0] <= 8 no longer holds; x.shape[0] was 3 and is now 9"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 2}, IndexError, "out of range"),
        ({"dim": 0, "min": 4}, ValueError, "dimension 0 has size 3, which is below min=4"),
        ({"dim": -1, "max": 3}, ValueError, "dimension 1 has size 4, which is above max=3"),
        ({"dim": 0, "min": 3, "max": 2}, ValueError, "0 <= min <= max"),
        ({"dim": 0, "max": 2.5}, TypeError, "integer"),
    ],
)
def test_bad_marks_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        gk.mark_dynamic(gk.zeros(3, 4), **options)


def test_a_branch_is_a_guard_and_explain_names_its_line():
    def function(x):
        if x.shape[0] > 4:
            return x * 2
        return x + 1

    first, second = checked(function, rows(5, 9, 4, 0, 100), dynamic=True)
    line = function.__code__.co_firstlineno + 1
    assert [(fact, where.line) for fact, where in first.facts] == [("x.shape[0] > 4", line)]
    assert second.cause == f"x.shape[0] > 4 no longer holds (see {__file__}:{line}); x.shape[0] was 5 and is now 4"
    assert "if x.shape[0] > 4:" in str(first)


@pytest.mark.parametrize(
    "use",
    [
        lambda n: len(range(n)),
        lambda n: {3: 10, 4: 20}.get(n, 30),
        lambda n: 1 if n in (3, 5) else 2,
        lambda n: 1 if (n, 4) == (4, 4) else 2,
        lambda n: len(f"{n * 3}"),
        lambda n: [7, 8, 9, 10, 11, 12][n],
        lambda n: int(np.prod([n, 2])),
    ],
)
def test_python_that_looks_at_a_size_is_never_stale(use):
    checked(lambda x: x * use(x.shape[0]), rows(3, 4, 5, 3), dynamic=True)


def test_sizes_leave_a_call_as_plain_numbers():
    seen = {}

    def function(x):
        seen["rows"] = x.shape[0] + 1
        return x.shape, x.numel() // 2, x.T.stride()

    compiled = gk.compile(function, dynamic=True)
    for (x,) in rows(3, 8):
        shape, half, strides = compiled(x)
        assert (type(shape), shape, half, strides) == (gk.Size, x.shape, 2 * len(x), (1, 4))
        assert {type(number) for number in (*shape, half, *strides, seen["rows"])} == {int}
        assert seen["rows"] == len(x) + 1
    assert len(traces_of(compiled)) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda n: gk.randn(4, n).T,
        lambda n: gk.randn(3, 40)[:, :n],
        lambda n: gk.randn(3, n + 9)[:, -6:],
        lambda n: gk.randn(2 * n, 4)[::2],
        lambda n: gk.randn(4).expand(n, 4),
        lambda n: gk.randn(2, n, n + 1, 3).permute(0, 3, 1, 2),
    ],
)
def test_strided_arguments_stay_symbolic(make):
    assert len(checked(lambda x: (x * 2, x.sum(0)), [(make(n),) for n in (2, 3, 5, 17, 33)])) == 2


def test_views_and_bases_and_single_rows_share_a_trace():
    calls = [(gk.randn(3, 9)[:, :5],), (gk.randn(2, 4),), (gk.randn(1, 7)[:, 1:],), (gk.randn(5, 3)[1:],)]
    assert len(checked(lambda x: x * 2, calls, dynamic=True)) == 1


def test_a_view_of_an_argument_finds_its_place_in_any_base():
    compiled, weight = gk.compile(lambda x: x[1:], dynamic=True), gk.ones(1, requires_grad=True)
    compiled(gk.zeros(4))
    base = gk.zeros(9)
    compiled(base[3:8]).add_(weight)
    (base * gk.arange(9)).sum().backward()
    assert weight.grad.item() == 4 + 5 + 6 + 7 and len(traces_of(compiled)) == 1


def test_other_strides_are_noticed():
    calls = [(gk.randn(3, 3),), (gk.randn(3, 3).T,), (gk.randn(3, 6)[:, :3],), (gk.randn(3).expand(3, 3),)]
    calls += [(gk.randn(7).unfold(0, 3, 2),), (gk.randn(3, 7)[:, :1],), (gk.randn(3, 7)[:0, :2],)]
    checked(lambda x: x * 2, calls + calls, dynamic=True)


def test_overlap_is_checked_at_each_calls_sizes():
    def function(a, b):
        a.add_(1)
        return b * 2

    compiled = gk.compile(function, dynamic=True)
    # The addresses never change.
    memory, twin = gk.zeros(20), gk.zeros(20)
    for size in (4, 8, 9, 0, 12, 3):
        assert_same(compiled(memory[:size], memory[8:12]), function(twin[:size], twin[8:12]))
        assert_same(memory, twin)


def _written_copy(x):
    x.T.reshape(-1).add_(1)
    return x.sum()


def _written_source(x):
    y = x * 2
    flat = y.T.contiguous()
    y += 1
    return flat.sum()


def _written_through_a_chain(x):
    y = x * 2
    y.T.contiguous().T.reshape(-1).zero_()
    return y


@pytest.mark.parametrize("counts", [(3, 1, 5), (1, 3, 5, 1)])
@pytest.mark.parametrize("function", [_written_copy, _written_source, _written_through_a_chain])
def test_a_reshape_that_is_a_view_at_some_sizes_is_one_there(function, counts):
    compiled = gk.compile(function, dynamic=True)
    for (x,) in rows(*counts):
        twin = x.clone()
        assert_same((compiled(x), x), (function(twin), twin))
    assert len(traces_of(compiled)) == 2


def test_a_result_shares_memory_at_the_sizes_at_which_it_would_eagerly():
    compiled = gk.compile(lambda x: x.T.contiguous(), dynamic=True)
    assert [compiled(x).data_ptr() == x.data_ptr() for (x,) in rows(3, 1, 4)] == [False, True, False]


def test_a_copy_that_nothing_can_tell_from_a_view_needs_no_fact():
    (trace,) = checked(lambda x: (x * 2).T.reshape(-1).relu_(), rows(1, 3, 0), dynamic=True)
    assert not trace.facts


def test_a_cache_in_an_attribute_grows_without_retracing():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys = gk.zeros(0, 4)

        def forward(self, key):
            self.keys = gk.cat([self.keys, key])
            return self.keys.sum(0)

    eager, compiled = Cache(), gk.compile(Cache())
    for (key,) in rows(*[1] * 20):
        assert_same(compiled(key), eager(key))
    assert len(traces_of(compiled)) == 2


class Scaled(gk.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x * (2 if x.shape[0] < 6 else 3)


@pytest.mark.parametrize(
    ("body", "traces"),
    [
        (lambda layer, x: layer(x).tanh().mean(0), 2),
        (lambda layer, x: gk.utils.checkpoint.checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False), 2),
        (lambda layer, x: Scaled.apply(layer(x)), 3),
    ],
)
def test_gradients_that_leave_a_call_follow_its_sizes(body, traces):
    layer = nn.Linear(4, 3)
    compiled = gk.compile(lambda x: body(layer, x), dynamic=True)
    inputs = [x.requires_grad_() for (x,) in rows(3, 5, 1, 17, 8)]
    before = gk.debug.counters()["traces"]
    # All calls come first, so each backward runs at other sizes than the latest call had.
    results = [compiled(x) for x in inputs]
    for x, result in zip(reversed(inputs), reversed(results), strict=True):
        wanted = [x, layer.weight]
        assert_same(gk.autograd.grad(result.sum(), wanted), gk.autograd.grad(body(layer, x).sum(), wanted))
    assert gk.debug.counters()["traces"] - before == traces


def test_a_trace_that_fails_with_symbols_is_made_without(monkeypatch):
    fuse = pipeline.PASSES["fuse"]

    def only_static(graph):
        if graph.symbols:
            raise SizeError("no symbols here")
        return fuse(graph)

    monkeypatch.setitem(pipeline.PASSES, "fuse", only_static)
    compiled = gk.compile(centred, dynamic=True)
    before = gk.debug.counters()["traces"]
    for (x,) in rows(2, 3, 4, 5, 6):
        assert_same(compiled(x), centred(x))
    assert gk.debug.counters()["traces"] - before == 5 + 3
    assert all("no symbols here" in str(trace) for trace in gk.debug.explain(compiled).traces)


def test_copies_keep_the_option():
    module = gk.compile(nn.Linear(4, 2), dynamic=True)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        with gk.no_grad():
            for (x,) in rows(2, 3):
                assert_same(twin(x), F.linear(x, module.weight, module.bias))
        assert len(traces_of(twin)) == 1


def test_a_symbolic_trace_keeps_no_argument_alive():
    layer = nn.Linear(4, 2)
    compiled, x = gk.compile(layer, dynamic=True), gk.randn(3, 4)
    compiled(x).sum().backward()
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_threads_trace_and_call_at_their_own_sizes():
    results, owns = {}, {}
    shared = gk.compile(centred, dynamic=True)
    shared(gk.ones(3, 4))

    def work(count):
        own = owns[count] = gk.compile(lambda x: x.view(count, -1).sum(1), dynamic=True)
        calls = [gk.ones(count * times, 4) for times in range(1, 30)]
        results[count] = [(shared(x).shape[0], own(x)[0].item()) for x in calls]

    threads = [threading.Thread(target=work, args=(count,)) for count in (2, 3, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {count: [(count * times, 4.0 * times) for times in range(1, 30)] for count in (2, 3, 5)}
    assert [len(traces_of(function)) for function in (shared, *owns.values())] == [1] * 4


@pytest.mark.parametrize("dynamic", [None, False])
def test_traces_share_their_packed_weights(dynamic, monkeypatch):
    packed = []
    load = HOST.load
    monkeypatch.setattr(
        HOST, "load", lambda program: packed.append(max(program.constants, key=np.size)) or load(program)
    )
    model = gk.compile(nn.Linear(128, 192), freeze=True, dynamic=dynamic)
    with gk.no_grad():
        for (x,) in rows(8, 40, columns=128):
            assert_same(model(x), F.linear(x, model.weight, model.bias))
        model.weight[5, 7] += 1
        assert_same(model(x), F.linear(x, model.weight, model.bias))
    first, second, rewritten = packed
    assert not np.shares_memory(first, model.weight.detach().numpy())
    assert np.shares_memory(first, second) and not np.shares_memory(first, rewritten)


def test_the_debugging_tools_work_on_symbolic_traces():
    layer = nn.Linear(4, 3)

    @gk.compile(dynamic=True)
    def step(x, y):
        layer.zero_grad()
        loss = (layer(x) - y).log().mean()
        loss.backward()
        x.mul_(2)
        return loss, x[1:]

    x, y = gk.rand(5, 4), gk.full((5, 3), -9.0)
    assert gk.debug.compare(step, x, y)
    assert any("[5, 3]" in kernel.ops for kernel in gk.debug.profile(step, x, y).kernels)
    with gk.debug.find_nans():
        step(x, y)
        with pytest.raises(FloatingPointError, match="log"):
            step(gk.rand(7, 4), gk.full((7, 3), 9.0))
    assert len(traces_of(step)) == 1


def _compared(x):
    y = x.T
    return x * (2 if y.contiguous() is y else 3)


def _differentiated(x):
    y = x.detach().requires_grad_().T
    z = y.contiguous()
    return gk.autograd.grad((2 * z + y).sum(), z)


def _hooked(x):
    x = x.detach().requires_grad_()
    y = x.T
    z = y.contiguous()
    z.register_hook(lambda grad: grad * 0)
    return gk.autograd.grad((z + y).sum(), x)


def _changed_by(change):
    def function(x):
        y = (x * 2).T
        change(y.contiguous())
        return y + 1, y.requires_grad

    return function


@pytest.mark.parametrize(
    "function",
    [
        _compared,
        _differentiated,
        _hooked,
        _changed_by(lambda z: z.unsqueeze_(0)),
        _changed_by(lambda z: z.requires_grad_()),
        _changed_by(lambda z: setattr(z, "data", gk.ones(2))),
    ],
)
def test_contiguous_gives_the_very_tensor_at_the_sizes_at_which_it_would_eagerly(function):
    with interpreted():
        assert len(checked(function, rows(3, 1, 5), dynamic=True)) == 2


def test_an_error_that_the_function_catches_speaks_of_numbers():
    def function(x):
        try:
            return x + gk.ones(5, 4)
        except RuntimeError as error:
            return str(error)

    compiled = gk.compile(function, dynamic=True)
    for (x,) in rows(3, 8):
        assert compiled(x) == function(x)
    assert "the RuntimeError from this line is caught" in gk.debug.explain(compiled).traces[0].failure


def test_a_size_beyond_any_symbol_is_fixed():
    assert len(checked(lambda x: x[:2] * 2, [(gk.ones(1).expand(n),) for n in (5, 2**41)], dynamic=True)) == 2


def test_a_mark_that_no_longer_fits_is_ignored():
    x = gk.ones(2, 4)
    gk.mark_dynamic(x, 1, min=4)
    assert not checked(centred, [(x.t_(),)])[0].symbols


class Masked(gk.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask, ctx.count = x > 0, len(x)
        return x * ctx.mask

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask / ctx.count


def _with_masking_hook(x):
    y, mask, count = x * 2, x > 0, len(x)
    y.register_hook(lambda grad: grad * mask / count)
    return y.sin()


@pytest.mark.parametrize("function", [Masked.apply, _with_masking_hook])
def test_what_a_callback_keeps_may_vary_in_size(function):
    compiled, before = gk.compile(lambda x: function(x), dynamic=True), gk.debug.counters()["traces"]
    with interpreted():
        for (x,) in rows(3, 5, 1, 17, 8):
            x.requires_grad_()
            assert_same(gk.autograd.grad(compiled(x).sum(), x), gk.autograd.grad(function(x).sum(), x))
    assert gk.debug.counters()["traces"] - before == 3


def test_the_backward_of_a_static_call_is_static(monkeypatch):
    graphs, compile_ = [], HOST.compile
    monkeypatch.setattr(HOST, "compile", lambda graph, *rest: graphs.append(graph) or compile_(graph, *rest))
    gk.compile(_with_masking_hook, dynamic=False)(gk.randn(3, 4, requires_grad=True)).sum().backward()
    assert [graph.symbols for graph in graphs] == [(), ()]


def sequences(count):
    return [gk.randn(length + 1, 2) for length in gk.randperm(count).tolist()]


def test_many_sequences_are_padded_by_one_trace():
    with interpreted():
        calls = [(sequences(24),), (sequences(24),)]
        assert len(checked(lambda xs: nn.utils.rnn.pad_sequence(xs), calls, dynamic=True)) == 1


def test_sorting_by_size_ends_with_fixed_sizes_if_it_takes_too_many_comparisons(monkeypatch):
    def function(xs):
        return gk.cat(sorted(xs, key=lambda x: x.shape[0]))

    monkeypatch.setattr("gradkiln.ir.sizes.scope._MOST_RELATIONS", 10)
    compiled = gk.compile(function, dynamic=True)
    with interpreted():
        for xs in (sequences(4), sequences(12)):
            assert_same(compiled(xs), function(xs))
    few, many = gk.debug.explain(compiled).traces
    assert not few.failure and "more than 10 comparisons between sizes" in many.failure


def test_ctrl_c_leaves_no_scope_active(monkeypatch):
    def interrupted(trace, roots):
        trace.sizes.scope.__enter__()
        raise KeyboardInterrupt

    monkeypatch.setattr("gradkiln._capture.capture.find_guards", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gk.compile(centred, dynamic=True)(gk.ones(3, 4))
    assert active.scope is None


def test_a_divisor_may_be_a_sum_of_sizes_that_could_each_be_zero():
    def function(x, y):
        share = 4 * len(x) // (len(x) + len(y))
        return gk.ones(share) if len(x) % (len(x) + len(y)) >= 2 else y[:share]

    with interpreted():
        calls = [(gk.randn(a), gk.randn(b)) for a, b in [(4, 9), (7, 1), (3, 30), (0, 2)]]
        assert len(checked(function, calls, dynamic=True)) == 2
