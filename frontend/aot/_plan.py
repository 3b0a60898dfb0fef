"""A program before it has machine code: graphs whose every input is an argument, state or a constant."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from gradkiln._core.modes import CompileError
from gradkiln.aot._ports import Leaf, Ports
from gradkiln.codegen.c.library import write_library
from gradkiln.codegen.cpu.backend import emit_steps
from gradkiln.codegen.cpu.pool import pool_object
from gradkiln.codegen.cpu.target import emit_object, named_target
from gradkiln.codegen.cuda import backend as cuda
from gradkiln.codegen.loops.flattening import constant_nodes
from gradkiln.codegen.loops.steps import Steps, with_steps, without_steps
from gradkiln.ir.graph import Builder, Graph, Node, Symbol, described
from gradkiln.ir.op import IRError
from gradkiln.ir.ops import OPS
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph, printable
from gradkiln.ir.sizes import hint, is_symbolic
from gradkiln.ir.traits import Fusion
from gradkiln.ir.types import BF16, I8, U8, Array, TensorType
from gradkiln.passes.control.bodies import count_passed
from gradkiln.passes.control.straightening import unroll_scans
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.artifact.container import ArtifactError, bytes_of
from gradkiln.runtime.artifact.contents import Contents, write_artifact
from gradkiln.runtime.artifact.manifest import Binding, Entry, Manifest, Port, Tree
from gradkiln.runtime.targets import CPU_TARGETS, GPU_TARGETS, host_family, level_of
from gradkiln.runtime.version import VERSION


class Plan(NamedTuple):
    """An artifact without code. Each entry of the manifest has a graph, with an input for each of its bindings."""

    manifest: Manifest
    graphs: Sequence[Graph]
    state: Sequence[Array]
    constants: Sequence[Array] = ()


def chosen_targets(names: Sequence[str] | str | None) -> list[str]:
    """Return the targets that the user names, the best last, or else all of this machine's architecture."""
    if names is None:
        names = host_family()
    names = [names] if isinstance(names, str) else list(names)
    known = (*CPU_TARGETS, *GPU_TARGETS)
    unknown = [name for name in names if name not in known]
    if unknown or not names:
        problem = f"unknown target {unknown[0]!r}" if unknown else "no target is given"
        raise ValueError(f"{problem}; the targets are {', '.join(known)}")
    return [name for name in known if name in names]


def refuse_collectives(name: str, graph: Graph) -> None:
    """Refuse to export a graph that needs other ranks."""
    for node in graph.walk():
        if node.op.is_collective:
            raise CompileError(
                f"cannot export {name!r}: it has the collective {described(node.op.name, node.location)}, and an "
                "artifact runs as one process. Export a step without it, on the `module` of a DistributedDataParallel"
            )


def plan_of_graph(graph: Graph) -> Plan:
    """Return the program whose arguments are the inputs of a graph."""
    refuse_collectives("main", graph)
    leaves = [Leaf(printable(v.name or f"args[{i}]"), v.type, v in graph.writes) for i, v in enumerate(graph.inputs)]
    ports = Ports(graph, leaves)
    inputs = ports.inputs
    is_single = len(graph.outputs) == 1
    tensor = Tree("tensor")
    outputs = tuple(
        ports.port(Leaf("output" if is_single else f"output.{i}", v.type)) for i, v in enumerate(graph.outputs)
    )
    bindings = tuple(Binding("argument", number, 0, port.type.nbytes) for number, port in enumerate(inputs))
    result = tensor if is_single else Tree("tuple", (tensor,) * len(outputs))
    entry = Entry("main", Tree("tuple", (tensor,) * len(inputs)), inputs, result, outputs, bindings, False)
    requirements = tuple(printable(f"{a} {relation} {b}: {why}") for a, relation, b, why in graph.requirements)
    entry = replace(entry, symbols=ports.symbols, requirements=requirements)
    return Plan(Manifest("", (), (entry,), (), {}, (), (), (), 0), [graph], ())


def _varies_like(type: TensorType, port: Port) -> bool:
    varying = [number for number, size in enumerate(type.shape) if is_symbolic(size)]
    is_alike = not varying or tuple(map(hint, type.shape)) == port.type.shape
    return is_alike and varying == [axis.number for axis in port.axes]


