"""An artifact's parts, and reading and writing them. Reading trusts nothing in the file, and runs nothing."""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from gradkiln.ir.types import Array, dtype_of
from gradkiln.runtime.artifact.container import VERSION, ArtifactError, bytes_of, checked_type, seal, unseal
from gradkiln.runtime.artifact.manifest import Manifest, Zeros
from gradkiln.runtime.artifact.validation import require, validate

# A smaller block of zeros is stored like any other.
_WORTH_LEAVING_OUT = 1 << 16
# A file that leaves nothing out and has no flow keeps this version, so that older releases read it.
_PLAIN_VERSION = 2


class Contents(NamedTuple):
    """`graphs` are the entries' IR as UTF-8, and `code` has each target's kernels and thread pool as object files."""

    manifest: Manifest
    state: Sequence[Array]
    constants: Sequence[Array]
    graphs: Sequence[bytes]
    code: Mapping[str, tuple[bytes, bytes]]

    def named_state(self) -> dict[str, Array]:
        """Return the blocks of state by name."""
        return dict(zip(self.manifest.blocks, self.state, strict=True))

    def stored_state(self) -> dict[str, Array]:
        """Return the blocks that are not left out as zeros, under the names of their entries."""
        return {f"state/{name}": x for name, x in self.named_state().items() if name not in self.manifest.zeros}

    def named_constants(self) -> dict[str, Array]:
        """Return the constants under the names of their entries."""
        return {f"constant/{number}": array for number, array in enumerate(self.constants)}


def with_zeros(manifest: Manifest, state: Sequence[Array]) -> Manifest:
    """Note which large blocks of state now hold only zeros, as a cache or an optimizer's moments do at first."""
    zeros = {
        name: Zeros(dtype_of(block.dtype).short, block.shape)
        for name, block in zip(manifest.blocks, state, strict=True)
        if block.nbytes >= _WORTH_LEAVING_OUT and bytes_of(block).max() == 0
    }
    return replace(manifest, zeros=zeros)


def write_artifact(contents: Contents, path: Path) -> None:
    """Write an artifact atomically."""
    contents = contents._replace(manifest=with_zeros(contents.manifest, contents.state))
    parts = {"manifest": msgspec.json.encode(contents.manifest)}
    parts |= {f"ir/{number}": text for number, text in enumerate(contents.graphs)}
    for target, (kernels, pool) in contents.code.items():
        parts |= {f"code/{target}": kernels, f"pool/{target}": pool}
    fixed = {name: np.frombuffer(data, np.uint8) for name, data in parts.items()} | contents.named_constants()
    is_new = contents.manifest.zeros or any(entry.flows for entry in contents.manifest.entries)
    seal(contents.stored_state(), fixed, VERSION if is_new else _PLAIN_VERSION).write(path)


def _zero_block(zeros: Zeros) -> Array:
    """Map a block, which is aligned, and takes memory only as it is written."""
    type = checked_type(zeros.dtype, zeros.shape)
    require(type.nbytes > 0, "a block of zeros is empty")
    try:
        memory = mmap.mmap(-1, type.nbytes, access=mmap.ACCESS_COPY)
    except OSError:
        raise ArtifactError(f"its state has {type.nbytes:,} bytes of zeros, for which there is no memory") from None
    return np.frombuffer(memory, type.dtype.numpy).reshape(type.shape)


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
        [
            _zero_block(manifest.zeros[name]) if name in manifest.zeros else part(f"state/{name}")
            for name in manifest.blocks
        ],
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
