"""`gradkiln run`, `bench` and `inspect`, which use an artifact."""

from __future__ import annotations

import contextlib
import re
import shlex
import statistics
import tempfile
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import gradkiln as gk
from gradkiln.aot._trees import collect, unflatten
from gradkiln.cli.errors import CommandError
from gradkiln.cli.inputs import read_array
from gradkiln.cli.keywords import by_place, split_keyword
from gradkiln.cli.loading import chosen_entry, needs_compiling, refuse_overwriting
from gradkiln.cli.ranges import by_name
from gradkiln.ir.printer import counted, printable
from gradkiln.ir.types import BF16, Array, Shape, TensorType, dtype_of
from gradkiln.runtime.artifact.container import version_of
from gradkiln.runtime.artifact.contents import read_artifact
from gradkiln.runtime.artifact.faults import may_be_miscompiled
from gradkiln.runtime.artifact.manifest import Entry, Port
from gradkiln.runtime.artifact.shapes import axis_of, spell_axis, spell_range, spell_type, spell_use
from gradkiln.runtime.files import draft_folder, replace_file
from gradkiln.runtime.flow import Action, Flow

_FEWEST_CALLS = 5
_BY_DATA = Action.BRANCH, Action.READ


def _loaded(options: Namespace) -> tuple[gk.aot.Program, list[str]]:
    """Return the program, and the files of its inputs."""
    if options.threads:
        gk.set_num_threads(options.threads)
    if not needs_compiling(options.artifact):
        if options.input:
            raise CommandError(f"--input is for a model that must be compiled, and {options.artifact} has its own")
        if options.dims and (options.inputs or options.run is not bench):
            raise CommandError(
                "--dim is for a model that must be compiled, or for bench without files, which have their sizes"
            )
        return gk.aot.load(options.artifact, options.device), options.inputs
    # Imported here so that running an artifact loads no compiler.
    from gradkiln.cli.compile import compile_for_this_machine

    with draft_folder(Path(tempfile.gettempdir())) as folder:
        path = folder / "model.gk"
        files = compile_for_this_machine(options, path)
        return gk.aot.load(path, options.device), files


def _input(file: str, port: Port) -> Array:
    if port.is_number and re.fullmatch(r"-?[0-9]{1,18}", file):
        return np.array(int(file))
    array = read_array(file)
    if port.is_number and array.shape:
        raise CommandError(f"{port.name} is an integer, but {file} has the shape {list(array.shape)}")
    # A .npy file cannot hold bfloat16.
    return array.astype(BF16.numpy) if port.type.dtype is BF16 and array.dtype == np.float32 else array


def _inputs(entry: gk.aot.EntryPoint, files: list[str]) -> list[Array]:
    ports = entry._entry.inputs
    if len(files) != len(ports):
        raise CommandError(f"{entry!r} takes {counted(len(ports), '.npy file')}, but got {len(files)}")
    placed = by_place(list(map(split_keyword, files)), [port.name for port in ports])
    return list(map(_input, placed.values(), ports))


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        raise CommandError(error) from None


def run(options: Namespace) -> None:
    """Call an entry point once, and write or print the results."""
    refuse_overwriting(options.output, options.artifact, *options.inputs, *options.input)
    refuse_overwriting(options.save, *options.inputs, *options.input)
    program, files = _loaded(options)
    entry = program[chosen_entry(program.entries, options.entry)]
    inputs = _inputs(entry, files)
    outputs: list[Any] = []
    with _calling():
        collect(entry._entry.result, entry(*unflatten(entry._entry.arguments, iter(inputs))), "output", outputs)
    results = [(port.name, np.asarray(x)) for port, x in zip(entry._entry.outputs, outputs, strict=True)]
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


def _dummy_input(port: Port, shape: Shape) -> Array:
    """Return an input to time with. Integers are 0, the one index that is valid for anything."""
    if port.is_number:
        return np.array(shape[0])
    if port.type.dtype.is_floating_point:
        return np.asarray(np.random.default_rng(0).random(shape, np.float32), port.type.dtype.numpy)
    return np.zeros(shape, port.type.dtype.numpy)


def _example_sizes(entry: Entry) -> list[tuple[str, int]]:
    """Return the name and the example's size of each axis that gives a symbol."""
    return [(axis_of(entry, s).name, entry.inputs[s.input].shape[s.axis]) for s in entry.symbols]


def _chosen_sizes(options: Namespace, entries: list[gk.aot.EntryPoint]) -> dict[str, int]:
    """Return the sizes at which `--dim` asks for an artifact to be timed."""
    known = list(dict.fromkeys(name for entry in entries for name, _ in _example_sizes(entry._entry)))
    sizes = {}
    for name, size in by_name(options.dims).items():
        if name not in known:
            raise CommandError(
                f"{options.artifact} has no size {name!r} to choose; it has {known or 'only fixed ones'}"
            )
        if size.min is None or not size.is_fixed:
            raise CommandError(f"an artifact is timed at one size, but --dim has the range {size}")
        sizes[name] = size.min
    return sizes


def _dummy_inputs(entry: gk.aot.EntryPoint, sizes: Mapping[str, int]) -> list[Array]:
    """Return inputs at these sizes, and otherwise at the example's."""
    with _calling():
        fit = entry._fitter.at([sizes.get(name, size) for name, size in _example_sizes(entry._entry)])
    return list(map(_dummy_input, entry._entry.inputs, fit.inputs))


