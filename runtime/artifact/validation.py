"""Checks that a manifest is consistent, so that nothing which follows it leaves a table or a buffer."""

from __future__ import annotations

import json
from collections.abc import Container, Sequence

from gradkiln.ir.layout import Layout
from gradkiln.ir.ops.indexing import ERRORS
from gradkiln.ir.types import BOOL, I64, MAX_BYTES, Array, dtype_of
from gradkiln.runtime.artifact.container import ArtifactError, checked_type
from gradkiln.runtime.artifact.manifest import Entry, Manifest, Port, Tree
from gradkiln.runtime.flow import Action, Flow
from gradkiln.runtime.size_program import LARGEST, NO_SIZES, Operation, SizeProgram

# How deeply arguments and results may nest.
MAX_DEPTH = 32


def require(condition: object, problem: str) -> None:
    """Raise `ArtifactError` unless a condition holds."""
    if not condition:
        raise ArtifactError(f"its manifest is damaged: {problem}")


def _ported_leaves(tree: Tree, depth: int = 0) -> list[str]:
    """Check a tree, and return the kind of each leaf that has a port."""
    require(depth <= MAX_DEPTH, "it nests too deeply")
    has_keys = tree.kind == "dict" or (tree.kind == "tuple" and tree.keys)
    require(len(tree.keys) == (len(tree.items) if has_keys else 0), "a container has the wrong number of keys")
    require(tree.kind not in ("tensor", "number", "value") or not tree.items, "a leaf has items")
    texts = [*tree.keys, tree.text] if tree.kind == "value" else tree.keys
    for text in texts:
        require(not isinstance(json.loads(text), list | dict), "a plain value is a container")
    if tree.kind in ("tensor", "number"):
        return [tree.kind]
    return [kind for item in tree.items for kind in _ported_leaves(item, depth + 1)]


def _check_port(port: Port) -> None:
    numbers = [axis.number for axis in port.axes]
    are_known = numbers == sorted(set(numbers)) and all(number < len(port.shape) for number in numbers)
    fits = are_known and all(axis.lowest <= port.shape[axis.number] <= axis.highest for axis in port.axes)
    require(
        fits and (not port.is_number or (len(port.shape) == 1 and not port.written)), f"{port.name!r} is impossible"
    )


def _check_ports(entry: Entry) -> None:
    arguments, results = _ported_leaves(entry.arguments), _ported_leaves(entry.result)
    kinds = ["number" if port.is_number else "tensor" for port in entry.inputs]
    fits = entry.arguments.kind == "tuple" and arguments == kinds and len(results) == len(entry.outputs)
    require(fits, f"{entry.name!r} has tensors that it does not describe")
    for kind, port in zip(results, entry.outputs, strict=True):
        require(not port.is_number and (kind == "tensor" or not port.shape), f"{port.name!r} is impossible")
    for port in (*entry.inputs, *entry.outputs):
        _check_port(port)
    foreseen = entry.inputs if entry.flows else (*entry.inputs, *entry.outputs)
    require(not any(port.is_sized_by_data for port in foreseen), f"a size of {entry.name!r} cannot come from data")
    varying = {(number, axis.number) for number, port in enumerate(entry.inputs) for axis in port.axes}
    require(all((s.input, s.axis) in varying for s in entry.symbols), f"a symbol of {entry.name!r} has no axis")


def _value_count(program: SizeProgram, entry: Entry) -> int:
    """Check that a size program reads only what it has computed, and return the number of its values."""
    problem = f"a size program of {entry.name!r} is impossible"
    symbols, messages = len(program.symbols), len(program.messages)
    require(symbols == len(entry.symbols), problem)
    for known, (_, left, right, message) in enumerate(program.instructions, symbols):
        require(-known <= left <= LARGEST and -known <= right <= LARGEST and 0 <= message < messages, problem)
    return symbols + len(program.instructions)


