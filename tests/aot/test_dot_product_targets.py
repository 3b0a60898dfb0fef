"""Artifacts and libraries carry code for dot-product instructions if they have use for it, and pick what runs."""

from pathlib import Path

import pytest
from toolchains import output, tool

import gradkiln as gk
from gradkiln.cli.main import main
from gradkiln.runtime.artifact.contents import read_artifact
from gradkiln.runtime.targets import host_architecture, runnable_targets

CODES = gk.arange(64).reshape(4, 16).mul(37).to(gk.int8)
on_x86 = pytest.mark.skipif(host_architecture() != "x86_64", reason="it needs the x86 targets to be the host's")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def of_bytes(x):
    return ((x.int() - 3) @ x.int().T).float()


def of_bfloat16(x):
    return (x.bfloat16() @ x.bfloat16().T).float()


def of_floats(x):
    return x.float() @ x.float().T


def targets_of(function, targets):
    gk.aot.export(function, CODES, "model.gk", targets=targets)
    return list(read_artifact(Path("model.gk")).manifest.targets)


@on_x86
@pytest.mark.parametrize(
    ("function", "added"),
    [(of_floats, []), (of_bytes, ["x86-64-v3+vnni", "x86-64-v4+vnni"]), (of_bfloat16, ["x86-64-v4+bf16"])],
)
def test_an_artifact_has_the_versions_that_it_can_use(function, added, monkeypatch):
    carried = targets_of(function, None)
    assert carried == sorted(["x86-64-v2", "x86-64-v3", "x86-64-v4", *added])
    runnable = [name for name in runnable_targets(extended=True) if name in carried]
    assert gk.aot.load("model.gk").target == runnable[-1]
    for name in runnable:
        monkeypatch.setenv("GRADKILN_TARGET", name)
        program = gk.aot.load("model.gk")
        assert program.target == name and program(CODES).tolist() == function(CODES).tolist()


def test_a_version_can_be_asked_for_alone():
    assert targets_of(of_bytes, "aarch64+dotprod") == ["aarch64+dotprod"]


def choices(targets, compiler, *commands):
    """Build a library, and return the target that it picks under each command. Each must give the exact product."""
    gk.aot.export({"main": (lambda x: (of_bytes(x), of_bfloat16(x)), (CODES,))}, "model.gk", targets=targets[0])
    assert main(["compile", "model.gk", "--emit", "c", "-o", ".", "--target", *targets]) == 0
    CODES.numpy().tofile("x.bin")
    Path("which.c").write_text(
        '#include <stdio.h>\n#include "model.h"\nint main() { return puts(model_target()) < 0; }'
    )
    for name in ("main", "which"):
        output(*compiler, f"{name}.c", "model.o", "-lm", "-pthread", "-o", name)
    for command in commands:
        lines = output(*command, "./main", "model.safetensors", "main", "x.bin").splitlines()
        for line, function in zip(lines, (of_bytes, of_bfloat16), strict=True):
            numbers = [float(word) for word in line.partition(":")[2].split() if word != "..."]
            assert len(numbers) >= 4 and numbers == function(CODES).flatten().tolist()[: len(numbers)]
    return [output(*command, "./which").strip() for command in commands]


def test_an_aarch64_library_uses_the_dot_product_where_there_is_one():
    commands = [(tool("qemu-aarch64"), "-cpu", cpu) for cpu in ("cortex-a53", "cortex-a76")]
    assert choices(["aarch64"], (tool("aarch64-linux-gnu-gcc"), "-static"), *commands) == ["aarch64", "aarch64+dotprod"]


@pytest.mark.skipif("x86-64-v3" not in runnable_targets(), reason="the library needs AVX2")
def test_an_x86_library_picks_what_llvm_says_that_the_processor_has():
    haswell = tool("qemu-x86_64"), "-cpu", "Haswell"
    picked = choices(["x86-64-v3", "x86-64-v4"], [tool("cc")], (), haswell)
    assert picked == [runnable_targets(extended=True)[-1], "x86-64-v3"]
