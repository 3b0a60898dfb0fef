"""Compiles many kernels as one module for any target, and runs them in a C program, next to pages that fault."""

import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kernel_cases import POISON

from gradkiln.codegen.cpu.backend import emit_module
from gradkiln.codegen.cpu.target import emit_object, named_target
from gradkiln.codegen.loops.lowering import Launch
from gradkiln.runtime.targets import host_architecture, runnable_targets

# Every form of the dot products that this machine can run, itself or under qemu-user.
DOT_TARGETS = {name: named_target(name) for name in [*runnable_targets(extended=True), "aarch64", "aarch64+dotprod"]}
if "x86-64-v4+vnni" in DOT_TARGETS:
    # The generator then writes what it does for AVX-VNNI, which few processors with AVX-512 have.
    DOT_TARGETS["256-bit vnni"] = replace(DOT_TARGETS["x86-64-v4+vnni"], vector_bytes=32, registers=16)


def _tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def _problem(case, status, buffers):
    """Say what is wrong with one run of a case, if anything is."""
    if status:
        return "it touched a page beyond a buffer" if status < 0 else "its check failed"
    for (_, expected, _), got in zip(case.buffers, buffers, strict=True):
        if got.tobytes() == expected.tobytes():
            continue
        is_guard = (expected.view(np.uint8).reshape(len(expected), -1) == POISON).all(1)
        if got[is_guard].tobytes() != expected[is_guard].tobytes():
            return "it wrote over guard bytes"
        if not (case.tolerance and np.allclose(got, expected, rtol=case.tolerance, atol=case.tolerance)):
            return "its values are wrong"
    return None


class Runner:
    """Runs cases for one target: natively, or else under qemu-user."""

    def __init__(self, target, folder):
        self.target, self.folder = target, folder
        architecture = target.triple.partition("-")[0]
        if architecture == host_architecture():
            self.cc, self.emulator = [_tool("cc")], []
        else:
            self.cc, self.emulator = (
                [_tool(f"{architecture}-linux-gnu-gcc"), "-static"],
                [_tool(f"qemu-{architecture}")],
            )
        subprocess.run([*self.cc, "-c", Path(__file__).with_suffix(".c"), "-o", "fenced.o"], cwd=folder, check=True)

    def _link(self, cases):
        """Build the program, and return the function of each case."""
        kernels = [case.kernel for case in cases]
        source, functions = emit_module([Launch(kernel, [], []) for kernel in kernels], self.target)
        table = [*(f"ptr @{functions[kernel].name}" for kernel in kernels), "ptr null"]
        source += f"@kernels = constant [{len(table)} x ptr] [{', '.join(table)}]\n"
        (self.folder / "kernels.o").write_bytes(emit_object(source, self.target))
        subprocess.run([*self.cc, "fenced.o", "kernels.o", "-lm", "-o", "fenced"], cwd=self.folder, check=True)
        return [functions[kernel] for kernel in kernels]

    def problems(self, cases):
        """Return what is wrong with each case, or None."""
        given = []
        for case, (_, work, sizes) in zip(cases, self._link(cases), strict=True):
            counts = case.fixed((work.tasks, len(case.buffers), len(sizes), *sizes))
            given.append(struct.pack(f"{len(counts)}q", *counts))
            for before, _, start in case.buffers:
                given += struct.pack("qq", before.nbytes, start * before.itemsize), before.tobytes()
        command = [*self.emulator, self.folder / "fenced"]
        printed, position = subprocess.run(command, input=b"".join(given), capture_output=True, check=True).stdout, 0

        def take(dtype, count):
            nonlocal position
            array = np.frombuffer(printed, dtype, count, position)
            position += array.nbytes
            return array

        def one_run(case):
            status = take(np.int64, 1)[0]
            return _problem(case, status, [take(buffer.after.dtype, len(buffer.after)) for buffer in case.buffers])

        return [next(filter(None, [one_run(case), one_run(case)]), None) for case in cases]
