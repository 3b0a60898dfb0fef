"""Compiles the thread pool, and what runs size programs and commands, into one object file."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from importlib import resources

from gradkiln.codegen.cpu.target import Target, emit_object
from gradkiln.runtime.cache import cached
from gradkiln.runtime.flow import flow_header
from gradkiln.runtime.header import Header
from gradkiln.runtime.pool import pool_header
from gradkiln.runtime.size_program import sizes_header
from gradkiln.runtime.team import team_header


def _headers() -> dict[str, Header]:
    return {"pool.h": pool_header(), "sizes.h": sizes_header(), "team.h": team_header(), "flow.h": flow_header()}


def pool_sources() -> dict[str, str]:
    """Return the text of the pool's C files by their names."""
    folder = resources.files(__package__)
    sources = {name: folder.joinpath(name).read_text(encoding="utf-8") for name in ("pool.c", "sizes.c", "flow.c")}
    return {name: header.text for name, header in _headers().items()} | sources


def _compiler_files() -> list[bytes]:
    files = resources.files("gradkiln.codegen").joinpath("cc").iterdir()
    return sorted(file.read_bytes() for file in files if file.is_file())


def _compile(sources: Mapping[str, str], exported: Sequence[str], architecture: str) -> bytes:
    # Loading the C compiler would add a tenth to every process's first call.
    from gradkiln.codegen.cc.driver import compile_c

    return compile_c(sources, architecture, {name: name for name in exported}).encode()


def c_object(sources: Mapping[str, str], exported: Sequence[str], target: Target) -> bytes:
    """Return some C files as an object file with these functions. The disk cache keeps its LLVM text too."""
    architecture = "aarch64" if target.is_aarch64 else "x86_64"
    key = f"{exported} for {architecture}\n{sources}\n{_compiler_files()}"
    return emit_object(cached(key, lambda: _compile(sources, exported, architecture)).decode(), target)


@functools.cache
def pool_object(target: Target) -> bytes:
    """Return the thread pool as an object file."""
    exported = [name for header in _headers().values() for name in header.functions]
    return c_object(pool_sources(), exported, target)