def _sizes_of(entry: Entry, inputs: list[Array]) -> str:
    """Say at which sizes a call is made, if they vary."""
    shapes = [(int(x),) if port.is_number else x.shape for port, x in zip(entry.inputs, inputs, strict=True)]
    sizes = ", ".join(f"{axis_of(entry, s).name}={shapes[s.input][s.axis]}" for s in entry.symbols)
    return f" at {sizes}" if sizes else ""


def bench(options: Namespace) -> None:
    """Time loading an artifact, and calling one entry point or each."""
    start = time.perf_counter()
    program, files = _loaded(options)
    milliseconds = 1e3 * (time.perf_counter() - start)
    times_each = options.entry is None and not options.inputs
    names = program.entries if times_each else [chosen_entry(program.entries, options.entry)]
    sizes = {} if needs_compiling(options.artifact) else _chosen_sizes(options, [program[name] for name in names])
    ready = "compiled" if needs_compiling(options.artifact) else "loaded"
    print(f"{ready} for {program.target} in {milliseconds:.1f} ms; {gk.get_num_threads()} threads")
    for name in names:
        entry = program[name]
        inputs = _inputs(entry, files) if files else _dummy_inputs(entry, sizes)
        args = unflatten(entry._entry.arguments, iter(inputs))
        times: list[float] = []
        end = time.perf_counter() + options.seconds
        while len(times) <= _FEWEST_CALLS or time.perf_counter() < end:
            start = time.perf_counter()
            with _calling():
                entry(*args)
            times.append(1e3 * (time.perf_counter() - start))
        later = f"median {statistics.median(times[1:]):.4g} ms, least {min(times[1:]):.4g} ms"
        subject = printable(name + _sizes_of(entry._entry, inputs))
        print(f"{subject}: {later} over {len(times) - 1} calls, after a first of {times[0]:.4g} ms")
        if not files and any(c.action in _BY_DATA for flow in entry._entry.flows.values() for c in flow.commands):
            print("  Its work depends on its data, and these inputs were made up; give .npy files of real ones.")


def _flow_of(flow: Flow) -> str:
    """Count what steers an entry point, from its commands."""
    actions = Counter(command.action for command in flow.commands)
    scans = actions[Action.TRIP] + actions[Action.TRIP_BACKWARD]
    # Each loop ends in the one kind of jump that goes back.
    loops = sum(c.action is Action.JUMP and c.number < place for place, c in enumerate(flow.commands))
    counts = {
        ("scan", "scans"): scans,
        ("while loop", "while loops"): loops - scans,
        ("branch", "branches"): actions[Action.BRANCH] - (loops - scans),
        ("size from data", "sizes from data"): actions[Action.READ],
    }
    return ", ".join(counted(count, *nouns) for nouns, count in counts.items() if count)


def _described(entry: Entry) -> list[str]:
    steps = max(map(len, entry.steps.values()), default=0)
    arena = "that follows the sizes" if entry.arena_bytes < 0 else f"of {entry.arena_bytes:,} bytes"
    effect = "writes" if entry.writes_state else "does not write"
    lines = [f"entry point {entry.name}: {steps} kernels, an arena {arena}, {effect} state"]
    if flow := next(iter(entry.flows.values()), None):
        segments = ", whose temporaries lie outside that arena" if flow.allocated() else ""
        lines.append(f"  has {_flow_of(flow)}{segments}")
    lines += [f"  input {port.name}: {spell_type(port)}{spell_use(port)}" for port in entry.inputs]
    lines += [f"  {port.name}: {spell_type(port)}{spell_use(port)}" for port in entry.outputs]
    for source in entry.symbols:
        port, axis = entry.inputs[source.input], axis_of(entry, source)
        sizes = spell_range(axis.lowest, axis.highest, axis.step)
        lines.append(f"  {spell_axis(port, axis.number)} is {sizes}, and {port.shape[axis.number]} in the example")
    return lines + [f"  {requirement}" for requirement in entry.requirements]


def inspect(options: Namespace) -> None:
    """Describe an artifact. Nothing in it is loaded as code."""
    contents = read_artifact(Path(options.artifact))
    manifest = contents.manifest
    lines = [f"format {version_of(Path(options.artifact))}, written by {manifest.producer}"]
    for name, (code, pool) in contents.code.items():
        lines.append(f"target {name}: {len(code) + len(pool):,} bytes of code")
        if may_be_miscompiled(contents, name):
            rebuild = shlex.join(["gradkiln", "compile", options.artifact, "--target", ",".join(manifest.targets)])
            lines.append(f"  may be miscompiled, so each load compiles it again; rebuild it with `{rebuild}`")
    for entry in manifest.entries:
        lines += _described(entry)
    lines.append(f"state: {sum(block.nbytes for block in contents.state):,} bytes")
    for name, view in manifest.views.items():
        block = contents.state[view.block]
        value = f" = {block.item():g}" if block.size == 1 else ""
        lines.append(f"  {name}: {TensorType(dtype_of(block.dtype), view.shape)}{value}")
    constants = sum(constant.nbytes for constant in contents.constants)
    lines.append(f"constants: {constants:,} bytes, with {len(manifest.frozen)} frozen tensors folded in")
    print(*map(printable, lines), sep="\n")
