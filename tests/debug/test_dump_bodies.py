"""The command line on programs with branches, loops and sizes from data."""

import json
import re
import shutil
import subprocess

import pytest
from exporting import WIDEST

from gradkiln.ir.parser import parse_graph

MODEL = """\
import gradkiln as gk
from gradkiln.utils.checkpoint import checkpoint
rnn = gk.nn.RNN(3, 4)

def decode(xs):
    def step(h, x):
        (h,) = gk.while_loop(lambda h: h.sum() < 9, lambda h: (h.abs() + 1,), (h + x,))
        return gk.cond(x[0] > 0, lambda: h.erf(), lambda: h), x[x > 0].sum()
    return gk.scan(step, xs[0], xs)

def twice(xs):
    return checkpoint(lambda xs: rnn(xs)[0], xs, use_reentrant=False)
"""
DECODE = "model.py:decode", "--input", "f32[5,3]"


@pytest.fixture(autouse=True)
def files(run, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)


def graphs_in(graph):
    bodies = (body for node in graph["nodes"] for body in node.get("bodies", {}).values())
    return [graph, *(inner for body in bodies for inner in graphs_in(body))]


def test_every_format_shows_the_kernels_of_bodies_by_the_same_labels(run):
    planned = *DECODE, "--after", "memory"
    assert {"scan", "cond", "erf", "define_size"} <= {n.op.name for n in parse_graph(run("dump", *planned)[1]).walk()}
    data = json.loads(run("dump", *planned, "--format", "json")[1])
    assert [symbol["from_data"] for symbol in data["symbols"]] == [True] and len(graphs_in(data)) == 5
    nodes = [node for graph in graphs_in(data) for node in graph["nodes"]]
    labels = {node["label"] for node in nodes if node["label"] and node["op"] != "define_size" and "bodies" not in node}
    assert labels == set(re.findall(r"kernel (\S+) runs", run("dump", *DECODE, "--after", "loops")[1]))
    (erf,) = (node for node in nodes if node["op"] == "erf")
    dot = run("dump", *planned, "--format", "dot")[1]
    assert re.search(rf'label="cond: then";[^}}]*label="kernel {erf["label"]}";[^}}]*label="erf', dot)
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg"], input=dot, text=True, check=True, capture_output=True)


def test_a_body_that_a_checkpoint_repeats_has_its_own_values_each_time(run):
    data = json.loads(run("dump", "model.py:twice", "--input", "f32[5,3]", "--backward", "--format", "json")[1])
    ids = [value["id"] for graph in graphs_in(data) for node in graph["nodes"] for value in node["outputs"]]
    assert len(graphs_in(data)) == 4 and len(set(ids)) == len(ids)


def test_ir_text_with_a_loop_gets_its_backward_pass(run):
    run("dump", "model.py:rnn", "--input", "f32[5,3]", "-o", "rnn.ir")
    forward, both = (parse_graph(run("dump", "rnn.ir", *options)[1]) for options in ([], ["--backward"]))
    assert len(both.outputs) == len(forward.outputs) + len(forward.inputs)
    run("dump", *DECODE, "-o", "decode.ir")
    status, _, error = run("dump", "decode.ir", "--backward")
    assert status == 1 and "cannot pass through the while_loop at model.py:7" in error


def test_the_code_for_a_gpu_is_that_of_the_pieces(run):
    status, out, _ = run("dump", *DECODE, "--device", "cuda", "--after", "loops")
    assert status == 0 and "erf(v" in out and "kernel 0 of piece 1 runs" in out


def test_inspect_and_bench_tell_what_steers_an_artifact(run):
    assert run("compile", *DECODE, "--target", WIDEST, "-o", "decode.gk")[0] == 0
    assert "has 1 scan, 1 while loop, 1 branch, 1 size from data" in run("inspect", "decode.gk")[1]
    assert "Its work depends on its data" in run("bench", "decode.gk", "--seconds", "0.001")[1]
    assert "while_loop(" in run("dump", "decode.gk", "--after", "memory")[1]
