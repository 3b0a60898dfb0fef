"""`cond`, `while_loop` and `scan`: compiled against eager, and what each refuses."""

import contextlib
import functools
import itertools
import operator
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from comparing import assert_same
from control_cases import CASES, inputs, run
from hardening import interpreted

import gradkiln as gk
from gradkiln._capture import compiled


@functools.cache
def eager(name):
    return run(CASES[name], lambda function: function)


@pytest.mark.table
@pytest.mark.parametrize("name", CASES)
def test_a_trace_does_what_eager_mode_does(name):
    with interpreted():
        assert_same(run(CASES[name], gk.compile), eager(name))


@pytest.mark.parametrize("name", ["nested", "overlapping_state", "writes_with_history", "a_step_in_each_trip"])
def test_native_code_does_what_eager_mode_does(name):
    assert_same(run(CASES[name], functools.partial(gk.compile, dynamic=True)), eager(name))


@pytest.fixture(params=["eager", "traced"])
def mode(request):
    with interpreted():
        yield gk.compile if request.param == "traced" else lambda function: function


def traced(function, *args):
    with interpreted():
        return gk.compile(function)(*args)


YES, NO = gk.tensor(True), gk.tensor([0.0])


def test_values(mode):
    def f(x):
        total, sums = gk.scan(lambda c, row: (c + row, c + row), 0.0, x, reverse=True)
        count, power = gk.while_loop(lambda i, y: y < 100, lambda i, y: (i + 1, y * 3), (0, x[1]))
        return total, sums, count, power, gk.cond(NO, gk.neg, gk.square, (x,)), gk.cond(len(x) > 2, len, gk.neg, [x])

    assert plain_lists(mode(f)(gk.tensor([1.0, 2.0, 3.0]))) == [6, [6, 5, 3], 4, 162, [1, 4, 9], 3]


def plain_lists(results):
    return [x.tolist() if isinstance(x, gk.Tensor) else x for x in results]


def test_gradients_match_finite_differences():
    def f(x, w):
        def step(h, row):
            h = gk.cond(row.sum() > 0, lambda: (h @ w).tanh() + row, lambda: h * row.cos())
            return h, h.square()

        return gk.scan(step, x[0], x)[1]

    with interpreted():
        assert gk.autograd.gradcheck(gk.compile(f), [gk.randn(n, 2).double().requires_grad_() for n in (4, 2)])


def test_a_scan_without_a_trip(mode):
    state, init = gk.zeros(2), gk.ones(2, requires_grad=True)
    carry, ys = mode(gk.scan)(lambda c, row: (c * state.add_(row), (c > 0)[None]), init, gk.ones(0, 2))
    carry.sum().backward()
    assert (carry.tolist(), ys.shape, ys.dtype) == ([1, 1], (0, 1, 2), gk.bool)
    assert state.tolist() == [0, 0] and init.grad.tolist() == [1, 1]


def test_an_operand_that_the_branch_does_not_use_gets_zeros(mode):
    a, b = gk.ones(2, requires_grad=True), gk.ones(3, requires_grad=True)
    mode(gk.cond)(YES, lambda a, b: gk.ones(()), lambda a, b: a.sum(), (a, b)).backward()
    assert a.grad.tolist() == [0, 0] and b.grad.tolist() == [0, 0, 0]


def test_a_check_fails_only_where_it_runs_and_then_changes_nothing():
    state, table = gk.zeros(()), gk.arange(3.0)

    @gk.compile
    def f(indices):
        return gk.scan(lambda c, i: (state.add_(1), gk.cond(i != 7, lambda: table[i], lambda: -table[1])), 0.0, indices)

    assert f(gk.tensor([2, 7]))[1].tolist() == [2, -1]
    with pytest.raises(IndexError):
        f(gk.tensor([2, 8]))
    assert state.item() == 2


def test_the_backward_pass_stacks_only_what_differs_from_trip_to_trip():
    w, graphs = gk.ones(5, 5, requires_grad=True), []

    def f(x):
        gk.scan(lambda h, row: ((h @ (w * w).T * row).tanh(), None), x[0], x)[0].sum().backward()

    with mock.patch.object(compiled, "graph_listeners", [lambda name, forward, graph, device: graphs.append(graph)]):
        traced(f, gk.ones(7, 2, 5))
    forward = next(node for node in graphs[0].nodes if node.op.name == "scan")
    # The carry at the start of a trip and the tanh, but nothing of the weight.
    assert forward.attrs["shapes"] == ((2, 5),) * 2


def test_narrow_floats_and_autocast():
    model = gk.nn.Linear(3, 3)

    def f(x):
        model.zero_grad()
        with gk.autocast("cpu"):
            last, ys = gk.scan(lambda h, row: ((new := model(h + row).tanh()), new), x[0].bfloat16(), x)
        (last.sum() + ys.sum()).backward()
        return ys.detach().float(), model.weight.grad

    x = gk.randn(4, 2, 3)
    assert all(gk.allclose(a, b, atol=0.02, rtol=0.02) for a, b in zip(f(x), traced(f, x), strict=True))


