"""Functions that combine or order the elements along dimensions."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gradkiln._core.data_sizes import check
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import TensorBase, as_dim, impl_of, read, wrap
from gradkiln._ops import pointwise
from gradkiln._ops.arguments import Dims, as_dtype, with_numpy_keywords, wrap_dim, wrap_dims
from gradkiln._ops.autocast import follows_autocast
from gradkiln.ir.sizes import expect, is_from_data, is_symbolic, maximum, possible
from gradkiln.ir.types import BOOL, F32, I64, U8, DType, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = [
    "all", "allclose", "amax", "amin", "any", "argmax", "argmin", "argsort", "count_nonzero", "cumprod", "cumsum",
    "equal", "log_softmax", "logsumexp", "max", "mean", "min", "norm", "prod", "softmax", "sort", "std", "sum", "topk",
    "var",
]  # fmt: skip


class ValuesAndIndices(NamedTuple):
    """Selected elements, and where they stood."""

    values: Tensor
    indices: Tensor


def _without(result: Operand, axes: Sequence[int]) -> Operand:
    return result.reshape(tuple(size for axis, size in enumerate(result.shape) if axis not in axes))


def _finish(result: Operand, axes: Sequence[int], keepdim: bool) -> Tensor:
    return wrap(result if keepdim else _without(result, axes))


def _floating(name: str, input: Tensor, dtype: DType | None = None) -> Operand:
    x = read(input).cast(as_dtype(dtype or input.dtype))
    if not x.dtype.is_floating_point:
        raise RuntimeError(f"{name} needs floating-point elements, but got {x.dtype.name}")
    return x


def _summable(input: Tensor, dtype: DType | None) -> Operand:
    return read(input).cast(as_dtype(dtype or (input.dtype if input.dtype.is_floating_point else I64)))


@with_numpy_keywords
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """Add the elements along `dim`, or all of them. Integers and booleans give int64."""
    x, axes = _summable(input, dtype), wrap_dims(dim, input.ndim)
    return _finish(x.reduce("max" if x.dtype is BOOL else "sum", axes), axes, keepdim)


@with_numpy_keywords
@follows_autocast
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """Multiply the elements along `dim`, or all of them."""
    x, axes = _summable(input, dtype), wrap_dims(dim, input.ndim)
    op = "float_prod" if x.dtype.is_floating_point else "prod"
    return _finish(x.reduce("min" if x.dtype is BOOL else op, axes), axes, keepdim)


@with_numpy_keywords
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """Average the elements along `dim`, or all of them."""
    axes = wrap_dims(dim, input.ndim)
    return _finish(_floating("mean", input, dtype).mean(axes), axes, keepdim)


def _variance(input: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None) -> Operand:
    """Return the variance in float64, which may be too large for the input's type where its root is not."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is not None and unbiased is not None:
        raise TypeError("give either unbiased or correction, not both")
    x, axes = _floating("var", input), wrap_dims(dim, input.ndim)
    count = math.prod(x.shape[axis] for axis in axes)
    if correction is None:
        correction = 0 if unbiased is False else 1
    # A narrow gradient is to be rounded once, at the end.
    x = x.cast(F32) if x.dtype.is_narrow else x
    if float(correction).is_integer():
        freedom = maximum(count - int(correction), 0)
        result = x.apply(
            "variance", axes=tuple(sorted(axes)), freedom=freedom if is_symbolic(freedom) else float(freedom)
        )
    else:
        squares = x.apply("variance", axes=tuple(sorted(axes)), freedom=1.0)
        result = squares / (squares.full(count) - correction).zip("maximum", 0)
    return _without(result, () if keepdim else axes)


@with_numpy_keywords
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the variance, with `correction` (by default 1) taken off the number of elements."""
    return wrap(_variance(input, dim, unbiased, keepdim, correction).cast(input.dtype))


def _root(x: Operand, degree: float = 2) -> Operand:
    """A root whose gradient at 0 is 0, as for PyTorch's norms."""
    zero = x.eq(0)
    safe = zero.where(1, x)
    return zero.where(0, safe.apply("sqrt") if degree == 2 else safe.zip("pow", 1 / degree))


