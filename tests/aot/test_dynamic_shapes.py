"""One artifact serves every size in its ranges as eager mode does, and refuses the others by name."""

import dataclasses
import math
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from exporting import WIDEST, exported, trainer

import gradkiln as gk
from gradkiln import nn
from gradkiln.aot import Dim, dims
from gradkiln.aot._export import traced
from gradkiln.cli.main import main

N = Dim("n", min=1, max=64)


def signature(function, args, dynamic_shapes):
    """Return, for each input of an export, the range of each axis that varies."""
    (entry,) = traced({"main": (function, args, dynamic_shapes)}, freeze=False).manifest.entries
    return [{axis.number: (axis.lowest, axis.highest) for axis in port.axes} for port in entry.inputs]


def raises(message, error=ValueError):
    return pytest.raises(error, match=f"^{re.escape(message)}$")


@pytest.mark.parametrize(("example", "freeze"), [((1, 1), True), ((3, 7), False), ((0, 2), False)])
def test_one_program_serves_every_size(tmp_path, example, freeze):
    model = nn.Sequential(nn.Linear(5, 19), nn.GELU(), nn.LayerNorm(19))

    def function(x):
        y = model(x)
        return y.softmax(1), {"mean": y.sum(1) / x.shape[1], "rows": x.shape[0] * x.shape[1] - 3}

    shapes = ({0: Dim("batch", min=0, max=8), 1: Dim("length", min=1)},)
    program = exported(tmp_path, function, gk.randn(*example, 5), freeze=freeze, dynamic_shapes=shapes)
    assert "main(x: f32[batch,length,5]) -> f32[batch,length,19], f32[batch,19], i64[]" in repr(program)
    for batch, length in ((0, 3), (1, 1), (8, 17), (2, 300), (8, 17)):
        x = gk.randn(batch, length, 5)
        (got, more), (expected, others) = program(x), function(x)
        assert got.shape == expected.shape and got.allclose(expected, atol=1e-5)
        assert more["mean"].allclose(others["mean"], atol=1e-5)
        assert type(more["rows"]) is int and more["rows"] == others["rows"]


@dataclasses.dataclass
class Pair:
    left: gk.Tensor
    right: gk.Tensor


class Starred(nn.Module):
    def forward(self, x, *rest):
        return x.sum() + sum(each.sum() for each in rest)


X, Y, ANY = gk.zeros(4, 6), gk.zeros(5), 1 << 40
FIRST, LAST = [{0: (1, 64)}, {}], [{}, {0: (1, 64)}]


@pytest.mark.parametrize(
    ("args", "dynamic_shapes", "expected"),
    [
        ((X, Y), ({0: N}, None), FIRST),
        ((X, Y), [(N, None), {}], FIRST),
        ((X, Y), {"x": [N, 6], "y": (Dim.STATIC,)}, FIRST),
        ((X, Y), {"y": {-1: N}}, LAST),
        ((X, Y), (), [{}, {}]),
        ((X, Y), ({0: Dim("n", min=4, max=4)}, None), [{}, {}]),
        ((X, Y), ({0: Dim.AUTO, 1: Dim.DYNAMIC(min=2, max=9)}, None), [{0: (0, ANY), 1: (2, 9)}, {}]),
        ((X, Y), ({0: N, 1: 2 * (N - 1)}, {0: 1 + N}), [{0: (1, 64), 1: (0, 126)}, {0: (2, 65)}]),
        ((X, Y), (None, {0: Dim("d") - 3}), [{}, {0: (0, ANY - 3)}]),
        (([X, Y], 2.5), ([{0: N}, None], None), FIRST),
        (({"a": X, "b": (Y,)}, None), {"x": {"a": None, "b": ({0: N},)}, "y": None}, LAST),
        ((Pair(X, Y), "text"), ([None, (N,)], None), LAST),
        ((Pair(X, Y), 3), (Pair({0: N}, None), 3), FIRST),
        ((X, [7]), (None, [N]), LAST),
    ],
)
def test_each_form_of_dynamic_shapes(args, dynamic_shapes, expected):
    assert signature(lambda x, y: gk.ones(1), args, dynamic_shapes) == expected