@pytest.mark.parametrize("name", ["skipping_adamw", "accumulation"])
def test_a_training_step_is_exported(name, tmp_path):
    def exported(function):
        gk.aot.export(function, (inputs()[1],), tmp_path / "step.gk", dynamic_shapes=({0: gk.aot.Dim("n", min=1)},))
        return gk.aot.load(tmp_path / "step.gk")

    assert_same([step[0] for step in run(CASES[name], exported)], [step[0] for step in eager(name)])


# Errors.


def test_branches_that_disagree_are_both_shown():
    with pytest.raises(gk.CompileError, match=r"true_fn returns \(f32\[2\], None\), and false_fn \[i64\[3\], None\]"):
        traced(lambda: gk.cond(YES, lambda: (gk.ones(2), None), lambda: [gk.arange(3), None]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gk.scan(lambda c, r: (c[1:], r), x, x), RuntimeError, r"starts as f32\[3\], .* returns f32\[2\]"),
        (lambda x: gk.while_loop(lambda i: i < 2, lambda i: i + 0.5, (0,)), RuntimeError, r"i64\[\],\), .* \(f32"),
        (lambda x: gk.cond(x > 0, gk.sin, gk.cos, (x,)), RuntimeError, r"one element, but is bool\[3\]"),
        (lambda x: gk.cond("yes", gk.sin, gk.cos, (x,)), TypeError, "pred must be a bool or a tensor"),
        (lambda x: gk.cond(YES, x.sin(), gk.cos), TypeError, "true_fn must be callable"),
        (lambda x: gk.cond(YES, gk.sin, gk.cos, x), TypeError, "operands must be a tuple"),
        (lambda x: gk.cond(YES, object, object), TypeError, "may hold tensors, numbers"),
        (lambda x: gk.scan(lambda c, r: c, x, x), TypeError, "a carry and an output"),
        (lambda x: gk.scan(lambda c, r: (c, c), x, (x, x[1:])), RuntimeError, r"they are f32\[3\], f32\[2\]"),
        (lambda x: gk.scan(lambda c, r: (c, c), x, x, dim=1), RuntimeError, "must have the axis"),
        (lambda x: gk.scan(lambda c, r: (c, c), x, None), RuntimeError, "must hold a tensor"),
    ],
)
def test_mistakes_are_errors_in_both_modes(mode, call, error, message):
    with pytest.raises(error, match=message):
        mode(call)(gk.ones(3))


def test_a_python_if_is_shown_the_cond_to_write():
    with pytest.raises(gk.CompileError, match=r"gradkiln.cond\(t, f, g, \(x,\)\)"):
        traced(lambda x: x if x.sum() > 0 else -x, gk.ones(2))


class Slotted:
    __slots__ = ("count",)


def _objects():
    module, slotted, count = gk.nn.Linear(2, 2), Slotted(), 0
    slotted.count = 0

    def increment():
        nonlocal count
        count += 1

    return SimpleNamespace(
        log=[], table={"a": [0]}, module=module, slotted=slotted, increment=increment, array=np.zeros(2), members=set()
    )