def _check_flow(flow: Flow, entry: Entry, target: str, least: int, bases: list[int]) -> None:
    """Check that each command names what there is, and add to `bases` the most bytes of those that the flow adds."""
    problem = f"a command of {entry.name!r} is impossible"
    commands, steps = flow.commands, len(entry.steps[target])
    require(0 <= flow.bases <= len(commands) and 0 <= flow.harmless <= len(commands), problem)
    added = range(len(bases), len(bases) + flow.bases)
    bases += [MAX_BYTES] * flow.bases
    late = [number for number, port in enumerate(entry.outputs, len(entry.bindings)) if port.is_sized_by_data]
    instructions = entry.sizes.get(target, NO_SIZES).instructions
    numbers: dict[Action, Container[int]] = {
        **dict.fromkeys((Action.JUMP, Action.BRANCH, Action.TRIP, Action.TRIP_BACKWARD), range(len(commands) + 1)),
        Action.RUN: range(steps),
        Action.EXCHANGE: (),
        Action.ROW: added,
        Action.READ: {number for number, each in enumerate(instructions) if each.operation is Operation.STAGE},
        Action.FIT: range(steps + 1 if instructions else 0),
        Action.ALLOCATE: {*added, *late},
    }
    for action, number, base, offset, size in commands:
        require(number in numbers[action] and least <= size <= LARGEST, problem)
        require(action is not Action.FIT or 0 <= size <= steps - number, problem)
        read = {Action.BRANCH: BOOL.itemsize, Action.READ: I64.itemsize}.get(action, 0)
        require(0 <= base < len(bases) and least <= offset <= bases[base] - read, problem)
    pointed = {command.number for command in commands if command.action in (Action.ROW, Action.ALLOCATE)}
    require(pointed.issuperset(added), problem)


def _check_steps(entry: Entry, target: str) -> None:
    """A size that varies is checked only to be a value of the size program, since no code may run yet."""
    least = -_value_count(entry.sizes.get(target, NO_SIZES), entry)
    sizes = [axis.size for port in (*entry.inputs, *entry.outputs) for axis in port.axes]
    are_known = all(least <= size < 0 for size in sizes) and least <= entry.work.get(target, 0) <= LARGEST
    require(are_known and least <= entry.arena_bytes <= MAX_BYTES, f"{entry.name!r} has absurd sizes")
    varying = {("argument", number) for number, port in enumerate(entry.inputs) if port.axes}
    bases = [
        *(MAX_BYTES if (b.kind, b.number) in varying else b.nbytes for b in entry.bindings),
        *(MAX_BYTES if port.axes else port.type.nbytes for port in entry.outputs),
        MAX_BYTES if entry.arena_bytes < 0 else entry.arena_bytes,
    ]
    if entry.flows:
        _check_flow(entry.flows[target], entry, target, least, bases)
    for step in entry.steps[target]:
        inside = all(0 <= base < len(bases) and least <= offset <= bases[base] for base, offset in step.references)
        require(inside, f"a step of {entry.name!r} reaches outside its buffers")
        are_sane = least <= step.tasks <= MAX_BYTES and least <= step.parts <= MAX_BYTES and step.parts != 0
        require(are_sane, "a step has absurd tasks")
        require(not step.failure or least <= step.failure.limit <= LARGEST, "a check has an absurd limit")
        is_known = step.symbol.isascii() and step.symbol.isidentifier()
        require(is_known and (not step.failure or step.failure.error in ERRORS), "a step has an unknown name in it")


def _check_entry(entry: Entry, targets: Sequence[str], state: Sequence[Array], constants: Sequence[Array]) -> None:
    _check_ports(entry)
    sizes = {
        "argument": [port.type.nbytes for port in entry.inputs],
        "state": [block.nbytes for block in state],
        "constant": [constant.nbytes for constant in constants],
    }
    for binding in entry.bindings:
        known = sizes[binding.kind]
        fits = binding.number < len(known) and binding.offset + binding.nbytes <= known[binding.number]
        require(fits, f"{entry.name!r} reaches outside its {binding.kind}s")
    for port in entry.outputs:
        checked_type(port.dtype, port.shape)
    is_for_targets = entry.steps.keys() == set(targets) == (entry.flows or entry.steps).keys()
    require(is_for_targets, f"{entry.name!r} has steps for other targets")
    for target in targets:
        _check_steps(entry, target)


def validate(manifest: Manifest, state: Sequence[Array], constants: Sequence[Array]) -> None:
    """Raise `ArtifactError` unless a manifest agrees with itself, and with the blocks of state and the constants."""
    names = [entry.name for entry in manifest.entries]
    require(names and len(set(names)) == len(names), "its entry points are missing or repeated")
    require(len(set(manifest.blocks)) == len(manifest.blocks), "a block of state is repeated")
    require(manifest.views.keys() >= set(manifest.rates) - {None}, "a learning rate is not among the state")
    for name, view in manifest.views.items():
        require(view.block < len(state) and len(view.shape) == len(view.strides), f"{name!r} is impossible")
        block = state[view.block]
        checked_type(dtype_of(block.dtype).short, view.shape)
        require(Layout(view.shape, view.strides, view.offset).span()[1] <= block.size, f"{name!r} leaves its block")
    for entry in manifest.entries:
        _check_entry(entry, manifest.targets, state, constants)