@with_numpy_keywords
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the standard deviation; the arguments are those of `var`."""
    return wrap(_root(_variance(input, dim, unbiased, keepdim, correction)).cast(input.dtype))


@with_numpy_keywords
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Return the vector `p`-norm of the elements along `dim`, or of all of them."""
    if isinstance(p, str) and p != "fro":
        raise NotImplementedError(f"norm supports a number or 'fro', not {p!r}")
    x, axes = _floating("norm", input, dtype), wrap_dims(dim, input.ndim)
    if p is None or isinstance(p, str) or p == 2:
        result = _root((x * x).sum(axes))
    elif math.isinf(p):
        if not _has_elements(x, axes, f"the {p} norm", RuntimeError):
            raise RuntimeError(f"the {p} norm of no elements: a reduced dimension of shape {list(x.shape)} has size 0")
        result = _extremum("max" if p > 0 else "min", x.apply("abs"), axes)
    elif p == 0:
        result = x.is_nan().where(1, x.apply("abs").apply("sign")).sum(axes)
    elif p == 1:
        result = x.apply("abs").sum(axes)
    else:
        zero = x.eq(0)
        result = _root(zero.where(0 if p > 0 else math.inf, zero.where(1, x.apply("abs")).zip("pow", p)).sum(axes), p)
    return _finish(result, axes, keepdim)


def _has_elements(x: Operand, axes: Sequence[int], what: str, error: type[Exception]) -> bool:
    """Whether no reduced dimension is empty. If only the data can tell, it is the call that raises."""
    sizes = [x.shape[axis] for axis in axes]
    for size in filter(is_from_data, sizes):
        if possible(size == 0):
            is_met = x.full(size, TensorType(I64, ())) > 0
            check(is_met, f"{what} of no elements: a reduced dimension has size 0", error=error.__name__)
    return builtins.all(is_from_data(size) or size for size in sizes)


def _extremum(op: str, x: Operand, axes: Sequence[int]) -> Operand:
    error = RuntimeError if len(axes) == len(x.shape) > 1 else IndexError
    if not _has_elements(x, axes, op, error):
        raise error(f"{op} of no elements: a reduced dimension of shape {list(x.shape)} has size 0")
    return x.reduce(op, axes)


@with_numpy_keywords
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """Return the largest elements along `dim`. Ties share the gradient."""
    axes = wrap_dims(dim, input.ndim)
    return _finish(_extremum("max", read(input), axes), axes, keepdim)


@with_numpy_keywords
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """Return the smallest elements along `dim`. Ties share the gradient."""
    axes = wrap_dims(dim, input.ndim)
    return _finish(_extremum("min", read(input), axes), axes, keepdim)


def _along(input: Tensor, dim: int) -> tuple[Operand, int]:
    """Return the operand, with a dimension if it had none, and the axis."""
    x = read(input)
    return x.reshape(x.shape or (1,)), wrap_dim(dim, input.ndim)


def _first_extremum(op: str, x: Operand, axis: int) -> Operand:
    x = Operand(x.data, x.type)
    wins = x.eq(_extremum(op, x, [axis])) | x.is_nan()
    return wins.where(x.indices(axis), x.shape[axis]).reduce("min", [axis])


