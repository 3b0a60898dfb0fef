"""The back end of each device, and moving data between them."""

from __future__ import annotations

from typing import Any

from gradkiln._backend.cpu import CpuBackend
from gradkiln._backend.cuda import cuda_backend
from gradkiln._backend.interface import Backend
from gradkiln.ir.types import Array, DType
from gradkiln.runtime.storage import Storage

HOST: Backend = CpuBackend()
BACKENDS: dict[str, Backend] = {backend.device: backend for backend in (HOST, cuda_backend)}
_BY_DATA_TYPE = {backend.data_type: backend for backend in BACKENDS.values()}


def backend_of(data: Any) -> Backend:
    """Return the back end on whose device some data lies."""
    return _BY_DATA_TYPE.get(type(data), HOST)


def storage_of(data: Any, dtype: DType) -> Storage:
    """Return a storage over the memory of contiguous data, wherever that lies."""
    return backend_of(data).storage(data, dtype)


def on_host(data: Any) -> Array:
    """Return the elements in the host's memory, which they share if they lie there."""
    return backend_of(data).to_host(data)


def moved(data: Any, device: str) -> Any:
    """Return a copy of data on another device."""
    return BACKENDS[device].from_host(on_host(data))
