"""The processors that code is generated for, and the step from LLVM text to machine code."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from gradkiln.ir.types import DType
from gradkiln.runtime import signals
from gradkiln.runtime.cache import cached
from gradkiln.runtime.targets import (
    EXTENDED_TARGETS,
    architecture_of,
    host_architecture,
    host_features,
    level_of,
    requested_target,
    runnable_targets,
)


@dataclass(frozen=True)
class Target:
    """A processor. Schedules use only its vector registers' width and number, and its `dot_products.py`."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    def has(self, feature: str) -> bool:
        """Whether `features` adds one of LLVM's, such as `avx512vnni`."""
        return f"+{feature}" in self.features.split(",")

    @property
    def is_aarch64(self) -> bool:
        """Whether the architecture is AArch64, and not x86-64."""
        return not self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        """Whether LLVM may select AVX-512 instructions."""
        return self.cpu == "x86-64-v4" or self.has("avx512f")

    @property
    def interleave(self) -> int:
        """How many vectors a long loop body works on at once, to hide latency. Each is left eight registers."""
        return self.registers // 8

    def lanes(self, dtype: DType) -> int:
        """Return how many elements one register takes. Narrow types get as many lanes as 32-bit ones."""
        return self.vector_bytes // max(dtype.itemsize, 4)


# The bytes of a vector register, and how many there are.
_REGISTERS = {"x86-64-v2": (16, 16), "x86-64-v3": (32, 16), "x86-64-v4": (64, 32), "aarch64": (16, 32)}


def named_target(name: str) -> Target:
    """Return a target by its name, whether or not this machine can run it."""
    triple = f"{architecture_of(name)}-unknown-linux-gnu"
    level = level_of(name)
    cpu, features = ("generic", ["neon"]) if level == "aarch64" else (level, [])
    features += EXTENDED_TARGETS.get(name, ())
    return Target(triple, cpu, ",".join(f"+{feature}" for feature in features), *_REGISTERS[level])


@functools.cache
def _native() -> Target:
    widest = named_target(runnable_targets()[-1])
    features = ",".join(f"{'+' if has else '-'}{name}" for name, has in sorted(host_features().items()))
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, widest.vector_bytes, widest.registers)


def host_target() -> Target:
    """Return the target for code that runs in this process: this very processor, or `GRADKILN_TARGET`."""
    name = requested_target()
    return replace(named_target(name), triple=llvm.get_process_triple()) if name else _native()


@functools.cache
def _machine(target: Target) -> Any:
    if target.triple.startswith(host_architecture()):
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:  # this takes 12 MB
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _parsed(source: str, target: Target) -> Any:
    module = llvm.parse_assembly(source)
    module.triple = target.triple
    module.data_layout = str(_machine(target).target_data)
    module.verify()
    return module


def linked(sources: Sequence[str], exported: Container[str], target: Target) -> str:
    """Join the texts of modules. Only the `exported` functions stay visible."""
    first, *others = (_parsed(source, target) for source in sources)
    for other in others:
        first.link_in(other)
    for function in first.functions:
        if not function.is_declaration and function.name not in exported:
            function.linkage = "internal"
    return str(first)


def _optimised(source: str, target: Target) -> Any:
    module = _parsed(source, target)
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
    # An interrupt within llvmlite is swallowed by a finaliser, or leaves its lock held.
    with signals.deferred():
        return cached(key, lambda: bytes(_machine(target).emit_object(_optimised(source, target))))


def emit_assembly(source: str, target: Target) -> str:
    """Compile LLVM text to assembly."""
    return str(_machine(target).emit_assembly(_optimised(source, target)))
