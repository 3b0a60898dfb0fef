"""An artifact's parts, and reading and writing them. Reading trusts nothing in the file, and runs nothing."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from gradkiln.ir.layout import Layout
from gradkiln.ir.ops.indexing import ERRORS
from gradkiln.ir.types import MAX_BYTES, Array, dtype_of
from gradkiln.runtime.artifact.container import ArtifactError, bytes_of, checked_type, seal, unseal
from gradkiln.runtime.artifact.manifest import Entry, Manifest, Tree

# How deeply arguments and results may nest.
MAX_DEPTH = 32


class Contents(NamedTuple):
    """`graphs` are the entries' IR as UTF-8, and `code` has each target's kernels and thread pool as object files."""

    manifest: Manifest
    state: Sequence[Array]
    constants: Sequence[Array]
    graphs: Sequence[bytes]
    code: Mapping[str, tuple[bytes, bytes]]

    def named_state(self, prefix: str = "") -> dict[str, Array]:
        """Return the blocks of state by name."""
        return {prefix + name: block for name, block in zip(self.manifest.blocks, self.state, strict=True)}

    def named_constants(self) -> dict[str, Array]:
        """Return the constants under the names of their entries."""
        return {f"constant/{number}": array for number, array in enumerate(self.constants)}


def write_artifact(contents: Contents, path: Path) -> None:
    """Write an artifact atomically."""
    parts = {"manifest": msgspec.json.encode(contents.manifest)}
    parts |= {f"ir/{number}": text for number, text in enumerate(contents.graphs)}
    for target, (kernels, pool) in contents.code.items():
        parts |= {f"code/{target}": kernels, f"pool/{target}": pool}
    fixed = {name: np.frombuffer(data, np.uint8) for name, data in parts.items()} | contents.named_constants()
    seal(contents.named_state("state/"), fixed).write(path)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ArtifactError(f"its manifest is damaged: {problem}")


def _tensors_in(tree: Tree, depth: int = 0) -> int:
    """Check a tree, and count its tensors."""
    _require(depth <= MAX_DEPTH, "it nests too deeply")
    has_keys = tree.kind == "dict" or (tree.kind == "tuple" and tree.keys)
    _require(len(tree.keys) == (len(tree.items) if has_keys else 0), "a container has the wrong number of keys")
    _require(tree.kind not in ("tensor", "value") or not tree.items, "a leaf has items")
    texts = [*tree.keys, tree.text] if tree.kind == "value" else tree.keys
    for text in texts:
        _require(not isinstance(json.loads(text), list | dict), "a plain value is a container")
    if tree.kind == "tensor":
        return 1
    return sum(_tensors_in(item, depth + 1) for item in tree.items)


def _check_entry(entry: Entry, contents: Contents) -> None:
    counts = _tensors_in(entry.arguments), _tensors_in(entry.result)
    fits = entry.arguments.kind == "tuple" and counts == (len(entry.inputs), len(entry.outputs))
    _require(fits, f"{entry.name!r} has tensors that it does not describe")
    sizes = {
        "argument": [port.type.nbytes for port in entry.inputs],
        "state": [block.nbytes for block in contents.state],
        "constant": [constant.nbytes for constant in contents.constants],
    }
    for binding in entry.bindings:
        known = sizes[binding.kind]
        fits = binding.number < len(known) and binding.offset + binding.nbytes <= known[binding.number]
        _require(fits, f"{entry.name!r} reaches outside its {binding.kind}s")
    bases = [*(b.nbytes for b in entry.bindings), *(port.type.nbytes for port in entry.outputs), entry.arena_bytes]
    _require(entry.steps.keys() == contents.code.keys(), f"{entry.name!r} has steps for other targets")
    for step in (step for steps in entry.steps.values() for step in steps):
        inside = all(0 <= base < len(bases) and 0 <= offset <= bases[base] for base, offset in step.references)
        _require(inside, f"a step of {entry.name!r} reaches outside its buffers")
        _require(0 <= step.tasks <= MAX_BYTES and 1 <= step.parts <= MAX_BYTES, "a step has absurd tasks")
        is_known = step.symbol.isascii() and step.symbol.isidentifier()
        _require(is_known and (not step.failure or step.failure.error in ERRORS), "a step has an unknown name in it")


def _check(contents: Contents) -> None:
    manifest = contents.manifest
    names = [entry.name for entry in manifest.entries]
    _require(names and len(set(names)) == len(names), "its entry points are missing or repeated")
    _require(len(set(manifest.blocks)) == len(manifest.blocks), "a block of state is repeated")
    _require(manifest.views.keys() >= set(manifest.rates) - {None}, "a learning rate is not among the state")
    for name, view in manifest.views.items():
        _require(view.block < len(contents.state) and len(view.shape) == len(view.strides), f"{name!r} is impossible")
        block = contents.state[view.block]
        checked_type(dtype_of(block.dtype).short, view.shape)
        _require(Layout(view.shape, view.strides, view.offset).span()[1] <= block.size, f"{name!r} leaves its block")
    for entry in manifest.entries:
        _check_entry(entry, contents)


def _contents(arrays: Mapping[str, Array]) -> Contents:
    def part(name: str) -> Array:
        _require(name in arrays, f"there is no {name!r} in the file")
        return arrays[name]

    def data(name: str) -> bytes:
        return bytes_of(part(name)).tobytes()

    if "manifest" not in arrays:
        raise ArtifactError("it holds only state or weights, and no program")
    manifest = msgspec.json.decode(data("manifest"), type=Manifest)
    return Contents(
        manifest,
        [part(f"state/{name}") for name in manifest.blocks],
        [part(f"constant/{number}") for number in range(manifest.constants)],
        [data(f"ir/{number}") for number in range(len(manifest.entries))],
        {target: (data(f"code/{target}"), data(f"pool/{target}")) for target in manifest.targets},
    )


def read_artifact(path: Path) -> Contents:
    """Return the checked contents of an artifact, whose arrays are mapped."""
    try:
        contents = _contents(unseal(path))
        _check(contents)
    except ArtifactError as error:
        raise ArtifactError(f"cannot load {path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"cannot load {path}: its manifest is damaged: {error}") from None
    return contents
