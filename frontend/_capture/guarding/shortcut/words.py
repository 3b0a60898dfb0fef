"""Tables of words of memory, and the native code that checks them (`words.c`).

Words are packed in `bytes`, each as its address and its value, so that a run of them is quick to hash and to join. They
are checked in order, and each address must be valid whenever the words before it have their values.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

WORD = 8
_PAIR = struct.Struct("2Q")
# Returns the word that has this address and this value.
word = _PAIR.pack


class Unprovable(Exception):
    """No words are known to imply something. It is then left to the guards."""


class _Native(NamedTuple):
    fetch: Callable[[bytes], Any]
    copy: Callable[[bytes, Any, int, int], int]


@functools.cache
def native() -> _Native:
    """Return the functions of `words.c`, which keep the GIL."""
    # Imported here so that tracing alone loads no code generator.
    from gradkiln.codegen.cpu.pool import c_object
    from gradkiln.codegen.cpu.target import host_target
    from gradkiln.runtime.loader import load_object

    sources = {"words.c": resources.files(__package__).joinpath("words.c").read_text(encoding="utf-8")}
    names = ("gradkiln_fetch", "gradkiln_copy")
    library = load_object(c_object(sources, names, host_target()), names)
    fetch = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p)
    copy = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    return _Native(*map(library.function, names, (fetch, copy)))


def table(words: bytes, objects: Sequence[int] = ()) -> bytes:
    """Return what `fetch` takes: some words, and the `id` of each object that it is to return if they are unchanged."""
    return _PAIR.pack(len(words) // _PAIR.size, len(objects)) + words + struct.pack(f"{len(objects)}Q", *objects)


def run_of(address: int, stride: int, values: Sequence[int]) -> bytes:
    """Return words that lie so many bytes apart."""
    return b"".join(map(word, range(address, address + stride * len(values), stride), values))


def without_repeats(runs: Iterable[bytes]) -> bytes:
    """Join some runs of words, and keep only the first of those that are equal."""
    words = np.frombuffer(b"".join(runs), f"V{_PAIR.size}")
    return words[np.sort(np.unique(words, return_index=True)[1])].tobytes()


def peek(address: int) -> int:
    """Return the value of a word within an object that the caller keeps alive."""
    return ctypes.c_uint64.from_address(address).value


def read(given: bytes, address: int, count: int) -> list[int]:
    """Return values from memory that another thread may free, but not while the `given` words are unchanged."""
    values = (ctypes.c_uint64 * count)()
    if not native().copy(table(given), values, address, count):
        raise Unprovable
    return values[:]


def objects_at(given: bytes, addresses: Sequence[int]) -> tuple[Any, ...]:
    """Return objects that are alive while the `given` words are unchanged."""
    objects = native().fetch(table(given, addresses))
    if not isinstance(objects, tuple):
        raise Unprovable
    return objects
