"""Functions that make new tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from gradkiln._core.data_sizes import check, size_from
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import modes
from gradkiln._core.pytorch import is_pytorch, kind_of
from gradkiln._core.recorder import Operand, create
from gradkiln._core.tensors import TensorBase, as_dim, impl_of, new_tensor, read, shape_of, wrap
from gradkiln._ops.arguments import (
    as_dtype,
    as_number,
    as_shape,
    check_fill,
    check_fits,
    common_dtype,
    dtype_of_number,
    filled,
    is_number,
    operand_as,
    with_numpy_keywords,
)
from gradkiln._ops.devices import get_default_device, memory_format, ordered_like, preserve_format, resolve_device
from gradkiln._ops.dlpack import DL_CUDA, HOST_MEMORY, VERSION, consume, device_of, is_capsule
from gradkiln._ops.foreign import DEFAULT_STREAM, from_cuda_capsule, from_cuda_interface
from gradkiln._ops.rearranging import stack
from gradkiln.ir.layout import Layout
from gradkiln.ir.sizes import Dim, expect, is_symbolic, maximum, possible
from gradkiln.ir.types import BF16, DTYPES, F32, F64, I64, Array, DType, Scalar, TensorType, dtype_of
from gradkiln.runtime.storage import Storage, aligned_copy

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "from_dlpack", "from_numpy", "full", "full_like",
    "linspace", "ones", "ones_like", "tensor", "zeros", "zeros_like",
]  # fmt: skip

# The length of a range stays symbolic if its floats are whole numbers of so many parts of 1.
_FRACTIONS = 1024
_DTYPE_NAMES = [dtype.name for dtype in DTYPES.values()]


def finish(value: Operand, device: Any, requires_grad: bool, like: Layout | None = None) -> Tensor:
    """Return a new leaf, with the options that all creating functions take."""
    result = wrap(Operand(value.data, value.type, None, value.fresh).moved(resolve_device(device)), like)
    return result.requires_grad_() if requires_grad else result


def _has_doubles(data: Any) -> bool:
    """Whether nested lists hold an item that is explicitly float64, as a Python float is not."""
    if isinstance(data, list | tuple):
        return not set(map(type, data)) <= {bool, int, float} and any(map(_has_doubles, data))
    return type(data) is not float and np.asarray(data).dtype == np.float64


def _varies(data: Any) -> bool:
    """Whether `data` is a symbolic scalar, which poses as a number of another class."""
    return type(data) is not data.__class__ and is_number(data)


def _holds_tensors(data: Any) -> bool:
    """Whether nested lists hold a tensor, or a number that only a tensor can keep symbolic."""
    if not isinstance(data, list | tuple) or set(map(type, data)) <= {bool, int, float}:
        return False
    return any(
        isinstance(item, TensorBase) or is_pytorch(item) or _varies(item) or _holds_tensors(item) for item in data
    )


def tensor(data: Any, *, dtype: DType | None = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """Return a copy of numbers, nested lists, an array or a tensor. Python floats become float32."""
    data = adopt(data)
    if isinstance(data, TensorBase):
        source = read(data)
        place = source.device if device is None else device
        return finish(source.cast(as_dtype(dtype or source.dtype)), place, requires_grad)
    if modes.trace and _varies(data):
        dtype = dtype or (F64 if isinstance(data, np.float64) else None)
        return full((), data, dtype=dtype, device=device, requires_grad=requires_grad)
    if _holds_tensors(data):
        place = get_default_device() if device is None else device
        dtype = dtype or (F64 if any(isinstance(part, np.float64) for part in data) else None)
        scalars = (p.reshape(()) if hasattr(type(p), "numel") and p.numel() == 1 else p for p in data)
        return finish(read(stack([tensor(part, dtype=dtype, device=place) for part in scalars])), place, requires_grad)
    array = aligned_copy(data) if type(data) is np.ndarray else np.array(data, order="C")
    if array.dtype.kind not in "biuf" and array.dtype != BF16.numpy:
        raise TypeError(f"cannot make a tensor of {type(data).__name__} with elements of type {array.dtype}")
    if dtype is None:
        dtype = F32 if array.dtype == np.float64 and not _has_doubles(data) else dtype_of(array.dtype)
    elif not isinstance(data, np.ndarray) and array.size and not as_dtype(dtype).is_floating_point:
        check_fits(array.min(), dtype)
        check_fits(array.max(), dtype)
    dtype = as_dtype(dtype)
    with np.errstate(all="ignore"):
        array = array.astype(np.float32 if dtype.is_narrow else dtype.numpy, copy=False).astype(dtype.numpy, copy=False)
    value = create("constant", TensorType(dtype, array.shape), value=array)
    value.fresh = True
    return finish(value, device, requires_grad)


def constant(data: Any) -> Operand:
    """Return numbers or an array as an operand that may meet tensors on any device."""
    operand = read(tensor(data, device="cpu"))
    operand.needs_cpu = False
    return operand


def read_only_copy(data: Array | Tensor) -> Tensor:
    """Return what a trace has for a tensor on an array's memory. It is a copy, so a write could not reach the array."""
    copy = tensor(data, device="cpu")
    impl_of(copy).storage.writable = False
    return copy