@pytest.mark.parametrize(
    ("args", "dynamic_shapes"),
    [
        ((X, X), (None, ({0: N},))),
        ((X, X), {"x": None, "rest": [(N, None)]}),
        ((X, Y, X), (None, (None, {0: N}))),
        ((X, Y), (None, (N,))),
    ],
)
def test_starred_arguments(args, dynamic_shapes):
    assert signature(Starred(), args, dynamic_shapes)[-1] == {0: (1, 64)}


def test_pytorch_takes_the_same_forms_and_finds_the_same_ranges():
    torch = pytest.importorskip("torch")

    def function(x, more):
        assert x.shape[1] <= 40
        return x * 2, more["y"][1:] + x[:, 0]

    class Module(torch.nn.Module):
        def forward(self, x, more):
            return function(x, more)

    def shapes(Dim):
        n = Dim("n", min=3, max=9)
        return {"x": (n, Dim.DYNAMIC(min=2)), "more": {"y": {0: n + 1}}}

    theirs = torch.export.export(
        Module(), (torch.zeros(4, 6), {"y": torch.zeros(5)}), dynamic_shapes=shapes(torch.export.Dim)
    )
    ranges = sorted((int(each.lower), int(each.upper)) for each in theirs.range_constraints.values())
    assert sorted(r for axes in signature(function, (X, {"y": Y}), shapes(Dim)) for r in axes.values()) == ranges


def test_marks_count_where_there_are_no_dynamic_shapes():
    gk.mark_dynamic(x := gk.zeros(4, 6), 1, min=2, max=30)
    assert signature(gk.neg, (x,), None) == [{1: (2, 30)}] and signature(gk.neg, (x,), (None,)) == [{}]


