"""`gradkiln compile`, `run`, `bench` and `inspect`."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from exporting import WIDEST

import gradkiln as gk
from gradkiln.runtime import executable
from gradkiln.runtime.targets import TARGETS, host_family

MODEL = """\
import gradkiln as gk
model = gk.nn.Linear(3, 2)
gk.nn.init.ones_(model.weight), gk.nn.init.zeros_(model.bias)
total = gk.zeros(3)
entries = {"add": (total.add_, gk.zeros(3)), "read": (lambda: {"sum": total.sum()}, ())}
"""
IR = "graph {\n  input %x: f32[2,3]\n  %y: f32[2,3] = add(%x, %x)\n  write %x = %y\n  return %y\n}\n"
X = np.arange(6, dtype=np.float32).reshape(2, 3)
HERE = "--target", WIDEST


@pytest.fixture(autouse=True)
def files(run):
    Path("zoo_of_models").mkdir()
    for path in ("model.py", "zoo_of_models/small.py"):
        Path(path).write_text(MODEL)
    np.save("x.npy", np.asfortranarray(X.astype(">f4"))), np.save("row.npy", X[1])


@pytest.mark.parametrize(
    ("target", "spec"), [("model.py:model", "float32[2, 3]"), ("zoo_of_models.small:model", "x.npy")]
)
def test_a_module_is_compiled_run_and_timed(run, target, spec):
    assert run("compile", target, "--input", spec, "--freeze", "-o", "m.gk", *HERE)[0] == 0
    assert run("run", "m.gk", "-o", "out.npz", "x.npy") == (0, "output: f32[2,2]\n", "")
    assert np.load("out.npz")["output"].tolist() == [[3, 3], [12, 12]]
    assert re.search(r"main: median [\d.]+ ms", run("bench", "m.gk", "--seconds", "0.01")[1])
    with mock.patch.object(executable, "load_object") as load:
        status, out, _ = run("inspect", "m.gk")
    assert status == 0 and not load.called and "input input: f32[2,3]" in out and "2 frozen" in out


def test_state_is_kept_only_where_it_is_saved(run):
    run("compile", "model.py:entries", "-o", "m.gk", *HERE)
    for saving in ([], ["--save", "m.gk"], ["--save", "m.gk"]):
        run("run", "m.gk", "--entry", "add", "row.npy", *saving)
    assert run("run", "m.gk", "--entry", "read")[1] == "output.sum: f32[] = 24.\n"


@pytest.mark.parametrize("encoded", [IR.encode(), IR.replace("\n", "\r\n").replace("  ", "\t").encode("utf-8-sig")])
def test_ir_text_is_compiled(run, encoded):
    Path("double.ir").write_bytes(encoded)
    run("compile", "double.ir", "-o", "m.gk", *HERE), run("run", "m.gk", "x.npy", "-o", "out.npz")
    assert all(np.array_equal(np.load("out.npz")[name], 2 * X) for name in ("output", "input.x"))


@pytest.mark.parametrize("stage", ["backward", "simplify", "memory"])
def test_a_dump_compiles(run, stage):
    Path("f.py").write_text("import gradkiln as gk\nf = lambda x: (x.t() @ x.softmax(0) + gk.tensor([1., 2, 3])).t()")
    Path("f.ir").write_text(run("dump", "f.py:f", "--input", "x.npy", "--after", stage)[1])
    run("compile", "f.ir", "-o", "m.gk", *HERE)
    x = gk.tensor(X)
    assert gk.aot.load("m.gk")(x).allclose(x.t() @ x.softmax(0) + gk.tensor([1.0, 2, 3]))


def test_the_error_for_another_processor_gives_the_command_that_mends_it(run):
    other = next(name for name in TARGETS if name not in host_family())
    run("compile", "model.py:model", "--input", "x.npy", "--freeze", "-o", "m.gk", "--target", other)
    status, _, err = run("run", "m.gk", "x.npy")
    assert status == 1 and f"it has code for {other}" in err and other in run("inspect", "m.gk")[1]
    assert run(*re.search("`gradkiln (.*)`", err)[1].split())[0] == 0
    assert gk.aot.load("m.gk")(X).tolist() == [[3, 3], [12, 12]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile model.py:model --input x.npy", "say where to write"),
        ("compile model.py:model -o n.gk", r"one --input.* for each of \(input\)"),
        ("compile model.py:model --input f32[None,None,3] -o n.gk", "give each size that varies a name"),
        ("compile model.py:model --input x.npy -o model.py", "would destroy"),
        ("run m.gk --entry read -o m.gk", "would destroy"),
        ("compile model.py:model -o n.gk --target z80", "the targets are x86-64-v2"),
        ("compile model.py:nothing -o n.gk", "its functions and modules are model"),
        ("compile no.such:model -o n.gk", "No module named 'no'"),
        ("compile n.gk", "does not exist"),
        ("compile x.npy -o n.gk", "neither an artifact nor IR text"),
        ("compile m.gk --input x.npy", "leave out --input"),
        ("compile m.gk --freeze", "needs the Python source"),
        ("compile m.gk -o missing/n.gk", "does not exist"),
        ("compile m.gk --emit c -o lib --name a-b", "C identifier"),
        ("compile m.gk --emit c -o lib --name pthread", "other than main, gradkiln, pthread"),
        ("compile m.gk --emit c -o lib --target aarch64,x86-64-v2", "one architecture"),
        ("run m.gk", "--entry: 'add', 'read'"),
        ("run m.gk --entry add", "takes 1 .npy file, but got 0"),
        ("run m.gk --entry add x.npy", r"float32\[3\], but got float32\[2, 3\]"),
        ("run m.gk --entry add model.py", "as a .npy file"),
        ("run n.gk", "n.gk: No such file"),
        ("inspect model.py", "does not begin as"),
    ],
)
def test_a_mistake_gets_one_line(run, command, message):
    run("compile", "model.py:entries", "-o", "m.gk", *HERE)
    status, out, err = run(*command.split())
    assert (status, out) == (1, "") and re.fullmatch(f"gradkiln: .*{message}.*\n", err) and not Path("n.gk").exists()


VARYING = """\
import gradkiln as gk
def tail(x, start):
    return x.narrow(0, start, x.shape[0] - start) * 2, x.shape[0]