def from_numpy(ndarray: Array) -> Tensor:
    """Return a tensor that shares the array's memory."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"expected np.ndarray, but got {kind_of(ndarray)}")
    dtype = dtype_of(ndarray.dtype)
    if modes.trace is not None:
        return read_only_copy(ndarray)
    sizes = zip(ndarray.shape, ndarray.strides, strict=True)
    if not ndarray.flags.aligned or any(size > 1 and (step < 0 or step % dtype.itemsize) for size, step in sizes):
        raise ValueError("the array has negative or unaligned strides; pass array.copy()")
    layout = Layout(ndarray.shape, tuple(max(stride, 0) // dtype.itemsize for stride in ndarray.strides))
    if ndarray.flags.c_contiguous:
        memory = ndarray.view()
    else:
        memory = np.lib.stride_tricks.as_strided(ndarray, layout.span()[1:], (dtype.itemsize,))
    return new_tensor(TensorImpl.new_base(Storage(memory, dtype), layout, None))


def _capsule_from(array: Any) -> object:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"from_dlpack takes a DLPack capsule or an object with __dlpack__, but got {kind_of(array)}")
    if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == DL_CUDA:
        return array.__dlpack__(stream=DEFAULT_STREAM)
    try:
        return array.__dlpack__(max_version=VERSION)
    except TypeError:
        # The producer is older than DLPack 1.0.
        return array.__dlpack__()


def from_dlpack(ext_tensor: Any) -> Tensor:
    """Return a tensor that shares the memory of an array with `__dlpack__`, or of a capsule, which it consumes."""
    if is_pytorch(ext_tensor) and ext_tensor.is_neg():
        raise BufferError("DLPack cannot tell that this tensor negates its memory; call resolve_neg() first")
    capsule = ext_tensor if is_capsule(ext_tensor) else _capsule_from(ext_tensor)
    device = device_of(capsule)
    if device == (DL_CUDA, 0):
        return from_cuda_capsule(capsule)
    if device[0] not in HOST_MEMORY:
        raise BufferError(f"the array is on DLPack's device {device}, and gradkiln uses only the CPU and cuda:0")
    return from_numpy(consume(capsule))


def from_pytorch(source: Any) -> Tensor:
    """Return a tensor without history on the memory of a PyTorch tensor."""
    dtype, layout = (str(part).removeprefix("torch.") for part in (source.dtype, source.layout))
    if dtype not in _DTYPE_NAMES:
        raise TypeError(f"the PyTorch tensor is of {dtype}, and gradkiln has only {', '.join(_DTYPE_NAMES)}")
    if layout != "strided" or source.is_nested:
        raise TypeError(f"the PyTorch tensor is {'nested' if source.is_nested else layout}; pass a dense one")
    if source.is_meta:
        raise TypeError("the PyTorch tensor is on the meta device, so it has no data")
    # A negation, or a tensor of zeros, may be only a flag.
    plain = source.detach().clone() if source._is_zerotensor() else source.detach().resolve_neg()
    # On the CPU there is no stream to wait for, and this is many times quicker than `__dlpack__`.
    return from_dlpack(sys.modules["torch"].to_dlpack(plain) if plain.is_cpu else plain)


def adopt(value: Any) -> Any:
    """Return a PyTorch tensor as a tensor to be read, without history, and any other value as it is."""
    if not is_pytorch(value):
        return value
    # Weights that are mapped from a file may start at any byte.
    is_dense = str(value.layout) == "torch.strided" and not value.is_nested
    return from_pytorch(value.detach().clone() if is_dense and value.data_ptr() % value.itemsize else value)


def as_tensor(data: Any, dtype: DType | None = None, device: Any = None) -> Tensor:
    """Return `data` as a tensor, sharing its memory and history where possible."""
    if is_pytorch(data):
        if data.requires_grad:
            raise RuntimeError("gradients cannot flow back to a PyTorch tensor; pass x.detach(), or use tensor(x)")
        data = adopt(data)
    if hasattr(data, "__cuda_array_interface__") and not isinstance(data, TensorBase):
        data = from_cuda_interface(data)
    if not isinstance(data, np.ndarray | TensorBase):
        return tensor(data, dtype=dtype, device=device)
    source = from_numpy(data) if isinstance(data, np.ndarray) else cast("Tensor", data)
    return source.to(dtype=dtype, device=device)


def _full(type: TensorType, value: Any) -> Operand:
    type = TensorType(as_dtype(type.dtype), type.shape)
    check_fill(value, type.dtype, type.numel)
    return operand_as(value, type)


def full(
    size: Sequence[int], fill_value: Any, *, dtype: DType | None = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor filled with one value."""
    if dtype is None:
        is_tensor = isinstance(fill_value, TensorBase)
        dtype = fill_value.dtype if is_tensor else dtype_of_number(as_number(fill_value))
    return finish(_full(TensorType(dtype, as_shape([size])), fill_value), device, requires_grad)


