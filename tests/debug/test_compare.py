"""`compare` names the first pass or kernel that is wrong, and none where only rounding differs."""

import dataclasses
from types import SimpleNamespace

import pytest
from exporting import trainer
from lines import line_of

import gradkiln as gk
from gradkiln.codegen.loops import scalar
from gradkiln.ir.graph import Builder
from gradkiln.ir.ops import OPS
from gradkiln.passes import memory
from gradkiln.passes.pipeline import PASSES


def f(x, w):
    hidden = (x @ w).tanh()
    return (hidden @ w + hidden) @ w


def operands():
    return gk.randn(8, 8), gk.randn(8, 8)


def test_a_training_step_agrees_and_stays_as_it_was():
    # The bias before the batch norm has a gradient of pure rounding error, which Adam makes a whole step.
    t = trainer()
    weights, generator = {k: v.clone() for k, v in t.model.state_dict().items()}, gk.get_rng_state()
    t.model.eval()
    result = gk.debug.compare(gk.compile(t.train), t.x, y=t.y)
    assert result and result.stage is None and str(result).endswith("every kernel agree")
    assert all(weights[name].equal(value) for name, value in t.model.state_dict().items()) and not t.model.training
    assert generator.equal(gk.get_rng_state()) and not t.optimizer.state and t.model[0].weight.grad is None


def test_views_rebinding_and_hooks_agree():
    base, w = gk.zeros(3, 2), gk.ones(2, requires_grad=True)
    s = SimpleNamespace(row=base[1], h=gk.ones(2))
    w.register_hook(lambda grad: grad * 2)
    w.grad = gk.ones(2)

    def step(x):
        s.row.add_(x), (w * base).sum().backward()
        s.h = gk.cat([s.h, x]).sort().values
        return {"total": base.sum()}

    assert gk.debug.compare(step, gk.randn(2)) and not base.any() and len(s.h) == 2 and w.grad.tolist() == [1, 1]
    assert gk.debug.compare(gk.compile(gk.nn.Linear(2, 2), freeze=True), gk.randn(2))


@pytest.mark.parametrize("stage", ["zero-init", "simplify"])
def test_a_broken_pass_is_named_and_reproduced(monkeypatch, tmp_path, stage):
    def broken(graph, real=PASSES[stage]):
        builder = Builder(real(graph))
        builder.translate(lambda node, xs: [xs[0].apply("tanh") * 1.01] if node.op is OPS["tanh"] else None)
        return builder.finish()

    with monkeypatch.context() as patch:
        patch.setitem(PASSES, stage, broken)
        result = gk.debug.compare(f, *operands(), save=tmp_path)
        assert not result and result.stage == stage and f"the pass {stage} departs" in str(result)
        assert gk.debug.compare(tmp_path) == result
    assert gk.debug.compare(tmp_path)


def test_a_pass_that_fails_is_named(monkeypatch):
    monkeypatch.setitem(PASSES, "fuse", lambda graph: dataclasses.replace(graph, nodes=graph.nodes[::-1]))
    assert "the pass fuse departs: IRError" in str(gk.debug.compare(f, *operands()))


def test_a_plan_whose_buffers_overlap_is_named(monkeypatch):
    monkeypatch.setattr(memory, "_offsets", lambda graph: dict.fromkeys(memory.lifetimes(graph), 0))
    assert gk.debug.compare(lambda x, w: (x @ w) @ (w @ x), *operands()).stage == "memory"


def test_a_broken_kernel_is_named_with_its_line(monkeypatch):
    apply = scalar.apply
    monkeypatch.setattr(scalar, "apply", lambda op, *rest: apply("sin" if op == "tanh" else op, *rest))
    result = gk.debug.compare(f, *operands())
    assert (result.stage, result.kernel) == ("kernel", 0) and line_of(f, "tanh") in str(result)


def test_a_trace_that_departs_from_eager_mode_is_named(tmp_path):
    path = str(tmp_path / "count")

    def reads_a_file(x):
        with open(path, "a") as file:
            return x * (file.write("x") + file.tell())

    result = gk.debug.compare(reads_a_file, gk.ones(2))
    assert result.stage == "trace" and "the result" in str(result) and "3.0 instead of 2.0" in str(result)


def test_tensors_that_are_only_passed_on_agree():
    assert gk.debug.compare(lambda x, y: (x * 2, y.t()), *operands()) and gk.debug.compare(
        gk.nn.Flatten(), gk.ones(2, 2)
    )


@pytest.mark.parametrize(
    "function", [lambda x, w: x.tanh().masked_fill(w > 0, -1e9), lambda x, w: w.sub_(3e-5 * x.tanh()).sum()]
)
def test_large_elements_hide_no_fault(monkeypatch, function):
    def broken(graph, real=PASSES["simplify"]):
        builder = Builder(real(graph))
        builder.translate(lambda node, xs: [-xs[0].apply("tanh")] if node.op is OPS["tanh"] else None)
        return builder.finish()

    monkeypatch.setitem(PASSES, "simplify", broken)
    assert gk.debug.compare(function, gk.randn(8, 8), gk.ones(8, 8).triu()).stage == "simplify"
