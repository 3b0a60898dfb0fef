"""The container of an artifact: a safetensors file that is aligned for mapping, and sealed.

To be sealed is to have a format version and a checksum at a fixed place in the header.

The safetensors library can neither align entries nor map them, so the header is written and read here.
"""

from __future__ import annotations

import json
import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import xxhash

from gradkiln.ir.types import DTYPES, MAX_BYTES, MAX_RANK, Array, TensorType, dtype_of
from gradkiln.runtime.files import replace_file

# The newest of artifacts. Weights and saved states are as in the first version, so libraries of any age share them.
VERSION, DATA_VERSION = 3, 1
ALIGNMENT = 64
Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_BYTES)]
Sizes = Annotated[tuple[Size, ...], msgspec.Meta(max_length=MAX_RANK)]

_OPENING = b'{"__metadata__":{"gradkiln.format":"'
# What precedes the checksum in each version. All have one length.
_PREFIXES = {version: _OPENING + b'%d","gradkiln.xxh64":"' % version for version in range(1, VERSION + 1)}
# Where in a file the checksum's hexadecimal digits lie.
CHECKSUM = slice(8 + len(_PREFIXES[VERSION]), 8 + len(_PREFIXES[VERSION]) + 16)
_MAX_HEADER = 100_000_000
RESERVED_NAMES = "__metadata__", "__padding__"


class ArtifactError(RuntimeError):
    """A file cannot be used as an exported program, or as its state. The message says why."""


def checked_type(dtype: str, shape: tuple[int, ...]) -> TensorType:
    """Return the type that a file describes, if there can be one."""
    if dtype not in DTYPES:
        raise ArtifactError(f"it has the unknown element type {dtype!r}")
    type = TensorType(DTYPES[dtype], shape)
    if not type.is_possible:
        raise ArtifactError(f"it claims a tensor of the absurd type {type}")
    return type


def bytes_of(array: Array) -> Array:
    """Return the memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


class Sealed(NamedTuple):
    """A file to be written: all that precedes the data, and the entries in order with their offsets in the file."""

    header: bytes
    arrays: dict[str, Array]
    offsets: dict[str, int]
    size: int

    def write(self, path: Path) -> None:
        """Write the file atomically."""

        def fill(draft: Path) -> None:
            with draft.open("wb") as file:
                file.writelines([self.header, *(bytes_of(array).data for array in self.arrays.values())])

        replace_file(path, fill)


def seed_of(header: bytes) -> int:
    """Return the hash of the header after the checksum. It seeds the data's hash, so the checksum covers both."""
    return xxhash.xxh64_intdigest(header[CHECKSUM.stop :])


