"""What a call does to Python objects is carried by an artifact, or refused with the difference named."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from exporting import exported

import gradkiln as gk


def rebinds(s, x):
    s.h = (s.h + x).tanh()
    return s.h


def swaps(s, x):
    s.h, s.c = s.c, s.h + x
    return s.h * 1


def replaces_a_pair(s, x):
    s.pair = (s.pair[0] + s.pair[1] * x, s.pair[0])
    return s.pair[0] - s.pair[1]


def keeps_a_window(s, x):
    s.recent.append(x * 2)
    return sum(s.recent)


def assigns_data(s, x):
    s.square.data = s.square.t() + x
    return s.square


def transposes(s, x):
    return s.square.t_() @ x


def writes_through_views(s, x):
    s.column.add_(x)
    s.row.mul_(2)
    return s.square + 0


def writes_what_it_did_not_read(s, x):
    s.c = x.sum().expand(2).clone()
    return s.empty.sum() + x


def state():
    square = gk.arange(4.0).view(2, 2)
    pair, recent = (gk.ones(2), gk.zeros(2)), deque([gk.zeros(2), gk.ones(2)], 2)
    return SimpleNamespace(
        h=gk.zeros(2), c=gk.ones(2), pair=pair, recent=recent, square=square, row=square[0], column=square[:, 1],
        empty=gk.zeros(0), count=0, log=[], last=None, array=(array := np.zeros(2)), on=True,
        shared=gk.from_numpy(array), table={"a": 0, "b": 1},
    )  # fmt: skip


@pytest.mark.parametrize(
    "step",
    [
        rebinds,
        swaps,
        replaces_a_pair,
        keeps_a_window,
        assigns_data,
        transposes,
        writes_through_views,
        writes_what_it_did_not_read,
    ],
)
def test_state_is_carried_from_call_to_call(tmp_path, step):
    s = state()
    program = exported(tmp_path, lambda x: step(s, x), gk.zeros(2))
    for x in gk.randn(4, 2):
        assert program(x).allclose(step(s, x), atol=1e-6)


def test_an_entry_point_can_reset_the_state(tmp_path):
    s, x = state(), gk.ones(2)
    program = exported(tmp_path, {"step": (lambda x: rebinds(s, x), x), "reset": (lambda: setattr(s, "h", s.c), ())})
    program["step"](x), program["reset"]()
    assert program["step"](x).allclose(gk.full((2,), 2.0).tanh()) and program.state_dict()["s.c"].tolist() == [1, 1]


def test_views_and_tied_weights_are_stored_once_under_each_name(tmp_path):
    model = gk.nn.Sequential(
        gk.nn.Linear(3, 3, bias=False), gk.nn.Linear(3, 3, bias=False), gk.nn.Linear(3, 3, bias=False)
    )
    model[1].weight, model[2].weight = model[0].weight, gk.nn.Parameter(model[0].weight.detach().t())
    program, x = exported(tmp_path, model, gk.zeros(3)), gk.randn(3)
    assert all(program.state_dict()[name].equal(value) for name, value in model.state_dict().items())
    with pytest.raises(RuntimeError, match="share memory, but their new values differ"):
        program.load_state_dict(program.state_dict() | {"0.weight": gk.zeros(3, 3)})
    program.load_state_dict(program.state_dict())
    program.load_state_dict({"2.weight": (new := gk.randn(3, 3))}, strict=False)
    assert program(x).allclose(new @ new.t() @ new.t() @ x, atol=1e-5)


def counts(s, x):
    s.count += 1


def scales_by_a_count(s, x):
    s.count += 1
    return x * s.count


def toggles(s, x):
    y, s.on = x if s.on else -x, False
    return y


def shares_and_writes(s, x):
    s.c.add_(x)
    s.h = s.c


def keeps_history(s, x):
    s.h = s.h * x.detach().requires_grad_()
    s.h.sum().backward()


def rotates(s, x):
    s.table[key] = s.table.pop(key := next(iter(s.table)))
    return x * s.table[key]


def reads_a_written_array(s, x):
    return s.shared.add_(x) + gk.tensor(s.array)


def replaces_one_of_two_views(s, x):
    s.row = s.square[1] + x


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (counts, "each call changes s.count"),
        (scales_by_a_count, "something else once a call has changed s.count"),
        (toggles, "something else once a call has changed s.on"),
        (lambda s, x: s.log.append(x), "s.log is of length 0 before and of length 1 after"),
        (lambda s, x: setattr(s, "last", x + 1), r"s.last is None before and a tensor f32\[2\] after"),
        (
            lambda s, x: setattr(s, "h", gk.cat([s.h, x])),
            r"s.h is a tensor f32\[2\] before and a tensor f32\[4\] after",
        ),
        (lambda s, x: s.array.fill(1), "the array s.array is changed"),
        (rotates, "the keys of s.table are reordered"),
        (reads_a_written_array, "the array s.array shares memory with a tensor that is written"),
        (lambda s, x: setattr(x, "data", x + 1), "the argument x is given other memory"),
        (lambda s, x: x.requires_grad_().sum().backward(), "the argument x cannot have a .grad"),
        (lambda s, x: gk.set_grad_enabled(False) and None, "leaves the grad mode changed"),
        (shares_and_writes, "share memory after and not before"),
        (keeps_history, "s.h is without history before"),
        (replaces_one_of_two_views, "s.row and s.square share memory before and not after"),
    ],
)
def test_another_structure_is_refused(tmp_path, step, message):
    s = state()
    with pytest.raises(gk.CompileError, match=message):
        exported(tmp_path, lambda x: step(s, x), gk.ones(2))
    assert (s.count, s.on, s.log, s.last, list(tmp_path.iterdir())) == (0, True, [], None, [])


def test_a_replaced_tensor_must_be_reached_nowhere_else(tmp_path):
    s = state()
    s.c = s.h
    with pytest.raises(gk.CompileError, match=r"s.h and s.c are the same object before and not after"):
        exported(tmp_path, {"step": (lambda x: rebinds(s, x), gk.ones(2)), "start": (lambda: s.c + 0, ())})


def test_an_entry_point_must_not_depend_on_the_mode_that_another_leaves(tmp_path):
    model, x = gk.nn.Dropout(), gk.ones(2)
    with pytest.raises(gk.CompileError, match=r"'noisy'.* model.training"):
        exported(tmp_path, {"noisy": (lambda x: model(x), x), "exact": (lambda x: model.eval()(x), x)})


def test_an_example_must_not_be_state(tmp_path):
    s = state()
    with pytest.raises(gk.CompileError, match=r"the example for x shares memory with the state s\.h"):
        exported(tmp_path, lambda x: s.h.add_(1) + x, s.h)


def test_memory_that_is_handed_on_is_followed(tmp_path):
    s = SimpleNamespace(a=gk.zeros(1), b=gk.zeros(1), c=gk.zeros(1))

    def swap():
        s.b, s.c = s.c, s.b

    entries = {"share": lambda: setattr(s, "b", s.a), "swap": swap, "write": lambda: s.c.add_(1)}
    with pytest.raises(gk.CompileError, match="share memory after and not before"):
        exported(tmp_path, {name: (function, ()) for name, function in entries.items()})
