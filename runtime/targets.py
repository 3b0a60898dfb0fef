"""The names of the processors that code is generated for, and which of them this machine can run."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import sys

import llvmlite.binding as llvm

# The architecture of each target, and the features that a processor needs beyond those of the target before.
_TARGETS = {
    "x86-64-v2": ("x86_64", "sse4.2 ssse3 popcnt"),
    "x86-64-v3": ("x86_64", "avx2 fma bmi bmi2 f16c lzcnt movbe"),
    "x86-64-v4": ("x86_64", "avx512f avx512bw avx512cd avx512dq avx512vl"),
    "aarch64": ("aarch64", ""),
}
TARGETS = tuple(_TARGETS)
# Those with instructions for dot products of narrow elements, and the features that each adds to its level.
EXTENDED_TARGETS = {
    "x86-64-v3+vnni": ("avxvnni",),
    "x86-64-v4+vnni": ("avx512vnni",),
    "x86-64-v4+bf16": ("avx512vnni", "avx512bf16"),
    "aarch64+dotprod": ("dotprod",),
}
# Every target, each after those that it is better than.
CPU_TARGETS = tuple(name for level in TARGETS for name in (level, *EXTENDED_TARGETS) if name.partition("+")[0] == level)
# A device also runs the PTX of any earlier architecture.
GPU_TARGETS = tuple(f"sm_{number}" for number in (75, 80, 86, 89, 90, 100, 120))
# Where Linux tells of AArch64's dot product: a key of `getauxval`, and a bit of its value.
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def level_of(name: str) -> str:
    """Return the target that an extended one adds to, and any other itself."""
    if name not in CPU_TARGETS:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(CPU_TARGETS)}")
    return name.partition("+")[0]


def architecture_of(name: str) -> str:
    """Return `x86_64` or `aarch64`."""
    return _TARGETS[level_of(name)][0]


def host_architecture() -> str:
    """Return this machine's architecture."""
    return str(llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64"))


def host_family() -> list[str]:
    """Return the targets of this machine's architecture, the widest last."""
    return [name for name in TARGETS if architecture_of(name) == host_architecture()]


@functools.cache
def host_features() -> dict[str, bool]:
    """Return whether this processor has each of LLVM's features."""
    features = dict(llvm.get_host_cpu_features())
    if host_architecture() == "aarch64" and sys.platform == "linux":
        features["dotprod"] = bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return features


@functools.cache
def runnable_targets(*, extended: bool = False) -> list[str]:
    """Return the targets whose code this machine can run, the best last. The `extended` ones count if asked for."""
    features = host_features()
    # A virtual machine may hide a feature of one level and show those of the next.
    levels = list(itertools.takewhile(lambda name: all(map(features.get, _TARGETS[name][1].split())), host_family()))
    extras = [name for name, needed in EXTENDED_TARGETS.items() if extended and all(map(features.get, needed))]
    return [name for name in CPU_TARGETS if level_of(name) in levels and name in (*levels, *extras)]


def requested_target() -> str | None:
    """Return `GRADKILN_TARGET`, if it is set."""
    name = os.environ.get("GRADKILN_TARGET")
    if name and name not in (runnable := runnable_targets(extended=True)):
        raise ValueError(f"GRADKILN_TARGET is {name!r}, but this machine can run only {', '.join(runnable)}")
    return name or None
