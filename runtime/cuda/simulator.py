"""A stand-in for NVIDIA's driver, whose device is host memory and whose kernels run in numba's simulator.

It runs a few thousand threads a second, and so is only for testing. Any access outside an allocation is an error.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import importlib
import itertools
import math
import operator
import sys
import traceback
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradkiln.ir.types import Array
from gradkiln.runtime.cuda.program import FLOAT_FUNCTIONS, NUMBER_NAMES, source_in
from gradkiln.runtime.storage import address_of, aligned_bytes

TOTAL_BYTES, VERSION = 1 << 30, 13000
_OUT_OF_MEMORY, _UNKNOWN = 2, 999
_MOST_THREADS = 1024
# As floats, these bytes are NaN.
_UNWRITTEN = 0xFF
# The simulator polls its threads, and holds the interpreter for a whole interval each time.
_SWITCH_SECONDS = 1e-5
_ENTRY = "def entry(*arguments):\n    with errstate(all='ignore'):\n        kernel(*map(i64, arguments))\n"
_MEANINGS: dict[str, Callable[..., Any]] = {
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "fmuladd": lambda a, b, c: type(a)(np.float64(a) * b + c),
    "erf": lambda x: type(x)(math.erf(x)),
    "pow": lambda a, b: np.power([a], [b])[0],
}


def _unsigned(function: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    return lambda a, b: np.uint64(function(*(int(x) % (1 << 8 * x.itemsize) for x in (a, b)))).astype(a.dtype)


_OPERATIONS = {
    **{
        f"{name}_{kind}": _MEANINGS.get(name) or getattr(np, name)
        for name in FLOAT_FUNCTIONS
        for kind in ("f32", "f64")
    },
    "add": np.add,
    "sub": np.subtract,
    "sdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "srem": np.fmod,
    "udiv": _unsigned(operator.floordiv),
    "urem": _unsigned(operator.mod),
    "lshr": _unsigned(operator.rshift),
    "select": lambda condition, a, b: a if condition else b,
    "bitcast": lambda x, kind: x.view(kind),
}


class _Pointer:
    def __init__(self, memory: Array, offset: int, kind: Any) -> None:
        self._elements = memory.view(kind)
        self._start, misaligned = divmod(offset, self._elements.itemsize)
        assert not misaligned, "a pointer is not aligned"

    def _place(self, index: Any) -> int:
        if (place := self._start + int(index)) < 0:
            raise IndexError("a kernel reaches before an allocation")
        return int(place)

    def __getitem__(self, index: Any) -> Any:
        return self._elements[self._place(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._elements[self._place(index)] = value


class _SharedMemory:
    """Stands in for numba's, in which two threads that arrive together may each get an array of their own."""

    def __init__(self) -> None:
        self._arrays: dict[int, Array] = {}

    def array(self, size: int, kind: Any, alignment: None) -> Array:
        """Return the array of the line that calls this."""
        fresh = np.full(size * np.dtype(kind).itemsize, _UNWRITTEN, np.uint8).view(kind)
        return self._arrays.setdefault(sys._getframe(1).f_lineno, fresh)