@with_numpy_keywords
def zeros(
    *size: int | Sequence[int], dtype: DType | None = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor of zeros."""
    return full(as_shape(size), 0, dtype=dtype or F32, device=device, requires_grad=requires_grad)


@with_numpy_keywords
def ones(
    *size: int | Sequence[int], dtype: DType | None = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor of ones."""
    return full(as_shape(size), 1, dtype=dtype or F32, device=device, requires_grad=requires_grad)


@with_numpy_keywords
def empty(
    *size: int | Sequence[int], dtype: DType | None = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor whose contents are unspecified."""
    return zeros(*size, dtype=dtype, device=device, requires_grad=requires_grad)


def full_like(
    input: Tensor,
    fill_value: Any,
    *,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
    memory_format: memory_format = preserve_format,
) -> Tensor:
    """Return a tensor like `input`, filled with one value."""
    value = _full(TensorType(dtype or input.dtype, shape_of(input)), fill_value)
    return finish(value, input.device if device is None else device, requires_grad, ordered_like(input, memory_format))


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """Return a tensor of zeros like `input`, with the options of `full_like`."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """Return a tensor of ones like `input`, with the options of `full_like`."""
    return full_like(input, 1, **options)


def empty_like(input: Tensor, **options: Any) -> Tensor:
    """Return a tensor like `input` whose contents are unspecified, with the options of `full_like`."""
    return full_like(input, 0, **options)


def like_self(create: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return the method `new_...` of a creating function, whose dtype and device are by default the tensor's."""

    def method(self: Tensor, /, *args: Any, dtype: DType | None = None, device: Any = None, **options: Any) -> Tensor:
        return create(*args, dtype=dtype or self.dtype, device=self.device if device is None else device, **options)

    method.__name__ = method.__qualname__ = f"new_{create.__name__}"
    method.__doc__ = f"Call `{create.__name__}`, by default with this tensor's dtype and device."
    return method


def _end_of_range(end: Tensor | Scalar, dtype: DType) -> Operand:
    """Return a number or a 0-d tensor in float64 and without history, and whole if `dtype` is."""
    if isinstance(end, TensorBase) and end.ndim:
        raise RuntimeError(f"linspace takes numbers or 0-d tensors as its ends, but got shape {list(end.shape)}")
    wide = operand_as(end.detach() if isinstance(end, TensorBase) else end, TensorType(F64, ()))
    return wide if dtype.is_floating_point else wide.apply("trunc")


def linspace(
    start: Tensor | Scalar,
    end: Tensor | Scalar,
    steps: int,
    *,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return `steps` evenly spaced numbers from `start` to `end`."""
    (steps,) = as_shape([steps])
    index = create("iota", TensorType(I64, (steps,)))
    dtype = as_dtype(dtype or F32)
    for place, number in enumerate((start, end)):
        if possible(steps > place):
            check_fits(number, dtype)
    first, last = (_end_of_range(x, dtype) for x in (start, end))
    # Counting from the nearer end hits both ends exactly.
    position = index.cast(F64)
    step = (last - first) / maximum(steps - 1, 1)
    value = (index < maximum(steps // 2, 1)).where(position * step + first, (position - (steps - 1)) * step + last)
    return finish(value.cast(dtype), device, requires_grad)


def _count(start: Scalar, end: Scalar, step: Scalar) -> Dim | None:
    """Return the length of a range, or None if it never gets to its end."""
    bounds: Sequence[Any] = [n if isinstance(n, float) else as_dim(n) for n in (start, end, step)]
    floats = [n for n in bounds if isinstance(n, float)]
    if floats and any(map(is_symbolic, bounds)) and all(n * _FRACTIONS % 1 == 0 for n in floats):
        # Sizes and such fractions add up without rounding, so counting in integers gives the same.
        bounds = [int(n * _FRACTIONS) if isinstance(n, float) else n * _FRACTIONS for n in bounds]
    elif floats:
        is_endless = not step or not math.isfinite(end - start) or (end - start) * step < 0
        return None if is_endless else math.ceil((end - start) / step)
    distance, stride = bounds[1] - bounds[0], bounds[2]
    if stride < 0:
        distance, stride = -distance, -stride
    return None if not stride or not expect(distance >= 0, "arange cannot reach its end") else -(-distance // stride)


def _range_from_data(bounds: Sequence[Any], dtype: DType | None) -> Operand:
    """Return a range whose start, end or step is in a tensor, and whose length is therefore a size from data."""
    if not all(expect(impl_of(n).layout.numel == 1) for n in bounds if isinstance(n, TensorBase)):
        raise RuntimeError("arange takes numbers or tensors of one element")
    exact = not common_dtype(bounds).is_floating_point
    wide = TensorType(I64 if exact else F64, ())
    start, end, step = (
        read(n).detached().reshape(()).cast(wide.dtype) if isinstance(n, TensorBase) else filled(n, wide)
        for n in bounds
    )
    distance, stride = (step < 0).where(start - end, end - start), step.apply("abs")
    # The distance alone could have wrapped around.
    is_finite = (stride > 0) & (distance >= 0) & (step < 0).where(start >= end, start <= end)
    check(
        is_finite if exact else is_finite & (distance < math.inf),
        "arange cannot go from its start to its end in such steps",
    )
    if not exact and dtype and not dtype.is_floating_point:
        for number in (start, end, step):
            check(number.eq(number.apply("trunc")), f"arange of {dtype.name} needs whole numbers")
    count = (distance + stride - 1) / stride if exact else (distance / stride).apply("ceil")
    # The same tensor gives the same size, as the end of a range and as a size.
    is_plain = exact and all(type(n) is int and n == plain for n, plain in zip(bounds[::2], (0, 1), strict=True))
    steps = create("iota", TensorType(I64, (size_from(end if is_plain else count, "the length of a range"),)))
    return (steps.cast(start.dtype) * step + start).cast(dtype or (I64 if exact else F32))


def arange(
    start: Tensor | Scalar = 0,
    end: Tensor | Scalar | None = None,
    step: Tensor | Scalar = 1,
    *,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return the numbers from `start` up to, but not including, `end`. One number alone is the end."""
    bounds: tuple[Any, ...] = (0, start, step) if end is None else (start, end, step)
    if modes.trace and any(isinstance(n, TensorBase) for n in bounds):
        return finish(_range_from_data(bounds, dtype and as_dtype(dtype)), device, requires_grad)
    start, end, step = (as_number(n if is_number(n) else n.item()) for n in bounds)
    count = _count(start, end, step)
    if count is None:
        raise RuntimeError(f"arange cannot go from {start} to {end} in steps of {step}")
    exact = not any(isinstance(n, float) for n in (start, end, step))
    if not exact and dtype and not as_dtype(dtype).is_floating_point and any(n % 1 for n in (start, end, step)):
        raise NotImplementedError(f"arange of {as_dtype(dtype).name} needs whole numbers, but got {bounds}")
    steps = create("iota", TensorType(I64, (count,))).cast(I64 if exact else F64)
    return finish((steps * step + start).cast(as_dtype(dtype or (I64 if exact else F32))), device, requires_grad)


def eye(
    n: int, m: int | None = None, *, dtype: DType | None = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Return a matrix with ones on its diagonal."""
    matrix = filled(0, TensorType(as_dtype(dtype or F32), as_shape((n, n if m is None else m))))
    return finish(matrix.indices(0).eq(matrix.indices(1)).cast(matrix.dtype), device, requires_grad)
