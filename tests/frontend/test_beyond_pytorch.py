"""Behaviour that PyTorch lacks, so each test states its own expected values."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import gradkiln as gk


def test_gradient_returns_an_array_and_grad_a_tensor(jit):
    w = gk.tensor([1.0, 2.0], requires_grad=True)
    assert w.grad is None and w.gradient() is None
    jit(lambda: (w * w).sum().backward())()
    assert isinstance(w.grad, gk.Tensor) and isinstance(w.gradient(), np.ndarray)
    assert_array_equal(w.gradient(), [2, 4])
    assert_array_equal(np.asarray(w.grad), [2, 4])
    w.gradient()[:] = 0  # a copy
    assert_array_equal(w.grad.numpy(), [2, 4])


def test_grad_value_is_the_buffer_itself(jit):
    w = gk.tensor([1.0, 2.0], requires_grad=True)
    assert w._grad_value() is None
    backward = jit(lambda: (w * 3).sum().backward())
    backward()
    buffer = w._grad_value()
    assert isinstance(buffer, np.ndarray)
    buffer[0] = 10
    backward()
    assert_array_equal(w.grad.numpy(), [13, 6])
    assert_array_equal(buffer, [13, 6])


def test_grad_name_follows_the_tensor_name(jit):
    a, b = gk.ones(2, requires_grad=True), gk.ones(2, requires_grad=True)
    assert a.name and a.name != b.name
    a.name = "weight"
    assert a._grad_name() == "weight@GRAD"
    jit(lambda: (a * b).sum().backward())()
    assert a.grad.name == a._grad_name() == "weight@GRAD"
    assert b.grad.name == b.name + "@GRAD"


def test_overwriting_a_saved_result_keeps_the_gradient_right(jit):
    def f(w):
        h = w.exp()
        h[1:].mul_(2)
        h.sum().backward()

    g = jit(f)
    for data in ([0.0, 1.0, 2.0], [0.5, -1.0, 0.25]):
        w = gk.tensor(data, requires_grad=True)
        g(w)
        assert_allclose(w.grad.numpy(), np.exp(data) * [1, 2, 2], rtol=1e-5)


def test_overwriting_a_saved_input_after_the_call_keeps_the_gradient_right(jit):
    forward, bump = jit(lambda w, x: (w * x).sum()), jit(lambda x: x.add_(1))
    for write in (lambda x: x.add_(1), bump, bump):
        w, x = gk.ones(3, requires_grad=True), gk.tensor([1.0, 2.0, 3.0])
        loss = forward(w, x)
        write(x)
        loss.backward()
        assert_array_equal(w.grad.numpy(), [1, 2, 3])
        assert_array_equal(x.numpy(), [2, 3, 4])


def test_random_numbers_are_the_same_eager_and_compiled(jit):
    def f(x):
        return gk.nn.functional.dropout(x, 0.5) + gk.rand(1000)

    x, runs = gk.ones(1000), []
    for g in (f, jit(f)):
        gk.manual_seed(7)
        runs.append([g(x).numpy(), gk.rand(3).numpy(), g(x).numpy(), g(x).numpy()])
    for eager, compiled in zip(*runs, strict=False):
        assert_array_equal(eager, compiled)
    assert not np.array_equal(runs[1][2], runs[1][3])


def _training_step(jit):
    gk.manual_seed(0)
    model = gk.nn.Linear(4, 3)
    optimizer = gk.optim.AdamW(model.parameters(), lr=0.1)

    @jit
    def step(x, y):
        optimizer.zero_grad()
        gk.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return model, optimizer, step


def test_a_steady_loop_is_traced_at_most_twice(jit):
    _, optimizer, step = _training_step(jit)
    before = gk.debug.counters()["traces"]
    for k in range(20):
        optimizer.param_groups[0]["lr"] = 0.1 / (k + 1)
        step(gk.randn(2, 4), gk.tensor([0, 2]))
    assert gk.debug.counters()["traces"] - before <= 2


def test_a_bad_label_leaves_weights_and_moments_alone(jit):
    weights = []
    for labels in ([[0, 2], [1, 1], [2, 0]], [[0, 2], [1, 1], [1, 7], [2, 0]]):
        model, _, step = _training_step(jit)
        for y in labels:
            try:
                step(gk.arange(8.0).view(2, 4), gk.tensor(y))
                assert 7 not in y, "a label out of range was accepted"
            except IndexError:
                assert 7 in y
        weights.append(model.weight.detach().numpy())
    assert_array_equal(*weights)
