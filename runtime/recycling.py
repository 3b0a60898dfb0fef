"""The memory that calls use again and again: that of their results, arenas and segments."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import numpy as np

from gradkiln.ir.types import Array, DType
from gradkiln.runtime.program import SCRATCH_BYTES
from gradkiln.runtime.storage import Storage, address_of, aligned_bytes

# A step's last result is usually still held when the next is made, so two blocks of the largest size alternate.
_RECYCLED = 2
_MOST_BLOCKS = 8
# A result may lie in a block of twice its size and so many bytes, all of which it keeps alive.
_SPARE_BYTES = 1024


def _with_headroom(nbytes: int) -> int:
    """Return what to allocate for a size that grows, so that the next few calls need not allocate again."""
    return nbytes + nbytes // 4


def _allocate(nbytes: int) -> tuple[Array, int]:
    array = aligned_bytes(nbytes)
    return array, address_of(array)


class _Block:
    """Memory for a result. It is free once the array is gone that was last lent out."""

    __slots__ = ("address", "buffer", "lent", "nbytes")

    def __init__(self, nbytes: int) -> None:
        memory, self.address = _allocate(nbytes)
        # NumPy lets a view refer past its parent to an array beneath that, but not to any other kind of buffer.
        self.buffer = memory.data
        self.nbytes = nbytes
        self.lent: Callable[[], Array | None] = lambda: None


class Results:
    """Memory for one result of a program, of `count` elements. It is used again once nothing refers to it."""

    def __init__(self, dtype: DType, count: int) -> None:
        self.dtype = dtype
        self.count = count
        self._blocks: list[_Block] = []

    def take(self) -> Storage:
        """Return memory that nothing else refers to."""
        dtype = self.dtype
        nbytes = self.count * dtype.itemsize
        for block in self._blocks:
            if block.lent() is None and nbytes <= block.nbytes <= 2 * nbytes + _SPARE_BYTES:
                break
        else:
            block = self._add_block(nbytes)
        array: Array = np.frombuffer(block.buffer, dtype.numpy, self.count)
        block.lent = weakref.ref(array)
        return Storage(array, dtype, block.address)

    def _add_block(self, nbytes: int) -> _Block:
        has_grown = any(block.nbytes < nbytes for block in self._blocks)
        blocks = [_Block(_with_headroom(nbytes) if has_grown else nbytes), *self._blocks[: _MOST_BLOCKS - 1]]
        sizes = [block.nbytes for block in blocks]
        while sum(sizes) > _RECYCLED * max(sizes):
            sizes.pop()
        self._blocks = blocks[: len(sizes)]
        return blocks[0]


class Arena:
    """Scratch memory followed by the temporaries of one running call."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.memory = aligned_bytes(SCRATCH_BYTES + nbytes)
        self.address = address_of(self.memory)


# All programs share them. A call appends its arena when it is done.
idle_arenas: list[Arena] = []


def take_arena(nbytes: int) -> Arena:
    """Return an arena that no other call uses, with room for at least so many bytes of temporaries."""
    try:
        arena = idle_arenas.pop()
    except IndexError:
        return Arena(nbytes)
    return arena if arena.nbytes >= nbytes else Arena(max(nbytes, _with_headroom(arena.nbytes)))


class Segment:
    """The temporaries of one running call whose sizes follow from one size in the data."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._memory, self.address = _allocate(nbytes)


# All programs share these too.
idle_segments: list[Segment] = []


def take_segment(nbytes: int, outgrown: Segment | None) -> Segment:
    """Return a segment of at least so many bytes that no other call uses, perhaps in the place of a smaller one."""
    try:
        segment = outgrown or idle_segments.pop()
    except IndexError:
        return Segment(nbytes)
    return segment if segment.nbytes >= nbytes else Segment(max(nbytes, _with_headroom(segment.nbytes)))
