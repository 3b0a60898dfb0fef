"""Describes a program to the C runtime. Each dict here is a struct of `tables.h`, or of a header that it includes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln.codegen.loops.tiling import round_up
from gradkiln.ir.types import TensorType, dtype_of
from gradkiln.runtime.artifact.container import ALIGNMENT, CHECKSUM, Sealed, seal, seed_of
from gradkiln.runtime.artifact.contents import Contents
from gradkiln.runtime.artifact.manifest import Axis, Binding, Entry, Port
from gradkiln.runtime.artifact.shapes import sized_shape, spell_axis, spell_missed_range
from gradkiln.runtime.flow import Flow
from gradkiln.runtime.program import Failure, Step
from gradkiln.runtime.size_program import NO_SIZES

_Struct = dict[str, Any]
_LARGEST_PAGE = 1 << 16


def sealed_weights(contents: Contents) -> Sealed:
    """Return the file that ships with a library: the constants, and then the state."""
    return seal(contents.stored_state(), contents.named_constants())


def _state_offsets(contents: Contents, weights: Sealed) -> tuple[list[int], int]:
    """Return where each block lies once the weights are mapped, and where they end. Zeros follow the file's pages."""
    offsets, end = [], weights.size
    for name, block in contents.named_state().items():
        if name in contents.manifest.zeros:
            offsets.append(max(round_up(end, ALIGNMENT), round_up(weights.size, _LARGEST_PAGE)))
            end = offsets[-1] + block.nbytes
        else:
            offsets.append(weights.offsets[f"state/{name}"])
    return offsets, end


def _sealed(file: Sealed, mapped_bytes: int) -> _Struct:
    return {
        "header": file.header,
        "header_bytes": len(file.header),
        "file_bytes": file.size,
        "mapped_bytes": mapped_bytes,
        "checksum_offset": CHECKSUM.start,
        "seed": seed_of(file.header),
    }


def _tensor(name: str, type: TensorType, written: bool) -> _Struct:
    return {
        "name": name,
        "dtype": type.dtype.name,
        "rank": len(type.shape),
        "shape": list(type.shape),
        "bytes": type.nbytes,
        "written": written,
    }


def _described(port: Port, written: bool) -> _Struct:
    number = {"dtype": "size", "rank": 1} if port.is_number else {}
    return _tensor(port.name, port.type, written) | number


def _port(port: Port) -> _Struct:
    element_bytes = 0 if port.is_number else port.type.dtype.itemsize
    from_data = sum(axis.from_data << axis.number for axis in port.axes)
    sizes = list(sized_shape(port))
    return {"element_bytes": element_bytes, "rank": len(sizes), "sizes": sizes, "from_data": from_data}


def _axis(axis: Axis, port: Port, tensor: int, is_output: bool) -> _Struct:
    place = {"name": axis.name, "is_output": is_output, "tensor": tensor, "axis": axis.number}
    return {
        "description": place | {"min": axis.lowest, "max": axis.highest, "step": axis.step},
        "subject": spell_axis(port, axis.number),
        "if_above": spell_missed_range(axis, is_above=True),
        "if_other": spell_missed_range(axis, is_above=False),
    }


def _format_of(message: str) -> str:
    return message.replace("%", "%%").replace("{}", "%1$lld")


def _failure(failure: Failure | None) -> _Struct:
    """The numbers go into a failure's message, never into its file's name."""
    if failure is None:
        return {"format": None, "limit": 0}
    where = f" (at {failure.location})" if failure.location else ""
    message = _format_of(failure.message).replace("{limit}", "%2$lld")
    return {"format": message + where.replace("%", "%%"), "limit": failure.limit}


def _step(step: Step) -> _Struct:
    references = [{"base": base, "offset": offset} for base, offset in step.references]
    # The members are unsigned, and a size that varies is negative.
    tasks, parts = step.tasks % 2**64, step.parts % 2**64
    return {"kernel": step.symbol, "references": references, "tasks": tasks, "parts": parts}


def _base_count(entry: Entry, flow: Flow) -> int:
    return len(entry.bindings) + len(entry.outputs) + 1 + flow.bases


