"""`find_nans` names the op and the line, eager or compiled, and raises no false alarm."""

import math
from unittest import mock

import numpy as np
import pytest
from comparing import assert_same, tensors_in
from lines import line_of
from op_table import CASES
from samples import VARIANTS, sample

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln._backend.devices import HOST
from gradkiln.ir.ops import OPS


def report(function, *args, context=gk.debug.find_nans):
    with context(), pytest.raises(FloatingPointError) as caught:
        function(*args)
    return str(caught.value)


def test_a_forward_nan(jit):
    def f(x):
        y = x - 2
        z = y.log()
        return (z * 3).sum()

    first, source, operand = report(jit(f), gk.tensor([1.0, 2, 5])).splitlines()
    assert first == f"log at {line_of(f, 'log')} made a NaN" and source.strip() == "z = y.log()"
    assert operand == "  operand 0: f32[3], from -1 to 3, 1 zero"


@pytest.mark.parametrize("inside", [True, False], ids=["backward inside", "backward outside"])
def test_a_nan_in_backward_names_the_forward_line(jit, inside):
    w = gk.tensor([0.0, 4], requires_grad=True)

    def f(x):
        root = w.sqrt()
        loss = (root * x).sum()
        return loss.backward() if inside else loss

    text = report(lambda x: jit(f)(x).backward(), gk.tensor([0.0, 1]), context=gk.autograd.detect_anomaly)
    assert f"in the gradient of sqrt at {line_of(f, 'w.sqrt')} made a NaN" in text and "backward pass" in text
    assert w.grad is None


def test_an_infinity_is_followed_through_views_writes_and_calls(jit):
    store = gk.zeros(2, 2)

    def overflow(x):
        big = x.exp()
        store[1] = big.half().float()

    def subtract(x):
        return store.t()[:, 1] - x / 0

    with gk.debug.find_nans():
        jit(overflow)(gk.tensor([1.0, 100]))
        text = report(jit(subtract), gk.ones(2))
    assert text.startswith(f"sub at {line_of(subtract, 'return')} made a NaN") and "1 +inf" in text
    assert f"first arose in exp at {line_of(overflow, 'exp')}" in text
    assert f"first arose in div at {line_of(subtract, 'return')}" in text


def test_a_layer_is_named_and_a_failed_step_changes_nothing():
    model = gk.nn.Sequential(gk.nn.Linear(2, 2), gk.nn.Softmax(0))
    optimizer, before = gk.optim.SGD(model.parameters(), 0.1), model[0].weight.detach().clone()

    @gk.compile
    def step(x):
        model(x)[0].backward()
        optimizer.step()

    model[0].bias.data[0] = math.inf
    text = report(step, gk.ones(2))
    assert text.startswith(f"softmax at {line_of(step, 'model(x)')} (model.1)") and "was already in an operand" in text
    assert model[0].weight.equal(before) and model[0].weight.grad is None


def test_a_nan_in_the_data_is_reported_where_it_is_first_computed_with(jit):
    x = gk.tensor([1, math.nan])
    with gk.debug.find_nans():
        assert jit(lambda x: gk.where(x.isnan(), 0, x.flip(0).flip(0)) + x.nan_to_num())(x).tolist() == [2, 0]
    assert "was given a NaN" in report(jit(lambda x: x * 2), x)


def test_masks_and_nans_that_the_api_selects_away_are_no_alarm(jit):
    def f(x):
        hidden = gk.ones(4, 4).triu(1).bool()
        scores = (x @ x.t()).masked_fill(hidden, -math.inf)
        y = scores.softmax(-1) @ x + F.scaled_dot_product_attention(x, x, x, ~hidden & (gk.arange(4) > 0))
        loss = y.sum() + scores.logsumexp(1).sum() + F.cross_entropy(scores, gk.zeros(4).long())
        (loss + (x * 0).norm() + (x.relu() ** gk.zeros(())).sum()).backward()

    x = gk.randn(4, 3, requires_grad=True)
    with gk.debug.find_nans():
        jit(f)(x)
    assert x.grad.isfinite().all()


def test_a_nan_that_only_the_kernels_make_is_found():
    build = HOST.compile

    def broken(graph):
        graph.nodes[-1].op, run = OPS["log"], None
        run, graph.nodes[-1].op = build(graph), OPS["exp"]
        return run

    with mock.patch.object(HOST, "compile", broken):
        assert "kernels made a NaN that the interpreter does not" in report(gk.compile(gk.exp), -gk.ones(2))


def test_the_search_can_be_switched_like_pytorchs():
    def gradient():
        return gk.autograd.grad((x := gk.tensor(-1.0, requires_grad=True)).sqrt(), x)[0]

    with gk.autograd.set_detect_anomaly(True):
        with gk.autograd.set_detect_anomaly(False):
            assert gradient().isnan()
        with pytest.raises(FloatingPointError):
            gradient()
        assert "made a NaN" in report(gk.sqrt, -gk.ones(1)) and (-gk.ones(1)).sqrt().isnan()
    assert gradient().isnan()


