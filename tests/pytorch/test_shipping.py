"""PyTorch's modules and exported programs become artifacts and C libraries, from Python and from the command line."""

from pathlib import Path

import numpy as np
import pytest
from exporting import WIDEST

import gradkiln as gk

torch = pytest.importorskip("torch")

HERE = "--target", WIDEST
SOURCE = """\
import torch

class Net(torch.nn.Module):
    def __init__(self, width=3):
        super().__init__()
        torch.manual_seed(0)
        self.head = torch.nn.Linear(width, 2)
        self.register_buffer("positions", torch.randn(16, width))

    def forward(self, x, unused=None, mask=None, scale=1):
        y = self.head(x + self.positions[: x.shape[1]]) * scale
        return {"hidden": y, "pooled": (y if mask is None else y * mask[..., None]).sum(1)}

def make(pretrained=False):
    return Net().eval()

model = make()
"""
exec(SOURCE, SCOPE := {"__name__": __name__})
MODEL = SCOPE["model"]


def inputs(batch, length):
    x = torch.randn(batch, length, 3, generator=torch.Generator().manual_seed(length))
    return x, (x[..., 0] > 0).long()


def assert_agrees(program, batch, length, scale=1):
    x, mask = inputs(batch, length)
    results = {key: torch.from_numpy(value) for key, value in program(x, mask).items()}
    torch.testing.assert_close(results, MODEL(x, mask=mask, scale=scale))


def exported(path, *args, **options):
    gk.aot.export(*args, path=path / "m.gk", targets=WIDEST, **options)
    return gk.aot.load(path / "m.gk")


@pytest.fixture(scope="module")
def program():
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=12)
    shapes = {"x": {0: batch, 1: length}, "mask": {0: batch, 1: length}, "scale": None}
    x, mask = inputs(2, 5)
    return torch.export.export(MODEL, (x,), {"mask": mask, "scale": 2}, dynamic_shapes=shapes)


@pytest.fixture
def files(run, program):
    torch.export.save(program, "m.pt2")
    Path("model.py").write_text(SOURCE)
    x, mask = inputs(3, 4)
    np.save("x.npy", x), np.save("mask.npy", mask)


@pytest.mark.parametrize("Dim", [gk.aot.Dim, torch.export.Dim], ids=["ours", "theirs"])
def test_a_module_is_exported_with_either_librarys_dims(tmp_path, Dim):
    axes = {0: Dim("batch", min=1, max=8), 1: Dim("length")}
    examples = dict(zip(["x", "mask"], inputs(2, 5), strict=True), scale=3)
    loaded = exported(tmp_path, MODEL, examples, dynamic_shapes={"x": axes, "mask": axes})
    for sizes in (1, 1), (8, 16), (3, 7):
        assert_agrees(loaded, *sizes, scale=3)
    with pytest.raises(ValueError, match=r"\(length\) to be .* 16, but it is 17"):
        loaded(*inputs(1, 17))
    assert sorted(loaded.state_dict()) == sorted(MODEL.state_dict())


def test_a_range_that_the_model_narrows_gets_advice(tmp_path):
    with pytest.raises(gk.aot.ConstraintViolationError, match=r"write Dim\('n', min=1, max=16\)"):
        exported(tmp_path, MODEL, inputs(2, 5)[0], dynamic_shapes=({1: torch.export.Dim("n", min=1, max=99)},))
    assert not list(tmp_path.iterdir())


def test_pytorchs_derived_dims_and_hints_serve_any_function(tmp_path):
    Dim = torch.export.Dim
    shapes = {"x": (2 * Dim("half", max=4) + 1, Dim.DYNAMIC(max=6), Dim.STATIC)}
    loaded = exported(
        tmp_path, lambda *, x: x * 2, {"x": torch.ones(3, 2, 1, dtype=torch.bfloat16)}, dynamic_shapes=shapes
    )
    assert loaded(torch.ones(9, 6, 1, dtype=torch.bfloat16)).astype("f4").sum() == 108
    for shape in (4, 2, 1), (11, 2, 1), (3, 7, 1), (3, 2, 2):
        with pytest.raises(ValueError, match="expected x"):
            loaded(torch.ones(shape, dtype=torch.bfloat16))


