"""Habits of public PyTorch programs, which reach beyond the documented functions."""

import math
import queue
import random

import pytest
import scipy.stats
from comparing import assert_same, plain

import gradkiln as gk


def ramp(T, *shape):
    return T.arange(float(math.prod(shape))).reshape(shape).sin()


def filled(T, module):
    for parameter in module.parameters():
        parameter.data.copy_(ramp(T, *parameter.shape))
    return module


def overridden_blocks(T, jit):
    class Layer(T.nn.TransformerDecoderLayer):
        def _sa_block(self, x, *masks):
            return super()._sa_block(x * 2, *masks)

        def _mha_block(self, x, memory, *masks):
            return x * memory

        def _ff_block(self, x):
            return -super()._ff_block(x)

    return jit(filled(T, Layer(4, 2, 6, 0.0)))(ramp(T, 3, 2, 4), ramp(T, 3, 2, 4))


def overridden_convolution(T, jit):
    class Centred(T.nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight - weight.mean(), bias)

    return jit(filled(T, Centred(2, 3, 2)))(ramp(T, 2, 5))


def overridden_apply(T, jit):
    class Head(T.nn.Module):
        def _apply(self, fn):
            self.grid = fn(T.ones(2))
            return super()._apply(fn)

    return T.nn.Sequential(Head()).double()[0].grid


def keys_renamed_while_loading(T, jit):
    model, state = T.nn.Sequential(T.nn.Linear(1, 1, bias=False)), {"0.w": T.ones(1, 1)}
    model[0]._register_load_state_dict_pre_hook(
        lambda s, prefix, *_: s.update({prefix + "weight": s.pop(prefix + "w")})
    )
    model.load_state_dict(state)
    return model[0].weight, list(state)


def wrapped_optimizer(T, jit):
    class Wrapper(T.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.step = inner.step

    weight = T.nn.Parameter(T.zeros(1))
    optimizer = Wrapper(T.optim.SGD([weight], lr=1.0))
    optimizer.param_groups[0]["lr"] = 0.25
    weight.sum().backward()
    jit(optimizer.step)()
    return weight


def rotary_embedding(T, jit):
    angles = T.outer(T.arange(9.0), T.tensor([1, 0.1]))
    table = T.polar(T.ones_like(angles), angles).to("cpu")

    def rotate(x, turns):
        pairs = T.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        assert turns.shape == (pairs.shape[1], pairs.shape[-1]) and pairs.ndim == 4
        return T.view_as_real(pairs * turns.view(1, 3, 1, 2)).flatten(3)

    x, rotate = ramp(T, 2, 3, 2, 4).requires_grad_(), jit(rotate)
    results = [rotate(x, table[start : start + 3]) for start in (0, 4)]
    return results, T.autograd.grad(results[1].exp().sum(), x), table.imag


def variables(T, jit):
    with T.device("cpu"):
        x = T.autograd.Variable(T.ones(2), requires_grad=True)
    jit(lambda: (x * T.autograd.Variable(x * 3)).sum().backward())()
    return x.grad, isinstance(x, T.autograd.Variable)


@pytest.mark.parametrize(
    "program",
    [
        *(overridden_blocks, overridden_convolution, overridden_apply, keys_renamed_while_loading),
        *(wrapped_optimizer, rotary_embedding, variables),
    ],
)
def test_a_program_gives_what_pytorch_gives(program, jit):
    assert_same(program(gk, jit), program(pytest.importorskip("torch"), lambda function: function))


class Corrected(gk.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                p.data -= group["lr"] * math.sqrt(1 - math.pow(0.9, state["step"])) * p.data


def test_an_optimizer_that_counts_in_python_and_calls_math_is_not_traced_on_every_step():
    def run(jit):
        weight = gk.nn.Parameter(gk.ones(2))
        step = jit(Corrected([weight], {"lr": 0.5}).step)
        return [(step(), plain(weight)) for _ in range(6)]

    before = gk.debug.counters()["traces"]
    assert_same(run(gk.compile), run(lambda function: function))
    assert gk.debug.counters()["traces"] - before == 2


def test_cropping_one_growing_sequence_needs_one_trace():
    total = gk.compile(gk.sum, mode="reduce-overhead", fullgraph=True)
    assert [total(gk.arange(length)[None, :].clone()[:, -2:]).item() for length in (3, 4, 5)] == [3, 5, 7]
    assert gk.debug.retrace_reasons(total) == []


@pytest.mark.parametrize("draw", [lambda: scipy.stats.norm.rvs(), lambda: random.Random().random()])
def test_a_draw_by_a_library_is_refused(draw):
    with pytest.raises(gk.CompileError, match="is drawn from"):
        gk.compile(lambda x: x + random.Random(0).random() + draw())(gk.ones(1))


@pytest.mark.parametrize("kind", [queue.LifoQueue, queue.SimpleQueue])
def test_a_queue_is_refused_and_keeps_its_items(kind):
    (batches := kind()).put(gk.ones(1))
    with pytest.raises(gk.CompileError, match="batches is a queue"):
        gk.compile(lambda: batches.get() * 2)()
    assert batches.qsize() == 1
