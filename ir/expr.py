"""The notation in which VJPs and decompositions are written.

A rule does not know whether its operands are graph values or eager arrays: a subclass says what applying an op means.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

from gradkiln.ir.layout import Layout, broadcast_shapes, dense
from gradkiln.ir.sizes import Dim, SymInt
from gradkiln.ir.types import I64, DType, Scalar, Shape, TensorType, convert_scalar


class Expr(ABC):
    """A typed value to which ops can be applied. Operators broadcast, and never promote."""

    __slots__ = ()
    type: TensorType

    @abstractmethod
    def emit(self, op: str, operands: Sequence[Self], attrs: Mapping[str, Any]) -> tuple[Self, ...]:
        """Apply an op wherever this value lives; `self` need not be an operand."""

    @property
    def shape(self) -> Shape:
        """The shape of the value."""
        return self.type.shape

    @property
    def dtype(self) -> DType:
        """The element type of the value."""
        return self.type.dtype

    @property
    def is_graph_input(self) -> bool:
        """Whether the value is an input of a graph, whose row-major layout no pass can change."""
        return False

    @property
    def is_constant(self) -> bool:
        """Whether the value is known when its graph is compiled, as a frozen weight is."""
        return False

    def apply(self, op: str, *others: Self, **attrs: Any) -> Self:
        """Apply an op of one result to this value and `others`."""
        return self.emit(op, (self, *others), attrs)[0]

    def create(self, op: str, type: TensorType, **attrs: Any) -> Self:
        """Apply an op that has no operands."""
        return self.emit(op, (), {"type": type, **attrs})[0]

    def full(self, value: Scalar, type: TensorType | None = None) -> Self:
        """Return a number or a size repeated, by default in this value's type."""
        type = type or self.type
        if isinstance(value, SymInt):
            return self.create("full_symbolic", type, value=value)
        return self.create("full", type, value=convert_scalar(value, type.dtype))

    def indices(self, axis: int) -> Self:
        """Return each element's index along `axis`."""
        size = self.shape[axis]
        steps = tuple(int(a == axis % len(self.shape)) for a in range(len(self.shape)))
        return self.create("iota", TensorType(I64, (size,))).view(Layout(self.shape, steps))

    def view(self, layout: Layout) -> Self:
        """Return the elements at the positions of `layout`."""
        return self if layout == dense(self.type.shape) else self.apply("view", layout=layout)

    def reshape(self, shape: Shape) -> Self:
        """Return the same elements in another shape."""
        return self.view(dense(shape))

    def permute(self, order: Sequence[int]) -> Self:
        """Reorder the axes."""
        return self.view(dense(self.shape).permuted(order))

    def narrow(self, axis: int, start: Dim, length: Dim) -> Self:
        """Keep `length` indices of `axis`."""
        return self.view(dense(self.shape).sliced(axis, start, length))

    def flip(self, axis: int) -> Self:
        """Reverse `axis`."""
        size = self.shape[axis]
        return self.view(dense(self.shape).sliced(axis, 0 if size == 0 else size - 1, size, -1))

    def broadcast(self, shape: Shape) -> Self:
        """Repeat this value to fill `shape`."""
        return self if shape == self.type.shape else self.view(dense(self.type.shape).broadcast(shape))

    def transposed(self) -> Self:
        """Swap the last two axes."""
        rank = len(self.shape)
        return self.permute((*range(rank - 2), rank - 1, rank - 2))

    def scatter(self, index: Self, value: Self, axis: int, accumulate: bool, layout: Layout | None = None) -> Self:
        """Store or add `value` at `index` along an axis of a region, which by default is the whole value."""
        return self.apply("scatter", index, value, layout=layout or dense(self.shape), axis=axis, accumulate=accumulate)

    def contract(self, other: Self, depth: int = 1) -> Self:
        """Multiply, with broadcasting, and sum over the last `depth` axes."""
        return self.apply("contract", other, depth=depth)

    def cast(self, dtype: DType) -> Self:
        """Convert the elements."""
        return self if dtype is self.type.dtype else self.apply("cast", dtype=dtype)

    def reduce(self, op: str, axes: Sequence[int]) -> Self:
        """Reduce `axes` to size 1."""
        return self.apply(op, axes=tuple(sorted(a % len(self.shape) for a in axes))) if axes else self

    def sum(self, axes: Sequence[int]) -> Self:
        """Sum over `axes`, which keep size 1."""
        return self.reduce("sum", axes)

    def mean(self, axes: Sequence[int]) -> Self:
        """Average over `axes`, which keep size 1."""
        return self.sum(axes) / math.prod(self.shape[a] for a in axes)

    def zip(self, op: str, other: Self | Scalar) -> Self:
        """Apply an elementwise op of two operands."""
        if not isinstance(other, Expr):
            return self.apply(op, self.full(other))
        shape = broadcast_shapes(self.type.shape, other.type.shape)
        return self.broadcast(shape).apply(op, other.broadcast(shape))

    def where(self, a: Self | Scalar, b: Self | Scalar) -> Self:
        """Choose `a` where this value is true, and `b` elsewhere. At most one may be a number."""
        values = [x for x in (a, b) if isinstance(x, Expr)]
        shape = self.shape
        for value in values:
            shape = broadcast_shapes(shape, value.shape)
        type = TensorType(values[0].dtype, shape)
        choices = [x.broadcast(shape) if isinstance(x, Expr) else self.full(x, type) for x in (a, b)]
        return self.broadcast(shape).apply("where", *choices)

    def eq(self, other: Self | Scalar) -> Self:
        """Compare for equality."""
        return self.zip("eq", other)

    def is_nan(self) -> Self:
        """Tell which elements are NaN."""
        return ~self.eq(self)

    def exp(self) -> Self:
        """Return the exponential."""
        return self.apply("exp")

    def __add__(self, other: Self | Scalar) -> Self:
        return self.zip("add", other)

    def __sub__(self, other: Self | Scalar) -> Self:
        return self.zip("sub", other)

    def __rsub__(self, other: Scalar) -> Self:
        return self.full(other).apply("sub", self)

    def __mul__(self, other: Self | Scalar) -> Self:
        return self.zip("mul", other)

    def __truediv__(self, other: Self | Scalar) -> Self:
        return self.zip("div", other)

    def __rtruediv__(self, other: Scalar) -> Self:
        return self.full(other).apply("div", self)

    def __matmul__(self, other: Self) -> Self:
        return self.apply("matmul", other)

    def __neg__(self) -> Self:
        return self.apply("neg")

    def __invert__(self) -> Self:
        return self.apply("not")

    def __and__(self, other: Self | Scalar) -> Self:
        return self.zip("and", other)

    def __or__(self, other: Self | Scalar) -> Self:
        return self.zip("or", other)

    def __lt__(self, other: Self | Scalar) -> Self:
        return self.zip("lt", other)

    def __le__(self, other: Self | Scalar) -> Self:
        return self.zip("le", other)

    def __gt__(self, other: Self | Scalar) -> Self:
        return (other if isinstance(other, Expr) else self.full(other)).zip("lt", self)

    def __ge__(self, other: Self | Scalar) -> Self:
        return (other if isinstance(other, Expr) else self.full(other)).zip("le", self)
