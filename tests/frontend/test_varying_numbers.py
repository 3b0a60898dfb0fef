"""Sizes and numbers that vary behave in traced code just as Python's own do, and cost few traces."""

import copy
import functools
import json
import logging
import math
import operator
import os
import pickle
import pprint
import struct
import threading
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from comparing import assert_same

import gradkiln as gk
import gradkiln.nn as nn
import gradkiln.nn.functional as F
from gradkiln._capture.entry import capture_call

SIZES = (6, 7, 1, 0, 12, 33, 2)
X = gk.tensor([-1.5, 0.0, 0.25, 3.0])


def traces_of(compiled):
    traces = gk.debug.explain(compiled).traces
    assert not [trace.failure for trace in traces if trace.failure]
    return traces


def outcome(function, *args, **kwargs):
    """Return what tells any two results apart: their types and their exact values, or the class of an error."""

    def exactly(result):
        if isinstance(result, gk.Tensor):
            return result.dtype, tuple(result.shape), repr(result.tolist())
        if type(result) in (tuple, list):
            return type(result), list(map(exactly, result))
        return type(result), repr(result)

    try:
        return exactly(function(*args, **kwargs))
    except (ArithmeticError, ValueError, RuntimeError, IndexError, TypeError) as error:
        return type(error)


def checked(function, calls, dynamic=True):
    compiled = gk.compile(function, dynamic=dynamic)
    for args in calls:
        assert outcome(compiled, *args) == outcome(function, *args), args
    return traces_of(compiled)


def over_sizes(formula, sizes=SIZES):
    return checked(lambda x: formula(x.shape[0]), [(gk.zeros(size),) for size in sizes])


# Sizes.