CHANGES = {
    "append": lambda o, x: o.log.append(x),
    "entry": lambda o, x: operator.setitem(o.table["a"], 0, 1),
    "key": lambda o, x: o.table.pop("a")[0],
    "attribute": lambda o, x: setattr(o.module, "last", x),
    "mode": lambda o, x: o.module.eval().weight,
    "slot": lambda o, x: setattr(o.slotted, "count", 1),
    "nonlocal": lambda o, x: o.increment(),
    "array": lambda o, x: o.array.fill(1),
    "set": lambda o, x: o.members.add(1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("made", ["outside", "inside", "inside, and kept outside"])
def test_a_change_to_python_state_is_refused(change, made):
    holder = SimpleNamespace(objects=_objects())

    def f(x):
        if made == "inside, and kept outside":
            holder.objects = _objects()
        own = _objects() if made == "inside" else None
        gk.scan(lambda c, row: (c, change(own or holder.objects, row)), (), x)

    with pytest.raises(gk.CompileError, match=r"the body of scan\(\) changes .*write to a tensor in place"):
        traced(f, gk.ones(2))
    assert not holder.objects.log and holder.objects.module.training


@pytest.mark.parametrize("make", [iter, lambda items: (item for item in items), enumerate, itertools.cycle])
def test_advancing_an_iterator_is_refused(make):
    def f(x):
        items = make([1, 2, 3])
        gk.scan(lambda c, row: (c, next(items)), (), x)

    with pytest.raises(gk.CompileError, match="changes items"):
        traced(f, gk.ones(2))


def _count(table):
    table[0] += 1
    return table[0]


def _in_a_slot():
    slotted = Slotted()
    slotted.count = {0: 0}
    return lambda: _count(slotted.count)


@pytest.mark.parametrize(
    "make", [_in_a_slot, lambda: functools.partial(_count, table=[0]), lambda: functools.cache(lambda: gk.rand(()))]
)
def test_a_change_to_a_dict_that_is_no_attribute_is_refused(make):
    def f(x):
        advance = make()
        return gk.scan(lambda c, row: (c, row * advance()), (), x)

    with pytest.raises(gk.CompileError, match=r"the body of scan\(\) changes"):
        traced(f, gk.ones(2))


def test_a_draw_of_pythons_is_refused_though_the_call_rewinds_it():
    generator = random.Random(0)

    def f(x):
        state = generator.getstate()
        result = gk.scan(lambda c, row: (c, row * generator.random()), (), x)
        generator.setstate(state)
        return result

    with pytest.raises(gk.CompileError, match="changes generator"):
        traced(f, gk.ones(2))


@pytest.mark.parametrize(("first", "second"), [(2, 7), (((2,),), ((7,),)), ("a", "bb")])
def test_a_write_that_changed_nothing_is_refused_once_it_would(first, second):
    holder = SimpleNamespace(value=first)

    @gk.compile
    def f():
        gk.cond(NO, lambda: setattr(holder, "value", first), lambda: None)
        seen, holder.value = holder.value, second
        return seen

    with interpreted():
        assert f() == first
        with pytest.raises(gk.CompileError, match=r"changes holder\.value"):
            f()


def test_a_body_may_change_its_own_objects_and_what_it_puts_back():
    module, log = gk.nn.Dropout(), []

    def branch(x):
        parts = [module.eval()(x)]
        parts.append(x)
        module.train()
        return gk.cat(parts)

    def f(x):
        log.append(1)
        return gk.cond(YES, branch, lambda x: gk.zeros(4), (x,))

    assert traced(f, gk.ones(2)).tolist() == [1] * 4 and log == [1]


def _each_row(body, x, init=()):
    return gk.scan(lambda c, row: (c, body(row)), init, x)


def _caught(x, w):
    with contextlib.suppress(ZeroDivisionError):
        gk.cond(NO, lambda: 1 // 0, lambda: 0)


def _smuggled(x, w):
    def backward_hook(row):
        y = row * w
        y.register_hook(lambda grad: grad * y)
        return y

    _each_row(backward_hook, x)[1].sum().backward()


def _first_trip_differs(x, w):
    w.grad = x * 1
    _each_row(lambda row: (w.sum().backward(), setattr(w, "grad", None)), x)


def _counting_hook(x, w):
    y, calls = w * x, []
    y.register_hook(lambda grad: calls.append(1))
    gk.cond(YES, lambda: gk.autograd.grad(y.sum(), w)[0], lambda: x)


def _shared_gradient(x, w):
    def share():
        w.grad = x.grad = x * 2

    gk.cond(YES, share, share)


REFUSED = {
    "gives w and x gradients that share memory": _shared_gradient,
    "changes calls": _counting_hook,
    "cannot be caught outside": _caught,
    "made in the body of scan.* is used after it": _smuggled,
    "first trip differs": _first_trip_differs,
    "sets or clears the .grad of w": lambda x, w: gk.cond(YES, lambda: w.sum().backward(), lambda: None),
    "may make no trip": lambda x, w: gk.while_loop(lambda i: i < 1, lambda i: (w.sum().backward(), i + 1)[1], (0,)),
    "cannot change the shape of x": lambda x, w: gk.cond(YES, lambda: x.unsqueeze_(0)[0], lambda: x),
    "cannot change the data": lambda x, w: _each_row(lambda row: x.requires_grad_(), x),
    "cannot register a hook on": lambda x, w: gk.cond(YES, *[lambda y: y.register_hook(abs) and y] * 2, (w * 2,)),
    "leaves grad mode": lambda x, w: _each_row(lambda row: gk.set_grad_enabled(False) and row, x),
    "reaches a carried value or a row": lambda x, w: _each_row(lambda row: row.backward(), w),
    "would go on outside": lambda x, w: gk.scan(lambda c, r: (c * w, gk.autograd.grad((c * w).sum(), w)), x, x),
    "through a compiled while_loop": lambda x, w: gk.while_loop(lambda y: NO, gk.sin, (w,))[0].sum().backward(),
    "through a compiled cond": lambda x, w: gk.cond(YES, w.sin, w.cos).sum().backward(create_graph=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_depend_on_data_is_refused(message):
    with pytest.raises(gk.CompileError, match=message):
        traced(REFUSED[message], gk.ones(2), gk.ones(2, requires_grad=True))
    assert gk.is_grad_enabled()


def test_a_gradient_that_leaves_the_call_is_refused_at_a_while_loop():
    (result,) = traced(gk.while_loop, lambda y: y.sum() < 9, gk.exp, (gk.ones(2, requires_grad=True),))
    with pytest.raises(gk.CompileError, match="through a compiled while_loop"):
        result.sum().backward()
