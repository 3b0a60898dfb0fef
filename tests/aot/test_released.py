"""What release 0.1.0 stored: the weights and the state of a C library, and an artifact that it miscompiled."""

import ctypes
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from exporting import WIDEST, trainer
from msgspec.structs import replace

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln.aot import _loaded
from gradkiln.runtime.artifact.contents import read_artifact, write_artifact
from gradkiln.runtime.artifact.faults import may_be_miscompiled

STORED = Path(__file__).parent / "stored"
# The weights of the C library of the artifact that test_format.py describes, and its state after two steps on X and Y.
VERSION_1, WEIGHTS, STATE = (STORED / f"format-1{end}" for end in (".gk", "-weights.safetensors", "-state.safetensors"))
X, Y = np.arange(15, dtype=np.float32).reshape(5, 3) / 8 - 1, np.array([0, 1, 1, 0, 1])
# `total[:33] += x; return total.float()`, where `total` is 40 float16 ones. The AVX-512 code also clears `total[33]`.
FAULTY = STORED / "overwrites-0.1.0.gk"
TWOS, ONCE, TWICE = np.full(33, 2, np.float32), [3] * 33 + [1] * 7, [5] * 33 + [1] * 7
AVX512 = "x86-64-v4"

needs_avx512 = pytest.mark.skipif(WIDEST != AVX512, reason="the fault is in code for AVX-512")
pytestmark = pytest.mark.filterwarnings("error")


def losses(steps):
    """Train as the artifact does, but eagerly."""
    head = gk.nn.Linear(4, 2)
    head.load_state_dict(gk.aot.load(VERSION_1).state_dict(within="2"))
    optimizer = gk.optim.SGD(head.parameters(), 0.1, 0.9)
    hidden = F.linear(gk.tensor(X), gk.arange(12).view(4, 3) / 12).tanh()
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := F.cross_entropy(head(hidden), gk.tensor(Y))).backward()
        optimizer.step()
        yield loss.item()


class Library:
    """An instance of the C library that this release makes of an artifact."""

    def __init__(self, run, artifact, weights="model.safetensors"):
        if not shutil.which("cc"):
            pytest.skip("cc is not installed")
        assert run("compile", str(artifact), "--emit", "c", "--target", WIDEST, "-o", ".")[0] == 0
        self.code, self.instance = ctypes.CDLL(Path("libmodel.so").resolve()), ctypes.c_void_p()
        assert self.code.model_create(bytes(Path(weights)), 1, ctypes.byref(self.instance)) == 0

    def __call__(self, entry, inputs, size):
        def buffers(arrays):
            words = [word for array in arrays for word in (array.ctypes.data, array.nbytes)]
            return (ctypes.c_size_t * len(words))(*words), ctypes.c_size_t(len(arrays))

        output = np.empty(size, np.float32)
        assert self.code.model_run(self.instance, entry.encode(), *buffers(inputs), *buffers([output])) == 0
        return output.tolist()


def test_python_resumes_from_a_state_of_version_1():
    program = gk.aot.load(VERSION_1)
    program.load_state(STATE)
    assert [program["train"](X, Y).item() for _ in range(2)] == pytest.approx([*losses(4)][2:], abs=1e-6)


def test_a_rebuilt_library_takes_weights_and_state_of_version_1(run):
    library, expected = Library(run, VERSION_1, WEIGHTS), list(losses(4))
    assert library("train", [X, Y], 1) == pytest.approx(expected[:1], abs=1e-6)
    assert library.code.model_load_state(library.instance, bytes(STATE)) == 0
    assert library("train", [X, Y], 1) + library("train", [X, Y], 1) == pytest.approx(expected[2:], abs=1e-6)


@needs_avx512
def test_the_stored_code_has_the_fault():
    with mock.patch.object(_loaded, "may_be_miscompiled", return_value=False):
        assert gk.aot.load(FAULTY)(TWOS).tolist() == [3] * 33 + [0] + [1] * 6


