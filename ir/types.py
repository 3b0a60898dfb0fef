"""Element types and tensor types."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradkiln.ir.sizes import Dim, hint

Shape: TypeAlias = tuple[Dim, ...]
Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = bool | int | float

# Files may describe no larger tensor. NumPy allows no more axes.
MAX_BYTES, MAX_RANK = 1 << 40, 64
TOO_LARGE = f"a tensor may have at most {MAX_BYTES >> 40} TiB"


class DType:
    """An element type. There is one instance of each, so they compare by identity."""

    __slots__ = ("is_floating_point", "is_narrow", "is_signed", "itemsize", "name", "numpy", "short")

    numpy: np.dtype[Any]

    def __init__(self, name: str, short: str, itemsize: int) -> None:
        self.name = name
        self.short = short
        self.itemsize = itemsize
        if name in np.sctypeDict:
            self.numpy = np.dtype(name)
        self.is_floating_point = "float" in name
        self.is_signed = self.is_floating_point or name.startswith("int")
        # Such a type is only stored: it is widened to compute, and rounded when a result is stored.
        self.is_narrow = self.is_floating_point and self.itemsize < 4

    @property
    def is_compact(self) -> bool:
        """Whether weights are kept in this type to be small: as narrow floats, or as codes."""
        return self.is_narrow or self.short in ("i8", "u8")

    def __repr__(self) -> str:
        return f"gradkiln.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.numpy,)

    def _limits(self) -> Any:
        """Return the range of a numeric type, as NumPy's `finfo` or `iinfo`."""
        return (np.finfo if self.is_floating_point else np.iinfo)(self.numpy)


class _Borrowed(DType):
    """A type that NumPy lacks. Its package is slow to import, and so is asked on first use."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name != "numpy":
            raise AttributeError(f"{self} has no attribute {name!r}")
        import ml_dtypes

        self.numpy = np.dtype(getattr(ml_dtypes, self.name))
        return self.numpy

    def _limits(self) -> Any:
        import ml_dtypes

        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]


BOOL = DType("bool", "bool", 1)
U8 = DType("uint8", "u8", 1)
I8 = DType("int8", "i8", 1)
I16 = DType("int16", "i16", 2)
I32 = DType("int32", "i32", 4)
I64 = DType("int64", "i64", 8)
F16 = DType("float16", "f16", 2)
BF16: DType = _Borrowed("bfloat16", "bf16", 2)
F32 = DType("float32", "f32", 4)
F64 = DType("float64", "f64", 8)

DTYPES = {dtype.short: dtype for dtype in (BOOL, U8, I8, I16, I32, I64, F16, BF16, F32, F64)}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values() if dtype is not BF16}


def dtype_of(numpy_dtype: np.dtype[Any]) -> DType:
    """Return the element type that matches a NumPy dtype."""
    try:
        return _BY_NUMPY[numpy_dtype]
    except KeyError:
        if numpy_dtype.name == BF16.name and numpy_dtype == BF16.numpy:
            return BF16
        names = ", ".join(dtype.name for dtype in DTYPES.values())
        raise TypeError(f"NumPy dtype {numpy_dtype} is not supported; the supported ones are {names}") from None


def convert_scalar(value: Scalar, dtype: DType) -> Scalar:
    """Return the number that an element of `dtype` holds for `value`: floats round, integers wrap."""
    if dtype is BOOL:
        return bool(value)
    if dtype is F64:
        return float(value)
    if dtype is F32 and abs(value) < 1e38:
        # Silencing the warning of an overflow takes longer than converting.
        return float(np.float32(value))
    if dtype.is_floating_point:
        with np.errstate(over="ignore"):
            return float(dtype.numpy.type(np.float32(value)))
    modulus = 1 << 8 * dtype.itemsize
    lowest = -modulus // 2 if dtype.is_signed else 0
    return (int(value) - lowest) % modulus + lowest


def extreme(dtype: DType, *, highest: bool) -> Scalar:
    """Return the highest or the lowest value of `dtype`, infinities included."""
    if dtype is BOOL:
        return highest
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    limits = np.iinfo(dtype.numpy)
    return int(limits.max if highest else limits.min)


class TensorType(NamedTuple):
    """The element type and shape of a value. Elements are ordered row by row."""

    dtype: DType
    shape: Shape

    @property
    def numel(self) -> Dim:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_empty(self) -> bool:
        """Whether there is provably no element."""
        return 0 in self.shape

    @property
    def nbytes(self) -> Dim:
        """The bytes that the elements fill."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_possible(self) -> bool:
        """Whether the type is within the limits, and would be even without its empty axes.

        Symbols count as their hints. Other values are checked when a call brings them.
        """
        most = math.prod(max(hint(size), 1) for size in self.shape)
        return len(self.shape) <= MAX_RANK and most * self.dtype.itemsize <= MAX_BYTES

    def __str__(self) -> str:
        return f"{self.dtype.short}[{','.join(map(str, self.shape))}]"
