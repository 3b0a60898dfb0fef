"""Makes and reads DLPack's capsules.

NumPy does that well, and keeps their memory alive, but only for the CPU and without bfloat16. So it is given arrays of
16-bit integers, or at device addresses whose elements it never touches, and the capsule is relabelled on the way.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradkiln.ir.types import BF16, Array

# DLPack's numbers for devices, for kinds of element, and for the flag that forbids writes.
DL_CPU, DL_CUDA = 1, 2
# The CPU also reads memory that CUDA or ROCm has pinned, and CUDA's managed memory.
HOST_MEMORY = DL_CPU, 3, 11, 13
_UNSIGNED, _BFLOAT = 1, 4
_READ_ONLY = 1
VERSION = 1, 0


class _Description(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """A DLManagedTensorVersioned. The older DLManagedTensor starts with its DLTensor."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Description),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_contents_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_capsule(value: object) -> bool:
    """Whether `value` is a capsule, for DLPack or not."""
    return type(value).__name__ == "PyCapsule" and type(value).__module__ == "builtins"


def _opened(capsule: object) -> tuple[_Description, bool]:
    """Return the capsule's own description of its tensor, and whether that is read-only."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Description.from_address(_contents_of(capsule, name)), False
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_contents_of(capsule, name))
        if managed.major != VERSION[0]:
            raise BufferError(f"the capsule is of DLPack {managed.major}, and gradkiln reads version {VERSION[0]}")
        return managed.tensor, bool(managed.flags & _READ_ONLY)
    if name in (b"used_dltensor", b"used_dltensor_versioned"):
        raise RuntimeError("this DLPack capsule has been consumed; a capsule gives a tensor only once")
    raise TypeError(f"expected a DLPack capsule, but got one named {name!r}")


def device_of(capsule: object) -> tuple[int, int]:
    """Return the type and the number of the device that holds a capsule's elements."""
    described, _ = _opened(capsule)
    return described.device_type, described.device_id


def capsule_of(array: Array, device: int = DL_CPU, **options: Any) -> object:
    """Return a capsule that shares an array's memory, which is on `device`. The options are those of `__dlpack__`."""
    is_bfloat = array.dtype == BF16.numpy
    capsule = (array.view(np.uint16) if is_bfloat else array).__dlpack__(**options)
    described, _ = _opened(capsule)
    described.device_type = device
    if is_bfloat:
        described.code = _BFLOAT
    return capsule


def consume(capsule: object) -> Array:
    """Return an array at the capsule's address, on whatever device that is. It takes over the capsule's memory."""
    described, is_read_only = _opened(capsule)
    device, code = described.device_type, described.code
    is_bfloat = (code, described.bits) == (_BFLOAT, 16)
    described.device_type, described.code = DL_CPU, _UNSIGNED if is_bfloat else code
    try:
        held = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    finally:
        described.device_type, described.code = device, code
    # NumPy takes every capsule without a version as read-only.
    interface = {**held.__array_interface__, "data": (held.ctypes.data, is_read_only)}
    array = np.asarray(SimpleNamespace(__array_interface__=interface, base=held))
    return array.view(BF16.numpy) if is_bfloat else array