STAY_SIZES = {
    "arithmetic": lambda n: (-n, +n, abs(3 - n), ~n, n**2, n**0, 3 * n - 1, sum([n, n, 2]), math.prod((n, n, 2))),
    "bits": lambda n: (n << 2, n >> 1, n & 3, 7 & n, (n + 7) & ~7, (n - 9) >> 2),
    "division": lambda n: (*divmod(n, 4), *divmod(n - 20, -3), n // 5, -n % 3),
    "rounding": lambda n: (int(n), round(n), math.floor(n), math.ceil(n), math.trunc(n), operator.index(n)),
    "extremes": lambda n: (min(n, 4), max(n, 4), max([2, n, 2 * n - 9]), min(k for k in (n, 5))),
    "ratios": lambda n: (int(n * 0.5), math.ceil(n / 4), math.floor(n * 1.5), int(n / 3), math.floor(n / -4)),
    "sums of ratios": lambda n: (math.floor((n - 3) / 2 + 1), math.ceil(float(n) / 7), int(0.25 * n + 0.5)),
    "numpy": lambda n: (n * np.int64(3), np.int64(3) + n, np.prod((n, 2)), int(np.prod([n, 3]))),
}


@pytest.mark.parametrize("formula", STAY_SIZES.values(), ids=STAY_SIZES)
def test_integer_results_stay_sizes_without_any_fact(formula):
    def function(x):
        results = formula(x.shape[0])
        return results, [gk.empty(abs(result), 0) for result in results]

    (trace,) = checked(function, [(gk.zeros(size),) for size in SIZES])
    assert not trace.facts


def test_other_results_are_pythons_own_in_one_trace():
    def formula(n):
        integers = 2**n, n**20, 1 << n, n | 5, n ^ 3, n & 5, pow(n, 3, 7), round(n, -1), math.gcd(n, 6), math.isqrt(n)
        floats = n / 7, (n + 1) ** -0.5, math.sqrt(n), math.log2(n + 1), float(n), n * 0.1, n % 2.5, divmod(n, 0.75)
        mixed = int(n * 0.3), round(n / 2), np.sqrt(n), n * np.float32(0.1), sum([0.1 * n] * 5), max(n, 0.5) * 1.0
        return integers, floats, mixed[:-1], type(n) is int, isinstance(n, int), type(n / 2), hasattr(n, "shape")

    assert len(over_sizes(formula, (6, 7, 1, 12, 33, 70))) == 1


SEVEN = Decimal(7)
FIXING = {
    "text": lambda n: (f"{n:3d}", str(n), "%d" % n),  # noqa: UP031
    "sequences": lambda n: ([0] * n, "ab" * n, list(range(n)), {6: "six"}.get(n), n in (1, 2), n.bit_length()),
    "other numbers": lambda n: (str(Fraction(1, 2) * n), n == SEVEN, n * 1j, (n * np.ones(1, "f4")).dtype),
    "a caught error": lambda n: outcome(lambda: 1 / n),
}


@pytest.mark.parametrize("formula", FIXING.values(), ids=FIXING)
def test_what_fixes_a_size_is_still_right(formula):
    over_sizes(formula, (0, 6, 7, 1, 0))


@pytest.mark.parametrize(
    "condition",
    [
        lambda n: n > 6.5,
        lambda n: 6.0 >= n,  # noqa: SIM300
        lambda n: n / 2 > 3,
        lambda n: n * 0.25 < 1.75,
        lambda n: np.int64(6) < n,
        lambda n: n <= np.int32(6),
    ],
)
def test_a_comparison_with_another_kind_of_number_is_a_fact_about_the_size(condition):
    traces = over_sizes(condition)
    assert len(traces) == 2
    assert all(len(trace.facts) == 1 for trace in traces)


def test_len_and_float_arithmetic_scale_a_tensor_exactly():
    def function(x):
        n = len(x)
        return x / n, x * n**-0.5, x / math.sqrt(n), x * (1.0 / n), x.new_full((1,), 1 / n), x.float() * (n / 3)

    calls = [(gk.randn(size, dtype=gk.float64),) for size in SIZES]
    assert len(checked(function, calls)) == 1


def test_a_size_that_grows_in_a_loop_does_not_hang_the_prover():
    def formula(n):
        a = b = c = n
        for _ in range(40):
            a, b, c = (a * a + n) % 1000003, (3 * b + 1) // 2 + b % 3, (c * 1103515245 + 12345) % 2**31
        return a, b, c, X.double() * c

    assert len(over_sizes(formula)) == 1


def test_the_greatest_of_many_sizes_is_a_size():
    def function(*sequences):
        return gk.empty(max(len(x) for x in sequences), 0), min(*map(len, sequences), 2.5, 4), max(3, math.nan, 5)

    calls = [[gk.zeros((7 * number + shift) % 13) for number in range(12)] for shift in (0, 3, 5)]
    assert not any(trace.facts for trace in checked(function, calls))


def test_reductions_meet_each_item_as_it_then_is():
    def function(k):
        buffer = gk.zeros(2)
        total = sum(buffer.add_(k) if step > 2 else k for step in range(6))
        others = max(k, Fraction(5, 2), 1) * 1.0, min(map(abs, [k, -2])), functools.reduce(max, range(3), k)
        return total, others, sum(map(float, range(3)), k), max(word for word in "ab"), outcome(max, iter(()))

    checked(function, [(1,), (3,), (0.5,), (2.75,)])


def test_a_size_beyond_64_bits_is_pythons():
    calls = [(k,) for k in (3, 2**21, 2**21 + 5, 2**39, 5)]
    checked(lambda k: (X.double() * k**3, X.long() + k**3), calls)


def test_output_fixes_no_size(capsys, caplog):
    def function(x):
        print(x.shape, len(x), x.shape[0] / 2)
        print(f"{x.shape[0]:3d} rows of {x.shape}")
        logging.getLogger(__name__).warning("%s and %d", x.shape, x.shape[0])
        logging.getLogger(__name__).warning(f"shape {x.shape}")
        return x + 1

    compiled = gk.compile(function, dynamic=True)
    for size in (6, 7):
        compiled(gk.zeros(size))
    assert len(traces_of(compiled)) == 1
    assert capsys.readouterr().out == "gradkiln.Size([6]) 6 3.0\n  6 rows of gradkiln.Size([6])\n"
    assert caplog.messages == ["gradkiln.Size([6]) and 6", "shape gradkiln.Size([6])"]


def test_text_that_is_also_kept_does_fix_the_size():
    def function(x):
        print(text := f"{len(x)}")
        return text, max(f"{len(x)}", "0")

    calls = [(gk.zeros(size),) for size in (6, 7)]
    assert len(checked(function, calls)) == 2
    assert len(checked(lambda x: pprint.pformat(len(x)), calls)) == 2


def exported(function, path, **bounds):
    gk.aot.export(function, (gk.ones(6, dtype=gk.float64),), path, dynamic_shapes=({0: gk.aot.Dim("n", **bounds)},))
    return gk.aot.load(path)


def test_an_export_computes_float_arithmetic_on_sizes(tmp_path):
    def function(x):
        n = len(x)
        exact = x / n, x / math.sqrt(n), x * (1.0 / n), x * int(n * 0.3), x[: math.ceil(n / 4)], x.float() * (n / 3)
        return exact, x * n**-0.5 * math.log(n + 1) * max(n / 7, 1.0)

    loaded = exported(function, tmp_path / "model.gk", min=1)
    for size in (1, 7, 10, 49):
        x = gk.randn(size, dtype=gk.float64)
        (exact, close), expected = loaded(x), function(x)
        assert_same(exact, expected[0], exact=True)
        np.testing.assert_allclose(close.numpy(), expected[1].numpy(), rtol=1e-14)


def test_an_export_takes_products_of_sizes(tmp_path):
    def function(x):
        return x * np.prod(x.shape), x.flatten()[: int(x.numel() * 0.5)] + 0

    shapes = ({0: gk.aot.Dim("rows"), 1: gk.aot.Dim("columns")},)
    gk.aot.export(function, (gk.ones(3, 5),), tmp_path / "model.gk", dynamic_shapes=shapes)
    x = gk.randn(7, 3)
    assert_same(gk.aot.load(tmp_path / "model.gk")(x), function(x))
    assert len(checked(function, [(x,), (gk.randn(2, 9),)])) == 1


@pytest.mark.parametrize(
    "function",
    [lambda x: x * (1 / len(x)), lambda x: x * math.erf(len(x)), lambda x: x[: int(len(x) * 0.3)] + 1],
    ids=["division by zero", "no such op", "not exact"],
)
def test_an_export_names_the_line_whose_arithmetic_narrows_a_size(function, tmp_path):
    with pytest.raises(gk.CompileError, match=f"test_varying_numbers.py:{function.__code__.co_firstlineno}"):
        exported(function, tmp_path / "model.gk", min=0, max=64)


# Arguments.

FLOATS = (0.5, -2.25, 0.1, 0.0, -0.0, math.nan, math.inf, 1e300, 1e-320, 7.0)
INTEGERS = (3, 200, 0, -7, -300, 2**31, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), 2**64, 10**400, 1)
DTYPES = (gk.float32, gk.int8, gk.float64, gk.bfloat16, gk.float16, gk.int64, gk.int32, gk.uint8, gk.bool)
USES = {
    "arithmetic": lambda x, k: (x + k, k - x, x * k, x.add(x, alpha=k), x > k),
    "storing": lambda x, k: (gk.full((2,), k, dtype=x.dtype), x.clamp(min=k), x.masked_fill(x > 0, k)),
}


