"""Shares CUDA memory with other libraries, through DLPack and `__cuda_array_interface__`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from gradkiln._backend.cuda import CudaArray, CudaStorage
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import modes
from gradkiln._core.tensors import impl_of, new_tensor
from gradkiln._ops.dlpack import DL_CUDA, capsule_of, consume
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.types import BF16, DType, dtype_of
from gradkiln.runtime.cuda.driver import driver

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

# DLPack's number for the stream that gradkiln uses.
DEFAULT_STREAM = 1


def _data_of(tensor: Tensor, what: str) -> CudaArray:
    if modes.trace is not None:
        modes.trace.refuse(f"{what} needs a tensor's memory, which is not known while compiling; do that outside")
    if tensor.requires_grad:
        raise BufferError(f"{what} takes no tensor that requires grad; use detach()")
    impl = impl_of(tensor)
    data: CudaArray = impl.storage.read(impl.layout)
    return data


def _described(data: CudaArray) -> dict[str, Any]:
    strides = tuple(stride * data.dtype.itemsize for stride in data.layout.strides)
    return {
        "shape": data.layout.shape,
        "typestr": data.dtype.numpy.str,
        "strides": strides,
        "data": (data.address, False),
        "version": 3,
    }


def cuda_interface(tensor: Tensor) -> dict[str, Any]:
    """The description of a CUDA tensor that CuPy, numba and PyTorch read."""
    if not tensor.is_cuda:
        raise AttributeError("only a CUDA tensor has __cuda_array_interface__")
    if tensor.dtype is BF16:
        raise BufferError("__cuda_array_interface__ takes no bfloat16; use DLPack, or float()")
    described = _described(_data_of(tensor, "__cuda_array_interface__"))
    if not tensor.numel():
        described["data"] = 0, False
    return described | {"stream": DEFAULT_STREAM}


def cuda_capsule(
    tensor: Tensor, *, stream: int | None = None, dl_device: Any = None, copy: bool | None = None, **_: Any
) -> object:
    """Return a DLPack capsule of a CUDA tensor, which is ready for work on `stream`."""
    data = _data_of(tensor, "DLPack export")
    if dl_device not in (None, (DL_CUDA, 0)):
        raise BufferError("a CUDA tensor is exported only on its own device; use cpu() first")
    data = data.copy() if copy else data
    if stream not in (None, DEFAULT_STREAM, -1):
        driver().synchronize()
    array = np.asarray(SimpleNamespace(__array_interface__=_described(data), owner=data))
    return capsule_of(array.view(data.dtype.numpy), DL_CUDA)


def _borrowed(owner: object, described: dict[str, Any], dtype: DType) -> Tensor:
    shape, strides = tuple(described["shape"]), described.get("strides")
    address, is_read_only = described["data"]
    if is_read_only or described.get("mask") or any(step < 0 or step % dtype.itemsize for step in strides or ()):
        raise ValueError("the array is read-only or masked, or has negative or unaligned strides; pass a copy")
    if address and (number := driver().device_of(address)):
        raise ValueError(f"the array is on cuda:{number}, and gradkiln uses only cuda:0")
    layout = Layout(shape, tuple(step // dtype.itemsize for step in strides)) if strides else dense(shape)
    memory = CudaArray(SimpleNamespace(owner=owner), address, dtype, dense(layout.span()[1:]))
    return new_tensor(TensorImpl.new_base(CudaStorage(memory), layout, None))


def from_cuda_interface(array: Any) -> Tensor:
    """Return a tensor that shares the memory of another library's array."""
    described = array.__cuda_array_interface__
    if described.get("stream") != DEFAULT_STREAM:
        driver().synchronize()
    return _borrowed(array, described, dtype_of(np.dtype(described["typestr"])))


def from_cuda_capsule(capsule: object) -> Tensor:
    """Return a tensor that shares the memory of a capsule on the first CUDA device."""
    driver()
    held = consume(capsule)
    return _borrowed(held, held.__array_interface__, dtype_of(held.dtype))
