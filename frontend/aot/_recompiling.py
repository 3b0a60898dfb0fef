"""Compiles an artifact's IR while it is loaded: in the place of code that cannot be trusted, or that it lacks."""

from __future__ import annotations

from gradkiln._backend.interface import Backend, Runner
from gradkiln.aot._plan import plan_of_artifact
from gradkiln.codegen.cpu.backend import emit_steps
from gradkiln.codegen.cpu.pool import pool_object
from gradkiln.codegen.cpu.target import emit_object, named_target
from gradkiln.codegen.loops.steps import with_steps
from gradkiln.ir.sizes import value_at
from gradkiln.ir.specialisation import bindings_of
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.artifact.contents import Contents
from gradkiln.runtime.artifact.manifest import Entry
from gradkiln.runtime.artifact.shapes import Evaluator


def recompiled(contents: Contents, name: str) -> Contents:
    """Return contents that share the state and the constants, and have new code for one target alone."""
    graphs = [run_passes(graph, first="fuse") for graph in plan_of_artifact(contents).graphs]
    target = named_target(name)
    source, steps = emit_steps(graphs, target)
    code = emit_object(source, target), pool_object(target)
    return contents._replace(manifest=with_steps(contents.manifest, {name: steps}), code={name: code})


def compiled_for_each_size(contents: Contents, entry: Entry, backend: Backend) -> tuple[Runner, Evaluator]:
    """Serve an entry point whose sizes vary on a device that has no code for it, and so no size program either."""
    graph = plan_of_artifact(contents).graphs[contents.manifest.entries.index(entry)]
    inputs = [graph.inputs[entry.binding_of(number) or 0] for number, port in enumerate(entry.inputs) if port.axes]
    ports = [*(port for port in entry.inputs if port.axes), *entry.outputs]
    pairs = zip(ports, (*inputs, *graph.outputs), strict=True)
    lengths = {~axis.size: value.type.shape[axis.number] for port, value in pairs for axis in port.axes}

    def evaluate(sizes: tuple[int, ...]) -> dict[int, int]:
        bindings = bindings_of(graph, sizes)
        return {number: value_at(length, bindings) for number, length in lengths.items()}

    return backend.compile(graph), evaluate