@pytest.mark.filterwarnings("ignore::gradkiln.RetraceWarning")
@pytest.mark.parametrize("dtype", DTYPES if os.environ.get("GRADKILN_TEST_SWEEP") == "all" else DTYPES[:2], ids=str)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_extreme_arguments_give_eagers_results_and_errors(use, dtype):
    x = X.to(dtype)
    checked(use, [(x, number) for number in (*FLOATS, *INTEGERS)])


OPERATIONS = {
    "float": (lambda k: (X * k, X.clamp(-k, k), gk.full((2,), k), X.long() * k, X.lerp(-X, k / 2)), float),
    "integer": (lambda k: (X.int() * k, X.long() % k, X.byte() + k, gk.full((2,), k), X.bool() + k), int),
    "index": (lambda k: (X[k], X[:k], X[k:], X.roll(k), gk.arange(k)), int),
    "float to integer": (lambda k: (gk.full((2,), 9 * k, dtype=gk.int32), X.long().fill_(k * 5)), float),
    "numpy's": (lambda k: (X * k, X.long() + k, k + 1), np.float32),
    "numpy's integer": (lambda k: (X[:k], X.int() + k, k * 2), np.int64),
}


@pytest.mark.parametrize(("function", "kind"), OPERATIONS.values(), ids=OPERATIONS)
def test_an_argument_that_changes_is_an_input(function, kind):
    numbers = (0.125, 0.3, 0.7, 0.9) if kind in (float, np.float32) else (1, 2, 3, 2)
    assert len(checked(function, [(kind(number),) for number in numbers], dynamic=None)) == 2


