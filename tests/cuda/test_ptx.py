"""With no device: PTX is made and assembles, and the calls to the driver are those of its header."""

import ctypes
import functools
import importlib.metadata
import re
from pathlib import Path

import pytest
from on_device import with_gradients
from op_table import CASES
from samples import SMALL, sample

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln._capture.entry import capture_call
from gradkiln.cli.demo import GPT, make_step
from gradkiln.codegen.cuda import backend, ptx
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.cuda import driver, simulator

ARCHITECTURES = "sm_80", "sm_90"


@pytest.fixture
def nvjitlink():
    pytest.importorskip("numba.cuda")
    return pytest.importorskip("cuda.bindings.nvjitlink")


@functools.cache
def assemble(nvjitlink, text, arch):
    """Return the assembler's report. Many ops have kernels in common."""
    handle = nvjitlink.create(3, [f"-arch={arch}", "-Xptxas=-v", "-no-cache"])
    try:
        data = text.encode() + b"\0"
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, data, len(data), "kernel")
        nvjitlink.complete(handle)
        log = bytearray(nvjitlink.get_info_log_size(handle))
        nvjitlink.get_info_log(handle, log)
        assert nvjitlink.get_linked_cubin_size(handle)
    finally:
        nvjitlink.destroy(handle)
    return log.decode()


def modules_of(function, args, arch):
    return list(backend.build_program(run_passes(capture_call(function, tuple(args)).graph), arch).modules.values())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_op_assembles(nvjitlink, case):
    function = functools.partial(with_gradients, functools.partial(case.function, gk))
    tensors = sample(case, SMALL, case.dtypes[0]).tensors(gk, case.differentiable)
    for text in modules_of(lambda *xs: (function(*xs), xs[0].clone()), tensors, ARCHITECTURES[0]):
        assert all("registers" in assemble(nvjitlink, text, arch) for arch in ARCHITECTURES)


def test_the_demos_step_assembles_without_spills(nvjitlink):
    tokens = gk.zeros(12, 64, dtype=gk.int64)
    for text in modules_of(make_step(GPT(65))[0], (tokens, tokens.clone()), ARCHITECTURES[0]):
        assert all(" 0 bytes spill stores" in assemble(nvjitlink, text, arch) for arch in ARCHITECTURES)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_large_matmul_keeps_its_tile_in_registers(nvjitlink, arch):
    (text,) = modules_of(
        lambda x, w, b: F.gelu(F.linear(x, w, b)), [gk.zeros(s) for s in ((2048, 500), (2048, 500), 2048)], arch
    )
    assert " 0 bytes spill stores, 0 bytes spill loads" in assemble(nvjitlink, text, arch)
    assert text.count("fma.rn.f32") >= 64 and re.search(r"ld\.shared\.v[24]", text) and ".f64" not in text


def test_int64_sums_may_wrap(nvjitlink):
    (text,) = modules_of(lambda x: x + 2**62 < x, [gk.zeros(4, dtype=gk.int64)], "sm_80")
    assert "setp" in text and str(2**62) in text


def test_an_old_driver_is_not_available(nvjitlink, monkeypatch):
    monkeypatch.setattr(simulator, "VERSION", 12080)
    with pytest.raises(RuntimeError, match="is for CUDA 12, and gradkiln needs one for 13"):
        driver.Driver(simulator.library(driver.SIGNATURES))


def test_the_command_line_needs_no_device(nvjitlink, run):
    Path("model.py").write_text("import gradkiln as gk\nf = lambda x: (x @ x).softmax(0)")
    target = "model.py:f", "--input", "f32[8,8]", "--device", "cuda"
    assert ".target sm_90" in run("dump", *target, "--arch", "sm_90", "--after", "ptx")[1]
    run("dump", *target, "--after", "ptx", "-o", "kernels")
    assert all(assemble(nvjitlink, Path("kernels", name).read_text(), "sm_80") for name in ("k0.ptx", "k1.ptx"))
    assert run("compile", *target, "-o", "m.gk")[0] == 0 and "target sm_80" in run("inspect", "m.gk")[1]
    assert "they are sm_75" in run("dump", *target, "--arch", "sm_1")[2]
    assert "only on the CPU" in run("compile", *target, "--emit", "c", "-o", "lib")[2]


def test_a_missing_driver_and_a_missing_extra_are_named(monkeypatch, run):
    monkeypatch.setattr(driver, "_LIBRARY", "libabsent.so")
    driver.driver.cache_clear()
    with pytest.raises(RuntimeError, match="CUDA is not available: found no NVIDIA driver"):
        gk.ones(1).cuda()
    assert not gk.cuda.is_available() and "no NVIDIA driver" in run("demo", "--device", "cuda")[2]
    monkeypatch.setattr(ptx, "_PACKAGES", ["absent-package"])
    ptx._versions.cache_clear()
    with pytest.raises(RuntimeError, match="with its `cuda` extra"):
        modules_of(gk.neg, [gk.ones(2)], "sm_80")


C_TYPES = {
    ctypes.c_int: ("int", "CUresult", "CUdevice", "CUdevice_attribute", "CUstreamCaptureMode", "CUpointer_attribute"),
    ctypes.c_uint: ("unsigned int",),
    ctypes.c_uint64: ("size_t", "CUdeviceptr", "unsigned long long"),
    ctypes.c_void_p: ("void*", "char*", "CUcontext", "CUmodule", "CUfunction", "CUstream", "CUgraph", "CUgraphExec"),
    ctypes.c_char_p: ("void*", "char*"),
}


def test_the_drivers_functions_and_constants_are_those_of_its_header(nvjitlink):
    (path,) = (file.locate() for file in importlib.metadata.files("nvidia-cuda-runtime") if file.name == "cuda.h")
    header = re.sub(r"(?s)/\*.*?\*/", "", path.read_text(errors="replace"))
    for name, types in driver.SIGNATURES.items():
        # The header declares some functions under a name that a macro turns into the library's.
        plain = name.removesuffix("_v2").removesuffix("WithFlags")
        renamed = re.search(rf"#define {plain}\s+(?:__CUDA_API_PT\w+\()?({plain}\w*)", header)
        assert name == (renamed[1] if renamed else plain)
        parameters = re.search(rf"CUresult CUDAAPI {plain}\s*\(([^)]*)\)", header)[1].replace("const ", "").split(",")
        declared = [re.sub(r"\s*\w+$", "", text.strip()).replace(" *", "*") for text in parameters if text != "void"]
        for kind, text in zip(types, declared, strict=True):
            assert text in C_TYPES[kind] if kind in C_TYPES else text[-1] == "*" and text[:-1] in C_TYPES[kind._type_]
    for name, value in driver.CONSTANTS.items():
        assert int(re.search(rf"\b{name}\s*=\s*(\w+)", header)[1], 0) == value
