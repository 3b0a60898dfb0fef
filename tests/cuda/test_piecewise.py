"""The host steers branches, loops and sizes from data, between straight programs on the device."""

import os
import signal

import numpy as np
import pytest
from comparing import assert_same
from control_graphs import random_graph
from flow_graphs import COUNTING, PREFIXES, RECURRENT, assert_as_interpreted, called, prefixes_inputs, recurrent_inputs
from hardening import interpreted
from ir_text import graph_of
from on_device import from_device

import gradkiln as gk
from gradkiln._backend.devices import HOST
from gradkiln._backend.piecewise import Piecewise
from gradkiln.passes.control import straightening
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime import signals
from gradkiln.runtime.artifact.contents import read_artifact


def in_pieces(graph):
    """The interpreter stands in for a device, which is far quicker than the simulator."""
    with interpreted():
        return Piecewise(run_passes(graph, "simplify"), HOST)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRADKILN_TEST_EXAMPLES", 10))))
def test_the_pieces_of_a_random_graph_keep_its_meaning(seed):
    graph, inputs = random_graph(seed)
    assert_as_interpreted(in_pieces(graph), graph, inputs)
    assert_as_interpreted(in_pieces(straightening.unroll_scans(run_passes(graph, "simplify"))), graph, inputs)


def test_pieces_take_their_sizes_from_the_call_and_from_data():
    run = in_pieces(graph := graph_of(RECURRENT))
    for sizes in ((3, 2), (0, 2), (2, 0)):
        assert_as_interpreted(run, graph, recurrent_inputs(*sizes), sizes)
    run = in_pieces(graph := graph_of(PREFIXES))
    for count, counts in ((4, [1, 4, 2]), (0, [0, 0, 0])):
        assert_as_interpreted(run, graph, prefixes_inputs(count, counts))
    with pytest.raises(RuntimeError, match=r"from data at sizes\.py:9 is 5"):
        called(run, inputs := prefixes_inputs(4, [1, 5, 2]))
    assert inputs[0] == 0


def test_an_endless_loop_answers_ctrl_c_and_changes_nothing():
    run, inputs = in_pieces(graph_of(COUNTING)), [np.array(7), np.array(1 << 62), np.array(-1)]
    with pytest.raises(KeyboardInterrupt), signals.deferred():
        signal.raise_signal(signal.SIGINT)
        called(run, inputs)
    assert inputs[0] == 7


def stepping(device):
    weight = gk.tensor([0.5, -1.0], device=device, requires_grad=True)
    optimizer = gk.optim.SGD([weight], lr=0.1)

    def step(xs):
        optimizer.zero_grad()
        _, ys = gk.scan(lambda h, x: ((h * weight + x).tanh(), h), xs.new_ones(2), xs)
        (loss := ys.sum()).backward()
        gk.cond(loss.isfinite(), optimizer.step, lambda: None)
        return loss.detach(), weight.detach().clone()

    return step


def doubled_and_selected(x):
    (x,) = gk.while_loop(lambda x: x.sum() < 20, lambda x: (x * 2,), (x,))
    return x[x > 3]


@pytest.mark.parametrize("most_trips", [0, 3], ids=["steered", "unrolled"])
def test_a_step_with_a_scan_and_a_branch_runs_on_the_device(device, monkeypatch, most_trips):
    monkeypatch.setattr(straightening, "_MOST_TRIPS", most_trips)
    compiled, eager = gk.compile(stepping("cuda")), stepping("cpu")
    for scale in (1, np.nan, 2):
        xs = gk.arange(6.0).view(3, 2) / 8 * scale
        assert_same(from_device(compiled(xs.to("cuda"))), list(eager(xs)))


def test_a_loop_and_a_size_from_data_run_compiled_and_exported(device, tmp_path):
    gk.aot.export(doubled_and_selected, gk.ones(3), tmp_path / "model.gk", targets="sm_80")
    compiled, program = gk.compile(doubled_and_selected), gk.aot.load(tmp_path / "model.gk")
    for x in (gk.tensor([0.1, 2, 3]), gk.tensor([9.0, 8, 7])):
        expected = doubled_and_selected(x).tolist()
        assert from_device(compiled(x.to("cuda"))).tolist() == expected == program(x.numpy()).tolist()


def test_a_recurrent_layer_of_fixed_length_is_exported_as_kernels(device, tmp_path):
    layer, x, path = gk.nn.RNN(2, 2, bidirectional=True), gk.arange(6.0).view(3, 1, 2) / 8, tmp_path / "model.gk"
    gk.aot.export(layer, (x,), path, freeze=True, targets="sm_80")
    (entry,) = read_artifact(path).manifest.entries
    assert entry.steps["sm_80"] and not entry.flows
    assert_same(list(gk.aot.load(path)(x.numpy())), [y.detach().numpy() for y in layer(x)])
