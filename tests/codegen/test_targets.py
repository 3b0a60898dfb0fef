"""One generator gives each target explicit vectors of its own width, and no call that it should not make."""

import re
from unittest import mock

import pytest

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln.codegen.cpu.backend import build_program, emit_module
from gradkiln.codegen.cpu.schedules.gemm_plan import plan_gemm
from gradkiln.codegen.cpu.target import emit_assembly, host_target, named_target
from gradkiln.codegen.loops.lowering import lower
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime import targets


def planned(function, *args):
    return run_passes(capture_call(function, args).graph)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("x86-64-v4", r"vfmadd\w+ps\s+.*%zmm"),
        ("x86-64-v3", r"vfmadd\w+ps\s+.*%ymm"),
        ("x86-64-v2", r"mulps\s+.*%xmm"),
        ("aarch64", r"fmla\s+v\d+\.4s"),
    ],
)
def test_a_layer_is_vector_code_that_calls_only_its_own_helpers(name, instruction):
    graph = planned(lambda x, w: gk.nn.functional.gelu(x @ w).tanh().softmax(1).log(), gk.ones(37, 50), gk.ones(50, 70))
    target = named_target(name)
    assembly = emit_assembly(emit_module(lower(graph), target)[0], target)
    assert re.search(instruction, assembly)
    called = set(re.findall(r"^\s+(?:callq|bl)\s+([a-z_]+)", assembly, re.MULTILINE))
    assert called == {"multiply", "pack_rows"}
    assert build_program(graph, target).pool_code.startswith(b"\x7fELF")


def test_the_example_in_the_gemm_schedules_docstring():
    (launch,) = lower(planned(gk.matmul, gk.empty(600, 768), gk.empty(768, 3072)))
    plan = plan_gemm(launch.kernel.anchor, launch.kernel.domain.sizes, named_target("x86-64-v3"))
    assert (plan.tile.mr, plan.tile.nr) == (6, 16)
    assert (plan.k.blocks, plan.k.kc) == (1, 768)
    assert (plan.m_tiles, plan.tiles_per_block) == (100, 50)
    assert plan.n_panels == 192 and plan.packs_b


def test_equal_kernels_compile_once():
    program = build_program(planned(lambda x: (((x @ x).tanh() @ x).tanh() @ x).tanh(), gk.ones(8, 8)), host_target())
    assert len(program.steps) == 3 and len({step.symbol for step in program.steps}) <= 2


def test_an_unknown_target_is_named(monkeypatch):
    monkeypatch.setenv("GRADKILN_TARGET", "z80")
    with pytest.raises(ValueError, match="z80"):
        gk.compile(gk.neg)(gk.ones(1))


def test_a_level_runs_only_if_those_below_it_do(monkeypatch):
    monkeypatch.setattr(targets, "host_architecture", lambda: "x86_64")
    monkeypatch.setattr(targets, "host_features", lambda: mock.Mock(get=lambda name: name != "movbe"))
    assert targets.runnable_targets.__wrapped__(extended=True) == ["x86-64-v2"]
