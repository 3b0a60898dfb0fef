"""Keeps one copy of equal folded constants, so that all the traces of a frozen model share its packed weights."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import numpy as np

from gradkiln.ir.types import Array

# A smaller constant is not worth an entry.
_LARGE_BYTES = 4096
# So many bytes, evenly spread, tell constants apart before all are compared.
_SAMPLES = 256

_in_use: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def interned(constant: Array) -> Array:
    """Return a contiguous array that nothing will write to, or one with the same bytes that a program already has.

    Going by the contents, and not by where they came from, can never give a program stale weights.
    """
    if constant.nbytes < _LARGE_BYTES:
        return constant
    data = constant.reshape(-1).view(np.uint8)
    key = constant.dtype, constant.shape, data[:: len(data) // _SAMPLES | 1].tobytes()
    known = _in_use.get(key)
    if known is not None and np.array_equal(known.reshape(-1).view(np.uint8), data):
        return known
    _in_use[key] = constant
    return constant
