"""`gradkiln dump` and `GRADKILN_DUMP`."""

import contextlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from exporting import WIDEST

import gradkiln as gk
from gradkiln.ir.parser import parse_graph

STAGES = "trace", "backward", "zero-init", "recognise", "simplify", "fuse", "alias", "memory", "loops", "llvm", "asm"
MODEL = """\
import gradkiln as gk
print("noise")
model = gk.nn.Sequential(gk.nn.Linear(784, 16), gk.nn.ReLU(), gk.nn.Linear(16, 10))
model[2].bias.name = "offset"
optimizer = gk.optim.SGD(model.parameters(), lr=0.1)

@gk.compile
def step(x, y):
    optimizer.zero_grad()
    loss = gk.nn.functional.cross_entropy(model(x)[:, 1:], y)
    loss.backward()
    optimizer.step()
    return loss

def peek(x):
    return x.sum().item()
"""
STEP = "model.py:step", "--input", "f32[8,784]", "--input", "int64[ 8 ]"


@pytest.fixture(autouse=True)
def files(run, tmp_path):
    (tmp_path / "quits.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()\nraise SystemExit(0)")
    (tmp_path / "model.py").write_text(MODEL)


def test_every_stage_prints_and_graph_stages_parse_back(run):
    texts = {stage: run("dump", *STEP, "--after", stage)[1] for stage in STAGES}
    for stage in STAGES[: STAGES.index("loops")]:
        assert parse_graph(texts[stage]).nodes and '"model.py":10' in texts[stage]
    assert "%0.weight:" in texts["trace"] and "@GRAD" not in texts["trace"]
    assert all(word in texts["backward"] for word in ("%0.weight@GRAD", "%offset@GRAD", "absent(", "= cross_entropy("))
    assert "zero_init(" in texts["zero-init"] and "= cross_entropy(" not in texts["simplify"]
    assert (
        "kernel 1 {" in texts["fuse"] and " in b0" in texts["alias"] and re.search(r"temporary \d+ \+", texts["memory"])
    )
    assert "sum of p" in texts["loops"] and "define i32 @k0" in texts["llvm"] and "k0:" in texts["asm"]
    assert run("dump", *STEP, "--after", "memory")[1] == texts["memory"]


def test_a_module_can_be_dumped(run):
    status, out, _ = run("dump", "model.py:model", "--input", "f32[8,784]")
    assert status == 0 and [node.op.name for node in parse_graph(out).nodes].count("matmul") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.py"], "such as model.py:step"),
        (["other.py:step"], "no file 'other.py'"),
        (["quits.py:step"], "quits.py:3: SystemExit"),
        (["model.py:nothing"], "defines no 'nothing'"),
        (["model.py:optimizer"], "must be a function"),
        (["model.py:model", "--input", "f31[2]"], "is not a type"),
        (["model.py:model", "--input", "f32[99999,99999,99999]"], "larger than"),
        (["model.py:step", "--input", "f32[8,7]", "--input", "i64[8]"], r"model.py:10: .*\[8, 7\]"),
        (["model.py:model"], "give one --input"),
        ([*STEP, "--after", "sass"], "its stages are trace, backward, zero-init"),
        ([*STEP, "--format", "png"], "the formats are text, json"),
        ([*STEP, "--diff"], "trace is the first stage"),
        ([*STEP, "--after", "asm", "--format", "dot"], "takes --after trace, "),
        ([*STEP, "--backward"], "a backward pass of its own"),
        ([*STEP, "-o", "model.py"], "would destroy"),
        (["model.py:peek", "--input", "f32[]"], r"model.py:16: item\(\)"),
    ],
)
def test_a_bad_dump_gets_one_line(run, arguments, message):
    status, out, err = run("dump", *arguments)
    assert (status, out) == (1, "") and re.fullmatch(f"(noise\n)?gradkiln: .*{message}.*\n", err)


@pytest.mark.parametrize("spec", ["float32[8, 784]", " F32[8,784,] ", "torch.float(8, 784)", "fp32[8x784]", "x.npy"])
def test_spellings_of_an_input_mean_the_same(run, spec):
    np.save("x.npy", np.ones((8, 784), np.float32))
    assert run("dump", "model.py:model", "--input", spec) == run("dump", "model.py:model", "--input", "f32[8,784]")


def test_text_shows_source_lines_and_where_gradients_come_from(run):
    text = run("dump", *STEP, "--after", "backward")[1]
    assert "  # optimizer.step()\n" in text and 'at "model.py":10 in "model.1" gradient_of "relu"' in text
    assert 'in "optimizer.0.weight"' in text and "\x1b" not in text
    assert any(node.location.gradient_of == "relu" for node in parse_graph(text).nodes)


