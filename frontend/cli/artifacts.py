"""`gradkiln run`, `bench` and `inspect`, which use an artifact."""

from __future__ import annotations

import contextlib
import shlex
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gradkiln as gk
from gradkiln.aot._trees import flatten, unflatten
from gradkiln.cli.errors import CommandError
from gradkiln.cli.loading import chosen_entry, read_array, refuse_overwriting
from gradkiln.cli.onnx import is_onnx
from gradkiln.ir.printer import counted, printable
from gradkiln.ir.types import BF16, Array, TensorType, dtype_of
from gradkiln.runtime.artifact.container import VERSION
from gradkiln.runtime.artifact.contents import read_artifact
from gradkiln.runtime.artifact.faults import may_be_miscompiled
from gradkiln.runtime.artifact.manifest import Port
from gradkiln.runtime.files import draft_folder, replace_file

_FEWEST_CALLS = 5


def _loaded(options: Namespace) -> tuple[gk.aot.Program, list[str]]:
    """Return the program, and the files of its inputs."""
    if options.threads:
        gk.set_num_threads(options.threads)
    if not is_onnx(options.artifact):
        if options.dims:
            raise CommandError(f"--dim is for a file named .onnx, and {options.artifact} has its sizes")
        return gk.aot.load(options.artifact, options.device), options.inputs
    # Imported here so that running an artifact loads no compiler.
    from gradkiln.cli.compile import compile_for_this_machine

    with draft_folder(Path(tempfile.gettempdir())) as folder:
        path = folder / "model.gk"
        files = compile_for_this_machine(options, path)
        return gk.aot.load(path, options.device), files


def _inputs(entry: gk.aot.EntryPoint, files: list[str]) -> list[Array]:
    ports = entry._entry.inputs
    if len(files) != len(ports):
        raise CommandError(f"{entry!r} takes {counted(len(ports), '.npy file')}, but got {len(files)}")
    # A .npy file cannot hold bfloat16.
    arrays = zip(map(read_array, files), ports, strict=True)
    return [a.astype(BF16.numpy) if port.type.dtype is BF16 and a.dtype == np.float32 else a for a, port in arrays]


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        raise CommandError(error) from None


def run(options: Namespace) -> None:
    """Call an entry point once, and write or print the results."""
    refuse_overwriting(options.output, options.artifact, *options.inputs)
    refuse_overwriting(options.save, *options.inputs)
    # An artifact may be saved over itself, but not over the ONNX model that it came from.
    if is_onnx(options.artifact):
        refuse_overwriting(options.save, options.artifact)
    program, files = _loaded(options)
    entry = program[chosen_entry(program.entries, options.entry)]
    inputs = _inputs(entry, files)
    results: list[tuple[str, Any]] = []
    with _calling():
        flatten(entry(*unflatten(entry._entry.arguments, iter(inputs))), "output", results)
    results += [(f"input.{port.name}", x) for port, x in zip(entry._entry.inputs, inputs, strict=True) if port.written]
    arrays: dict[str, Any] = {}
    for name, x in results:
        key = f"{name}#{len(arrays)}" if name in arrays else name
        arrays[key] = x.astype("f4") if dtype_of(x.dtype) is BF16 else x

    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            np.savez(file, **arrays)

    if options.output:
        replace_file(Path(options.output), write)
    if options.save:
        program.save(options.save)
    for name, array in arrays.items():
        shown = "" if options.output else f" = {np.array2string(array, threshold=100)}"
        print(f"{name}: {TensorType(dtype_of(array.dtype), array.shape)}{shown}")


def _dummy_input(port: Port) -> Array:
    """Return an input to time with. Integers are 0, the one index that is valid for anything."""
    if port.type.dtype.is_floating_point:
        return np.asarray(np.random.default_rng(0).random(port.shape, np.float32), port.type.dtype.numpy)
    return np.zeros(port.shape, port.type.dtype.numpy)


def bench(options: Namespace) -> None:
    """Time loading an artifact, and calling one entry point or each."""
    start = time.perf_counter()
    program, files = _loaded(options)
    milliseconds = 1e3 * (time.perf_counter() - start)
    ready = "compiled" if is_onnx(options.artifact) else "loaded"
    print(f"{ready} for {program.target} in {milliseconds:.1f} ms; {gk.get_num_threads()} threads")
    times_each = options.entry is None and not options.inputs
    for name in program.entries if times_each else [chosen_entry(program.entries, options.entry)]:
        entry = program[name]
        inputs = _inputs(entry, files) if files else list(map(_dummy_input, entry._entry.inputs))
        args = unflatten(entry._entry.arguments, iter(inputs))
        times: list[float] = []
        end = time.perf_counter() + options.seconds
        while len(times) <= _FEWEST_CALLS or time.perf_counter() < end:
            start = time.perf_counter()
            with _calling():
                entry(*args)
            times.append(1e3 * (time.perf_counter() - start))
        later = f"median {statistics.median(times[1:]):.4g} ms, least {min(times[1:]):.4g} ms"
        print(f"{printable(name)}: {later} over {len(times) - 1} calls, after a first of {times[0]:.4g} ms")


def inspect(options: Namespace) -> None:
    """Describe an artifact. Nothing in it is loaded as code."""
    contents = read_artifact(Path(options.artifact))
    manifest = contents.manifest
    lines = [f"format {VERSION}, written by {manifest.producer}"]
    for name, (code, pool) in contents.code.items():
        lines.append(f"target {name}: {len(code) + len(pool):,} bytes of code")
        if may_be_miscompiled(contents, name):
            rebuild = shlex.join(["gradkiln", "compile", options.artifact, "--target", ",".join(manifest.targets)])
            lines.append(f"  may be miscompiled, so each load compiles it again; rebuild it with `{rebuild}`")
    for entry in manifest.entries:
        steps = max(map(len, entry.steps.values()), default=0)
        effect = "writes" if entry.writes_state else "does not write"
        lines.append(
            f"entry point {entry.name}: {steps} kernels, an arena of {entry.arena_bytes:,} bytes, {effect} state"
        )
        lines += [f"  input {port.name}: {port.type}{', written' if port.written else ''}" for port in entry.inputs]
        lines += [f"  {port.name}: {port.type}" for port in entry.outputs]
    lines.append(f"state: {sum(block.nbytes for block in contents.state):,} bytes")
    for name, view in manifest.views.items():
        block = contents.state[view.block]
        value = f" = {block.item():g}" if block.size == 1 else ""
        lines.append(f"  {name}: {TensorType(dtype_of(block.dtype), view.shape)}{value}")
    constants = sum(constant.nbytes for constant in contents.constants)
    lines.append(f"constants: {constants:,} bytes, with {len(manifest.frozen)} frozen tensors folded in")
    print(*map(printable, lines), sep="\n")
