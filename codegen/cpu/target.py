"""The processors that code is generated for, and the step from LLVM text to machine code."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from gradkiln.runtime.cache import cached


@dataclass(frozen=True)
class Target:
    """A processor. Schedules use only the width and the number of its vector registers."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# Each target, and the features that a processor needs to run its code.
_NAMED = {
    "x86-64-v2": (Target(_X86, "x86-64-v2", "", 16, 16), "sse4.2 ssse3 popcnt"),
    "x86-64-v3": (Target(_X86, "x86-64-v3", "", 32, 16), "avx2 fma bmi bmi2 f16c lzcnt movbe"),
    "x86-64-v4": (Target(_X86, "x86-64-v4", "", 64, 32), "avx512f avx512bw avx512cd avx512dq avx512vl"),
    "aarch64": (Target(_ARM, "generic", "+neon", 16, 32), ""),
}


def named_target(name: str) -> Target:
    """Return a target by its name, whether or not this machine can run it."""
    if name not in _NAMED:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(_NAMED)}")
    return _NAMED[name][0]


@functools.cache
def runnable_targets() -> list[str]:
    """Return the names of the targets whose code this machine can run, the widest last."""
    triple = _ARM if llvm.get_process_triple().startswith(("aarch64", "arm64")) else _X86
    features = llvm.get_host_cpu_features()
    return [name for name, (t, needs) in _NAMED.items() if t.triple == triple and all(map(features.get, needs.split()))]


@functools.cache
def _native() -> Target:
    widest = named_target(runnable_targets()[-1])
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, widest.vector_bytes, widest.registers)


def host_target() -> Target:
    """Return the target for code that runs in this process: this very processor, or `GRADKILN_TARGET`."""
    name = os.environ.get("GRADKILN_TARGET")
    if not name:
        return _native()
    if name not in runnable_targets():
        raise ValueError(f"GRADKILN_TARGET is {name!r}, but this machine can run only {', '.join(runnable_targets())}")
    target = named_target(name)
    return Target(llvm.get_process_triple(), target.cpu, target.features, target.vector_bytes, target.registers)


@functools.cache
def _machine(target: Target) -> Any:
    if target.triple.partition("-")[0] == llvm.get_process_triple().partition("-")[0]:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:  # this takes 12 MB
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimised(source: str, target: Target) -> Any:
    module = llvm.parse_assembly(source)
    module.triple = target.triple
    module.data_layout = str(_machine(target).target_data)
    module.verify()
    # The schedules have vectorised and hoisted already, so all that is left is to turn variables into registers.
    builder = llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()  # reusing one aborts the process
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    return module


def emit_object(source: str, target: Target) -> bytes:
    """Compile LLVM text to an object file, unless the disk cache has it."""
    key = f"{llvmlite.__version__} {llvm.llvm_version_info} {target}\n{source}"
    return cached(key, lambda: bytes(_machine(target).emit_object(_optimised(source, target))))


def emit_assembly(source: str, target: Target) -> str:
    """Compile LLVM text to assembly."""
    return str(_machine(target).emit_assembly(_optimised(source, target)))
