"""How arguments are understood: dimensions, sizes, and the one table of type promotion."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from gradkiln._core.data_sizes import stretched
from gradkiln._core.pytorch import kind_of, refuse_pytorch
from gradkiln._core.recorder import Operand, repeated
from gradkiln._core.tensors import TensorBase, as_dim, impl_of, read
from gradkiln.ir.sizes import expect
from gradkiln.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I64, U8, DType, Scalar, Shape, TensorType

__all__ = ["Size", "promote_types", "result_type"]

Dims: TypeAlias = int | Sequence[int] | None


class Size(tuple[int, ...]):
    """The shape of a tensor."""

    __slots__ = ()

    def numel(self) -> int:
        """Return the product of the sizes."""
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        return Size(tuple.__getitem__(self, index)) if isinstance(index, slice) else tuple.__getitem__(self, index)

    def __add__(self, other: Any) -> Any:
        return Size(tuple.__add__(self, other))

    def __repr__(self) -> str:
        return f"gradkiln.Size({list(self)})"


_F = TypeVar("_F", bound=Callable[..., Any])
_PYTHON_TYPES = {bool: BOOL, int: I64, float: F64}
_OTHER_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}


def with_numpy_keywords(function: _F) -> _F:
    """Let a function also take NumPy's `axis` and `keepdims`, and its `*sizes` as one keyword argument."""
    parameters = inspect.signature(function).parameters
    spread = next((name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL), None)
    spellings = {other: name for other, name in _OTHER_SPELLINGS.items() if name in parameters}

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if spread in kwargs:
            args = (*args, kwargs.pop(spread))
        renamed = {spellings[other]: kwargs.pop(other) for other in spellings if other in kwargs}
        return function(*args, **kwargs, **renamed)

    return cast("_F", wrapper)


def as_dtype(dtype: Any) -> DType:
    """Return the element type that an argument names."""
    dtype = _PYTHON_TYPES.get(dtype, dtype) if isinstance(dtype, type) else dtype
    if not isinstance(dtype, DType):
        refuse_pytorch(dtype, "the dtype")
        raise TypeError(f"dtype must be a gradkiln dtype such as gradkiln.float32, but got {dtype!r}")
    return dtype


def wrap_dim(dim: int, rank: int) -> int:
    """Return a dimension counted from the front. A 0-d tensor accepts 0 and -1."""
    if isinstance(dim, bool):
        raise TypeError(f"a dimension must be an int, but got {dim}")
    dim = operator.index(dim)
    count = max(rank, 1)
    if not -count <= dim < count:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})")
    return dim % count


def wrap_dims(dims: Dims, rank: int) -> list[int]:
    """Return the dimensions named, in the order given; all of them for None or an empty sequence."""
    if dims is None or (isinstance(dims, Sequence) and not dims):
        return list(range(rank))
    axes = [wrap_dim(dim, rank) for dim in (dims if isinstance(dims, Sequence) else [dims])]
    if len(set(axes)) != len(axes):
        raise RuntimeError(f"a dimension appears more than once in {dims}")
    return axes if rank else []


def integers(values: Sequence[Any]) -> Shape:
    """Return the integers of `f(2, 3)` or of `f((2, 3))`. Sizes among them stay symbolic."""
    return tuple(map(as_dim, values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values))


def as_shape(sizes: Sequence[Any]) -> Shape:
    """Return the sizes of a new tensor."""
    shape = integers(sizes)
    for size in shape:
        if not expect(size >= 0, "a dimension cannot be negative"):
            raise RuntimeError(f"trying to create a tensor with a negative dimension: {list(shape)}")
    return shape


def is_number(value: object) -> bool:
    """Whether `value` is a real Python or NumPy number."""
    return isinstance(value, int | float | np.bool_ | np.integer | np.floating)


def as_number(value: Any) -> Scalar:
    """Return a number as a plain Python one."""
    if not is_number(value):
        raise TypeError(f"expected a Tensor or a number, but got {kind_of(value)}")
    number: Scalar = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, int) and not -(2**63) <= number < 2**64:
        raise OverflowError(f"{number} does not fit in 64 bits")
    return number


def dtype_of_number(value: Scalar) -> DType:
    """Return the element type that a Python number suggests."""
    if isinstance(value, bool):
        return BOOL
    return I64 if isinstance(value, int) else F32


def category(dtype: DType) -> int:
    """Rank booleans below integers, and integers below floats."""
    if dtype.is_floating_point:
        return 2
    return 0 if dtype is BOOL else 1


def promote_types(type1: DType, type2: DType) -> DType:
    """Return the smallest element type of the higher category that holds both."""
    if {type1, type2} == {U8, I8}:
        return I16
    if {type1, type2} == {F16, BF16}:
        return F32
    return max(type1, type2, key=lambda dtype: (category(dtype), dtype.itemsize))


def common_dtype(values: Iterable[Any]) -> DType:
    """Promote tensors with dimensions first, then 0-d tensors, then numbers; a later kind only raises the category."""
    dimensioned: list[DType] = []
    zero_dim: list[DType] = []
    numbers: list[DType] = []
    for value in values:
        if isinstance(value, TensorBase):
            impl = impl_of(value)
            (dimensioned if impl.layout.shape else zero_dim).append(impl.storage.dtype)
        else:
            numbers.append(dtype_of_number(as_number(value)))
    return _promoted(tuple(dimensioned), tuple(zero_dim), tuple(numbers))


@functools.lru_cache(1024)
def _promoted(*kinds: tuple[DType, ...]) -> DType:
    return max((functools.reduce(promote_types, dtypes) for dtypes in kinds if dtypes), key=category)


def result_type(tensor: Any, other: Any) -> DType:
    """Return the element type of arithmetic on two tensors or numbers."""
    return common_dtype((tensor, other))


def filled(value: Any, type: TensorType) -> Operand:
    """Return a number repeated, or refuse what is not one."""
    return repeated(as_number(value), type)


def operand_as(value: Any, type: TensorType) -> Operand:
    """Return a tensor or a number, converted and broadcast to `type`."""
    if isinstance(value, TensorBase):
        return stretched(read(value).unrounded(type.dtype), type.shape)
    return filled(value, type)


def check_fits(value: Any, dtype: DType) -> None:
    """Refuse to store a number in an element type whose range it exceeds."""
    if isinstance(value, TensorBase) or dtype is BOOL:
        return
    number, limits = as_number(value), dtype._limits()
    if dtype.is_floating_point:
        # The comparison comes first, since it keeps a symbolic scalar symbolic, which `isfinite` would not.
        fits = abs(number) <= float(limits.max) or not math.isfinite(number)
    elif isinstance(number, float):
        fits = limits.min - 1 < number <= limits.max
    else:
        # As in PyTorch, an unsigned type takes a negative integer as the amount to subtract.
        fits = (limits.min or -limits.max) <= number <= limits.max
    if not fits:
        raise RuntimeError(f"value {number} cannot be converted to type {dtype.name} without overflow")


def check_fill(value: Any, dtype: DType, count: int) -> None:
    """Check a number that fills `count` elements. As in PyTorch, a single narrow float may become infinite."""
    if not (dtype.is_narrow and count == 1):
        check_fits(value, dtype)


def check_no_wrap(value: Any, dtype: DType) -> None:
    """Refuse a number that would wrap around in an integer type. A float is not looked at, so it may stay symbolic."""
    if not dtype.is_floating_point:
        check_fits(value, dtype)