def _program(entry: Entry, target: str) -> _Struct:
    steps, sizes, flow = entry.steps[target], entry.sizes.get(target, NO_SIZES), entry.flows.get(target, Flow())
    size_program = {
        "symbol_count": len(sizes.symbols),
        "instruction_count": len(sizes.instructions),
        "instructions": [each._asdict() | {"operation": int(each.operation)} for each in sizes.instructions],
        "step_count": len(steps),
        "steps": [_step(step) for step in steps],
        "reference_counts": [len(step.references) for step in steps] if sizes.instructions else None,
    }
    return {
        "sizes": size_program,
        "messages": list(map(_format_of, sizes.messages)),
        "failures": [_failure(step.failure) for step in steps],
        "command_count": len(flow.commands),
        "commands": [command._asdict() | {"action": int(command.action)} for command in flow.commands],
        "base_count": _base_count(entry, flow),
    }


def _binding(binding: Binding, offsets: dict[str, list[int]]) -> _Struct:
    if binding.kind == "argument":
        return {"is_argument": True, "position": binding.number}
    return {"is_argument": False, "position": offsets[binding.kind][binding.number] + binding.offset}


def _entry(entry: Entry, targets: Sequence[str], offsets: dict[str, list[int]]) -> _Struct:
    description = {
        "name": entry.name,
        "input_count": len(entry.inputs),
        "inputs": [_described(port, port.written) for port in entry.inputs],
        "output_count": len(entry.outputs),
        "outputs": [_described(port, written=True) for port in entry.outputs],
    }
    axes = {
        (is_output, number, axis.number): _axis(axis, port, number, is_output)
        for is_output, ports in ((False, entry.inputs), (True, entry.outputs))
        for number, port in enumerate(ports)
        for axis in port.axes
    }
    return {
        "description": description,
        "binding_count": len(entry.bindings),
        "bindings": [_binding(binding, offsets) for binding in entry.bindings],
        "programs": [_program(entry, target) for target in targets],
        "ports": list(map(_port, (*entry.inputs, *entry.outputs))),
        "axis_count": len(axes),
        "axes": list(axes.values()),
        "symbol_count": len(entry.symbols),
        "sources": [
            {"axis": list(axes).index((False, s.input, s.axis)), "constant": s.constant} for s in entry.symbols
        ],
        "arena_bytes": entry.arena_bytes,
        "has_sizes_from_data": any(flow.allocated() for flow in entry.flows.values()),
    }


def _room(entries: Sequence[Entry]) -> _Struct:
    """Return the most that an instance must have room for, of each kind."""
    programs = [(entry.steps[target], sizes) for entry in entries for target, sizes in entry.sizes.items()]
    flows = [(entry, flow) for entry in entries for flow in (Flow(), *entry.flows.values())]
    return {
        "base_count": max(_base_count(entry, flow) for entry, flow in flows),
        "port_count": max(len(entry.inputs) + len(entry.outputs) for entry in entries),
        "command_count": max(len(flow.commands) for _, flow in flows),
        "arena_bytes": max(0, *(entry.arena_bytes for entry in entries)),
        "value_count": max((len(sizes.symbols) + len(sizes.instructions) for _, sizes in programs), default=0),
        "step_count": max((len(steps) for steps, _ in programs), default=0),
        "reference_count": max((sum(len(step.references) for step in steps) for steps, _ in programs), default=0),
    }


def tables_of(contents: Contents, weights: Sealed) -> _Struct:
    """Return the `struct tables` of a program whose manifest has its steps."""
    manifest, state = contents.manifest, contents.named_state()
    saved, (state_offsets, mapped_bytes) = seal(state), _state_offsets(contents, weights)
    # Where in the weights each numbered block of state and each constant lies.
    offsets = {"state": state_offsets, "constant": [weights.offsets[name] for name in contents.named_constants()]}
    blocks = [
        {
            "description": _tensor(name, TensorType(dtype_of(array.dtype), array.shape), written=True),
            "offset": offset,
            "saved_offset": saved.offsets[name] - len(saved.header),
        }
        for (name, array), offset in zip(state.items(), state_offsets, strict=True)
    ]
    return {
        "target_count": len(manifest.targets),
        "targets": list(manifest.targets),
        "entry_count": len(manifest.entries),
        "entries": [_entry(entry, manifest.targets, offsets) for entry in manifest.entries],
        "block_count": len(blocks),
        "blocks": blocks,
        **_room(manifest.entries),
        "state_offset": min(state_offsets, default=weights.size),
        "weights": _sealed(weights, mapped_bytes),
        "saved_state": _sealed(saved, saved.size),
    }