def _fits(graph: Graph, entry: Entry) -> bool:
    nbytes = [[hint(value.type.nbytes) for value in values] for values in (graph.inputs, graph.outputs)]
    if nbytes != [[binding.nbytes for binding in entry.bindings], [port.type.nbytes for port in entry.outputs]]:
        return False
    places = [(entry.binding_of(number), port) for number, port in enumerate(entry.inputs) if port.axes]
    return (
        len(graph.symbols) == len(entry.symbols)
        and all(place is not None and _varies_like(graph.inputs[place].type, port) for place, port in places)
        and all(_varies_like(value.type, port) for value, port in zip(graph.outputs, entry.outputs, strict=True))
    )


def plan_of_artifact(contents: Contents) -> Plan:
    """Return the simplified program from which an artifact's code was made."""
    try:
        graphs = [parse_graph(text.decode()) for text in contents.graphs]
    except (IRError, UnicodeError) as error:
        raise ArtifactError(f"the artifact's IR is damaged: {error}") from None
    for entry, graph in zip(contents.manifest.entries, graphs, strict=True):
        if not _fits(graph, entry):
            raise ArtifactError(f"the artifact's IR does not fit its manifest, in {entry.name!r}")
    return Plan(contents.manifest, graphs, contents.state, contents.constants)


def with_frozen(plan: Plan, frozen: set[int]) -> Plan:
    """Turn the numbered blocks of state into constants of the graphs."""
    manifest = plan.manifest
    kept = [number for number in range(len(plan.state)) if number not in frozen]
    numbers = {old: new for new, old in enumerate(kept)}
    entries, graphs = [], []
    for entry, graph in zip(manifest.entries, plan.graphs, strict=True):
        builder = Builder(graph)
        bindings = []
        for value, binding in zip(graph.inputs, entry.bindings, strict=True):
            if binding.kind == "state" and binding.number in frozen:
                data = bytes_of(plan.state[binding.number])[binding.offset :][: binding.nbytes]
                array = data.view(value.type.dtype.numpy).reshape(value.type.shape)
                builder.replace_input(value, builder.emit(OPS["constant"], (), {"type": value.type, "value": array})[0])
            elif binding.kind == "state":
                bindings.append(replace(binding, number=numbers[binding.number]))
            else:
                bindings.append(binding)
        builder.translate()
        graphs.append(builder.finish())
        entries.append(replace(entry, bindings=tuple(bindings)))
    views = {
        name: replace(view, block=numbers[view.block]) for name, view in manifest.views.items() if view.block in numbers
    }
    manifest = replace(
        manifest,
        entries=tuple(entries),
        blocks=tuple(manifest.blocks[number] for number in kept),
        views=views,
        frozen=tuple(name for name in manifest.views if name not in views),
        rates=tuple(name if name in views else None for name in manifest.rates),
    )
    return Plan(manifest, graphs, [plan.state[number] for number in kept])


def _with_inputs_for(graph: Graph, constants: Mapping[Node, int]) -> Graph:
    """Return a graph with an input in the place of each numbered constant. Its bodies capture those that they had."""
    builder = Builder(graph)
    inputs = {
        node: Symbol(builder, builder.graph.add_input(node.types[0], f"constant.{number}"))
        for node, number in constants.items()
    }

    def rule(node: Node, operands: list[Symbol]) -> Sequence[Symbol] | None:
        if not node.subgraphs:
            return [inputs[node]] if node in inputs else None
        captured = {inner: constants[inner] for body in node.subgraphs.values() for inner in constant_nodes(body)}
        bodies = {name: _with_inputs_for(body, captured) for name, body in node.subgraphs.items()}
        end = count_passed(node)
        operands[end:end] = [inputs[inner] for inner in captured]
        return builder.emit(node.op, operands, {**node.attrs, **bodies})

    builder.translate(rule)
    return builder.finish()


