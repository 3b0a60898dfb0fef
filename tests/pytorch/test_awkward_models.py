"""What `from_torch` adds to `torch.export`: custom backward passes, results of unknown classes, plainer failures."""

import dataclasses
import pickle

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")
nn, Function = torch.nn, torch.autograd.Function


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


def in_place(ctx, x):
    ctx.mark_dirty(x)
    return x.round_()


def saving_noise(ctx, x):
    ctx.save_for_backward(noise := torch.rand_like(x))
    return x + noise


rounding = function_of(lambda ctx, x: x.round(), lambda ctx, grad: grad)
reversal = function_of(lambda ctx, x: x, lambda ctx, grad: -grad)
squashing = function_of(saving_the_result, lambda ctx, grad: grad * ctx.saved_tensors[0])
KEPT = {
    "straight through": lambda x, scale: rounding(3 * x) * scale,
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
        for ours, theirs in zip(imported.parameters(), model.parameters(), strict=True):
            np.testing.assert_allclose(ours.grad.numpy(), theirs.grad, rtol=1e-4, atol=1e-5)
    with pytest.raises(NotImplementedError, match=r"autograd\.Function \w+ is not supported with create_graph"):
        gk.autograd.grad(imported(gk.ones(3, 2)).sum(), imported.first.weight, create_graph=True)
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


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


@dataclasses.dataclass
class Layer:
    states: dict
    dtype: object
    cache: object = None


class Cache:
    """Like that of transformers for recurrent layers, whose iterator is for attention alone."""

    def __init__(self, x):
        self.layers, self.length = [Layer({0: 2 * x}, x.dtype, self)], 7

    def __iter__(self):
        return (layer.keys for layer in self.layers)


def test_an_unknown_object_in_a_result_becomes_a_record():
    result, cache = gk.from_torch(Around(lambda x, _: (x, Cache(x))), (torch.ones(2),))(gk.ones(2))
    assert cache.length == 7 and list(cache.layers[0]) == ["states"]
    assert gk.equal(cache.layers[0].states[0], 2 * result)


def test_a_failed_export_names_the_model_s_line_and_prints_nothing(capsys):
    with pytest.raises(RuntimeError, match=r"Caused by: .*test_awkward_models\.py:\d+, in .* if x\.sum\(\) > 0"):
        gk.from_torch(Around(lambda x, scale: x if x.sum() > 0 else scale), (torch.ones(2),))
    assert not capsys.readouterr().err
