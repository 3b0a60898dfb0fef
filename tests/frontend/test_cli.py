"""`gradkiln demo` and `gradkiln dump`."""

import math
import re

import pytest

from gradkiln.cli import demo
from gradkiln.cli.dump import STAGES
from gradkiln.ir.parser import parse_graph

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
VERSE = "so much depends upon a red wheel barrow é\n" * 30


@pytest.fixture(autouse=True)
def files(run, tmp_path):
    (tmp_path / "quits.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()\nraise SystemExit(0)")
    (tmp_path / "model.py").write_text(MODEL)


def test_the_demo_learns_with_one_trace(run, tmp_path):
    (tmp_path / "verse.txt").write_text(VERSE, encoding="utf-8")
    status, out, _ = run("demo", "--text", "verse.txt", "--steps", "60")
    assert status == 0 and "1 trace in all" in out and re.search(r"eager [\d.]+ ms, compiled [\d.]+ ms", out)
    assert float(re.fullmatch(r"validation loss ([\d.]+)", out.splitlines()[-1])[1]) < math.log(len(set(VERSE))) / 3


def test_the_schedule_warms_up_and_decays():
    rates = [demo.learning_rate(step, 1101) for step in (0, 99, 100, 600, 1100)]
    assert rates == pytest.approx([1e-5, 1e-3, 1e-3, 5.5e-4, 1e-4])


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "windows.txt").write_bytes(VERSE.replace("\n", "\r\n").replace("é", "e\u0301").encode("utf-8-sig"))
    assert demo.read_text(tmp_path / "windows.txt") == VERSE and len(demo.read_text(None)) > 100_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (VERSE.encode("latin-1"), "not UTF-8"),
        (("plain " * 200).encode("utf-16-le"), "not UTF-8"),
        (b"short", "only 5 characters"),
    ],
)
def test_an_unusable_text_gets_one_line(run, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    status, out, err = run("demo", "--text", "text.txt")
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err and "text.txt" in err


def test_every_stage_prints_and_graph_stages_parse_back(run):
    texts = {stage: run("dump", *STEP, "--after", stage)[1] for stage in STAGES}
    for stage in STAGES[: STAGES.index("loops")]:
        assert parse_graph(texts[stage]).nodes and '"model.py":10' in texts[stage]
    assert "%0.weight:" in texts["trace"] and "@GRAD" not in texts["trace"]
    assert all(word in texts["backward"] for word in ("%0.weight@GRAD", "%offset@GRAD", "absent(", "cross_entropy("))
    assert "zero_init(" in texts["zero-init"] and "cross_entropy(" not in texts["simplify"]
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
        (["model.py:peek", "--input", "f32[]"], r"model.py:16: item\(\)"),
    ],
)
def test_a_bad_dump_gets_one_line(run, arguments, message):
    status, out, err = run("dump", *arguments)
    assert (status, out) == (1, "") and re.fullmatch(f"(noise\n)?gradkiln: .*{message}.*\n", err)