class _Constants:
    """The constants of all entry points, with equal ones stored once."""

    def __init__(self, lifted: Sequence[Array]) -> None:
        self.arrays = list(lifted)
        self._numbers: dict[bytes, int] = {}

    def _number_of(self, node: Node) -> int:
        array = np.asarray(node.attrs["value"], order="C")
        key = xxhash.xxh3_128_digest(bytes_of(array).data) + array.dtype.name.encode()
        if key not in self._numbers:
            self._numbers[key] = len(self.arrays)
            self.arrays.append(array)
        return self._numbers[key]

    def lifted(self, graph: Graph, bindings: list[Binding]) -> Graph:
        """Return the graph with a further input for each constant, and add their bindings."""
        numbers = {node: self._number_of(node) for node in constant_nodes(graph)}
        bindings += [Binding("constant", number, 0, self.arrays[number].nbytes) for number in numbers.values()]
        return _with_inputs_for(graph, numbers)


def simplified(plan: Plan) -> Plan:
    """Fold and pack the constants, which is alike for every target, and take them out of the graphs."""
    constants = _Constants(plan.constants)
    entries, graphs = [], []
    for entry, graph in zip(plan.manifest.entries, plan.graphs, strict=True):
        bindings = list(entry.bindings)
        graphs.append(constants.lifted(run_passes(graph, "simplify"), bindings))
        entries.append(replace(entry, bindings=tuple(bindings)))
    manifest = replace(plan.manifest, entries=tuple(entries), constants=len(constants.arrays))
    return Plan(manifest, graphs, plan.state, constants.arrays)


def _with_extensions(targets: Sequence[str], graphs: Sequence[Graph]) -> tuple[str, ...]:
    """Add to each target its versions with dot-product instructions, if a product has use for those."""
    products = [node for graph in graphs for node in graph.walk() if node.op.fusion is Fusion.GEMM]
    factors = [{x.type.dtype for x in node.inputs[:2]} for node in products if node.types[0].dtype not in (U8, I8)]
    useful = {"bf16"} if {BF16} in factors else set()
    if any(dtypes <= {U8, I8} for dtypes in factors):
        useful |= {"vnni", "dotprod"}
    added = [name for name in CPU_TARGETS if level_of(name) in targets and name.partition("+")[2] in useful]
    return tuple(chosen_targets([*targets, *added]))


def _without_code(plan: Plan, targets: Sequence[str]) -> tuple[Contents, list[Graph]]:
    manifest = replace(plan.manifest, producer=f"gradkiln {VERSION}", targets=_with_extensions(targets, plan.graphs))
    contents = Contents(manifest, plan.state, plan.constants, [format_graph(g).encode() for g in plan.graphs], {})
    return contents, [run_passes(graph, first="fuse") for graph in plan.graphs]


def _cuda_steps(graphs: Sequence[Graph], arch: str) -> tuple[dict[str, str], list[Steps]]:
    """A graph with symbols or a flow gets no steps, since loading compiles its IR."""
    straight = [graph for graph in graphs if not (graph.symbols or graph.has_flow)]
    modules, steps = cuda.emit_steps(straight, arch)
    return modules, [steps.pop(0) if graph in straight else without_steps(graph) for graph in graphs]


def save_artifact(plan: Plan, targets: Sequence[str], path: Path) -> None:
    """Generate the code of a simplified program, and write the artifact."""
    if any(name in GPU_TARGETS for name in targets) and any(graph.has_flow for graph in plan.graphs):
        plan = simplified(plan._replace(graphs=list(map(unroll_scans, plan.graphs))))
    contents, graphs = _without_code(plan, targets)
    code, steps = {}, {}
    for name in contents.manifest.targets:
        if name in GPU_TARGETS:
            modules, steps[name] = _cuda_steps(graphs, name)
            code[name] = json.dumps(modules).encode(), b""
        else:
            target = named_target(name)
            source, steps[name] = emit_steps(graphs, target)
            code[name] = emit_object(source, target), pool_object(target)
    write_artifact(contents._replace(manifest=with_steps(contents.manifest, steps), code=code), path)


def save_library(plan: Plan, targets: Sequence[str], folder: Path, name: str) -> list[Path]:
    """Write a simplified program as a C library, and return its files."""
    return write_library(*_without_code(plan, targets), folder, name)