def _in_order(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Whole cache lines first, and then ever narrower elements, so that all is aligned and the format has no gaps."""
    return dict(sorted(arrays.items(), key=lambda item: (item[1].nbytes % ALIGNMENT > 0, -item[1].itemsize)))


def seal(state: Mapping[str, Array], fixed: Mapping[str, Array] | None = None, version: int = DATA_VERSION) -> Sealed:
    """Lay contiguous arrays out. `state` comes last, with the same layout whatever precedes it."""
    arrays = _in_order(fixed or {})
    if gap := -sum(array.nbytes for array in arrays.values()) % ALIGNMENT:
        arrays["__padding__"] = np.zeros(gap, np.uint8)
    arrays |= _in_order(state)
    records, starts = {}, {}
    end = 0
    for name, array in arrays.items():
        starts[name] = end
        end += array.nbytes
        code = dtype_of(array.dtype).short.upper()
        records[name] = {"dtype": code, "shape": array.shape, "data_offsets": (starts[name], end)}
    # What follows the checksum closes the metadata, and goes on with the records.
    rest = b'"},' if records else b'"}'
    rest += json.dumps(records, separators=(",", ":")).encode()[1:]
    rest += b" " * (-(CHECKSUM.stop + len(rest)) % ALIGNMENT)
    checksum = xxhash.xxh64(seed=xxhash.xxh64_intdigest(rest))
    for array in arrays.values():
        checksum.update(bytes_of(array).data)
    text = _PREFIXES[version] + checksum.hexdigest().encode() + rest
    header = len(text).to_bytes(8, "little") + text
    return Sealed(header, arrays, {name: len(header) + start for name, start in starts.items()}, len(header) + end)


class _Record(msgspec.Struct):
    dtype: str
    shape: Sizes
    data_offsets: tuple[Size, Size]


def is_sealed(path: Path) -> bool:
    """Whether a file begins as those of any version do."""
    with path.open("rb") as file:
        return file.read(8 + len(_OPENING))[8:] == _OPENING


def _version(head: bytes) -> int | None:
    return next((version for version, prefix in _PREFIXES.items() if head.startswith(prefix, 8)), None)


def version_of(path: Path) -> int | None:
    """Return the version of a file, if it is one that can be read."""
    with path.open("rb") as file:
        return _version(file.read(CHECKSUM.start))


def _check_version(head: bytes) -> None:
    version = re.match(re.escape(_OPENING) + rb'(\d{1,9})"', head[8:])
    if version and int(version[1]) > VERSION:
        raise ArtifactError(
            f"it has format version {int(version[1])}, but this gradkiln reads up to {VERSION}; upgrade gradkiln"
        )
    if len(head) < CHECKSUM.stop and any(each.startswith(head[8 : CHECKSUM.start]) for each in _PREFIXES.values()):
        raise ArtifactError(f"it is truncated: it has only {len(head)} bytes")
    if not _version(head):
        raise ArtifactError("it does not begin as the files of gradkiln.aot do")


def _entries(header: bytes, data: Array) -> dict[str, Array]:
    arrays = {}
    end = 0
    records = msgspec.json.decode(header[8:], type=dict[str, msgspec.Raw])
    del records["__metadata__"]
    for name, raw in records.items():
        record = msgspec.json.decode(raw, type=_Record)
        type = checked_type(record.dtype.lower(), record.shape)
        start = end
        end += type.nbytes
        if record.data_offsets != (start, end) or start % type.dtype.itemsize:
            raise ArtifactError(f"it is damaged: the entry {name!r} is not where it should be")
        if end <= len(data):
            arrays[name] = data[start:end].view(type.dtype.numpy).reshape(type.shape)
    if end != len(data):
        fault = "truncated" if end > len(data) else "damaged"
        raise ArtifactError(f"it is {fault}: it has {len(header) + len(data)} bytes instead of {len(header) + end}")
    return arrays


def is_altered(contents: memoryview) -> bool:
    """Whether a whole file is sealed, and its checksum does not fit it."""
    header = bytes(contents[: 8 + int.from_bytes(contents[:8], "little")])
    if not _version(header):
        return False
    return xxhash.xxh64_hexdigest(contents[len(header) :], seed_of(header)).encode() != header[CHECKSUM]


def unseal(path: Path) -> dict[str, Array]:
    """Check a whole file, and return its entries. They are mapped, and writing to them leaves the file alone."""
    with path.open("rb") as file:
        head = file.read(CHECKSUM.stop)
        _check_version(head)
        length = 8 + int.from_bytes(head[:8], "little")
        if not CHECKSUM.stop < length <= _MAX_HEADER or length % ALIGNMENT:
            raise ArtifactError(f"it is damaged: it claims a header of {length} bytes")
        if length > os.fstat(file.fileno()).st_size:
            raise ArtifactError("it is truncated within its header")
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    header, data = memory[:length].tobytes(), memory[length:]
    try:
        arrays = _entries(header, data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ArtifactError(f"its header is damaged ({error})") from None
    if is_altered(memory.data):
        raise ArtifactError("it was altered or damaged: its checksum is wrong")
    return arrays
