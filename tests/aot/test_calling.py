"""Arguments and results of a loaded program."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from exporting import WIDEST, exported

import gradkiln as gk
from gradkiln.runtime.targets import TARGETS, runnable_targets


@dataclass
class Batch:
    x: object
    scale: float = 2.0


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    total, x = gk.zeros(()), gk.zeros(2, 3)
    entries = {
        "double": (lambda x: x * 2, x),
        "add_to": (lambda target, x: target.add_(x), (x, x)),
        "nested": (lambda b, more: {"top": b.x.max(1), 3: [more["a"][0] * b.scale, None]}, (Batch(x), {"a": [x]})),
        "count": (lambda: total.add_(1), ()),
        "kinds": (lambda a, b, c: (a + 1, ~b, c.t()), (x.bfloat16(), x.bool(), gk.zeros(0, 2))),
    }
    return exported(tmp_path_factory.mktemp("calls"), entries)


def test_any_array_of_the_type_works(program):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(2, 3)
    for given in (x, np.asfortranarray(x), x[::-1], np.broadcast_to(x[0], (2, 3)), x.astype(">f4"), unaligned):
        assert type(result := program["double"](given)) is np.ndarray and np.array_equal(result, given * 2)
    assert program["double"](gk.tensor(x.T.copy(), requires_grad=True).t()).equal(gk.tensor(x * 2))


def test_results_belong_to_the_caller(program):
    results = [program["double"](np.full((2, 3), n, np.float32))[0] for n in range(5)]
    assert [result[0] for result in results] == [0, 2, 4, 6, 8]


def test_structure_and_rare_types_survive(program):
    x = gk.arange(6.0).view(2, 3)
    result = program["nested"](Batch(x), {"a": [x]})
    assert result["top"].indices.tolist() == [2, 2] and result[3][0].equal(x * 2) and result[3][1] is None
    a, b, c = program["kinds"](x.bfloat16(), x > 2, gk.zeros(0, 2))
    assert a.equal((x + 1).bfloat16()) and b.equal(x <= 2) and c.shape == (2, 0)


def test_a_write_reaches_an_argument_of_any_layout(program):
    base, x = np.zeros((2, 6), np.float32), np.ones((2, 3), np.float32)
    program["add_to"](base[:, ::2], x)
    assert base.tolist() == [[1, 0] * 3] * 2
    weight, saved = gk.ones(2, 3, requires_grad=True), gk.ones(2, 3)
    product = weight * saved
    program["add_to"](saved, x)
    product.sum().backward()
    assert saved.sum() == 12 and weight.grad.sum() == 6


X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p["double"](X.T), ValueError, r"expected x to be float32\[2, 3\], but got float32\[3, 2\]"),
        (lambda p: p["double"](X.astype(float)), TypeError, r"float32\[2, 3\], but got float64"),
        (lambda p: p["double"](X, X), TypeError, r"double\(x: f32\[2,3\]\).* takes 1 argument, but got 2"),
        (lambda p: p(X), TypeError, r"program\['double'\]"),
        (lambda p: p["triple"], KeyError, "there are 'double'"),
        (lambda p: p["add_to"](X, X[::-1]), ValueError, "target, which must not share memory with x"),
        (lambda p: p["add_to"](np.broadcast_to(X, X.shape), X + 1), ValueError, "must be a writable"),
        (lambda p: p["nested"](Batch(X, 3.0), {"a": [X]}), ValueError, "fixed at export as 2.0, but is 3.0"),
        (lambda p: p["nested"](Batch(X), {"b": [X]}), TypeError, r"args\[1\] to be a dict with the keys \['a'\]"),
        (lambda p: p.set_learning_rate(1), RuntimeError, "no learning rate"),
        (lambda p: gk.compile(lambda: p["count"]())(), gk.CompileError, "call it outside"),
    ],
)
def test_a_bad_call_names_what_was_expected(program, call, error, message):
    with pytest.raises(error, match=message):
        call(program)


def test_threads_take_turns_at_the_state(program):
    with ThreadPoolExecutor(4) as pool:
        counts = sorted(pool.map(lambda _: program["count"]().item(), range(200)))
    assert np.diff(counts).tolist() == [1] * 199


def test_the_best_target_is_chosen(tmp_path, monkeypatch):
    assert exported(tmp_path, gk.neg, X, targets=TARGETS).target == WIDEST
    for name in runnable_targets():
        monkeypatch.setenv("GRADKILN_TARGET", name)
        program = gk.aot.load(tmp_path / "model.gk")
        assert program.target == name and (program(X + 1) == -1).all()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((gk.neg, (X,)), {"targets": ["z80"]}, "unknown target 'z80'"),
        ((gk.neg, (X,)), {"targets": []}, "no target"),
        ((gk.neg, 3), {}, "must be a tuple"),
        (({"a": gk.neg},), {}, "its example arguments"),
        (({},), {}, "no entry point"),
        ((lambda x: object(), X), {}, "output is a object"),
        ((lambda xs: xs.append(1), ([X],)), {}, "the argument xs is changed"),
    ],
)
def test_a_bad_export_writes_nothing(tmp_path, arguments, options, message):
    with pytest.raises((TypeError, ValueError, gk.CompileError), match=message):
        exported(tmp_path, *arguments, **options)
    assert not list(tmp_path.iterdir())
