"""`gradkiln demo`, and what all commands have in common."""

import math
import os
import re

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.cli import demo
from gradkiln.cli.main import main
from gradkiln.runtime.targets import runnable_targets

VERSE = "so much depends upon a red wheel barrow é\n" * 30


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


@pytest.fixture
def join(tmp_path):
    (tmp_path / "f.py").write_text("def join(x, y):\n    return (x * y[:, None]).sum(1)")
    return "f.py:join"


def assert_serves_its_range(path):
    program = gk.aot.load(path)
    for n, width in (1, 3), (64, 0), (5, 40):
        assert program(np.ones((n, width), "f4"), np.full(n, 2, "f4")).tolist() == [2 * width] * n
    for rows, count in (65, 65), (3, 4):
        with pytest.raises(ValueError, match=f"but it is {count}"):
            program(np.ones((rows, 2), "f4"), np.ones(count, "f4"))


@pytest.mark.parametrize(
    "inputs",
    [
        ("--input", "f32[N=1..64,w]", "--input", "f32[N]"),
        ("--input", "F32( N, w, )", "--input", "f32[N]", "--dim", "N = 1 .. 64 @ 8"),
    ],
)
def test_a_name_in_an_input_is_a_size_that_varies(run, join, inputs):
    status, out, _ = run("compile", join, *inputs, "--target", runnable_targets()[-1], "-o", "f.gk")
    assert status == 0 and out.startswith("N is from 1 to 64\nw is at least 0\n")
    assert_serves_its_range("f.gk")


def test_a_dump_with_symbols_compiles(run, join):
    inputs = "--input", "f32[n=1..64@8,w]", "--input", "f32[n]"
    assert "%x@GRAD: f32[n,w]" in run("dump", join, *inputs, "--backward")[1]
    assert run("dump", join, *inputs, "-o", "f.ir")[0] == 0
    text = run("dump", "f.ir")[1]
    assert "symbol n(min=1, max=64, hint=8)" in text and "input %x: f32[n,w]" in text
    assert run("compile", "f.ir", "--target", runnable_targets()[-1], "-o", "f.gk")[0] == 0
    assert_serves_its_range("f.gk")


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("n=64..1", "is empty"),
        ("n=1...4", "such as n=8 or n=1..512"),
        ("n=-1..4", "such as n=8 or n=1..512"),
        ("n=1..9999999999999", "such as n=8 or n=1..512"),
        ("1..4", "expected a name"),
        ("n=", "expected a name"),
        ("n=1..4@5", "outside the range"),
    ],
)
def test_a_malformed_range_is_refused(run, join, capsys, size, message):
    status, out, err = run("dump", join, "--input", f"f32[{size},2]", "--input", "f32[n]")
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err
    with pytest.raises(SystemExit, match="2"):
        main(["dump", join, f"--dim={size}"])
    assert message in capsys.readouterr().err


def test_commands_take_names_that_are_not_utf8(run, tmp_path, monkeypatch):
    name, target = os.fsdecode(b"caf\xe9"), ("--target", runnable_targets()[-1])
    (tmp_path / f"{name}.py").write_text("def pick(index):\n    return index[index]")
    np.save(tmp_path / f"{name}.npy", [0])
    monkeypatch.setenv("GRADKILN_CACHE_DIR", f"{name}.cache")
    for *command, shown in (
        ("dump", f"{name}.py:pick", "--input", f"{name}.npy", r'at "caf\udce9.py":2'),
        ("dump", f"{name}.py:pick", "--input", f"{name}.npy", "-o", f"{name}.html", ""),
        ("compile", f"{name}.py:pick", "--input", f"{name}.npy", *target, "-o", f"{name}.gk", r"caf\udce9.gk: "),
        ("compile", f"{name}.gk", *target, "--emit", "c", "-o", name, r"caf\udce9/model.h: "),
        ("inspect", f"{name}.gk", "entry point main"),
        ("run", f"{name}.gk", f"{name}.npy", "-o", f"{name}.npz", "--save", f"{name}.gk", "output: i64[1]"),
        ("bench", f"{name}.gk", "--seconds", "0", "median"),
        ("cache", "info", r"caf\udce9.cache: "),
    ):
        status, out, err = run(*command)
        assert (status, err) == (0, "") and shown in out, command
    assert (tmp_path / f"{name}.html").exists() and np.load(tmp_path / f"{name}.npz")["output"] == 0
