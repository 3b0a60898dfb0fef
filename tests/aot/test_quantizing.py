"""`gradkiln compile --quantize`."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from comparing import assert_same
from exporting import WIDEST

import gradkiln as gk

SOURCE = """
import gradkiln as gk

class Model(gk.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = gk.nn.Linear(256, 512, bias=False), gk.nn.Linear(512, 8)
        self.register_buffer("calls", gk.zeros(1))

    def forward(self, x):
        y = self.last(self.first(x)) + self.calls.add_(1) - 1
        return y, y.argmax(1)

gk.manual_seed(0)
model, broken = Model(), Model()
broken.last.weight.data[0, 0] = gk.inf
function = lambda x: model(x)
"""


@pytest.fixture
def compile(run):
    Path("net.py").write_text(SOURCE)
    return lambda target, *options: run("compile", target, "--target", WIDEST, "-o", "small.gk", *options)


def reported_error(out, inputs):
    return float(re.search(rf"error of output\S* on {inputs} inputs: ([\d.]+)% of its norm", out)[1])


def test_it_reports_the_sizes_and_the_error_of_what_it_writes(compile):
    x, model = gk.randn(4, 256), runpy.run_path("net.py")["model"]
    np.save("x.npy", x.numpy())
    options = "--quantize", "int4", "--activations", "int8", "--skip", "last"
    status, out, _ = compile("net.py:model", "--input", "x.npy", *options)
    kept = 4 * (512 * 8 + 8 + 1)
    assert status == 0 and f"weights: {256 * 512 * 4 + kept:,} bytes, and {256 * 512 * 9 // 16 + kept:,} in int4" in out
    ours, small = gk.aot.load("small.gk")(x), gk.quantize(model, "int4", "int8", skip="last")
    assert_same(ours, small(x))
    exact = model(x)
    assert reported_error(out, "the given") == round(100 * ((ours[0] - exact[0]).norm() / exact[0].norm()).item(), 2)
    assert f"output.1 on the given inputs: {(ours[1] != exact[1]).sum().item()} of 4 elements differ" in out


def test_a_pytorch_module_with_a_keyword_and_a_size_that_varies(compile):
    pytest.importorskip("torch")
    Path("theirs.py").write_text("from torch import nn\nmodel = nn.Sequential(nn.Linear(64, 32), nn.Dropout(0))")
    status, out, err = compile("theirs.py:model", "--input", "input=f32[n=1..9,64]", "--quantize", "int8")
    assert "in training mode" in err
    assert status == 0 and 0.1 < reported_error(out, "made-up") < 1 and "n is from 1 to 9" in out


@pytest.mark.parametrize(
    ("target", "options", "problem"),
    [
        ("broken", ["--quantize", "f16"], "'last.weight', which has a NaN or an infinity; mend it, or skip it\n"),
        ("model", ["--quantize", "int8", "--skip", "*"], "finds nothing to do"),
        ("function", ["--quantize", "int8"], "--quantize needs a module"),
        ("model", ["--activations", "int8"], "are for --quantize"),
    ],
)
def test_refusals(compile, target, options, problem):
    status, _, err = compile(f"net.py:{target}", "--input", "f32[n,256]", *options)
    assert status != 0 and problem in err and not Path("small.gk").exists()
