"""The calls that gradkiln makes to NVIDIA's driver, and nothing else. A test compares them with `cuda.h`.

They go through ctypes so that an artifact needs only the driver. With `NUMBA_ENABLE_CUDASIM=1`, the same calls go to
`simulator.py`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from gradkiln.runtime.cuda.program import SIMULATOR

_HANDLE = POINTER(c_void_p)
# Each returns a status.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE, c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_HANDLE,),
    "cuCtxSynchronize": (),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuModuleLoadData": (_HANDLE, c_char_p),
    "cuModuleGetFunction": (_HANDLE, c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE),
    "cuStreamCreate": (_HANDLE, c_uint),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, _HANDLE),
    "cuGraphInstantiateWithFlags": (_HANDLE, c_void_p, c_uint64),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphExecDestroy": (c_void_p,),
}
CONSTANTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": 9,
    "CU_STREAM_NON_BLOCKING": 1,
    "CU_STREAM_CAPTURE_MODE_RELAXED": 2,
}
_LIBRARY = "libcuda.so.1"
# What the PTX that we emit needs.
_OLDEST_CUDA, _OLDEST_DEVICE = 13, (7, 5)


class OutOfMemoryError(RuntimeError):
    """The CUDA device has too little free memory."""


class Launch(NamedTuple):
    """A kernel, its blocks and threads, and its arguments."""

    function: int
    blocks: int
    threads: int
    arguments: Sequence[int]


class Driver:
    """The first device's primary context, which PyTorch and CuPy use too. Hold `lock` across related calls."""

    def __init__(self, library: Any, *, is_simulated: bool = False) -> None:
        self._functions = {name: getattr(library, name) for name in SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = SIGNATURES[name]
        self._context = c_void_p()
        self._process = os.getpid()
        self.lock = threading.RLock()
        self._call("cuInit", 0)
        version = self._result_of(c_int, "cuDriverGetVersion") // 1000
        if version < _OLDEST_CUDA:
            raise RuntimeError(f"the NVIDIA driver is for CUDA {version}, and gradkiln needs one for {_OLDEST_CUDA}")
        self._device = self._result_of(c_int, "cuDeviceGet", 0)
        self._context = c_void_p(self._result_of(c_void_p, "cuDevicePrimaryCtxRetain", self._device))
        attributes = (CONSTANTS[f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"] for part in ("MAJOR", "MINOR"))
        major, minor = (
            self._result_of(c_int, "cuDeviceGetAttribute", attribute, self._device) for attribute in attributes
        )
        self.capability = major, minor
        self.is_simulated = is_simulated
        if self.capability < _OLDEST_DEVICE:
            raise RuntimeError(
                "the device is sm_{}{}, and gradkiln needs sm_{}{}".format(major, minor, *_OLDEST_DEVICE)
            )
        # The default stream cannot be recorded.
        self._recording = self._result_of(c_void_p, "cuStreamCreate", CONSTANTS["CU_STREAM_NON_BLOCKING"])
        self._loaded: dict[str, int] = {}

    @property
    def arch(self) -> str:
        """What to compile for. The driver translates PTX for any later device."""
        return SIMULATOR if self.is_simulated else "sm_{}{}".format(*min(self.capability, (9, 0)))

    def _call(self, name: str, *arguments: Any) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("CUDA cannot be used after fork(); start processes with the 'spawn' method")
        # Each thread has a current context, which other libraries rely on.
        if not self._context:
            status = self._functions[name](*arguments)
        elif not (status := self._functions["cuCtxPushCurrent_v2"](self._context)):
            try:
                status = self._functions[name](*arguments)
            finally:
                self._functions["cuCtxPopCurrent_v2"](byref(c_void_p()))
        if status:
            text = c_char_p()
            self._functions["cuGetErrorString"](status, byref(text))
            error = OutOfMemoryError if status == CONSTANTS["CUDA_ERROR_OUT_OF_MEMORY"] else RuntimeError
            raise error(f"CUDA error {status} in {name}: {(text.value or b'unknown').decode(errors='replace')}")

    def _result_of(self, kind: Callable[[], Any], name: str, *arguments: Any) -> int:
        """Call a function whose first parameter points to its result."""
        result = kind()
        self._call(name, byref(result), *arguments)
        return int(result.value)

    def name(self) -> str:
        """Return the device's name."""
        text = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", text, len(text), self._device)
        return text.value.decode(errors="replace")

    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes of the device."""
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def synchronize(self) -> None:
        """Wait for all work."""
        # This is an error while another thread records.
        with self.lock:
            self._call("cuCtxSynchronize")

    def device_of(self, address: int) -> int:
        """Return the number of the device that has some memory."""
        return self._result_of(
            c_int, "cuPointerGetAttribute", CONSTANTS["CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"], address
        )

    def allocate(self, nbytes: int) -> int:
        """Return the address of new memory."""
        return self._result_of(c_uint64, "cuMemAlloc_v2", nbytes)

    def free(self, address: int) -> None:
        """Give memory back."""
        self._call("cuMemFree_v2", address)

    def upload(self, address: int, source: int | bytes, nbytes: int) -> None:
        """Copy from host memory, which may change once this returns, after the work so far."""
        if isinstance(source, bytes):
            self._call("cuMemcpyHtoDAsync_v2", address, source, nbytes, None)
        elif nbytes:
            # The user's memory may be pinned, and then the call above would return before it has been read.
            self._call("cuMemcpyHtoD_v2", address, source, nbytes)

    def download(self, target: int, address: int, nbytes: int) -> None:
        """Wait for the work so far, and copy to the host."""
        if nbytes:
            self._call("cuMemcpyDtoH_v2", target, address, nbytes)

    def function(self, module: str) -> int:
        """Return the kernel of a module, which stays loaded."""
        if module not in self._loaded:
            handle = self._result_of(c_void_p, "cuModuleLoadData", module.encode())
            self._loaded[module] = self._result_of(c_void_p, "cuModuleGetFunction", handle, b"kernel")
        return self._loaded[module]

    def launch(self, launch: Launch, stream: int | None = None) -> None:
        """Start a kernel."""
        count = len(launch.arguments)
        values = (ctypes.c_int64 * count)(*launch.arguments)
        start = ctypes.addressof(values)
        pointers = (c_void_p * count)(*range(start, start + 8 * count, 8))
        self._call(
            "cuLaunchKernel", launch.function, launch.blocks, 1, 1, launch.threads, 1, 1, 0, stream, pointers, None
        )

    def record(self, launches: Sequence[Launch]) -> int:
        """Return a CUDA graph that makes these launches in order."""
        graph = c_void_p()
        with self.lock:
            self._call("cuStreamBeginCapture_v2", self._recording, CONSTANTS["CU_STREAM_CAPTURE_MODE_RELAXED"])
            try:
                for launch in launches:
                    self.launch(launch, self._recording)
            finally:
                self._call("cuStreamEndCapture", self._recording, byref(graph))
        try:
            return self._result_of(c_void_p, "cuGraphInstantiateWithFlags", graph, 0)
        finally:
            self._call("cuGraphDestroy", graph)

    def replay(self, graph: int) -> None:
        """Start a recorded graph."""
        self._call("cuGraphLaunch", graph, None)

    def forget(self, graph: int) -> None:
        """Free a recorded graph, once it has finished."""
        if os.getpid() == self._process:
            self._call("cuGraphExecDestroy", graph)


@functools.cache
def driver() -> Driver:
    """Return the process's driver, or raise `RuntimeError` with the reason that there is none."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1":
        from gradkiln.runtime.cuda import simulator

        return Driver(simulator.library(SIGNATURES), is_simulated=True)
    try:
        return Driver(ctypes.CDLL(_LIBRARY))
    except (OSError, AttributeError) as error:
        raise RuntimeError(f"CUDA is not available: found no NVIDIA driver that is recent enough ({error})") from None
    except RuntimeError as error:
        raise RuntimeError(f"CUDA is not available: {error}") from None
