"""The one use of numba's compiler: from the Python source of a kernel to PTX. It needs no driver."""

from __future__ import annotations

import functools
import importlib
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
_LIBDEVICE = {"fmul": ("fmul_rn", "dmul_rn"), "fdiv": ("fdiv_rn", "ddiv_rn"), "fmuladd": ("fmaf", "fma")}
_GLOBAL_MEMORY = 1


def _intrinsics() -> dict[str, Any]:
    """Return the operations for which Python has no operator, or one that means something else."""
    kinds = importlib.import_module("numba.cuda.types")
    intrinsic = importlib.import_module("numba.cuda.extending").intrinsic

    def instruction(name: str) -> Callable[..., Any]:
        return lambda typing, a, b: (a(a, a), lambda context, builder, _, args: getattr(builder, name)(*args))

    def select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
        return a(kinds.boolean, a, a), lambda context, builder, _, args: builder.select(*args)

    def bitcast(typing: Any, x: Any, cls: Any) -> Any:
        result = cls.instance_type
        return result(x, cls), lambda context, builder, _, args: builder.bitcast(
            args[0], context.get_value_type(result)
        )

    def pointer(typing: Any, address: Any, cls: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            element = context.get_data_type(cls.instance_type)
            # Saying that the memory is global gives quicker loads than a generic address would.
            return builder.addrspacecast(
                builder.inttoptr(args[0], element.as_pointer(_GLOBAL_MEMORY)), element.as_pointer()
            )

        return kinds.CPointer(cls.instance_type)(kinds.int64, cls), generate

    definitions = {name: instruction(name) for name in ("add", "sub", "sdiv", "srem", "udiv", "urem", "lshr")}
    return {
        name: intrinsic(f) for name, f in (definitions | {f.__name__: f for f in (select, bitcast, pointer)}).items()
    }


@functools.cache
def _names() -> dict[str, Any]:
    # numba-cuda 0.30 registers this function, which NumPy 2.5 has dropped.
    vars(np).setdefault("row_stack", np.vstack)
    cuda, libdevice = importlib.import_module("numba.cuda"), importlib.import_module("numba.cuda.libdevice")
    functions = {
        f"{name}_{kind}": getattr(libdevice, own)
        for name in FLOAT_FUNCTIONS
        for kind, own in zip(("f32", "f64"), _LIBDEVICE.get(name, (f"{name}f", name)), strict=True)
    }
    return {"cuda": cuda, "chip": cuda, "ALIGNMENT": 16, **NUMBER_NAMES, **functions, **_intrinsics()}


def _compiled(source: str, threads: int, arch: str) -> bytes:
    scope = dict(_names())
    exec(compile(source, "<kernel>", "exec"), scope)
    kernel: types.FunctionType = scope["kernel"]
    signature = f"void({', '.join(['int64'] * kernel.__code__.co_argcount)})"
    capability = divmod(int(arch.removeprefix("sm_")), 10)
    # With bounds on the launch, the assembler takes no more registers than that many threads can have.
    text, _ = scope["cuda"].compile_ptx(kernel, signature, cc=capability, launch_bounds=threads)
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
