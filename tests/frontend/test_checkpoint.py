"""Checkpoints change no result, and lower the planned memory."""

import pytest
from comparing import assert_same, plain
from hardening import hardened
from plans import arena_bytes, plan

import gradkiln as gk
from gradkiln import nn
from gradkiln._capture.entry import capture_call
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


def _leaking(box, w, x):
    box["hidden"] = hidden = (x @ w).tanh()
    return hidden.sin()


def _writing(w, x):
    y = x * 2
    checkpoint(lambda: y[1:].mul_((y[1:] @ w).sigmoid()))
    return y.sin()


def _failing(w, x):
    kept = []
    with pytest.raises(ZeroDivisionError):
        checkpoint(lambda: (kept.append((x @ w).tanh()), 1 / 0))
    return kept[0].sin()


def _differentiating(w, x):
    return gk.autograd.grad(checkpoint(lambda: (x @ w).tanh()).sum(), x, create_graph=True)[0]


ODD_CHECKPOINTS = {
    "a tensor leaves by a dict": lambda w, x: checkpoint(_leaking, box := {}, w, x) * box["hidden"],
    "several results and a view": lambda w, x: sum(checkpoint(lambda: (y := (x @ w).exp(), y[0], y.T.sum()))),
    "a write to a view from outside": _writing,
    "an error that is caught": _failing,
    "a second derivative": _differentiating,
    "a backward pass within": lambda w, x: checkpoint(_differentiating, w, x),
    "an index check": lambda w, x: checkpoint(lambda: w[x.argmax(1)].sin() * x),
    "no op": lambda w, x: checkpoint(lambda y: y, x @ w).sin(),
    "no operand": lambda w, x: checkpoint(lambda: gk.arange(3.0).exp()) * (x @ w),
}


@pytest.mark.parametrize("name", ODD_CHECKPOINTS)
@pytest.mark.parametrize("backward_inside", [True, False])
def test_whatever_crosses_the_border_of_a_checkpoint_equals_eager(name, backward_inside):
    def run(jit):
        gk.manual_seed(0)
        w, x = gk.randn(3, 3, requires_grad=True), gk.randn(4, 3, requires_grad=True)

        def loss():
            return ODD_CHECKPOINTS[name](w, x).square().sum()

        jit(lambda: loss().backward())() if backward_inside else jit(loss)().backward()
        return plain([w.grad, x.grad])

    with hardened():
        assert_same(run(gk.compile), run(lambda function: function))


def test_a_checkpoint_is_a_call_whose_body_is_called_again():
    def step(x):
        checkpoint(lambda: x.exp().sin()).sum().backward()

    first, again = (n for n in capture_call(step, (gk.ones(3, requires_grad=True),)).graph.nodes if n.subgraphs)
    assert [node.op.name for node in first.attrs["body"].nodes] == ["exp", "sin"] and len(first.outputs) == 1
    assert again.attrs["body"].outputs[0].node.op.name == "exp" and len(again.outputs) == 1


def test_the_tools_and_export_see_into_a_checkpoint(tmp_path, monkeypatch):
    model = blocks(2)
    optimizer, x = gk.optim.SGD(model.parameters(), 0.01), gk.randn(5, 8)

    def step(x):
        optimizer.zero_grad()
        (loss := each_block(model, x).square().mean()).backward()
        optimizer.step()
        return loss

    assert gk.debug.compare(step, x, save=tmp_path / "saved") and gk.debug.compare(tmp_path / "saved")
    gk.aot.export(step, (x,), tmp_path / "step.gk")
    program = gk.aot.load(tmp_path / "step.gk")
    assert_same(plain([program(x) for _ in range(3)]), plain([step(x) for _ in range(3)]))
    monkeypatch.setenv("GRADKILN_DUMP", str(tmp_path / "dump"))
    with gk.debug.find_nans(), pytest.raises(FloatingPointError, match=r"log at .* made a NaN"):
        gk.compile(lambda x: checkpoint(lambda: x.log().isnan()))(x)
    assert 'why="checkpoint"' in next((tmp_path / "dump").glob("*/00-trace.ir")).read_text()


def test_an_export_may_leave_a_mode_that_only_switches_checkpoints_off(tmp_path):
    layer, x = gk.nn.Linear(2, 2), gk.ones(2)

    def predict(x):
        return checkpoint(layer, x) if layer.training else layer(x)

    def evaluate(x):
        layer.eval()
        return predict(x)

    gk.aot.export({"predict": (predict, (x,)), "evaluate": (evaluate, (x,))}, tmp_path / "a.gk")
    program = gk.aot.load(tmp_path / "a.gk")
    assert gk.allclose(program["evaluate"](x), layer(x)) and gk.allclose(program["predict"](x), layer(x))
