"""Modules and optimizers."""

import copy
import pickle

import numpy as np
import pytest
from cases.data import fixed, wave
from comparing import assert_same, plain

import gradkiln as gk
from gradkiln import nn

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.5, "nesterov": True, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "betas": (0.4, 0.8), "eps": 1e-3}),
    ("Adam", {"amsgrad": True, "betas": (0.9, 0.5)}),
    ("AdamW", {"weight_decay": 0.2, "fused": True}),
]


def network(T):
    layers = T.nn.Embedding(7, 4, padding_idx=0), T.nn.LayerNorm(4), T.nn.Flatten(), T.nn.Linear(12, 6, bias=False)
    return fixed(
        T, T.nn.Sequential(*layers, T.nn.Tanh(), T.nn.BatchNorm1d(6, momentum=None), T.nn.SiLU(), T.nn.Linear(6, 3))
    ).double()


def train(T, jit, kind, options):
    model, criterion = network(T), T.nn.CrossEntropyLoss()
    optimizer = getattr(T.optim, kind)(model.parameters(), lr=0.05, **options)
    schedule = T.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    @jit
    def step(x, y):
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        T.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    losses, rng = [], np.random.default_rng(0)
    for _ in range(6):
        losses.append(step(T.tensor(rng.integers(0, 7, (5, 3))), T.tensor(rng.integers(0, 3, 5))))
        schedule.step()
    return losses, dict(model.state_dict()), model.eval()(T.tensor([[1, 2, 3]]))


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_a_compiled_step_is_traced_once_and_equals_eager(kind, options):
    traces = gk.debug.counters()["traces"]
    assert_same(train(gk, gk.compile, kind, options), train(gk, lambda step: step, kind, options))
    assert gk.debug.counters()["traces"] == traces + 1


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_training_equals_pytorch(kind, options):
    torch = pytest.importorskip("torch")
    assert_same(*(train(T, lambda step: step, kind, options) for T in (gk, torch)))


def test_a_setting_that_python_reads_is_checked():
    w = nn.Parameter(gk.ones(1))
    optimizer = gk.optim.SGD([w], lr=1.0)
    w.grad = gk.ones(1)

    @gk.compile
    def step():
        optimizer.step()
        return optimizer.param_groups[0]["lr"]

    for rate, decay in ((1.0, 0), (0.5, 0), (0.5, 2.0)):
        optimizer.param_groups[0].update(lr=rate, weight_decay=decay)
        assert step() == rate
    assert w.item() == -0.5


def own_optimizer(T, jit):
    class Signum(T.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1, "betas": (0.9, 0.5), "weight_decay": 0.01})

        @T.no_grad()
        def step(self):
            for group in self.param_groups:
                fast, slow = group["betas"]
                for p in group["params"]:
                    state = self.state[p]
                    if len(state) == 0:
                        state["step"], state["mean"] = 0, T.zeros_like(p)
                    state["step"] += 1
                    if group["weight_decay"] > 0:
                        p.data.mul_(1 - group["lr"] * group["weight_decay"])
                    p.add_(state["mean"].lerp(p.grad, fast).sign(), alpha=-group["lr"] / (1 - slow ** state["step"]))
                    state["mean"].mul_(slow).add_(p.grad, alpha=1 - slow)

    w = T.nn.Parameter(T.tensor(wave(5)))
    optimizer = Signum([w])

    @jit
    def step():
        optimizer.zero_grad()
        w.sin().sum().backward()
        optimizer.step()

    for number in range(1, 7):
        optimizer.param_groups[0].update(lr=0.1 / number, betas=(0.9 / number, 0.5 + number / 20))
        step()
    return w, optimizer.state_dict()["state"]


def test_a_users_optimizer_is_traced_only_for_its_first_step_and_the_rest():
    traces = gk.debug.counters()["traces"]
    assert_same(own_optimizer(gk, gk.compile), own_optimizer(gk, lambda step: step))
    assert gk.debug.counters()["traces"] == traces + 2


def test_a_users_optimizer_equals_pytorch():
    assert_same(*(own_optimizer(T, lambda step: step) for T in (gk, pytest.importorskip("torch"))))


def test_training_resumes_from_saved_state(jit):
    def make():
        model = fixed(gk, nn.Linear(3, 2))
        optimizer = gk.optim.Adam(model.parameters(), lr=0.1)
        return (
            model,
            optimizer,
            jit(lambda: optimizer.step(lambda: model(gk.tensor(wave(3))).square().sum().backward())),
        )

    (model, optimizer, step), (other_model, other_optimizer, other_step) = make(), make()
    step(), step(), other_step()
    weights, moments = pickle.loads(pickle.dumps((model.state_dict(), optimizer.state_dict())))
    other_model.load_state_dict(weights)
    other_optimizer.load_state_dict(moments)
    model.zero_grad(), other_model.zero_grad()
    step(), other_step()
    assert_same(other_model.state_dict(), model.state_dict(), exact=True)


def test_a_bad_state_dict_is_described_whole_and_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = plain(model.state_dict())
    state = {"0.weight": gk.zeros(2, 2), "0.bias": gk.zeros(3), "1.bias": gk.zeros(2), "extra": gk.zeros(1)}
    with pytest.raises(RuntimeError, match=r"(?s)missing_keys: 1.weight.*unexpected_keys: extra.*0.bias: got \[3\]"):
        model.load_state_dict(state)
    assert_same(model.state_dict(), before, exact=True)


def test_a_module_sorts_its_attributes():
    model = nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(1, 1, bias=False)] * 2)})
    model.scale = 2.0
    model.scale = nn.Parameter(gk.ones(1))
    model.register_buffer("mask", gk.ones(1), persistent=False)
    assert [name for name, _ in model.named_parameters()] == ["scale", "layers.0.weight"]
    assert list(model.state_dict()) == ["scale", "layers.0.weight", "layers.1.weight"]
    with pytest.raises(TypeError, match="expected a Parameter"):
        model.scale = gk.ones(1)
    twin = copy.deepcopy(model)
    assert twin["layers"][0] is twin["layers"][1] and twin.scale is not model.scale and twin.scale.requires_grad


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: gk.optim.Adam([gk.ones(1)], capturable=True), "capturable"),
        (lambda: nn.Embedding(2, 2, max_norm=1.0), "max_norm"),
        (lambda: nn.functional.pad(gk.ones(3), (1, 1), mode="mirror"), "mirror"),
        (lambda: gk.ones(1, device="mps"), "mps"),
    ],
)
def test_an_option_that_is_lacking_is_named(call, name):
    with pytest.raises((TypeError, RuntimeError), match=name):
        call()


def test_random_numbers_have_their_distributions():
    uniform, normal, kept = gk.rand(100_000), gk.randn(100_000), nn.functional.dropout(gk.ones(100_000), 0.25)
    drawn = gk.multinomial(gk.tensor([1.0, 0.0, 3.0]), 100_000, replacement=True)
    moments = uniform.mean(), uniform.var(), normal.mean(), normal.var(), kept.mean(), (kept == 0).float().mean()
    np.testing.assert_allclose([m.item() for m in moments], [0.5, 1 / 12, 0, 1, 1, 0.25], atol=0.015)
    np.testing.assert_allclose(np.bincount(drawn.numpy()) / 100_000, [0.25, 0, 0.75], atol=0.01)