def test_backward_is_added_to_a_forward_function_or_to_its_text(run):
    module = "model.py:model", "--input", "f32[8,784]"
    text = run("dump", *module, "--backward")[1]
    assert all(name in text for name in ("input %output@GRAD", "%input@GRAD", "%0.weight@GRAD"))
    assert "@GRAD" not in run("dump", *module, "--backward", "--after", "trace")[1]
    run("dump", *module, "-o", "model.ir")
    assert "%0.weight@GRAD" in run("dump", "model.ir", "--backward")[1]


def test_a_diff_shows_only_what_the_stage_changed(run):
    lines = run("dump", *STEP, "--after", "zero-init", "--diff")[1].splitlines()
    changed = [line for line in lines[2:] if line[0] in "+-"]
    assert lines[:2] == ["--- backward", "+++ zero-init"] and len(changed) <= 4
    assert [line[0] for line in changed if re.search(r"absent\(|zero_init\(", line)] == ["-", "+"]


def test_an_artifact_is_dumped_from_its_ir(run):
    run("compile", *STEP, "-o", "m.gk", "--target", WIDEST)
    assert (
        "%optimizer.param_groups.0.lr" in run("dump", "m.gk")[1] and "k0:" in run("dump", "m.gk", "--after", "asm")[1]
    )
    assert "its stages are simplify, fuse" in run("dump", "m.gk", "--after", "trace")[2]


def test_json_describes_the_graph_of_the_text(run):
    run("dump", *STEP, "--after", "memory", "-o", "graph.json")
    data, graph = json.loads(Path("graph.json").read_text()), parse_graph(run("dump", *STEP, "--after", "memory")[1])
    assert [(node["op"], node["kernel"]) for node in data["nodes"]] == [(n.op.name, n.kernel) for n in graph.nodes]
    assert max(b["offset"] + b["bytes"] for b in data["buffers"] if b["kernels"]) == graph.arena_bytes()
    assert data["nodes"][-1]["location"]["source"] == "optimizer.step()" and len(data["writes"]) == 4


@pytest.mark.parametrize("stage", ["backward", "memory"])
def test_graphviz_draws_names_as_text(run, stage):
    dot, name = shutil.which("dot") or pytest.skip("Graphviz is not installed"), '"]; x [label="<b>&lt;\\N \\'
    Path("model.py").write_text(MODEL.replace('"offset"', repr(name)))
    text = run("dump", *STEP, "--after", stage, "--format", "dot")[1]
    done = subprocess.run([dot, "-Tsvg"], input=text, capture_output=True, text=True, check=True)
    texts = [element.text for element in ElementTree.fromstring(done.stdout).iterfind(".//{*}text")]
    assert not done.stderr and any(text.startswith(f"{name} f32[10]") for text in texts)
    assert ("kernel 0" if stage == "memory" else "model.1 (backward)") in texts


def test_text_is_the_same_in_another_process_and_coloured_only_on_a_terminal(run):
    ours, theirs = pty.openpty()
    command, data = [sys.executable, "-m", "gradkiln", "dump", *STEP, "--after", "memory"], b""
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", "PYTHONHASHSEED": "7"}
    with subprocess.Popen(command, stdout=theirs, env=environment), contextlib.suppress(OSError):
        os.close(theirs)
        while chunk := os.read(ours, 1 << 16):
            data += chunk
    os.close(ours)
    text = data.decode().replace("\r\n", "\n")
    assert "\x1b[" in text and re.sub(r"\x1b\[\d+m", "", text) == run(*command[3:])[1]


def test_a_closed_pipe_is_quiet():
    command = [sys.executable, "-m", "gradkiln", "dump", *STEP, "--after", "llvm"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"noise\n"


def test_the_environment_dumps_everything_that_is_compiled(monkeypatch):
    monkeypatch.setenv("GRADKILN_DUMP", "dumps")
    model = gk.compile(gk.nn.Linear(600, 600).requires_grad_(False), freeze=True)
    model(gk.ones(2, 600, requires_grad=True)).sum().backward()
    first, second = sorted(Path("dumps").iterdir())
    assert first.name == "000-Linear.forward" and second.name.startswith("001-")
    names = sorted(path.stem for path in first.iterdir())
    assert names == [*(f"{number:02}-{stage}" for number, stage in enumerate(STAGES)), "view"]
    assert parse_graph(text := (first / "07-memory.ir").read_text()).nodes and "too large to show" in text
    monkeypatch.setenv("GRADKILN_DUMP", "model.py")
    with pytest.raises(RuntimeError, match="cannot write to GRADKILN_DUMP"):
        model(gk.ones(600))
