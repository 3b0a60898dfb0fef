"""Loads object files into this process."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import llvmlite.binding as llvm

from gradkiln.runtime import signals

# The linker never accepts a library's name twice.
_numbers = itertools.count()
# A linker keeps some memory for each library that it has ever held, so it is replaced now and then.
_LIBRARIES_PER_LINKER = 32
# The linker's handle of each library that is in use, by its number, and the handles that are yet to be freed.
_in_use: dict[int, Any] = {}
_unused: list[Any] = []


class Library(dict[str, int]):
    """The addresses of some symbols. Their code is freed with it."""

    def function(self, name: str, prototype: Callable[[int], Any]) -> Any:
        """Return a symbol as a ctypes function, which keeps its code alive."""
        function = prototype(self[name])
        function.library = self
        return function


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    return llvm.create_lljit_compiler(machine, use_jit_link=True)


def _free_unused() -> None:
    """Free code, unless another thread is in LLVM, which may take seconds. Then a later load or drop does it."""
    lock = llvm.ffi.lib._lock._lock
    with signals.deferred():
        if lock.acquire(blocking=False):
            try:
                _unused.clear()
            finally:
                lock.release()


def _drop(number: int) -> None:
    _unused.append(_in_use.pop(number))
    _free_unused()


def load_object(code: bytes, symbols: Collection[str]) -> Library:
    """Link an object file, and find `symbols` in it."""
    with signals.deferred():
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        number = next(_numbers)
        _in_use[number] = builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"gradkiln{number}")
        library = Library({symbol: _in_use[number][symbol] for symbol in symbols})
        # Other threads may still run the code while the process exits.
        weakref.finalize(library, _drop, number).atexit = False
        _free_unused()
        return library
