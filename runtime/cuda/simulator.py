"""A stand-in for NVIDIA's driver, whose device is host memory and whose kernels run in numba's simulator.

It runs a few thousand threads a second, and so is only for testing. Any access outside an allocation is an error.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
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
# The driver's statuses.
_OUT_OF_MEMORY, _UNKNOWN = 2, 999
# The number of the device attribute for the major compute capability. The device claims to be sm_90.
_CAPABILITY_MAJOR = 75
_MOST_THREADS = 1024
# As floats, these bytes are NaN.
_UNWRITTEN = 0xFF
# The simulator polls its threads, and holds the interpreter for a whole interval each time.
_SWITCH_SECONDS = 1e-5
# Calls a kernel with NumPy integers, and without warnings of overflow.
_ENTRY = "def entry(*arguments):\n    with errstate(all='ignore'):\n        kernel(*map(i64, arguments))\n"
# The float functions that NumPy lacks, or computes otherwise on scalars.
_MEANINGS: dict[str, Callable[..., Any]] = {
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "fmuladd": lambda a, b, c: type(a)(np.float64(a) * b + c),
    "erf": lambda x: type(x)(math.erf(x)),
    "pow": lambda a, b: np.power([a], [b])[0],
}


def _unsigned(function: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    """Return the operation that reads the bits of two NumPy integers as unsigned."""

    def operation(a: Any, b: Any) -> Any:
        operands = [int(x) % 2 ** (8 * x.itemsize) for x in (a, b)]
        return np.uint64(function(*operands)).astype(a.dtype)

    return operation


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
    """An address within an allocation, which kernels index."""

    def __init__(self, memory: Array, offset: int, kind: Any) -> None:
        self._elements = memory.view(kind)
        self._start, misaligned = divmod(offset, self._elements.itemsize)
        assert not misaligned, "a pointer is not aligned"

    def _place(self, index: Any) -> int:
        place = self._start + int(index)
        if place < 0:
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
        # Importing numba here, and not within a call from C, lets its absence raise.
        from numba import cuda
        from numba.cuda.simulator.kernel import FakeCUDAKernel

        self._cuda = cuda
        self._simulated_kernel = FakeCUDAKernel
        self._memory: dict[int, Array] = {}
        self._starts: list[int] = []
        self._handles: dict[int, Any] = {}
        self._numbers = itertools.count(1)
        # The launches of the CUDA graph that is being captured.
        self._recorded: list[Callable[[], None]] | None = None
        self.problem = b""

    def _handle(self, result: Any, obj: Any) -> None:
        """Write a new handle for `obj` through the pointer `result`."""
        number = next(self._numbers)
        self._handles[number] = obj
        result[0] = number

    def _within(self, address: int, nbytes: int = 0) -> tuple[Array, int]:
        """Return the allocation that holds so many bytes at an address, and their offset in it."""
        start = self._starts[bisect.bisect_right(self._starts, address) - 1]
        if not start <= address <= start + len(self._memory[start]) - nbytes:
            raise IndexError("an address is not in device memory")
        return self._memory[start], address - start

    def cuGetErrorString(self, status: int, text: Any) -> None:
        text[0] = self.problem

    def cuDriverGetVersion(self, result: Any) -> None:
        result[0] = VERSION

    def cuDeviceGetName(self, text: int, size: int, device: int) -> None:
        name = b"numba's CUDA simulator\0"
        ctypes.memmove(text, name, len(name))

    def cuDeviceGetAttribute(self, result: Any, attribute: int, device: int) -> None:
        result[0] = 9 if attribute == _CAPABILITY_MAJOR else 0

    def cuDevicePrimaryCtxRetain(self, result: Any, _: int) -> None:
        self._handle(result, None)

    cuStreamCreate = cuDevicePrimaryCtxRetain

    def _free_bytes(self) -> int:
        return TOTAL_BYTES - sum(map(len, self._memory.values()))

    def cuMemGetInfo_v2(self, free: Any, total: Any) -> None:
        free[0] = self._free_bytes()
        total[0] = TOTAL_BYTES

    def cuMemAlloc_v2(self, result: Any, nbytes: int) -> None:
        if nbytes > self._free_bytes():
            raise MemoryError
        memory = aligned_bytes(nbytes)
        memory[:] = _UNWRITTEN
        address = address_of(memory)
        self._memory[address] = memory
        bisect.insort(self._starts, address)
        result[0] = address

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
        def pointer(address: Any, kind: Any) -> _Pointer:
            return _Pointer(*self._within(int(address)), kind)

        scope = {"cuda": self._cuda, "errstate": np.errstate, "ALIGNMENT": None, "pointer": pointer}
        scope |= NUMBER_NAMES | _OPERATIONS
        exec(compile(source_in(module.decode()) + _ENTRY, "<kernel>", "exec"), scope)
        self._handle(result, scope)

    def cuModuleGetFunction(self, result: Any, module: int, name: bytes) -> None:
        self._handle(result, (self._handles[module]["entry"], self._handles[module][name.decode()]))

    def cuLaunchKernel(self, function: int, blocks: int, *rest: Any) -> None:
        _grid_y, _grid_z, threads, _block_y, _block_z, _shared_bytes, stream, pointers, _extra = rest
        entry, kernel = self._handles[function]
        assert blocks > 0 and 0 < threads <= _MOST_THREADS
        assert (stream is None) == (self._recorded is None), "a stream is used for capturing, and for nothing else"
        arguments = [ctypes.c_int64.from_address(pointers[n]).value for n in range(kernel.__code__.co_argcount)]

        def run() -> None:
            simulated = self._simulated_kernel(entry, device=False)
            kernel.__globals__["chip"] = SimpleNamespace(shared=_SharedMemory())
            interval = sys.getswitchinterval()
            sys.setswitchinterval(_SWITCH_SECONDS)
            try:
                simulated[blocks, threads](*arguments)
            finally:
                sys.setswitchinterval(interval)

        if self._recorded is None:
            run()
        else:
            self._recorded.append(run)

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
    device = _Device()
    functions = {}
    for name, argument_types in signatures.items():
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)
        functions[name] = prototype(functools.partial(device.call, name))
    return SimpleNamespace(**functions)
