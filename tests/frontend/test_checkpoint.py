"""Checkpoints change no result, and lower the planned memory."""

import pytest
from comparing import assert_same, plain
from plans import arena_bytes, plan

import gradkiln as gk
from gradkiln import nn
from gradkiln.utils.checkpoint import checkpoint, checkpoint_sequential


def blocks(count, *extra):
    gk.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(8, 64), nn.GELU(), *(make() for make in extra), nn.Linear(64, 8))
            for _ in range(count)
        )
    )


def each_block(model, x):
    for block in model:
        x = x + checkpoint(block, x, use_reentrant=False)
    return x


FORWARDS = {
    "each block": each_block,
    "sequential": lambda model, x: checkpoint_sequential(model, len(model), x, use_reentrant=False),
    "nested": lambda model, x: checkpoint(each_block, model, x),
}


@pytest.mark.parametrize("name", FORWARDS)
@pytest.mark.parametrize("backward_inside", [True, False])
def test_gradients_state_and_random_draws_equal_eager(name, backward_inside):
    def run(jit):
        model, results = blocks(3, nn.Dropout, lambda: nn.BatchNorm1d(64)).double(), []

        def loss(x):
            return FORWARDS[name](model, x).square().sum()

        inside, outside = jit(lambda x: loss(x).backward()), jit(loss)
        for _ in range(2):
            x = gk.randn(5, 8, dtype=gk.float64, requires_grad=True)
            inside(x) if backward_inside else outside(x).backward()
            results.append(plain([x.grad, [p.grad for p in model.parameters()], model.state_dict()]))
        return results

    assert_same(run(gk.compile), run(lambda function: function))


@pytest.mark.parametrize("name", ["each block", "sequential"])
def test_the_arena_shrinks(name):
    model = blocks(12)

    def arena(forward):
        return arena_bytes(plan(lambda x: forward(model, x).sum().backward(), gk.ones(512, 8)))

    assert arena(FORWARDS[name]) < arena(lambda model, x: model(x)) / 3
