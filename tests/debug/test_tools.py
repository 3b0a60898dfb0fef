"""`eager`, `explain` and `profile`, and what tracebacks show."""

import json
import traceback

import pytest
from exporting import trainer
from lines import line_of

import gradkiln as gk


def test_eager_mode_runs_plain_python_with_the_same_random_numbers(monkeypatch):
    seen, noisy = [], gk.compile(lambda x: x + gk.rand(2))
    peek = gk.compile(lambda x: seen.append(noisy(x).tolist()))
    expected, runs = noisy(gk.zeros(2)).tolist(), gk.debug.counters()["runs"]
    with gk.debug.eager():
        gk.manual_seed(0), peek(gk.zeros(2))
    with pytest.raises(gk.CompileError):
        peek(gk.zeros(2))
    monkeypatch.setenv("GRADKILN_EAGER", "1")
    assert gk.compile(lambda x: x.item())(gk.ones(1)) == 1
    assert seen == [expected] and gk.debug.counters()["runs"] == runs


def test_the_backward_of_an_earlier_compiled_call_works_in_eager_mode():
    x = gk.ones(2, requires_grad=True)
    y = gk.compile(lambda x: (x * x).sum())(x)
    with gk.debug.eager():
        y.backward()
    assert x.grad.tolist() == [2, 2]


def test_explain_names_a_changing_closure_value_and_its_line():
    scale = 2.0

    @gk.compile
    def f(x):
        y = (x @ x).exp()
        return y @ y * scale

    assert "no trace yet" in str(gk.debug.explain(f))
    f(gk.ones(4, 4))
    scale = 3.0
    f(gk.ones(4, 4))
    first, second = (explanation := gk.debug.explain(f)).traces
    assert first.cause == "" and second.cause == f"scale is no longer 2.0 (see {line_of(f, '* scale')}); it is now 3.0"
    assert (first.kernels, first.arena_bytes, first.copies) == (2, 64, ()) and first.called_at.file == __file__
    assert second.called_at.line == first.called_at.line + 2 and second.cause in str(explanation)


def test_explain_names_the_write_and_the_reader_of_each_copy():
    def partial(x):
        y = x.exp()
        loss = y.sum()
        y[0] = 5
        (loss + (y @ y).sum()).backward()
        return y

    def whole(x):
        new = x @ x
        x.copy_(new)

    for f, write, reader in ((partial, "y[0] =", "x.exp"), (whole, "copy_", "x @ x")):
        (compiled := gk.compile(f))(gk.ones(64, 64, requires_grad=f is partial))
        ((copy,),) = (trace.copies for trace in gk.debug.explain(compiled).traces)
        assert str(*copy.written_at) == line_of(f, write) and line_of(f, reader) in copy.reason
        assert copy.nbytes == 64 * 64 * 4 and write in str(gk.debug.explain(compiled))


def test_a_profile_counts_the_work_of_each_kernel_at_its_line(tmp_path):
    def f(a, b):
        product = a @ b
        return product.sum(1)

    profile = gk.debug.profile(f, gk.ones(30, 40), gk.ones(40, 50))
    product, total = profile.kernels
    assert (product.flops, product.nbytes) == (2 * 30 * 40 * 50, 4 * (30 * 40 + 40 * 50 + 30 * 50))
    assert [str(kernel.lines[0]) for kernel in profile.kernels] == [line_of(f, "a @ b"), line_of(f, "sum")]
    assert total.gbytes == pytest.approx(4 * (30 * 50 + 30) / total.seconds / 1e9)
    assert "GFLOP/s" in str(profile) and f"test_tools.py:{product.lines[0].line}" in str(profile)
    profile.save_trace(tmp_path / "trace.json")
    first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert first["ph"] == "X" and second["ts"] == first["dur"] and "product = a @ b" in first["args"]["source"][0]


def test_profiling_leaves_the_state_alone():
    t = trainer()
    before = t.model[0].weight.detach().clone()
    assert "in the 2 not shown" in (profile := gk.debug.profile(t.train, t.x, t.y)).table(len(profile.kernels) - 2)
    assert t.model[0].weight.equal(before) and not t.optimizer.state


def frames_of(call):
    with pytest.raises((RuntimeError, IndexError)) as caught:
        call()
    return caught.value, [frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)]


def test_errors_show_only_the_users_frames(jit, monkeypatch):
    model = gk.nn.Sequential(gk.nn.Linear(3, 4), gk.nn.Linear(5, 2))
    error, files = frames_of(lambda: jit(lambda x: model(x))(gk.ones(2, 3)))
    assert files == [__file__] * 3 and "[2, 4]" in str(error) and "in_features=5" in error.__notes__[0]
    assert frames_of(lambda: jit(lambda x: x + gk.ones(2))(gk.ones(3)))[1] == [__file__] * 3
    monkeypatch.setenv("GRADKILN_TRACEBACK", "full")
    assert len(frames_of(lambda: jit(model)(gk.ones(2, 3)))[1]) > 5


def test_explain_tells_attributes_and_shapes_apart():
    class Child(gk.nn.Module):
        scale = None

        def forward(self, x):
            return x * self.scale

    class Parent(gk.nn.Module):
        def forward(self, x):
            return self.child(x + self.scale)

    model = Parent()
    model.child, model.scale = Child(), 1
    model.child.scale, compiled = 5, gk.compile(model)
    compiled(gk.ones(3)), compiled(gk.ones(2))
    model.scale = 2
    compiled(gk.ones(3))
    assert (
        gk.debug.explain(compiled).traces[2].cause
        == f"self.scale is no longer 1 (see {line_of(Parent.forward, 'return')}); it is now 2"
    )
