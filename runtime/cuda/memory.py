"""A caching allocator of device memory. Reusing a freed block needs no waiting, since all work is on one stream."""

from __future__ import annotations

from collections import defaultdict, deque

import numpy as np

from gradkiln.ir.types import Array
from gradkiln.runtime.cuda.driver import OutOfMemoryError, driver
from gradkiln.runtime.storage import address_of

_SMALLEST = 512
# Sizes keep this many leading bits, which wastes at most an eighth.
_SIZE_BITS = 4
# The free list of each size class.
_idle = defaultdict[int, deque[int]](deque)


def release_idle() -> None:
    """Give the blocks that nothing uses back to the driver."""
    with driver().lock:
        driver().synchronize()
        for addresses in list(_idle.values()):
            while addresses:
                driver().free(addresses.pop())


def _new_address(size: int) -> int:
    try:
        return driver().allocate(size)
    except OutOfMemoryError:
        release_idle()
    try:
        return driver().allocate(size)
    except OutOfMemoryError:
        free, total = driver().memory()
        amounts = f"{size / 2**20:,.1f} MiB are needed, and {free / 2**20:,.1f} of {total / 2**20:,.0f} MiB are free"
        raise OutOfMemoryError(f"the CUDA device is out of memory: {amounts}") from None


def _size_class(nbytes: int) -> int:
    granule = max(_SMALLEST, 1 << max(nbytes.bit_length() - _SIZE_BITS, 0))
    return max(nbytes + -nbytes % granule, _SMALLEST)


class Block:
    """Uninitialised device memory, for as long as this object lives."""

    __slots__ = ("_free_list", "address", "nbytes")

    def __init__(self, nbytes: int) -> None:
        size = _size_class(nbytes)
        self.nbytes = nbytes
        with driver().lock:
            self.address = _idle[size].pop() if _idle[size] else _new_address(size)
        self._free_list = _idle[size]

    def __del__(self) -> None:
        if hasattr(self, "_free_list"):
            self._free_list.append(self.address)


def uploaded(array: Array) -> Block:
    """Return a copy of an array's elements in row-major order."""
    block = Block(array.nbytes)
    array = np.asarray(array, order="C")
    driver().upload(block.address, address_of(array), array.nbytes)
    return block