def test_what_the_models_python_decided_is_checked(tmp_path):
    class Choosy(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 else x - 1

    loaded = exported(tmp_path, Choosy(), torch.ones(4), dynamic_shapes=({0: gk.aot.Dim("n")},))
    assert loaded(torch.ones(5)).tolist() == [2] * 5
    with pytest.raises(ValueError, match="needs"):
        loaded(torch.ones(6))


def test_an_integer_argument_varies(tmp_path):
    class Head(torch.nn.Module):
        def forward(self, x, count):
            return x[:count] * 2

    loaded = exported(tmp_path, Head(), (torch.ones(9), 4), dynamic_shapes=(None, gk.aot.Dim("count", max=8)))
    assert loaded(torch.arange(9.0), 3).tolist() == [0, 2, 4]


def test_an_exported_program_brings_its_examples_and_ranges(tmp_path, program):
    torch.export.save(program, tmp_path / "m.pt2")
    gk.aot.export(tmp_path / "m.pt2", tmp_path / "m.gk", targets=WIDEST)
    loaded = gk.aot.load(tmp_path / "m.gk")
    for sizes in (1, 1), (30, 12):
        assert_agrees(loaded, *sizes, scale=2)
    with pytest.raises(ValueError, match="12, but it is 13"):
        loaded(*inputs(1, 13))


def test_entry_points_share_what_their_models_do(tmp_path, program):
    x, mask = inputs(2, 5)
    loaded = exported(tmp_path, {"head": (MODEL.head, x), "whole": (MODEL, (x,)), "program": program})
    assert sorted(loaded.state_dict()) == sorted(MODEL.state_dict())
    assert_agrees(loaded["program"], 1, 3, scale=2)
    loaded.load_state_dict({"head.weight": torch.zeros(2, 3), "head.bias": torch.ones(2)}, strict=False)
    assert (loaded["head"](x) == 1).all() and (loaded["whole"](x)["hidden"] == 1).all()
    assert (loaded["program"](x, mask)["hidden"] == 2).all()


def test_a_file_compiles_with_its_own_ranges_or_with_others(run, files):
    status, out, _ = run("compile", "m.pt2", "-o", "m.gk", *HERE)
    assert status == 0 and out.startswith("x.shape[0] is at least 0\nx.shape[1] is from 0 to 12\n")
    assert_agrees(gk.aot.load("m.gk"), 1, 1, scale=2)
    assert gk.aot.load("m.gk").frozen
    assert "input %mask: i64[1,x_shape_1]" in run("dump", "m.pt2", "--dim", "x.shape[0]=1")[1]
    assert "input %x: f32[4,n,3]" in run("dump", "m.pt2", "--input", "mask=i64[4,n=1..8]")[1]
    assert "head.weight@GRAD" in run("dump", "m.pt2", "--backward")[1]
    assert "main at x.shape[0]=2, x.shape[1]=5: median" in run("bench", "m.pt2", "--seconds", "0")[1]


@pytest.mark.parametrize(
    "arguments",
    [
        ("m.pt2", "mask=mask.npy", "x=x.npy"),
        ("model.py:make", "x.npy", "mask=mask.npy", "scale=2"),
        (
            "model.py:Net(width=3)",
            "x.npy",
            "mask.npy",
            "--input=f32[3,n,3]",
            "--input=mask=i64[3,n]",
            "--input=scale=2",
        ),
    ],
)
def test_run_gives_pytorchs_results(run, files, arguments):
    assert run("run", *arguments, "-o", "out.npz") == (0, "output.hidden: f32[3,4,2]\noutput.pooled: f32[3,2]\n", "")
    x, mask = inputs(3, 4)
    np.testing.assert_allclose(np.load("out.npz")["output.pooled"], MODEL(x, None, mask, 2)["pooled"].detach(), 1e-5)


def test_a_module_becomes_a_library_whose_tensors_have_its_names(run, files):
    specs = "--input", "f32[1,n=1..16,3]", "--input", "mask=i64[1,n]"
    assert run("compile", "model.py:model", *specs, "--emit", "c", "-o", "lib", *HERE)[0] == 0
    header = Path("lib/model.h").read_text()
    assert 'inputs[1]: i64[1,n] "mask"' in header and 'outputs[1]: f32[1,2] "output.pooled"' in header


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("m.pt2", "--dim", "x.shape[1]=1..99"), "write 'x.shape[1]=1..12'"),
        (("m.pt2", "--dim", "n=3"), "no size 'n' to choose; it has x.shape[0], x.shape[1]"),
        (("m.pt2", "--input", "f64[2,5,3]"), "'x' was exported as f32[?,?,3]"),
        (("m.pt2", "--input", "f32[2,5,4]"), "fixed at export as 3, but is 4"),
        (("m.pt2", "--input", "ids=i64[2]"), "no input 'ids', only (x, mask)"),
        (("m.pt2", "--input", "scale=3"), "not exported with scale=3"),
        (("missing.pt2",), "missing.pt2: No such file"),
        (("model.py:model",), "give one --input"),
        (("model.py:model", "--input", "ids=i64[2]"), "for each of (x, unused, mask, scale)"),
        (("model.py:model", "--input", "f32[1,n=1..99@8,3]"), "write n=1..16"),
        (("model.py:Net(open)", "--input", "f32[1,2,3]"), "must be literals"),
        (("model.py:Net", "--input", "f32[1,2,3]"), "write 'model.py:Net()'"),
    ],
)
def test_a_mistake_gets_one_line_and_nothing_is_written(run, files, arguments, message):
    status, out, err = run("compile", *arguments, "-o", "m.gk")
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err and not Path("m.gk").exists()


def test_a_damaged_file_is_refused(run, files):
    whole = Path("m.pt2").read_bytes()
    weight = whole.index(MODEL.positions.numpy().tobytes())
    torch.save(MODEL.state_dict(), "weights")
    damaged = {
        "cut short": whole[: len(whole) // 2],
        "not a .pt2 file": b"version https://git-lfs.github.com/spec/v1\n",
        "is damaged": whole[:weight] + b"1234" + whole[weight + 4 :],
        "written by torch.save": Path("weights").read_bytes(),
    }
    for message, contents in damaged.items():
        Path("bad.PT2").write_bytes(contents)
        status, _, err = run("dump", "bad.PT2")
        assert (status, err.count("\n")) == (1, 1) and message in err


def test_a_misnamed_file_is_not_read(run, files):
    Path("m.pt2").rename("m.pt")
    for command in "dump", "run":
        assert "if you trust it, give it the suffix .pt2" in run(command, "m.pt")[2]


def test_a_model_that_is_still_training_is_pointed_out(run):
    status, _, err = run("bench", "torch.nn:Dropout()", "--input", "f32[4]", "--seconds", "0")
    assert status == 0 and "call its eval()" in err


def test_the_source_is_not_written_over(run, files):
    for target, option in ("m.pt2", "--save"), ("model.py:model", "-o"):
        assert "would destroy an input" in run("run", target, "x.npy", "mask=mask.npy", option, target.split(":")[0])[2]
