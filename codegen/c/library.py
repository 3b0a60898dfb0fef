"""Writes the folder that a C program needs: header, object file, weights, shared library and example."""

from __future__ import annotations

import re
import shutil
import string
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradkiln.codegen.c.runtime import compile_runtime, exported_symbols, filled_template
from gradkiln.codegen.c.tables import sealed_weights, tables_of
from gradkiln.codegen.cpu.backend import emit_steps
from gradkiln.codegen.cpu.target import emit_object, linked, named_target
from gradkiln.codegen.loops.steps import with_steps
from gradkiln.ir.graph import Graph
from gradkiln.ir.types import TensorType, dtype_of
from gradkiln.runtime.artifact.container import Sealed
from gradkiln.runtime.artifact.contents import Contents
from gradkiln.runtime.artifact.shapes import axis_of, spell_axis, spell_range, spell_type, spell_use
from gradkiln.runtime.files import replace_file
from gradkiln.runtime.targets import GPU_TARGETS, architecture_of, host_architecture, level_of

# These would clash with the example's file, or with `gradkiln_run` and `pthread_create`, which the library calls.
_TAKEN_NAMES = ("main", "gradkiln", "pthread")


def check_options(name: str, targets: Sequence[str]) -> None:
    """Raise `ValueError` unless a library can have this name and these targets."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name) or name in _TAKEN_NAMES:
        taken = ", ".join(_TAKEN_NAMES)
        raise ValueError(f"a library's name must be a C identifier other than {taken}, but got {name!r}")
    if not set(targets).isdisjoint(GPU_TARGETS):
        raise ValueError("a C library runs only on the CPU; for CUDA, write an artifact")
    if len(set(map(architecture_of, targets))) > 1:
        raise ValueError(f"a library has one architecture, but the targets are {', '.join(targets)}")


def _octal(letter: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in letter.encode())


def _quoted(name: str) -> str:
    """Return a C string that can stand in a comment."""
    plain = string.ascii_letters + string.digits + " ._-[]'#"
    return '"' + "".join(letter if letter in plain else _octal(letter) for letter in name) + '"'


def _escaped(text: str) -> str:
    """Return text that can stand in a comment. Nothing in it begins or ends one, a line or a trigraph."""
    return re.sub(r"(?<=[*/])\*|(?<=\*)/|[?\\]|[^ -~]", lambda found: _octal(found[0]), text)


def _summary(contents: Contents) -> str:
    """Return the comment in the header that lists the entry points, the state and the targets."""
    lines = []
    for entry in contents.manifest.entries:
        lines.append(f"Entry point {_quoted(entry.name)}")
        for kind, ports in (("inputs", entry.inputs), ("outputs", entry.outputs)):
            for number, port in enumerate(ports):
                lines.append(f"  {kind}[{number}]: {_escaped(spell_type(port))} {_quoted(port.name)}{spell_use(port)}")
        for source in entry.symbols:
            axis = axis_of(entry, source)
            sizes = spell_range(axis.lowest, axis.highest, axis.step)
            lines.append(f"  {_escaped(spell_axis(entry.inputs[source.input], source.axis))} is {sizes}")
        lines += [f"  {_escaped(requirement)}" for requirement in entry.requirements]
    lines.append("State" if contents.state else "No state")
    for name, block in contents.named_state().items():
        lines.append(f"  {TensorType(dtype_of(block.dtype), block.shape)} {_quoted(name)}")
    return "\n * ".join([*lines, f"Targets: {', '.join(contents.manifest.targets)}"])


def _find_linker(architecture: str) -> str | None:
    candidates = [f"{architecture}-linux-gnu-gcc", f"{architecture}-linux-gnu-ld"]
    if architecture == host_architecture():
        candidates = ["cc", "gcc", "clang", "ld", *candidates]
    return next((name for name in candidates if shutil.which(name)), None)


def _link_shared(linker: str, source: Path, shared: Path) -> None:
    # A bare linker may have no libraries to look at, and then the program that loads this one brings them.
    options = ["-soname", shared.name] if linker.endswith("ld") else [f"-Wl,-soname,{shared.name}", "-lm", "-pthread"]

    def write(draft: Path) -> None:
        command = [linker, "-shared", "-s", "-o", str(draft), str(source.resolve()), *options]
        if (done := subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)).returncode:
            problem = " ".join(done.stderr.replace(str(draft), str(shared)).split())
            raise RuntimeError(f"{linker} could not link {shared}: {problem}")

    replace_file(shared, write)


def _object_file(contents: Contents, graphs: Sequence[Graph], weights: Sealed, name: str) -> bytes:
    """Compile the kernels for each target, and join them with the runtime."""
    targets = contents.manifest.targets
    kernels, steps = [], {}
    for number, target in enumerate(targets):
        source, steps[target] = emit_steps(graphs, named_target(target), prefix=f"t{number}k")
        kernels.append(source)
    contents = contents._replace(manifest=with_steps(contents.manifest, steps))
    architecture, baseline = architecture_of(targets[0]), named_target(level_of(targets[0]))
    # The runtime must run on any processor of the architecture, if only to refuse it.
    if architecture == "x86_64":
        baseline = replace(baseline, cpu="x86-64")
    runtime = compile_runtime(name, architecture, tables_of(contents, weights))
    return emit_object(linked([runtime, *kernels], exported_symbols(name).values(), baseline), baseline)


def _write(path: Path, data: bytes) -> Path:
    replace_file(path, lambda draft: draft.write_bytes(data))
    return path


def write_library(contents: Contents, graphs: Sequence[Graph], folder: Path, name: str) -> list[Path]:
    """Compile the planned graphs of a program for the manifest's targets, and return the files that were written."""
    check_options(name, contents.manifest.targets)
    weights = sealed_weights(contents)
    code = _object_file(contents, graphs, weights, name)
    folder.mkdir(parents=True, exist_ok=True)
    header = _write(folder / f"{name}.h", filled_template("header.h.in", name, _summary(contents)).encode())
    object_file = _write(folder / f"{name}.o", code)
    written = [header, object_file]
    # The example is there to be edited.
    if not (folder / "main.c").exists():
        written.append(_write(folder / "main.c", filled_template("main.c.in", name).encode()))
    weights_file, shared = folder / f"{name}.safetensors", folder / f"lib{name}.so"
    weights.write(weights_file)
    written.append(weights_file)
    shared.unlink(missing_ok=True)
    if linker := _find_linker(architecture_of(contents.manifest.targets[0])):
        _link_shared(linker, object_file, shared)
        written.append(shared)
    return written