entries = {"tail": (tail, (gk.zeros(4, 3), 1), ({0: gk.aot.Dim("rows", min=1, max=64)}, gk.aot.Dim("start")))}
"""


def test_an_artifact_whose_sizes_vary_is_described_run_and_timed(run):
    Path("varying.py").write_text(VARYING)
    assert run("compile", "varying.py:entries", "-o", "m.gk", *HERE)[0] == 0
    lines = run("inspect", "m.gk")[1].splitlines()
    assert lines[0].startswith("format 2,") and {"  input x: f32[rows,3]", "  input start: int"} <= set(lines)
    assert "  x.shape[0] (rows) is from 1 to 64, and 4 in the example" in lines
    assert any(re.fullmatch(r"  .*varying.py:3 needs .*start.*", line) for line in lines)
    assert run("run", "m.gk", "x.npy", "1") == (0, "output.0: f32[1,3] = [[ 6.  8. 10.]]\noutput.1: i64[] = 2\n", "")
    status, _, error = run("run", "m.gk", "x.npy", "3")
    assert status == 1 and "x.shape[0] (rows) = 2, start = 3" in error
    assert "start is an integer, but x.npy has the shape [2, 3]" in run("run", "m.gk", "x.npy", "x.npy")[2]
    for options, said in (
        ([], "tail at rows=4, start=1: median"),
        (["x.npy", "0"], "tail at rows=2, start=0: median"),
        (["--dim", "rows=33"], "tail at rows=33, start=1: median"),
        (["--dim", "rows=65"], "to be from 1 to 64, but it is 65"),
        (["--dim", "rows=2..4"], "timed at one size"),
        (["--dim", "n=2"], "no size 'n' to choose; it has ['rows', 'start']"),
        (["x.npy", "0", "--dim", "rows=2"], "which have their sizes"),
    ):
        assert said in "".join(run("bench", "m.gk", *options, "--seconds", "0")[1:])


def test_ir_text_with_symbols_is_compiled(run):
    symbols = '  symbol n(min=0, max=8, hint=4)\n  require n != 3 else "no {} rows"\n'
    Path("g.ir").write_text(IR.replace("[2,", "[n,").replace("\n", f"\n{symbols}", 1))
    assert run("compile", "g.ir", "-o", "m.gk", *HERE)[0] == 0
    assert run("run", "m.gk", "x.npy", "-o", "out.npz")[0] == 0 and (np.load("out.npz")["input.x"] == 2 * X).all()
    with pytest.raises(ValueError, match=r"^main: no 3 rows, with x.shape\[0\] \(n\) = 3$"):
        gk.aot.load("m.gk")(np.zeros((3, 3), np.float32))
    Path("g.ir").write_text(IR.replace("\n", f"\n{symbols}", 1))
    assert "no input gives n its value" in run("compile", "g.ir", "-o", "m.gk", *HERE)[2]


@pytest.mark.parametrize(
    ("size", "line", "message"),
    [
        ("n", f'require n < {10**30} else "why"', "too large for the arithmetic on sizes"),
        (f"{2**50}*n", "", "with a number over"),
        (f"m-{2**50}", f"symbol m(min={2**50}, max={2**51}, hint={2**50})", "with a number over"),
    ],
)
def test_numbers_that_no_artifact_holds_are_refused(run, size, line, message):
    lines = "symbol n(min=0, max=8, hint=0)", line, f"input %x: f32[{size}]", "input %y: f32[n]", "return %x"
    Path("g.ir").write_text("\n".join(["graph {", *lines, "}"]))
    status, _, error = run("compile", "g.ir", "-o", "m.gk", *HERE)
    assert status == 1 and message in error and not Path("m.gk").exists()


def test_any_text_can_be_a_message(run):
    text = r'"a\u0000\u001b\ud800 %s"'
    lines = "symbol n(min=0, max=8, hint=4)", f"require n != 3 else {text}", "input %i: i64[n]", "input %ok: bool[n]"
    check = f'check(%ok, %i, error="IndexError", message={text})'
    Path("g.ir").write_text("\n".join(["graph {", *lines, check, "return %i", "}"]))
    assert run("compile", "g.ir", "-o", "m.gk", *HERE)[0] == 0
    for count, error in ((3, ValueError), (2, IndexError)):
        with pytest.raises(error, match=re.escape(r"a\x00\x1b\ud800 %s")):
            gk.aot.load("m.gk")(np.zeros(count, np.int64), np.zeros(count, bool))


@pytest.mark.parametrize(("body", "others"), [("x + y", ["--input", "f32[7]"]), ("x + table", [])])
def test_a_size_is_not_advised_to_be_one_merely_because_that_broadcasts(run, body, others):
    Path("adding.py").write_text(f"import gradkiln as gk\ntable = gk.ones(7)\ndef f(x, y=None): return {body}\n")
    status, _, err = run("compile", "adding.py:f", "--input", "f32[n=1..64]", *others, "-o", "m.gk")
    assert status == 1 and err.endswith("write n=7\n")


def test_inputs_are_given_by_name(run):
    Path("named.py").write_text("def f(x, unused=None, *, row, times=1): return x * times - row\n")
    assert run("run", "named.py:f", "row=row.npy", "times=2", "x.npy", "-o", "out.npz", "--save", "m.gk")[0] == 0
    assert np.array_equal(np.load("out.npz")["output"], 2 * X - X[1])
    Path("x.npy").rename("lr=1.npy")
    assert run("run", "m.gk", "x=lr=1.npy", "row=row.npy")[0] == run("run", "m.gk", "row.npy", "x=lr=1.npy")[0] == 0
    assert run("run", "model.py:model", "lr=1.npy")[1].startswith("output: f32[2,2] = [[ 3.  3.]")
    assert "'row' is given twice" in run("run", "m.gk", "row=row.npy", "row=row.npy")[2]


def test_python_is_run_and_timed_without_an_artifact(run):
    assert run("run", "model.py:entries", "row.npy", "--entry", "add")[1] == "output: f32[3] = [3. 4. 5.]\n"
    assert "main at n=9: median" in run("bench", "model.py:model", "--input", "f32[n=1..64@9,3]", "--seconds", "0")[1]
    assert "f32[4,5]" in run("dump", "gradkiln.nn:Linear(3, 5, bias=False)", "--input", "f32[4,3]")[1]