def test_a_faulty_artifact_is_right_when_loaded_and_after_it_is_saved(tmp_path):
    program = gk.aot.load(FAULTY)
    assert program.target == WIDEST and program(TWOS).tolist() == ONCE == program.state_dict()["total"].tolist()
    program.save(tmp_path / "saved.gk")
    assert gk.aot.load(tmp_path / "saved.gk")(TWOS).tolist() == TWICE
    assert read_artifact(tmp_path / "saved.gk").code == read_artifact(FAULTY).code


def test_the_commands_run_a_faulty_artifact_rightly_and_say_how_to_rebuild_it(run):
    shutil.copy(FAULTY, "my model.gk"), np.save("x.npy", TWOS)
    assert run("run", "my model.gk", "x.npy", "-o", "out.npz", "--save", "my model.gk")[0] == 0
    assert np.load("out.npz")["output"].tolist() == ONCE
    (command,) = re.findall(f"{AVX512}: .*\n  may be miscompiled.*`gradkiln (.*)`", run("inspect", "my model.gk")[1])
    assert run(*shlex.split(command))[0] == 0 and "miscompiled" not in run("inspect", "my model.gk")[1]
    assert read_artifact(Path("my model.gk")).manifest.targets == read_artifact(FAULTY).manifest.targets
    assert gk.aot.load("my model.gk")(TWOS).tolist() == TWICE


def test_the_library_of_a_faulty_artifact_is_right(run):
    assert Library(run, FAULTY)("main", [TWOS], 40) == ONCE


def without_ir(path, targets):
    contents = read_artifact(FAULTY)
    entries = tuple(replace(e, steps={name: e.steps[name] for name in targets}) for e in contents.manifest.entries)
    manifest = replace(contents.manifest, targets=targets, entries=entries)
    write_artifact(contents._replace(manifest=manifest, graphs=[contents.graphs[0][:-9]]), path)
    return path


@needs_avx512
def test_if_the_ir_cannot_be_read_narrower_code_runs_or_else_there_is_a_warning(tmp_path):
    program = gk.aot.load(without_ir(tmp_path / "both.gk", ("x86-64-v3", AVX512)))
    assert program.target == "x86-64-v3" and program(TWOS).tolist() == ONCE
    with pytest.warns(RuntimeWarning, match=r"one\.gk may give wrong results.*Export it again") as caught:
        gk.aot.load(without_ir(tmp_path / "one.gk", (AVX512,)))
    assert [warning.filename for warning in caught] == [__file__]


def test_an_artifact_without_such_types_loads_without_the_compiler():
    script = "import json, sys, gradkiln as gk; print(json.dumps([gk.aot.load(sys.argv[1]).target, *sys.modules]))"
    target, *modules = json.loads(subprocess.check_output([sys.executable, "-W", "error", "-c", script, VERSION_1]))
    assert target == WIDEST and not {"gradkiln.codegen", "gradkiln.passes", "gradkiln.ir.parser"} & set(modules)


@pytest.mark.parametrize(
    ("entries", "is_suspect"),
    [
        (lambda: {"main": (lambda x: x.bfloat16(), gk.ones(33))}, True),
        (lambda: {"main": (lambda x: x.to(gk.uint8).float().sort().values, gk.ones(33))}, True),
        (lambda: {"main": (lambda x: (x @ x).int(), gk.ones(9, 9, dtype=gk.int64))}, True),
        (lambda: {"first": (gk.neg, gk.ones(33)), "second": (lambda x: x.half(), gk.ones(33))}, True),
        (lambda: {"main": (lambda image: image / 255, gk.ones(33, dtype=gk.uint8))}, False),
        (lambda: {"main": (lambda x: x.sum().half(), gk.ones(33))}, False),
        (lambda: trainer().entries, False),
    ],
)
def test_only_avx512_code_of_0_1_0_that_computes_a_truncated_type_is_suspect(tmp_path, entries, is_suspect):
    gk.aot.export(entries(), tmp_path / "model.gk", targets=WIDEST)
    new = read_artifact(tmp_path / "model.gk")
    old = new._replace(manifest=replace(new.manifest, producer=read_artifact(FAULTY).manifest.producer))
    assert may_be_miscompiled(old, AVX512) == is_suspect
    assert not may_be_miscompiled(old, "x86-64-v3") and not may_be_miscompiled(new, AVX512)
