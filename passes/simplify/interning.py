"""The memory of folded constants.

Equal ones are kept once, so that all the traces of a frozen model share its packed weights. They start on cache lines,
so that no vector load straddles two. Packed weights lie together in huge pages, where the system has them: a product of
few rows reads each weight once, and would otherwise wait for the translation of every page.
"""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from gradkiln.ir.types import Array

# A smaller constant is not worth an entry.
_LARGE_BYTES = 4096
# So many bytes, evenly spread, tell constants apart before all are compared.
_SAMPLES = 256
_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20
# Only the pages of a slab that are written take memory.
_SLAB_BYTES = 32 << 20

_in_use: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def _from_boundary(memory: Array, alignment: int) -> Array:
    return memory[-memory.ctypes.data % alignment :]


def own_bytes(count: int) -> Array:
    """Return memory that is freed with the one constant in it."""
    return _from_boundary(np.empty(count + _CACHE_LINE, np.uint8), _CACHE_LINE)[:count]


class Slabs:
    """Hands out memory in huge pages, for constants that live and die together."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)
        self._taken = 0

    def take(self, count: int) -> Array:
        """Return so many bytes. The first are ordinary memory, so that a small model does not pay for a huge page."""
        self._taken += count
        if self._taken < _HUGE_PAGE:
            return own_bytes(count)
        if count > len(self._free):
            slab = mmap.mmap(-1, max(count, _SLAB_BYTES) + _HUGE_PAGE, access=mmap.ACCESS_COPY)
            # Not every system has huge pages.
            with contextlib.suppress(AttributeError, OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = _from_boundary(np.frombuffer(slab, np.uint8), _HUGE_PAGE)
        taken, self._free = self._free[:count], _from_boundary(self._free[count:], _CACHE_LINE)
        return taken


def _bytes(constant: Array) -> Array:
    return constant.reshape(-1).view(np.uint8)


def _key(constant: Array) -> Hashable:
    return constant.dtype, constant.shape, _bytes(constant)[:: constant.nbytes // _SAMPLES | 1].tobytes()


def interned(constant: Array, allocate: Callable[[int], Array]) -> Array:
    """Return a copy of a contiguous array that nothing will write to, or an equal one that a program already has.

    Going by the contents, and not by where they came from, can never give a program stale weights.
    """
    if constant.nbytes < _LARGE_BYTES:
        return constant
    key = _key(constant)
    known = _in_use.get(key)
    if known is not None and np.array_equal(_bytes(known), _bytes(constant)):
        return known
    copy = allocate(constant.nbytes).view(constant.dtype).reshape(constant.shape)
    copy[...] = constant
    _in_use[key] = copy
    return copy


def is_interned(constant: Array) -> bool:
    """Whether a constant was folded, and so is not the user's memory."""
    return constant.flags.c_contiguous and _in_use.get(_key(constant)) is constant
