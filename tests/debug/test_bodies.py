"""The debugging tools within branches and loops, and with sizes from data."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from control_graphs import random_graph
from flow_graphs import COUNTING, PREFIXES, RECURRENT, prefixes_inputs, recurrent_inputs
from ir_text import graph_of
from lines import line_of

import gradkiln as gk
from gradkiln.codegen.loops import flattening, scalar
from gradkiln.debug import _profile
from gradkiln.ir.graph import Builder
from gradkiln.ir.ops import OPS
from gradkiln.ir.printer import format_graph
from gradkiln.passes import memory
from gradkiln.passes.pipeline import PASSES
from gradkiln.runtime.flow import Action


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(_profile, "_SECONDS", 0)


def nested(xs, w, reverse=False):
    """Goes round the inner loop `row[0]` times in each trip of the outer one."""

    def step(h, row):
        def again(count, h):
            product = h @ w
            return count + 1, gk.cond(count == 2, lambda: product.tanh(), lambda: product * 0.5)

        _, h = gk.while_loop(lambda count, h: count < row[0], again, (0, h + row))
        return h, h.sum()

    return gk.scan(step, gk.ones(2, 4), xs, reverse=reverse)


def rows(*counts):
    return gk.tensor(counts).float()[:, None].repeat(1, 4)


def selecting(xs, w):
    def step(total, row):
        chosen = row[row[:, 0] > 0]
        return total + (chosen @ w).tanh().sum(), None

    return gk.scan(step, 0.0, xs)[0], xs[xs > 0]


def with_rows_chosen(*counts):
    return gk.where(gk.arange(6)[:, None] < gk.tensor(counts)[:, None, None], 0.1, -0.1).repeat(1, 1, 4)


def compare_saved(folder, graph, inputs):
    (folder / "graph.ir").write_text(format_graph(graph))
    for number, array in enumerate(inputs):
        np.save(folder / f"input{number:04}.npy", array)
    return gk.debug.compare(folder)


def test_graphs_with_bodies_and_sizes_from_data_agree(tmp_path):
    cases = [
        (graph_of(RECURRENT), recurrent_inputs(3, 2)),
        (graph_of(PREFIXES), prefixes_inputs(700, [1, 0, 650])),
        (graph_of(COUNTING), [np.array(7), np.array(3), np.array(-1)]),
        random_graph(3),
    ]
    for graph, inputs in cases:
        assert (result := compare_saved(tmp_path, graph, inputs)), result


def test_a_selection_with_history_agrees_though_part_of_a_residual_is_never_written():
    assert (result := gk.debug.compare(lambda x: x[x > 0], gk.tensor([1.0, -1, 2], requires_grad=True))), result


@pytest.fixture
def wrong_tanh(monkeypatch):
    apply = scalar.apply
    monkeypatch.setattr(scalar, "apply", lambda op, *rest: apply("sin" if op == "tanh" else op, *rest))


@pytest.mark.parametrize(("reverse", "row"), [(False, 1), (True, 3)])
def test_a_broken_kernel_is_named_with_its_trips(wrong_tanh, reverse, row):
    result = gk.debug.compare(nested, rows(2, 3, 0, 4, 1), gk.eye(4), reverse)
    assert (result.stage, result.trips, str(result.location)) == ("kernel", (row, 2), line_of(nested, "tanh"))
    assert result.label.startswith(f"{result.kernel}.") and result.label.endswith(".then.0")
    assert (
        f"in the true branch of the cond at {line_of(nested, 'tanh')}, in trip 2 of the while_loop at "
        f"{line_of(nested, 'gk.while_loop')}, in trip {row} of the scan at {line_of(nested, 'gk.scan')}:"
    ) in str(result)


def test_a_broken_kernel_is_named_at_the_size_that_the_data_gives(wrong_tanh):
    result = gk.debug.compare(selecting, with_rows_chosen(0, 0, 5), gk.ones(4, 3))
    assert result.trips == (2,) and "[5, 3]) departs" in str(result)


def test_a_loop_that_is_steered_wrongly_is_named(monkeypatch):
    actions = {action.name: action for action in Action} | {"TRIP_BACKWARD": Action.TRIP}
    monkeypatch.setattr(flattening, "Action", SimpleNamespace(**actions))
    result = gk.debug.compare(lambda xs: gk.scan(lambda c, x: (c + x, c), gk.zeros(4), xs, reverse=True), rows(1, 2, 3))
    assert result.stage == "kernel" and "(scan) departs, though no kernel within it does" in str(result)


def test_a_body_whose_buffers_overlap_is_named(monkeypatch):
    def f(xs, w):
        return gk.scan(lambda h, x: (((h + x) @ w) @ (w @ h), None), w, xs)[0]

    monkeypatch.setattr(memory, "_offsets", lambda graph, spans: dict.fromkeys(spans, 0))
    result = gk.debug.compare(f, gk.randn(2, 4, 4), gk.randn(4, 4))
    assert result.stage == "memory" and "differs in" in str(result)


def test_a_loop_that_only_exact_rounding_ends_does_not_hang_the_comparison(monkeypatch):
    def broken(graph, real=PASSES["simplify"]):
        builder = Builder(real(graph))
        builder.translate(lambda node, xs: [-xs[0]] if node.op is OPS["tanh"] else None)
        return builder.finish()

    def f(x):
        return gk.while_loop(lambda x: x != 0.5, lambda x: (x + 0.125,), (x,))[0].tanh()

    monkeypatch.setitem(PASSES, "simplify", broken)
    assert gk.debug.compare(f, gk.tensor(0.125)).stage == "simplify"


def test_a_profile_counts_each_trip(tmp_path):
    profile = gk.debug.profile(nested, rows(2, 3, 0, 4, 1), gk.eye(4))
    assert [body.trips for body in profile.bodies] == [5, 10, 2, 8]
    outer, inner, taken, _ = profile.bodies
    (product,) = (kernel for kernel in profile.kernels if kernel.ops.startswith("contract"))
    assert (product.runs, product.flops, str(product.lines[0])) == (10, 10 * 2 * 2 * 4 * 4, line_of(nested, "h @ w"))
    assert product in inner.kernels and product.label.startswith(f"{inner.label}.") and product not in taken.kernels
    assert 0 < taken.seconds < inner.seconds < outer.seconds <= profile.seconds
    assert f"in 10 trips: the body of the while_loop at {line_of(nested, 'gk.while_loop')}" in str(profile)
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (loop,) = (event for event in events if event["args"] == {"trips": 10})
    (span,) = (event for event in events if event["name"] == product.ops)
    assert loop["ts"] <= span["ts"] < loop["ts"] + loop["dur"] and span["args"]["runs"] == 10


def test_a_profile_counts_the_work_at_the_sizes_of_each_trip():
    def f(xs, w):
        return gk.scan(lambda total, row: (total + (row[row[:, 0] > 0] @ w).cumsum(0).sum(), None), 0.0, xs)[0]

    profile = gk.debug.profile(f, with_rows_chosen(1, 0, 5), gk.ones(4, 3))
    (product,) = (kernel for kernel in profile.kernels if kernel.ops == "mul sum [5, 3, 4]")
    assert (product.runs, product.flops) == (3, 2 * (1 + 0 + 5) * 4 * 3)


def test_explain_counts_bodies_and_names_their_copies_and_the_sizes_from_data():
    state = gk.eye(8)

    @gk.compile
    def f(xs):
        def step(total, row):
            state.copy_(state @ state)
            return total + row[row > 0].cumsum(0).sum(), None

        return gk.scan(step, 0.0, xs)[0]

    f(gk.randn(3, 5))
    (trace,) = (explanation := gk.debug.explain(f)).traces
    (body,), (size,) = trace.bodies, trace.data_sizes
    assert body.what == f"the body of the scan at {line_of(f, 'gk.scan')}" and body.what in str(explanation)
    assert 3 < body.kernels < trace.kernels and 256 <= body.arena_bytes <= trace.arena_bytes
    assert str(size.location) == line_of(f, "row > 0") and f"{size.name} comes from data" in str(explanation)
    (copy,) = (copy for copy in trace.copies if copy.within)
    assert (copy.within, copy.nbytes, str(*copy.written_at)) == (body.what, 256, line_of(f, "copy_"))


def report_of(search, function, *args):
    with pytest.raises(FloatingPointError) as caught, search():
        function(*args)
    return str(caught.value)


def test_a_nan_in_a_body_is_reported_with_its_trip_and_changes_nothing():
    total = gk.zeros(())

    def f(xs):
        def step(carry, row):
            total.add_(1)
            return carry, gk.cond(row.sum() != 0, lambda: row[row != 0].sqrt().sum(), row.sum)

        return gk.scan(step, (), xs)[1]

    compiled = gk.compile(f)
    first, _, *trips, operand = report_of(gk.debug.find_nans, compiled, rows(1, 0, -1, -2)).splitlines()
    assert first == f"sqrt at {line_of(f, 'sqrt')} made a NaN" and "f32[4], from -1 to -1" in operand and total == 0
    assert "the true branch" in trips[0] and trips[1] == f"  It was in trip 2 of the scan at {line_of(f, 'gk.scan')}."
    with gk.debug.find_nans():
        assert compiled(rows(1, 0, 4, 9)).tolist() == [4, 0, 8, 12] and total == 4


def test_an_infinity_is_followed_through_carries_and_stacks():
    def f(xs):
        def step(carry, row):
            return (carry[1], carry[0] / row), carry[0]

        ys = gk.scan(step, (gk.ones(4), gk.ones(4)), xs)[1]
        return ys * 0

    report = report_of(gk.debug.find_nans, gk.compile(f), rows(1, 0, 1, 1, 1))
    assert report.startswith(f"mul at {line_of(f, '* 0')} made a NaN")
    assert f"first arose in div at {line_of(f, '/ row')}, in trip 1 of the scan" in report


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("bad", "op"), [(0, " in the gradient of sqrt"), (-1, "sqrt")])
def test_an_anomaly_is_reported_with_the_row_of_its_scan(inside, bad, op):
    def f(xs):
        def step(carry, row):
            root = row.sqrt()
            return carry + gk.where(row > 0, root, 0).sum(), None

        loss = gk.scan(step, 0.0, xs)[0]
        return loss.backward() if inside else loss

    xs, compiled = rows(1, bad, 4, 9).requires_grad_(), gk.compile(f)
    report = report_of(gk.autograd.detect_anomaly, lambda: compiled(xs) if inside else compiled(xs).backward())
    assert f"{op} at {line_of(f, 'sqrt')} made a NaN" in report
    assert f"It was in trip 1 of the {'scan' if bad else 'backward scan'} at {line_of(f, 'gk.scan')}" in report


def test_eager_mode_runs_each_trip_in_python():
    seen = []
    f = gk.compile(lambda xs: gk.scan(lambda c, row: (c + row[0], seen.append(c.item())), 0.0, xs)[0])
    with gk.debug.eager():
        assert f(rows(1, 2, 3)) == 6 and seen == [0, 1, 3]
