"""Compiles an artifact's IR while it is loaded: in the place of code that cannot be trusted, or that it lacks."""

from __future__ import annotations

from collections.abc import Container, Sequence

from gradkiln._backend.interface import Backend
from gradkiln._backend.piecewise import Piecewise
from gradkiln.aot._plan import plan_of_artifact
from gradkiln.codegen.cpu.backend import emit_steps
from gradkiln.codegen.cpu.pool import pool_object
from gradkiln.codegen.cpu.target import emit_object, named_target
from gradkiln.codegen.loops.steps import with_steps
from gradkiln.ir.sizes import Bindings, value_at
from gradkiln.ir.specialisation import bindings_of
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.artifact.contents import Contents
from gradkiln.runtime.artifact.manifest import Entry
from gradkiln.runtime.artifact.shapes import EntryRunner, Evaluator, Values
from gradkiln.runtime.storage import Storage


def recompiled(contents: Contents, name: str) -> Contents:
    """Return contents that share the state and the constants, and have new code for one target alone."""
    graphs = [run_passes(graph, first="fuse") for graph in plan_of_artifact(contents).graphs]
    target = named_target(name)
    source, steps = emit_steps(graphs, target)
    code = emit_object(source, target), pool_object(target)
    return contents._replace(manifest=with_steps(contents.manifest, {name: steps}), code={name: code})


def compiled_from_ir(contents: Contents, entry: Entry, backend: Backend) -> tuple[EntryRunner, Evaluator]:
    """Serve an entry point with symbols or a flow, on a device that has no code for it and no size program either."""
    graph = plan_of_artifact(contents).graphs[contents.manifest.entries.index(entry)]
    inputs = [graph.inputs[entry.binding_of(number) or 0] for number, port in enumerate(entry.inputs) if port.axes]
    ports = [*(port for port in entry.inputs if port.axes), *entry.outputs]
    pairs = zip(ports, (*inputs, *graph.outputs), strict=True)
    lengths = {~axis.size: value.type.shape[axis.number] for port, value in pairs for axis in port.axes}

    def values_at(bindings: Bindings) -> Values:
        return {number: value_at(length, bindings) for number, length in lengths.items()}

    pieces = Piecewise(graph, backend)

    def run(addresses: Sequence[int], sizes: Sequence[int], on_host: Container[int]) -> tuple[list[Storage], Values]:
        results, bindings = pieces.run(addresses, sizes, on_host)
        return results, values_at(bindings) if entry.flows else ()

    return run, lambda sizes: values_at({**graph.hints(), **bindings_of(graph, sizes)})
