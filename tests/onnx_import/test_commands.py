"""ONNX files on the command line, up to real models."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from comparing import assert_same
from onnx_models import by_onnxruntime, normal, parsed, relative_error

import gradkiln as gk

ROOT = Path(__file__).parents[2]
DIMS = "--dim", "batch=2", "--dim", "past + 1 = 4"


@pytest.fixture
def model():
    text = 'g (float[batch,"past + 1",3] x) => (float[?,?,2] y) { ["/fc/MatMul"] y = MatMul(x, w) }'
    onnx.save(proto := parsed(text, 17, {"w": normal(3, 2)}), "m.onnx")
    onnx.save(parsed("g (float[?] x, int64[2] to) => (float[?,?] y) { y = Reshape(x, to) }"), "shaped.ONNX")
    np.save("x.npy", normal(2, 4, 3))
    np.save("flat.npy", normal(6))
    np.save("to.npy", [3, 2])
    return proto


def test_compile_dump_bench_and_run(run, model):
    assert run("compile", "m.onnx", *DIMS, "-o", "m.gk")[0] == run("run", "m.onnx", "x.npy", "-o", "y.npz")[0] == 0
    results = gk.aot.load("m.gk")(normal(2, 4, 3)), np.load("y.npz")["output"]
    assert_same(results, by_onnxruntime(model, normal(2, 4, 3)) * 2)
    assert run("compile", "m.onnx", "--input", "f32[1,1,3]", "--no-freeze", "-o", "open.gk")[0] == 0
    assert gk.aot.load("m.gk").frozen == tuple(gk.aot.load("open.gk").state_dict()) == ("w",)
    text = run("dump", "m.onnx", *DIMS)[1]
    assert "input %x: f32[2,4,3]" in text and 'in "model.fc.MatMul"' in text
    assert "w@GRAD" in run("dump", "m.onnx", *DIMS, "--backward")[1]
    assert "main: median" in run("bench", "m.onnx", *DIMS, "--seconds", "0")[1]


def test_an_input_that_decides_a_shape_is_fixed(run, model):
    assert run("compile", "shaped.ONNX", "--input", "f32[6]", "--input", "to.npy", "-o", "m.gk")[0] == 0
    assert "f32[3,2]" in run("run", "m.gk", "flat.npy")[1] == run("run", "shaped.ONNX", "flat.npy", "to.npy")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dump", "m.onnx"], "no size is given for batch and past + 1; add --dim batch=N --dim 'past + 1=N'"),
        (["bench", "m.onnx", "--dim", "batch=1"], "no size is given for past + 1"),
        (["dump", "m.onnx", "--dim", "bach=1"], "no dimension 'bach'; it has batch, past + 1"),
        (["dump", "m.onnx", *DIMS, "--dim", "batch=3"], "two sizes"),
        (["dump", "m.onnx", *DIMS[2:], "--dim", "batch=999999999999"], "larger than 4 GiB"),
        (["dump", "m.onnx", *DIMS, "--input", "x.npy"], "leave out --dim"),
        (["dump", "m.onnx", "--input", "f32[2,4]"], "expected the input 'x' to be float32[batch, past + 1, 3]"),
        (["dump", "shaped.ONNX"], "'x', float32[?], has sizes without a name; give one --input for each of (x, to)"),
        (["dump", "shaped.ONNX", "--input", "f32[6]", "--input", "i64[2]"], "with a .npy file for to"),
        (["dump", "absent.onnx"], "absent.onnx: No such file"),
        (["dump", "x.npy", *DIMS], "--dim is for a file named .onnx"),
        (["compile", "m.onnx", *DIMS, "-o", "m.onnx"], "would destroy an input"),
        (["run", "m.onnx", "x.npy", "--save", "m.onnx"], "would destroy an input"),
    ],
)
def test_a_mistake_gets_one_line(run, model, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_minilm_matches_onnx_runtime_and_embeds_sentences(run):
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert run("compile", path, "--dim", "batch_size=1", "--dim", "sequence_length=128", "-o", "minilm.gk")[0] == 0
    mask = (np.arange(128) < 90)[None].astype(np.int64)
    inputs, program = (
        (np.random.default_rng(0).integers(1000, 30000, (1, 128)) * mask, mask, 0 * mask),
        gk.aot.load("minilm.gk"),
    )
    assert relative_error(program(*inputs), by_onnxruntime(path, *inputs)[0]) < 1e-4
    assert run("dump", "minilm.gk")[1].count("= attend(") == 6
    sentences = "A dog runs on the beach.", "Interest rates rose again.", "A puppy plays by the sea."
    command = [sys.executable, ROOT / "examples" / "embed.py", "--artifact", "minilm.gk", *sentences]
    best, worst = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert best.endswith(sentences[2]) and float(best.split()[0]) > 0.4 > 0.2 > float(worst.split()[0])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_resnet18_from_pytorch_matches_onnx_runtime(run):
    torch, scope, x = pytest.importorskip("torch"), {"__name__": "with_pytorch"}, normal(1, 3, 224, 224)
    pytest.importorskip("onnxscript")
    exec((ROOT / "examples" / "classify.py").read_text(encoding="utf-8").replace("gradkiln", "torch"), scope)
    torch.manual_seed(0)
    torch.onnx.export(scope["ResNet18"]().eval(), (torch.tensor(x),), "resnet.onnx", verbose=False)
    np.save("x.npy", x)
    assert run("run", "resnet.onnx", "x.npy", "-o", "y.npz")[0] == 0
    assert relative_error(np.load("y.npz")["output"], by_onnxruntime("resnet.onnx", x)[0]) < 1e-4
