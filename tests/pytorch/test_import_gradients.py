"""`from_torch`: custom backward passes and hooks are kept or refused, but never dropped."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from importing import ROUTES, assert_close, module_of, ours, seeded_pytorch  # noqa: F401

import gradkiln as gk

torch = pytest.importorskip("torch")
nn = torch.nn


Function, checkpoint = torch.autograd.Function, pytest.importorskip("torch.utils.checkpoint").checkpoint


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.scale, self.function = nn.Linear(2, 4), nn.Parameter(torch.rand(4)), function

    def forward(self, x):
        return self.function(self.first(x), self.scale)


def function_of(forward, backward):
    return type("Custom", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}).apply


class Quantized(Function):
    """Saves what is neither an input nor a result, takes a constant, and has results of every kind."""

    @staticmethod
    def forward(ctx, x, limit, scale):
        ctx.save_for_backward(x.abs() < limit, x)
        ctx.rows, peak = x.shape[0], x.amax()
        ctx.mark_non_differentiable(peak)
        return (x / scale).round() * scale, x > 0, peak, x.exp()

    @staticmethod
    def backward(ctx, grad, _, __, other):
        is_inside, x = ctx.saved_tensors
        return grad * is_inside + 3 * other, None, (grad * x).sum(0) / ctx.rows


def quantized(x, scale):
    rounded, is_positive, peak, exponential = Quantized.apply(x, 0.5, scale)
    rounded += is_positive * peak
    return rounded * exponential


def saving_the_result(ctx, x):
    ctx.save_for_backward(result := x.tanh())
    return result


def without_history(ctx, x):
    with torch.no_grad():
        return x.round()


def in_place(ctx, x):
    ctx.mark_dirty(x)
    return x.round_()


def saving_noise(ctx, x):
    ctx.save_for_backward(noise := torch.rand_like(x))
    return x + noise


rounding = function_of(lambda ctx, x: x.round(), lambda ctx, grad: grad)
quiet_rounding = function_of(without_history, lambda ctx, grad: grad)
reversal = function_of(lambda ctx, x: x, lambda ctx, grad: -grad)
squashing = function_of(saving_the_result, lambda ctx, grad: grad * ctx.saved_tensors[0])
KEPT = {
    "straight through": lambda x, scale: rounding(3 * x) * scale,
    "no_grad within": lambda x, scale: quiet_rounding(3 * x) * scale + x,
    "view": lambda x, scale: reversal(x) * scale,
    "saved result": lambda x, scale: squashing(squashing(x) * scale),
    "several results": quantized,
}
REFUSED = {
    "autograd.Function": lambda x, scale: (function_of(in_place, lambda ctx, grad: grad)(x), x * scale)[1],
    "has dropped": lambda x, scale: function_of(lambda ctx, x: x + 1, lambda ctx, grad: grad * scale)(x),
    "writes to what it is given": lambda x, _: function_of(lambda ctx, x: x + 1, lambda ctx, g: g.mul_(2))(x),
    "random numbers": lambda x, _: function_of(saving_noise, lambda ctx, g: g * ctx.saved_tensors[0])(x),
}


def step(model, x):
    result = model(x)
    result.square().sum().backward()
    return result.detach()


@pytest.mark.parametrize("name", KEPT)
def test_a_custom_backward_is_kept(name):
    model = Around(KEPT[name])
    imported = gk.from_torch(model, (torch.ones(3, 2),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    imported = pickle.loads(pickle.dumps(imported))
    for run, rows in [(step, 3), (step, 1), (gk.compile(step, dynamic=True), 5)]:
        x = torch.randn(rows, 2)
        np.testing.assert_allclose(run(imported, gk.tensor(x.numpy())).numpy(), step(model, x), rtol=1e-5, atol=1e-6)
        for own, theirs in zip(imported.parameters(), model.parameters(), strict=True):
            np.testing.assert_allclose(own.grad.numpy(), theirs.grad, rtol=1e-4, atol=1e-5)
    with pytest.raises(NotImplementedError, match=r"autograd\.Function \w+ is not supported with create_graph"):
        gk.autograd.grad(imported(gk.ones(3, 2)).sum(), imported.first.weight, create_graph=True)
    with gk.no_grad():
        assert not imported(gk.ones(3, 2)).requires_grad


@pytest.mark.parametrize("reason", REFUSED)
def test_a_custom_backward_that_cannot_be_kept_is_refused(reason):
    result = gk.from_torch(Around(REFUSED[reason]), (torch.ones(3, 2),))(gk.ones(3, 2))
    with pytest.raises(NotImplementedError, match=reason):
        result.sum().backward()


def test_a_function_s_view_without_history_still_sees_writes():
    def function(x, _):
        view = reversal(x)
        x.add_(1)
        return view

    model = Around(function).requires_grad_(False)
    found = gk.from_torch(model, (torch.ones(2),))(gk.ones(2))
    np.testing.assert_allclose(found.numpy(), model(torch.ones(2)), rtol=1e-6)


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def between_layers(function):
    return module_of(lambda self, x: self.last(function(self.first(x))), first=nn.Linear(2, 2), last=nn.Linear(2, 1))


@pytest.mark.parametrize("route", ["strict", "file"])
@pytest.mark.parametrize("function", [Rounding, Reversal])
def test_a_custom_backward_is_never_replaced_in_silence(function, route, tmp_path):
    model, x = between_layers(lambda x: function.apply(x)), torch.randn(3, 2)
    imported = ROUTES[route](model, (x,), tmp_path)
    assert_close(imported(ours(x)), model(x))
    for jit in (gk.compile, lambda f: f):
        with pytest.raises(NotImplementedError, match=r"torch\.export has dropped .*autograd\.Function"):
            jit(lambda x: imported(x).sum().backward())(ours(x))
    imported.first.requires_grad_(False)
    imported(ours(x)).sum().backward(), model(x).sum().backward()
    assert_close(imported.last.weight.grad, model.last.weight.grad)


def hooked(x):
    x.register_hook(lambda grad: 2 * grad)
    return x


@pytest.mark.parametrize("kind", ["module", "parameter", "activation"])
def test_nor_is_a_backward_hook(kind):
    model = between_layers(hooked if kind == "activation" else torch.relu)
    if kind == "module":
        model.last.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))
    elif kind == "parameter":
        hooked(model.first.weight)
    result = gk.from_torch(model, (torch.ones(2),))(gk.ones(2))
    with pytest.raises(NotImplementedError, match=r"torch\.export has dropped .*hook"):
        result.backward()


def checkpointed(is_reentrant):
    return Around(lambda x, scale: checkpoint(torch.mul, x, scale, use_reentrant=is_reentrant) + scale)


@pytest.mark.parametrize(
    "model",
    [
        checkpointed(True),
        checkpointed(False),
        Around(lambda x, scale: torch.inference_mode()(torch.mul)(x, scale).clone() * x + scale),
        Around(lambda x, scale: x.data * scale + x * scale.data),
    ],
    ids=["reentrant checkpoint", "checkpoint", "inference mode", "data"],
)
def test_history_is_kept_and_cut_where_pytorch_does(model):
    x = torch.randn(3, 2)
    imported = gk.from_torch(model, (x,))
    assert_close(step(imported, ours(x)), step(model, x))
    for own, theirs in zip(imported.parameters(), model.parameters(), strict=True):
        assert_close(own.grad, theirs.grad)


def test_a_program_has_lost_only_a_reentrant_checkpoint_s_gradient(tmp_path):
    reentrant, other = (ROUTES["file"](checkpointed(flag), (torch.ones(2),), tmp_path) for flag in (True, False))
    step(other, gk.ones(2))
    assert other.first.weight.grad.any()
    with pytest.raises(NotImplementedError, match=r"has dropped .*checkpoint\.py"):
        step(reentrant, gk.ones(2))


def test_threads_may_import_at_once():
    model, x, stderr = Around(KEPT["straight through"]), torch.ones(2), sys.stderr
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(gk.from_torch, [model] * 2, [(x,)] * 2))
    assert sys.stderr is stderr and "apply" not in vars(torch.autograd.function._SingleLevelFunction)
    step(model, x)
    for imported in both:
        step(imported, ours(x))
        assert_close(imported.first.weight.grad, model.first.weight.grad)