def through_a_function(T, x, backward):
    class Root(T.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(root := x.sqrt())
            return root.nan_to_num()

        @staticmethod
        def backward(ctx, g):
            return backward(g / (2 * ctx.saved_tensors[0]))

    return Root.apply(x)


def hooked(x, hook):
    y = x * 1
    y.register_hook(hook)
    return y


# Whether each loss of `[-1, 2]` has a gradient that is NaN.
ANOMALIES = [
    (False, lambda T, x: T.where(x > 0, x.log(), 0.0)),
    (False, lambda T, x: x.log()[1:]),
    (False, lambda T, x: x + x.detach().sqrt()),
    (False, lambda T, x: through_a_function(T, x, lambda g: T.where(g.isnan(), 0, g))),
    (False, lambda T, x: hooked(x, lambda g: (g * x.detach().log()).nan_to_num())),
    (True, lambda T, x: T.where(x > 0, x.sqrt(), 0.0)),
    (True, lambda T, x: x * x.detach().log()),
    (True, lambda T, x: through_a_function(T, x, lambda g: g)),
    (True, lambda T, x: hooked(x, lambda g: g * x.detach().log())),
    (True, lambda T, x: through_a_function(T, x, lambda g: T.full_like(g, np.nan))),
    (False, lambda T, x: through_a_function(T, x, lambda g: T.full_like(g, np.inf))),
]


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
@pytest.mark.parametrize("inside", [True, False], ids=["backward inside", "backward outside"])
@pytest.mark.parametrize(("is_nan", "loss"), ANOMALIES)
def test_anomaly_mode_objects_only_to_a_nan_in_a_gradient(jit, inside, is_nan, loss):
    def gradient(T, jit):
        x = T.tensor([-1.0, 2.0], requires_grad=True)
        forward = jit(lambda: loss(T, x).sum().backward() if inside else loss(T, x).sum())
        with T.autograd.detect_anomaly():
            try:
                forward() if inside else forward().backward()
            except RuntimeError as error:
                assert "nan" in str(error).lower() and x.grad is None
        return x.grad

    found = gradient(gk, jit)
    assert (found is None) == is_nan
    assert_same(found, gradient(pytest.importorskip("torch"), lambda function: function))


@pytest.mark.parametrize(
    "differentiate",
    [lambda x, seed: (x + 1).backward(seed), lambda x, seed: gk.autograd.grad(x.clone(), x, seed)],
    ids=["backward", "grad"],
)
@pytest.mark.parametrize("dtype", [gk.float32, gk.bfloat16])
def test_anomaly_mode_objects_to_a_nan_in_the_seed(jit, differentiate, dtype):
    x, seed = gk.ones(2, dtype=dtype, requires_grad=True), gk.tensor([np.nan, 1], dtype=dtype)
    text = report(jit(differentiate), x, seed, context=gk.autograd.detect_anomaly)
    assert "gave a gradient with a NaN that no op made" in text and x.grad is None


def test_anomaly_mode_follows_a_nan_back_to_the_forward_op(jit):
    def f(x):
        scale = (x.detach() - 2).log()
        return (x * scale).sum()

    x = gk.ones(2, requires_grad=True)
    text = report(lambda: jit(f)(x).backward(), context=gk.autograd.detect_anomaly)
    assert text.startswith(f"log at {line_of(f, 'log')} made a NaN")
    assert text.endswith(f"enters the backward pass by mul in the gradient of mul at {line_of(f, 'return')}.")


@pytest.mark.parametrize("case", [case for case in CASES if "float32" in case.dtypes], ids=lambda case: case.name)
def test_an_op_raises_exactly_if_it_gives_a_nan(case):
    def results():
        given = sample(case, next(iter(VARIANTS)), "float32").tensors(gk, requires_grad=case.differentiable)
        # Zeros are where gradient rules have their special cases.
        made = tensors_in(case.function(gk, *(x * (x > 0) if x.is_floating_point() else x for x in given)))
        total, leaves = sum(x.sum() for x in made), [x for x in given if x.requires_grad]
        return [*made, *(gk.autograd.grad(total, leaves, materialize_grads=True) if total.requires_grad else ())]

    if any(x.isnan().any() for x in results()):
        assert "made a NaN" in report(results)
    else:
        with gk.debug.find_nans():
            results()


def test_a_nan_from_adding_at_indices(jit):
    add = jit(lambda x: gk.zeros(1).index_add(0, gk.tensor([0, 0]), x))
    assert report(add, gk.tensor([math.inf, -math.inf])).startswith("scatter at ")


def test_a_hook_is_named_with_the_forward_line(jit):
    def f(x):
        y = x.exp()
        y.register_hook(lambda g: (g - 1) / (g - 1))
        y.sum().backward()

    text = report(jit(f), gk.ones(2, requires_grad=True))
    assert text.startswith(f"div in the gradient of exp from {line_of(f, 'x.exp')} at {line_of(f, 'hook')} made")


def test_freed_memory_keeps_no_blame():
    with gk.debug.find_nans():
        gk.compile(lambda w: w.relu().sqrt().mul(0).sum().backward())(gk.zeros(1000, requires_grad=True))
        assert all(gk.from_numpy(np.full(1000, np.nan, "f4")).clone().isnan().all() for _ in range(20))
