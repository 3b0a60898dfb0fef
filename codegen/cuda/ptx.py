"""The one use of numba's compiler: from the Python source of a kernel to PTX. It needs no driver."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.runtime.cache import cached
from gradkiln.runtime.cuda.program import FLOAT_FUNCTIONS, NUMBER_NAMES

_PACKAGES = "numba", "numba-cuda"
_MISSING = "compiling for CUDA needs numba-cuda; install gradkiln with its `cuda` extra, as in pip install '.[cuda]'"
# The float32 and float64 names in NVIDIA's libdevice of the functions that it does not name as C does.
_LIBDEVICE = {"fmul": ("fmul_rn", "dmul_rn"), "fdiv": ("fdiv_rn", "ddiv_rn"), "fmuladd": ("fmaf", "fma")}
_GLOBAL_ADDRESS_SPACE = 1
# Shared memory that is aligned like this can be read four floats at a time.
_SHARED_ALIGNMENT = 16


def _intrinsics() -> dict[str, Any]:
    """Return the operations for which Python has no operator, or one that means something else.

    numba calls each with the types of its arguments, and gets back a signature and a function that emits LLVM.
    """
    from numba.cuda.extending import intrinsic
    from numba.cuda.types import CPointer, boolean, int64

    def integer_instruction(name: str) -> Callable[..., Any]:
        def instruction(typing: Any, a: Any, b: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                return getattr(builder, name)(*args)

            return a(a, a), generate

        return instruction

    def select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.select(*args)

        return a(boolean, a, a), generate

    def bitcast(typing: Any, x: Any, cls: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(cls.instance_type))

        return cls.instance_type(x, cls), generate

    def pointer(typing: Any, address: Any, cls: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            element = context.get_data_type(cls.instance_type)
            # Saying that the memory is global gives quicker loads than a generic address would.
            in_global_memory = builder.inttoptr(args[0], element.as_pointer(_GLOBAL_ADDRESS_SPACE))
            return builder.addrspacecast(in_global_memory, element.as_pointer())

        return CPointer(cls.instance_type)(int64, cls), generate

    definitions = {name: integer_instruction(name) for name in ("add", "sub", "sdiv", "srem", "udiv", "urem", "lshr")}
    definitions |= {"select": select, "bitcast": bitcast, "pointer": pointer}
    return {name: intrinsic(definition) for name, definition in definitions.items()}


@functools.cache
def _names() -> dict[str, Any]:
    """Return the globals of a kernel's source."""
    # numba-cuda 0.30 registers this function, which NumPy 2.5 has dropped.
    vars(np).setdefault("row_stack", np.vstack)
    from numba import cuda
    from numba.cuda import libdevice

    functions = {}
    for name in FLOAT_FUNCTIONS:
        single, double = _LIBDEVICE.get(name, (f"{name}f", name))
        functions[f"{name}_f32"] = getattr(libdevice, single)
        functions[f"{name}_f64"] = getattr(libdevice, double)
    return {"cuda": cuda, "chip": cuda, "ALIGNMENT": _SHARED_ALIGNMENT, **NUMBER_NAMES, **functions, **_intrinsics()}


def _compiled(source: str, threads: int, arch: str) -> bytes:
    scope = dict(_names())
    exec(compile(source, "<kernel>", "exec"), scope)
    kernel: types.FunctionType = scope["kernel"]
    signature = f"void({', '.join(['int64'] * kernel.__code__.co_argcount)})"
    major, minor = divmod(int(arch.removeprefix("sm_")), 10)
    # With bounds on the launch, the assembler takes no more registers than that many threads can have.
    text, _ = scope["cuda"].compile_ptx(kernel, signature, cc=(major, minor), launch_bounds=threads)
    # The names hold counters, which would make equal kernels differ.
    (entry,) = re.findall(r"\.entry (\w+)", text)
    text = re.sub(r"^.*NumbaEnv.*\n", "", text, flags=re.MULTILINE).replace(entry, "kernel")
    return text[text.index(".version") :].encode()


@functools.cache
def _versions() -> str:
    try:
        return " ".join(map(importlib.metadata.version, _PACKAGES))
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError(_MISSING) from None


def to_ptx(source: str, threads: int, arch: str) -> str:
    """Compile the function `kernel` for blocks of so many threads, unless the disk cache has it."""
    return cached(f"{_versions()} {arch} {threads}\n{source}", lambda: _compiled(source, threads, arch)).decode()