def test_the_options_of_layers_are_inputs():
    def function(p):
        smoothed = F.cross_entropy(X[None], gk.tensor([1]), label_smoothing=p)
        return F.dropout(gk.ones(50), p), F.softmax(X / p, 0), smoothed, X.abs() ** p, F.leaky_relu(X, p)

    compiled = gk.compile(function, dynamic=True)
    for p in (0.1, 0.4, 0.7):
        gk.manual_seed(1)
        expected = function(p)
        gk.manual_seed(1)
        assert_same(compiled(p), expected)
    assert len(traces_of(compiled)) == 1


@dataclass
class Options:
    weight: float
    length: int


Pair = namedtuple("Pair", ["weight", "length"])


def scaled(weight, length):
    return X[:length] * weight


NESTED = {
    "tuple": (lambda w, n: (w, n), lambda pair: scaled(*pair) + scaled(pair[0], pair[-1])),
    "shape": (lambda w, n: (n, 2), lambda shape: gk.ones(shape)),
    "list": (lambda w, n: [w, n], lambda pair: scaled(pair[0], pair[1]) + scaled(*pair)),
    "loop": (lambda w, n: [w, 2 * w], lambda weights: sum(w * x for w, x in zip(weights, (X, -X * X), strict=True))),
    "dict": (lambda w, n: {"weight": w, "length": n}, lambda d: scaled(d["weight"], d.get("length")) + scaled(**d)),
    "items": (lambda w, n: {"a": w, "b": n}, lambda d: [X * value for _, value in d.items()]),
    "deep": (lambda w, n: {"all": [(w, (n,))]}, lambda d: scaled(d["all"][0][0], *d["all"][0][1])),
    "named tuple": (Pair, lambda pair: scaled(pair.weight, pair.length)),
    "closure": (lambda w, n: lambda: scaled(w, n), lambda closure: closure()),
    "object": (Options, lambda options: scaled(options.weight, options.length)),
}


@pytest.mark.parametrize(("make", "function"), NESTED.values(), ids=NESTED)
def test_numbers_within_arguments_are_inputs(make, function):
    assert len(checked(function, [(make(n / 8, n),) for n in (1, 2, 3, 4, 2)], dynamic=None)) == 2


def test_containers_keep_their_identity_and_their_changes():
    def function(state, same):
        state["step"] += 1
        same["history"].append(state["step"] * 0.5)
        return X * same["step"], state

    compiled, ours, theirs = gk.compile(function), {"step": 0, "history": []}, {"step": 0, "history": []}
    for _ in range(5):
        (result, returned), (expected, _) = compiled(ours, ours), function(theirs, theirs)
        assert_same(result, expected)
        assert returned is ours
    assert repr(ours) == repr(theirs) and type(ours["step"]) is int
    assert len(traces_of(compiled)) == 2


