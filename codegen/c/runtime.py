"""The C files of a library's runtime, and what Python must tell the compiler about them."""

from __future__ import annotations

import re
import string
from importlib import resources
from typing import Any

from gradkiln.codegen.cpu.pool import pool_sources
from gradkiln.ir.types import MAX_RANK
from gradkiln.runtime.artifact.container import ALIGNMENT
from gradkiln.runtime.files import DRAFT_PREFIX, LOCK_SUFFIX
from gradkiln.runtime.pool import MAX_THREADS
from gradkiln.runtime.program import SCRATCH_BYTES

# The constants that Python defines and C shares.
MACROS = {
    "ALIGNMENT": str(ALIGNMENT),
    "DRAFT_PREFIX": f'"{DRAFT_PREFIX}"',
    "LOCK_SUFFIX": f'"{LOCK_SUFFIX}"',
    "MAX_THREADS": str(MAX_THREADS),
    "SCRATCH_BYTES": str(SCRATCH_BYTES),
}


def filled_template(file: str, name: str, summary: str = "") -> str:
    """Return `header.h.in` or `main.c.in` for the library `name`."""
    text = resources.files(__package__).joinpath(file).read_text(encoding="utf-8")
    return string.Template(text).substitute(name=name, NAME=name.upper(), summary=summary, max_rank=MAX_RANK)


def runtime_sources() -> dict[str, str]:
    """Return the text of every file by its name. The public header is among them, for a library named `model`."""
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    own = {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith((".c", ".h"))}
    return {**own, **pool_sources(), "model.h": filled_template("header.h.in", "model")}


def exported_symbols(name: str) -> dict[str, str]:
    """Return the symbol that each function of the public header has in the library `name`."""
    functions = re.findall(r"\bmodel_(\w+)\(", filled_template("header.h.in", "model"))
    return {f"model_{function}": f"{name}_{function}" for function in functions}


def compile_runtime(name: str, architecture: str, tables: dict[str, Any]) -> str:
    """Return the LLVM text of all of a library but its kernels."""
    # Exporting an artifact imports this file too, and needs no C compiler.
    from gradkiln.codegen.cc.driver import compile_c

    return compile_c(runtime_sources(), architecture, exported_symbols(name), MACROS, {"tables": tables})