@pytest.mark.parametrize(
    ("dynamic_shapes", "message"),
    [
        (N, "must be a tuple, or a dict"),
        ({0: N}, r"has the keys \[0\] for the arguments, whose keys are \['x', 'y', 'z'\]"),
        (({0: N},), "has 1 item for the arguments, not 3"),
        ({"x": N}, "expected a dict or a tuple of axes for x"),
        ({"x": (N,)}, r"has 1 size for x, of shape \[4, 6\]"),
        ({"x": {2: N}}, "has the axis 2 for x"),
        ({"x": {1: N, -1: N}}, "an axis of x twice"),
        ({"x": {0: "n"}}, r"for x.shape\[0\] in dynamic_shapes, but got 'n'"),
        ({"x": {0: 5}}, r"says that x.shape\[0\] is 5, but in the example it is 4"),
        ({"x": {0: Dim("n", min=5)}}, r"x.shape\[0\] is 4 in the example, which Dim\('n', min=5\) cannot be"),
        ({"x": {0: 2 * N + 1}}, r"which 2\*Dim\('n', min=1, max=64\) \+ 1 cannot be"),
        ({"x": {0: N - 2}}, "can be negative"),
        ({"x": (N, N)}, r"is 4 by the example's x.shape\[0\], but 6 by its x.shape\[1\]"),
        ({"x": (N, Dim("n") + 2)}, "two Dims of one name"),
        ({"y": Dim.AUTO}, "nested like y"),
        ({"z": Dim.AUTO}, "only tensors and ints can vary, but z is 0.5"),
    ],
)
def test_mistakes_are_named(tmp_path, dynamic_shapes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gk.aot.export(lambda x, y, z: x, (X, [Y], 0.5), tmp_path / "model.gk", dynamic_shapes=dynamic_shapes)
    assert not list(tmp_path.iterdir())


def test_dims_take_only_increasing_linear_arithmetic():
    a, b = dims("a", "b", min=2, max=5)
    assert [(d.name, d.min, d.max) for d in (b, (a + 1) * 3 - 4)] == [("b", 2, 5), ("3*a - 1", 5, 14)]
    for mistake in (lambda: a + b, lambda: a * b, lambda: a * 0, lambda: 9 - a, lambda: a - 0.5):
        with pytest.raises(NotImplementedError, match=r"Dim\.AUTO"):
            mistake()
    for mistake in (lambda: Dim("a", min=3, max=2), lambda: Dim("a", min=-1), lambda: Dim.AUTO(max=-1)):
        with pytest.raises(ValueError, match="0 <= min <= max"):
            mistake()


def test_a_training_step_takes_ragged_batches(tmp_path):
    t, batch = trainer(lambda params: gk.optim.SGD(params, 0.1, 0.9)), Dim("batch", min=2, max=40)
    shapes = {"train": ({0: batch}, {0: batch}), "predict": {"x": {0: Dim("batch", min=0)}}}
    program = exported(tmp_path, t.entries, dynamic_shapes=shapes)
    random = np.random.default_rng(0)
    for rows in (8, 2, 33, 17):
        x, y = gk.tensor(random.random((rows, 6), np.float32)), gk.tensor(random.integers(3, size=rows))
        assert program["train"](x, y).allclose(t.train(x, y), atol=1e-4)
        assert program["predict"](x[1:]).allclose(t.predict(x[1:]), atol=1e-4)
    before = program.state_dict()
    with raises("train: expected x.shape[0] (batch) to be from 2 to 40, but it is 1"):
        program["train"](x[:1], y[:1])
    with raises("train: expected y.shape[0] (batch) to be 17, but it is 16, with x.shape[0] (batch) = 17"):
        program["train"](x, y[1:])
    with raises("train: expected x to be float32[batch, 6], but got float32[6]"):
        program["train"](x[0], y)
    with raises("train: expected x.shape[1] to be 6, but it is 5"):
        program["train"](x[:, 1:], y)
    assert all(gk.equal(value, before[name]) for name, value in program.state_dict().items())
    assert all(value.allclose(before[name], atol=1e-4) for name, value in t.model.state_dict().items())
    with pytest.raises(ValueError, match=r"by the names of the entry points, which are \['train', 'predict'\]"):
        exported(tmp_path, t.entries, dynamic_shapes=shapes["train"])


def test_a_step_that_is_refused_changes_no_state(tmp_path):
    t, batch = trainer(), Dim("batch", min=1, max=40)
    with pytest.raises(gk.aot.ConstraintViolationError, match=r"exporting.py:\d+ needs .* leaves batch from 2 to 40"):
        exported(tmp_path, t.train, (t.x, t.y), dynamic_shapes=({0: batch}, {0: batch}))
    assert not t.optimizer.state and t.model[0].weight.grad is None and not list(tmp_path.iterdir())


def test_an_integer_argument_and_a_written_one(tmp_path):
    total = gk.zeros(())

    def append(cache, new, position):
        cache[position : position + new.shape[0]] = new
        total.add_(position)
        return cache[: position + new.shape[0]].sum(0)

    shapes = {0: Dim.DYNAMIC}, {0: Dim("new", min=1)}, Dim.DYNAMIC
    program = exported(tmp_path, append, (gk.zeros(9, 3), gk.ones(2, 3), 4), dynamic_shapes=shapes)
    for rows, count, position in ((9, 2, 4), (1, 1, 0), (40, 17, 23)):
        cache, new = gk.randn(3, rows).T, gk.randn(count, 3)
        twin = cache.clone()
        assert program(cache, new, position).allclose(append(twin, new, position), atol=1e-5)
        assert gk.equal(cache, twin)
    with pytest.raises(ValueError, match=r"test_dynamic_shapes.py:\d+ needs .*, with .*position = 24"):
        program(cache, new, 24)
    with pytest.raises(ValueError, match="expected position to be at least 0, but it is -1"):
        program(cache, new, -1)
    with raises("main: expected position to be an int, but got 2.0", TypeError):
        program(cache, new, 2.0)
    assert gk.equal(cache, twin) and [*program.state_dict().values()] == [total]


def test_state_cannot_take_a_shape_that_varies():
    model = nn.Module()
    model.register_buffer("last", gk.zeros(5))
    with pytest.raises(gk.CompileError, match=r"last.* is a tensor f32\[5\] before and a tensor f32\[n\] after"):
        signature(lambda x: setattr(model, "last", x * 2), (Y,), ({0: N},))
    with pytest.raises(gk.CompileError, match=r"f32\[x.shape\[0\]\] after. .* take it as an argument"):
        signature(lambda x: setattr(model, "last", x * 2), (Y,), ({0: Dim.DYNAMIC},))


@pytest.mark.parametrize(
    "formula",
    [
        lambda lr, n: lr / n,
        lambda lr, n: 1 / (lr * n - 1),
        lambda lr, n: math.sqrt(n - 3 + lr) + math.exp(lr * n),
        lambda lr, n: math.log(lr * n) + math.pow(n - 1, -lr),
        lambda lr, n: math.ceil(-0.3 * n) * lr,
    ],
)
def test_arithmetic_on_a_rate_and_a_size_gives_pythons_number_or_fails_as_it_does(tmp_path, formula):
    total = gk.ones((), dtype=gk.float64)
    (group,) = gk.optim.SGD([gk.zeros(1, requires_grad=True)], lr=0.5).param_groups
    program = exported(tmp_path, lambda n: total.fill_(formula(group["lr"], n)), (5,), dynamic_shapes=(Dim("n"),))
    expected = 1.0
    for n in (0, 1, 2, 3, 9, 2000):
        try:
            expected = formula(0.5, n)
        except (ArithmeticError, ValueError):
            with pytest.raises(RuntimeError, match="lr and the sizes of this call has no finite result"):
                program(n)
        else:
            program(n)
        got = program.state_dict()["total"].item()
        assert got == pytest.approx(expected, rel=1e-12) and math.copysign(1, got) == math.copysign(1, expected)


def test_a_decision_on_a_rate_and_a_size_blames_both(tmp_path):
    (group,) = gk.optim.SGD([gk.zeros(1, requires_grad=True)], lr=0.5).param_groups
    program = exported(tmp_path, lambda x: -x if group["lr"] * len(x) > 4 else x, (Y,), dynamic_shapes=({0: N},))
    assert program(gk.ones(8)).tolist() == [1] * 8
    with pytest.raises(RuntimeError, match=r"lr was 0\.5 and the sizes were the example's"):
        program(gk.ones(9))


def test_names_stay_text_through_a_rebuild(tmp_path, capsys):
    def function(a, b, c, unused):
        assert a.shape[0] + b.shape[0] <= 20
        return gk.cat([a, b, c]) * 2

    a, b, c = dims("past + 1", '{} %s\n"*/ é', "min")
    shapes = {0: a}, {0: b}, {0: c}, {0: 2 * a + 1}
    exported(tmp_path, function, tuple(map(gk.zeros, (2, 3, 4, 5))), dynamic_shapes=shapes)
    assert main(["compile", str(tmp_path / "model.gk"), "--target", "x86-64-v2,aarch64"]) == 0
    program, args = gk.aot.load(tmp_path / "model.gk"), list(map(gk.randn, (19, 1, 0, 39)))
    assert program.target != WIDEST and gk.equal(program(*args), function(*args))
    given = 'with a.shape[0] (past + 1) = 19, b.shape[0] ({} %s\\n"*/ é) = '
    with pytest.raises(ValueError, match=re.escape(f'needs (past + 1)+({{ }} %s\\n"*/ é) <= 20, {given}2')):
        program(args[0], gk.zeros(2), *args[2:])
    with pytest.raises(ValueError, match=re.escape(f"(2*(past + 1)+1) to be 39, but it is 37, {given}1")):
        program(*args[:3], gk.zeros(37))


def test_calls_need_no_compiler_and_no_more_memory_for_more_sizes(tmp_path):
    program = exported(tmp_path, lambda x: x.softmax(0) + 1, gk.zeros(5), dynamic_shapes=({0: Dim("n")},))
    script = (
        "import sys, numpy, gradkiln\n"
        "assert gradkiln.aot.load(sys.argv[1])(numpy.zeros(2, 'f')).tolist() == [1.5, 1.5]\n"
        "print(*[name for name in sys.modules if name.startswith('gradkiln')])"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.gk"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "artifact.shapes" in modules and not re.search(
        r"\.(passes|codegen|recording\.trace|watching|_tracing)\b", modules
    )
    x = np.zeros(2000, np.float32)
    program(x)
    tracemalloc.start()
    for size in range(2000):
        program(x[:size])
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 40_000