def test_a_list_that_is_changed_while_it_is_iterated():
    def function(numbers):
        for number in numbers:
            if len(numbers) < 4:
                numbers.append(number * 2)
        return X * numbers[-1]

    compiled = gk.compile(function, dynamic=True)
    for start in (1.0, 2.0):
        assert_same(compiled([start]), function([start]))


@functools.cache
def cached_type(number):
    return type(number).__name__, number


def test_other_code_sees_a_plain_number():
    def function(k):
        arrays = np.where(True, np.ones(1, "f4"), k), np.clip(np.ones(1, "f4"), 0, k), np.ones(1, "f4") * k
        copies = copy.copy(k), copy.deepcopy([k]), pickle.dumps([k]), struct.pack("d", k), json.dumps({"k": [k]})
        return [(a.dtype, a.tolist()) for a in arrays], copies, cached_type(k), k.is_integer(), hash(k)

    checked(function, [(0.5,), (2.0,), (0.5,)])


def test_a_number_that_is_stored_or_returned_is_plain():
    options = Options(0, 0)

    def function(weight, *, length):
        options.weight, options.length = weight / 2, length + 1
        return lambda: weight

    compiled = gk.compile(function, dynamic=True)
    for weight, length in ((0.5, 1), (3.0, 8)):
        assert repr(compiled(weight, length=length)()) == repr(weight)
        assert (type(options.weight), type(options.length)) == (float, int)
        assert options == Options(weight / 2, length + 1)
    assert len(traces_of(compiled)) == 1


