"""Compiles the thread pool, `pool.c`, which is an object file of its own."""

from __future__ import annotations

import functools
from importlib import resources

from gradkiln.codegen.cpu.target import Target, emit_object
from gradkiln.runtime.cache import cached
from gradkiln.runtime.pool import pool_header


def pool_sources() -> dict[str, str]:
    """Return the text of the pool's C files by their names."""
    source = resources.files(__package__).joinpath("pool.c").read_text(encoding="utf-8")
    return {"pool.h": pool_header().text, "pool.c": source}


def _compiler_files() -> list[bytes]:
    files = resources.files("gradkiln.codegen").joinpath("cc").iterdir()
    return sorted(file.read_bytes() for file in files if file.is_file())


def _compile(architecture: str) -> bytes:
    # Loading the C compiler would add a tenth to every process's first call.
    from gradkiln.codegen.cc.driver import compile_c

    exports = {name: name for name in pool_header().functions}
    return compile_c(pool_sources(), architecture, exports).encode()


@functools.cache
def pool_object(target: Target) -> bytes:
    """Return the thread pool as an object file. The disk cache keeps its LLVM text too."""
    architecture = "x86_64" if target.triple.startswith("x86_64") else "aarch64"
    key = f"pool for {architecture}\n{pool_sources()}\n{_compiler_files()}"
    return emit_object(cached(key, lambda: _compile(architecture)).decode(), target)
