"""The memory of tensors, and snapshots that outlive a write to it."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import numpy as np

from gradkiln.ir.layout import Layout
from gradkiln.ir.ops.movement import strided
from gradkiln.ir.types import Array, DType, TensorType

# The devices on which data may lie, as PyTorch names them.
CPU, CUDA = "cpu", "cuda:0"
_CACHE_LINE = 64
# Finding an address takes longer than copying fewer bytes.
_WORTH_ALIGNING = 1 << 16


def address_of(array: Array) -> int:
    """Return the address of an array's first element."""
    return array.ctypes.data


def array_at(address: int, type: TensorType) -> Array:
    """Return the memory at an address, which something else must keep alive."""
    memory: Any = (ctypes.c_char * type.nbytes).from_address(address) if type.nbytes else bytearray()
    return np.frombuffer(memory, type.dtype.numpy).reshape(type.shape)


def aligned_bytes(count: int) -> Array:
    """Return uninitialised bytes that start a cache line."""
    raw = np.empty(count + _CACHE_LINE, np.uint8)
    start = -address_of(raw) % _CACHE_LINE
    return raw[start : start + count]


def aligned_copy(array: Array) -> Array:
    """Return a row-major copy, in this machine's order of bytes. A large one starts a cache line, as vectors prefer."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if array.nbytes < _WORTH_ALIGNING or dtype.hasobject:
        return np.array(array, dtype, order="C")
    copy = aligned_bytes(array.nbytes).view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def owner_of(array: Array) -> int:
    """Return the `id` of the object that owns an array's memory."""
    owner: object = array
    while (base := getattr(owner, "base", None)) is not None:
        owner = base
    return id(owner)


class Snapshot:
    """An array as it is now. It shares memory until that is about to be written, and only then is copied."""

    __slots__ = ("__weakref__", "_owner", "array")

    def __init__(self, array: Array) -> None:
        self.array = array
        self._owner = owner_of(array)
        _snapshots.setdefault(self._owner, {})[id(self)] = weakref.ref(self)

    def __del__(self) -> None:
        siblings = _snapshots.get(self._owner) if _snapshots else None
        if siblings is not None and siblings.pop(id(self), None) is not None and not siblings:
            _snapshots.pop(self._owner, None)


# The live snapshots of each array that owns memory. They keep it alive, so its id is stable.
_snapshots: dict[int, dict[int, weakref.ref[Snapshot]]] = {}


class Storage:
    """Contiguous elements, which tensors view. `version` counts the writes made through gradkiln.

    `decoded` is the front-end's note on a quantised weight, or None.
    """

    __slots__ = ("_address", "array", "decoded", "dtype", "version")
    device = CPU

    def __init__(self, array: Array, dtype: DType, address: int = 0) -> None:
        self.array = array
        self.dtype = dtype
        self.version = 0
        self.decoded: Any = None
        self._address = address

    @property
    def address(self) -> int:
        """The address of the first element."""
        self._address = self._address or address_of(self.array)
        return self._address

    @property
    def writable(self) -> bool:
        """Whether the elements may be changed."""
        return self.array.flags.writeable

    def read(self, layout: Layout) -> Array:
        """Return the elements of `layout`, sharing their memory."""
        return strided(self.array, layout)

    def write(self, layout: Layout, data: Array) -> None:
        """Replace the elements of `layout`. `data` may overlap them."""
        self.before_write()
        strided(self.array, layout)[...] = data

    def before_write(self) -> None:
        """Announce a write, so that snapshots can save their contents."""
        self.version += 1
        if _snapshots:
            for reference in list(_snapshots.pop(owner_of(self.array), {}).values()):
                if (snapshot := reference()) is not None:
                    snapshot.array = snapshot.array.copy()