def test_calls_with_numbers_neither_take_turns_nor_share_memory():
    compiled, x, wrong = gk.compile(lambda x, k: x * k, dynamic=True), gk.ones(4096), []
    assert not capture_call(compiled, (x, 0.5)).changes_state
    compiled(x, 0.5)

    def work(k):
        wrong.extend(k for _ in range(300) if compiled(x, k).numpy()[-1] != k)

    threads = [threading.Thread(target=work, args=(float(k),)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_explain_names_the_line_that_fixed_a_number():
    def function(weight):
        return X * float(str(weight))

    first, second = checked(function, [(0.5,), (0.75,)])
    line = function.__code__.co_firstlineno + 1
    assert [(fact, where.line) for fact, where in first.facts] == [("a number from weight to be 0.5", line)]
    assert f":{line})" in second.cause and second.cause.endswith("was 0.5 and is now 0.75")


class Reversing(gk.autograd.Function):
    @staticmethod
    def forward(ctx, x, k):
        ctx.k, ctx.shape = k, x.shape
        return x * k

    @staticmethod
    def backward(ctx, grad):
        return (grad * -ctx.k).view(ctx.shape), None


def test_backward_from_outside_takes_each_calls_numbers():
    weight = gk.ones(4, requires_grad=True)

    def function(x, k):
        y = Reversing.apply(x * weight, k)
        y.register_hook(lambda grad: grad * k / math.sqrt(len(grad)))
        return (y * k).tanh().sum() / len(x)

    compiled, before = gk.compile(function, dynamic=True), gk.debug.counters()["traces"]
    calls = [(gk.randn(rows, 4), k) for rows, k in ((3, 0.5), (5, 0.25), (2, 0.7))]
    for loss, args in zip([compiled(*args) for args in calls], calls, strict=True):
        assert_same(gk.autograd.grad(loss, weight), gk.autograd.grad(function(*args), weight))
    assert gk.debug.counters()["traces"] == before + 2


# Training.


def training(make_scheduler=None, optimizer_class=gk.optim.AdamW):
    gk.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = optimizer_class(model.parameters(), lr=0.05)
    return model, optimizer, make_scheduler and make_scheduler(optimizer)


def test_ragged_batches_and_a_changing_weight_take_at_most_three_traces():
    def step(model, optimizer, x, y, weight, lr):
        for group in optimizer.param_groups:
            group["lr"] = lr
        logits = model(x)
        loss = F.cross_entropy(logits, y) + weight * logits.square().sum() / len(x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    compiled, ours, theirs = gk.compile(step), training()[:2], training()[:2]
    for number, rows in enumerate((8, 8, 5, 13, 1, 2, 8, 40)):
        args = gk.randn(rows, 4), gk.randint(3, (rows,)), number / 10, 0.05 / (1 + number)
        np.testing.assert_allclose(compiled(*ours, *args).numpy(), step(*theirs, *args).numpy(), rtol=1e-4)
        assert ours[1].param_groups[0]["lr"] == theirs[1].param_groups[0]["lr"]
    assert len(traces_of(compiled)) <= 3


def warm_cosine(step):
    if step < 4:
        return float(step) / float(max(1, 4))
    return max(0.0, 0.5 * (1.0 + math.cos(math.pi * float(step - 4) / 30)))


S = gk.optim.lr_scheduler
# Each with the most traces that it may take.
SCHEDULERS = {
    "step": (lambda o: S.StepLR(o, 3), 2),
    "multi-step": (lambda o: S.MultiStepLR(o, [2, 5, 5, 9, 11]), 1),
    "exponential": (lambda o: S.ExponentialLR(o, 0.9), 1),
    "constant": (lambda o: S.ConstantLR(o), 2),
    "linear": (lambda o: S.LinearLR(o), 2),
    "polynomial": (lambda o: S.PolynomialLR(o, 8, 2.0), 2),
    "cosine": (lambda o: S.CosineAnnealingLR(o, 7), 2),
    "restarts": (lambda o: S.CosineAnnealingWarmRestarts(o, 3, 2), 2),
    "one cycle": (lambda o: S.OneCycleLR(o, 0.1, total_steps=30), 2),
    "warm-up and cosine": (lambda o: S.LambdaLR(o, warm_cosine), 2),
    "noam": (lambda o: S.LambdaLR(o, lambda s: min((s + 1) ** -0.5, (s + 1) * 5**-1.5)), 1),
    "numpy's cosine": (lambda o: S.LambdaLR(o, lambda s: (1 + np.cos(np.pi * s / 30)) / 2), 1),
    "multiplicative": (lambda o: S.MultiplicativeLR(o, lambda s: 1 - 1 / (s + 9)), 1),
    "sequential": (lambda o: S.SequentialLR(o, [S.LinearLR(o, total_iters=4), S.CosineAnnealingLR(o, 30)], [4]), 3),
    "chained": (lambda o: S.ChainedScheduler([S.ConstantLR(o), S.ExponentialLR(o, 0.9)]), 2),
    "plateau": (lambda o: S.ReduceLROnPlateau(o, patience=2, cooldown=2), 6),
}


@pytest.mark.parametrize(("make", "most"), SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_steps_within_a_compiled_step(make, most):
    def step(scheduler, metric):
        result = X * scheduler.optimizer.param_groups[0]["lr"]
        scheduler.step(*[metric] * isinstance(scheduler, S.ReduceLROnPlateau))
        return result, scheduler.get_last_lr()

    compiled, ours, theirs = gk.compile(step), training(make)[2], training(make)[2]
    for number in range(24):
        metric = max(1 / (1 + number % 13), 0.2) if isinstance(ours, S.ReduceLROnPlateau) else None
        assert outcome(compiled, ours, metric) == outcome(step, theirs, metric)
        assert repr(ours.state_dict()) == repr(theirs.state_dict())
        assert repr(ours.optimizer.state_dict()) == repr(theirs.optimizer.state_dict())
    assert len(traces_of(compiled)) <= most


def test_an_export_refuses_a_schedulers_step(tmp_path):
    _, _, scheduler = training(lambda optimizer: S.ExponentialLR(optimizer, 0.9))

    def step(x):
        scheduler.step()
        return x + 1

    with pytest.raises(gk.CompileError, match=r"scheduler\._last_lr"):
        gk.aot.export(step, (X,), tmp_path / "step.gk")
