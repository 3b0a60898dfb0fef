"""Describes a program to the C runtime. Each dict here is a struct of `tables.h`, or of a header that it includes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln.ir.types import TensorType, dtype_of
from gradkiln.runtime.artifact.container import CHECKSUM, Sealed, seal, seed_of
from gradkiln.runtime.artifact.contents import Contents
from gradkiln.runtime.artifact.manifest import Binding, Entry
from gradkiln.runtime.program import Failure, Step

_Struct = dict[str, Any]


def sealed_weights(contents: Contents) -> Sealed:
    """Return the file that ships with a library: the constants, and then the state."""
    return seal(contents.named_state("state/"), contents.named_constants())


def _sealed(file: Sealed) -> _Struct:
    return {
        "header": file.header,
        "header_bytes": len(file.header),
        "file_bytes": file.size,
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


def _format_of(failure: Failure) -> str:
    """Return the printf format of a failure. The value goes into its message, never into its file's name."""
    where = f" (at {failure.location})" if failure.location else ""
    return failure.message.replace("%", "%%").replace("{}", "%1$lld") + where.replace("%", "%%")


def _step(step: Step) -> _Struct:
    references = [{"base": base, "offset": offset} for base, offset in step.references]
    return {"kernel": step.symbol, "references": references, "tasks": step.tasks, "parts": step.parts}


def _program(steps: Sequence[Step]) -> _Struct:
    return {
        "step_count": len(steps),
        "steps": [_step(step) for step in steps],
        "failures": [_format_of(step.failure) if step.failure else None for step in steps],
    }


def _binding(binding: Binding, offsets: dict[str, list[int]]) -> _Struct:
    if binding.kind == "argument":
        return {"is_argument": True, "position": binding.number}
    return {"is_argument": False, "position": offsets[binding.kind][binding.number] + binding.offset}


def _entry(entry: Entry, targets: Sequence[str], offsets: dict[str, list[int]]) -> _Struct:
    description = {
        "name": entry.name,
        "input_count": len(entry.inputs),
        "inputs": [_tensor(port.name, port.type, port.written) for port in entry.inputs],
        "output_count": len(entry.outputs),
        "outputs": [_tensor(port.name, port.type, written=True) for port in entry.outputs],
    }
    return {
        "description": description,
        "binding_count": len(entry.bindings),
        "bindings": [_binding(binding, offsets) for binding in entry.bindings],
        "programs": [_program(entry.steps[target]) for target in targets],
    }


def tables_of(contents: Contents, weights: Sealed) -> _Struct:
    """Return the `struct tables` of a program whose manifest has its steps."""
    manifest, state = contents.manifest, contents.named_state()
    # Where in the weights each numbered block of state and each constant lies.
    offsets = {
        "state": [weights.offsets[name] for name in contents.named_state("state/")],
        "constant": [weights.offsets[name] for name in contents.named_constants()],
    }
    blocks = [
        {"description": _tensor(name, TensorType(dtype_of(array.dtype), array.shape), written=True), "offset": offset}
        for (name, array), offset in zip(state.items(), offsets["state"], strict=True)
    ]
    return {
        "target_count": len(manifest.targets),
        "targets": list(manifest.targets),
        "entry_count": len(manifest.entries),
        "entries": [_entry(entry, manifest.targets, offsets) for entry in manifest.entries],
        "block_count": len(blocks),
        "blocks": blocks,
        "base_count": max(len(entry.bindings) + len(entry.outputs) + 1 for entry in manifest.entries),
        "arena_bytes": max(entry.arena_bytes for entry in manifest.entries),
        "weights": _sealed(weights),
        "saved_state": _sealed(seal(state)),
    }
