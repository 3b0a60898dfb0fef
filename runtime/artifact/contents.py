"""An artifact's parts, and reading and writing them. Reading trusts nothing in the file, and runs nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from gradkiln.ir.types import Array
from gradkiln.runtime.artifact.container import VERSION, ArtifactError, bytes_of, seal, unseal
from gradkiln.runtime.artifact.manifest import Manifest
from gradkiln.runtime.artifact.validation import require, validate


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
    seal(contents.named_state("state/"), fixed, VERSION).write(path)


def _contents(arrays: Mapping[str, Array]) -> Contents:
    def part(name: str) -> Array:
        require(name in arrays, f"there is no {name!r} in the file")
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
        validate(contents.manifest, contents.state, contents.constants)
    except ArtifactError as error:
        raise ArtifactError(f"cannot load {path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"cannot load {path}: its manifest is damaged: {error}") from None
    return contents