def _arg(op: str, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None:
        index = _first_extremum(op, read(input).reshape((impl_of(input).layout.numel,)), 0)
        return wrap(index.reshape((1,) * input.ndim if keepdim else ()))
    x, axis = _along(input, dim)
    return _finish(_first_extremum(op, x, axis), [axis], keepdim and input.ndim > 0)


@with_numpy_keywords
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the first index of the largest element along `dim`, or in flattened order."""
    return _arg("max", input, dim, keepdim)


@with_numpy_keywords
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the first index of the smallest element along `dim`, or in flattened order."""
    return _arg("min", input, dim, keepdim)


def _select(op: str, input: Tensor, dim: Any, keepdim: bool) -> Any:
    if isinstance(dim, TensorBase):
        return (pointwise.maximum if op == "max" else pointwise.minimum)(input, dim)
    if dim is None:
        if not _has_elements(read(input), range(input.ndim), op, RuntimeError):
            raise RuntimeError(f"{op} of no elements: give a dimension to reduce")
        return (amax if op == "max" else amin)(input)
    x, axis = _along(input, dim)
    index = _first_extremum(op, x, axis)
    results = x.apply("gather", index, axis=axis), index
    return ValuesAndIndices(*(_finish(result, [axis], keepdim and input.ndim > 0) for result in results))


@with_numpy_keywords
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """Return the largest element; with `dim`, the values and indices along it; with a tensor, the maximum."""
    return _select("max", input, dim if other is None else other, keepdim)


@with_numpy_keywords
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """Return the smallest element; with `dim`, the values and indices along it; with a tensor, the minimum."""
    return _select("min", input, dim if other is None else other, keepdim)


def _truth(op: str, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    axes = [] if dim in ((), []) else wrap_dims(dim, input.ndim)
    return _finish(read(input).cast(BOOL).reduce(op, axes).cast(U8 if input.dtype is U8 else BOOL), axes, keepdim)


@with_numpy_keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Tell whether some element is nonzero."""
    return _truth("max", input, dim, keepdim)


@with_numpy_keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Tell whether every element is nonzero."""
    return _truth("min", input, dim, keepdim)


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    return input.shape == other.shape and bool(all(input == other))


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(all(pointwise.isclose(input, other, rtol, atol, equal_nan)))


@with_numpy_keywords
def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """Return the logarithm of the sum of exponentials, without overflow."""
    x = read(input if input.dtype.is_floating_point else input.float())
    axes = wrap_dims(dim, input.ndim)
    peak = Operand(x.data, x.type).reduce("max", axes)
    peak = peak.apply("abs").eq(math.inf).where(0, peak)
    return _finish((x - peak).exp().sum(axes).apply("log") + peak, axes, keepdim)


def _softmax(op: str, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    x = _floating(op, input, dtype)
    return wrap(x.reshape(x.shape or (1,)).apply(op, axis=wrap_dim(dim, input.ndim)).reshape(x.shape))


@with_numpy_keywords
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Turn scores along `dim` into probabilities."""
    return _softmax("softmax", input, dim, dtype)


@with_numpy_keywords
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Return the logarithm of `softmax`, computed stably."""
    return _softmax("log_softmax", input, dim, dtype)


def _running(op: str, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    x = _summable(input, dtype)
    if x.dtype is BOOL:
        raise NotImplementedError(f"{op} is not implemented for bool results")
    return wrap(x.reshape(x.shape or (1,)).apply(op, axis=wrap_dim(dim, input.ndim)).reshape(x.shape))


@with_numpy_keywords
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Return the running sums along `dim`."""
    return _running("cumsum", input, dim, dtype)


@with_numpy_keywords
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Return the running products along `dim`."""
    return _running("cumprod", input, dim, dtype)


@with_numpy_keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """Count the nonzero elements along `dim`, or all of them."""
    return sum(input != 0, dim)


def _sorted(input: Tensor, dim: int, descending: bool, count: int | None = None) -> ValuesAndIndices:
    x, axis = _along(input, dim)
    order = x.apply("argsort", axis=axis, descending=bool(descending))
    if count is not None:
        if not builtins.all(expect(fits, "topk: k is out of range") for fits in (count >= 0, count <= x.shape[axis])):
            raise RuntimeError(f"topk: k = {count} is out of range for a dimension of size {x.shape[axis]}")
        order = order.narrow(axis, 0, count) if input.ndim else order
    shape = order.shape if input.ndim else ()
    like = impl_of(input).layout if count is None else None
    values = x.apply("gather", order, axis=axis)
    return ValuesAndIndices(wrap(values.reshape(shape), like), wrap(order.reshape(shape), like))


@with_numpy_keywords
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> ValuesAndIndices:
    """Sort along `dim`. NaN is the largest value, and the order of ties is always kept."""
    return _sorted(input, dim, descending)


@with_numpy_keywords
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """Return the indices that sort along `dim`."""
    return _sorted(input, dim, descending).indices


@with_numpy_keywords
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """Return the `k` largest or smallest elements along `dim`, in order."""
    return _sorted(input, dim, largest, as_dim(k))
