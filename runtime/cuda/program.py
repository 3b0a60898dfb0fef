"""A program for a CUDA device as plain data, and the conventions that its kernels follow.

A kernel is the function `kernel(table, step, *references)` of 64-bit integers. The table lies in device memory, so
that one recorded graph serves any addresses. Its first two words are the `step` that failed a check, or 0, and the
value that failed. The rest are the addresses of the bases, in the order in which a `Step` numbers them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradkiln.ir.types import Array, TensorType
from gradkiln.runtime.program import Step

STATUS_WORDS = 2
# A reference is a place in the table, shifted by this, plus a byte offset.
BASE_SHIFT = 44
# Stands for an architecture where numba's simulator stands for a device.
SIMULATOR = "simulator"
# What a kernel's source may name. Each function has the suffix `_f32` or `_f64`.
NUMBER_NAMES: dict[str, Any] = {
    **{"u8": np.uint8, "u16": np.uint16, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64},
    **{"f32": np.float32, "f64": np.float64, "boolean": np.bool_, "inf": math.inf, "nan": math.nan},
}
FLOAT_FUNCTIONS = (
    *("fmul", "fdiv", "fmuladd", "fabs", "floor", "ceil", "rint", "trunc", "sqrt", "fmod", "pow", "atan2"),
    *("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"),
)
_COMMENT = "//| "


def with_source(ptx: str, source: str) -> str:
    """Return a module: PTX after its Python source as comments, which people and the simulator read."""
    return "".join(_COMMENT + line for line in source.splitlines(keepends=True)) + ptx


def source_in(module: str) -> str:
    """Return the Python source of a module."""
    return "".join(
        line.removeprefix(_COMMENT) for line in module.splitlines(keepends=True) if line.startswith(_COMMENT)
    )


class DeviceProgram(NamedTuple):
    """A step launches `tasks` blocks of `parts` threads. Each input has a size in bytes, and may be written."""

    modules: Mapping[str, str]
    steps: tuple[Step, ...]
    inputs: tuple[tuple[int, bool], ...]
    results: tuple[TensorType, ...]
    constants: tuple[Array, ...]
    arena_bytes: int