class _Device:
    """Each method with the driver's name does what the driver would. An exception becomes a status."""

    def __init__(self) -> None:
        self._memory: dict[int, Array] = {}
        self._starts: list[int] = []
        self._handles: dict[int, Any] = {}
        self._numbers = itertools.count(1)
        self._recorded: list[Callable[[], None]] | None = None
        self.problem = b""

    def _handle(self, result: Any, obj: Any) -> None:
        result[0] = number = next(self._numbers)
        self._handles[number] = obj

    def _within(self, address: int, nbytes: int = 0) -> tuple[Array, int]:
        start = self._starts[bisect.bisect_right(self._starts, address) - 1]
        if not start <= address <= start + len(self._memory[start]) - nbytes:
            raise IndexError("an address is not in device memory")
        return self._memory[start], address - start

    def cuGetErrorString(self, status: int, text: Any) -> None:
        text[0] = self.problem

    def cuDriverGetVersion(self, result: Any) -> None:
        result[0] = VERSION

    def cuDeviceGetName(self, text: int, size: int, device: int) -> None:
        ctypes.memmove(text, name := b"numba's CUDA simulator\0", len(name))

    def cuDeviceGetAttribute(self, result: Any, attribute: int, device: int) -> None:
        result[0] = 9 if attribute % 2 else 0

    def cuDevicePrimaryCtxRetain(self, result: Any, _: int) -> None:
        self._handle(result, None)

    cuStreamCreate = cuDevicePrimaryCtxRetain

    def cuMemGetInfo_v2(self, free: Any, total: Any) -> None:
        free[0], total[0] = TOTAL_BYTES - sum(map(len, self._memory.values())), TOTAL_BYTES

    def cuMemAlloc_v2(self, result: Any, nbytes: int) -> None:
        if nbytes + sum(map(len, self._memory.values())) > TOTAL_BYTES:
            raise MemoryError
        memory = aligned_bytes(nbytes)
        memory[:], result[0] = _UNWRITTEN, address_of(memory)
        self._memory[result[0]] = memory
        bisect.insort(self._starts, result[0])

    def cuMemFree_v2(self, address: int) -> None:
        del self._memory[address]
        self._starts.remove(address)

    def cuMemcpyHtoDAsync_v2(self, address: int, source: int, nbytes: int, *stream: None) -> None:
        self._within(address, nbytes)
        ctypes.memmove(address, source, nbytes)

    cuMemcpyHtoD_v2 = cuMemcpyHtoDAsync_v2

    def cuMemcpyDtoH_v2(self, target: int, address: int, nbytes: int) -> None:
        self._within(address, nbytes)
        ctypes.memmove(target, address, nbytes)

    def cuModuleLoadData(self, result: Any, module: bytes) -> None:
        scope = {"cuda": importlib.import_module("numba.cuda"), "errstate": np.errstate, "ALIGNMENT": None}
        scope |= {"pointer": lambda at, kind: _Pointer(*self._within(int(at)), kind), **NUMBER_NAMES, **_OPERATIONS}
        exec(compile(source_in(module.decode()) + _ENTRY, "<kernel>", "exec"), scope)
        self._handle(result, scope)

    def cuModuleGetFunction(self, result: Any, module: int, name: bytes) -> None:
        self._handle(result, (self._handles[module]["entry"], self._handles[module][name.decode()]))

    def cuLaunchKernel(self, function: int, blocks: int, *rest: Any) -> None:
        (entry, kernel), threads, (stream, pointers, _) = self._handles[function], rest[2], rest[-3:]
        assert blocks > 0 and 0 < threads <= _MOST_THREADS and (stream is None) == (self._recorded is None)
        arguments = [ctypes.c_int64.from_address(pointers[n]).value for n in range(kernel.__code__.co_argcount)]

        def run() -> None:
            simulated = importlib.import_module("numba.cuda.simulator.kernel").FakeCUDAKernel(entry, device=False)
            kernel.__globals__["chip"] = SimpleNamespace(shared=_SharedMemory())
            interval = sys.getswitchinterval()
            sys.setswitchinterval(_SWITCH_SECONDS)
            try:
                simulated[blocks, threads](*arguments)
            finally:
                sys.setswitchinterval(interval)

        run() if self._recorded is None else self._recorded.append(run)

    def cuStreamBeginCapture_v2(self, stream: int, mode: int) -> None:
        self._recorded = []

    def cuStreamEndCapture(self, stream: int, result: Any) -> None:
        self._handle(result, self._recorded)
        self._recorded = None

    def cuGraphInstantiateWithFlags(self, result: Any, graph: int, flags: int) -> None:
        self._handle(result, self._handles[graph])

    def cuGraphLaunch(self, graph: int, stream: None) -> None:
        for run in self._handles[graph]:
            run()

    def cuGraphDestroy(self, graph: int) -> None:
        del self._handles[graph]

    cuGraphExecDestroy = cuGraphDestroy

    def call(self, name: str, *arguments: Any) -> int:
        """Run one of the driver's functions. Those that are not defined have nothing to do."""
        try:
            getattr(self, name, lambda *_: None)(*arguments)
        except MemoryError:
            return _OUT_OF_MEMORY
        except BaseException as error:
            self.problem = "".join(traceback.format_exception_only(error)).strip().encode()
            return _UNKNOWN
        return 0


def library(signatures: Mapping[str, tuple[Any, ...]]) -> SimpleNamespace:
    """Return C functions of the driver's names and signatures."""
    importlib.import_module("numba.cuda.simulator.kernel")
    device = _Device()
    functions = {
        n: ctypes.CFUNCTYPE(ctypes.c_int, *types)(functools.partial(device.call, n)) for n, types in signatures.items()
    }
    return SimpleNamespace(**functions)
