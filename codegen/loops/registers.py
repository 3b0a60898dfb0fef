"""What a back end's registers can do, so that one table of scalar meanings serves all.

A back end provides a few primitives, which take LLVM's names of instructions, and the operators follow from those.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Self, cast

from gradkiln.ir.types import BOOL, DType, Scalar


class Register(ABC):
    """A value in generated code. Operators append instructions to `fn`, its `FunctionBuilder`."""

    __slots__ = ()
    fn: Any
    dtype: DType
    lanes: int

    @abstractmethod
    def binary(self, instruction: str, other: Self | Scalar, dtype: DType | None = None) -> Self:
        """Apply an instruction of two operands."""

    @abstractmethod
    def intrinsic(self, name: str, *others: Self | Scalar) -> Self:
        """Call a function whose operands and result have one type."""

    @abstractmethod
    def convert(self, instruction: str, dtype: DType) -> Self:
        """Apply a conversion."""

    @abstractmethod
    def select(self, a: Self | Scalar, b: Self | Scalar) -> Self:
        """Choose `a` where this mask is true, and `b` elsewhere. At most one may be a number."""

    @abstractmethod
    def negated(self) -> Self:
        """Flip the sign of a float."""

    def splat(self, lanes: int) -> Self:
        """Broadcast a scalar to so many lanes. A back end without vectors has nothing to do."""
        return self

    def any(self) -> Self:
        """Whether some lane of a mask is true."""
        return self

    def like(self, value: Self | Scalar) -> Self:
        """Return a Python number as a register of this type."""
        if isinstance(value, Register):
            return value
        return cast("Self", self.fn.constant(value, self.dtype, self.lanes))

    def by_kind(self, floating: str, signed: str, unsigned: str | None = None) -> str:
        """Choose an instruction for the element type. Unsigned types take the `signed` one unless they differ."""
        if self.dtype.is_floating_point:
            return floating
        return signed if self.dtype.is_signed or unsigned is None else unsigned

    def eq(self, other: Self | Scalar) -> Self:
        """Compare for equality."""
        return self.binary(self.by_kind("fcmp oeq", "icmp eq"), other, BOOL)

    def is_nan(self) -> Self:
        """Tell which lanes of a float are NaN."""
        return self.binary("fcmp uno", self, BOOL)

    def at_most(self, limit: Self | Scalar) -> Self:
        """Clamp from above. NaN stays."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Self | Scalar) -> Self:
        """Clamp from below. NaN stays."""
        return (self < limit).select(limit, self)

    def __add__(self, other: Self | Scalar) -> Self:
        return self.binary(self.by_kind("fadd", "add"), other)

    def __radd__(self, other: Scalar) -> Self:
        return self + other

    def __sub__(self, other: Self | Scalar) -> Self:
        return self.binary(self.by_kind("fsub", "sub"), other)

    def __rsub__(self, other: Scalar) -> Self:
        return -self + other

    def __mul__(self, other: Self | Scalar) -> Self:
        return self.binary(self.by_kind("fmul", "mul"), other)

    def __rmul__(self, other: Scalar) -> Self:
        return self * other

    def __truediv__(self, other: Self | Scalar) -> Self:
        return self.binary(self.by_kind("fdiv", "sdiv", "udiv"), other)

    def __mod__(self, other: Self | Scalar) -> Self:
        return self.binary(self.by_kind("frem", "srem", "urem"), other)

    def __divmod__(self, other: Self | int) -> tuple[Self, Self]:
        """Divide indices, which are never negative."""
        return self.binary("udiv", other), self.binary("urem", other)

    def __neg__(self) -> Self:
        return self.negated() if self.dtype.is_floating_point else self.like(0) - self

    def __invert__(self) -> Self:
        return self ^ -1

    def __and__(self, other: Self | Scalar) -> Self:
        return self.binary("and", other)

    def __or__(self, other: Self | Scalar) -> Self:
        return self.binary("or", other)

    def __xor__(self, other: Self | Scalar) -> Self:
        return self.binary("xor", other)

    def __lshift__(self, other: int) -> Self:
        return self.binary("shl", other)

    def __rshift__(self, other: int) -> Self:
        return self.binary("ashr", other)

    def __lt__(self, other: Self | Scalar) -> Self:
        return self.binary(self.by_kind("fcmp olt", "icmp slt", "icmp ult"), other, BOOL)

    def __le__(self, other: Self | Scalar) -> Self:
        return self.binary(self.by_kind("fcmp ole", "icmp sle", "icmp ule"), other, BOOL)

    def __gt__(self, other: Self | Scalar) -> Self:
        return self.like(other) < self

    def __ge__(self, other: Self | Scalar) -> Self:
        return self.like(other) <= self
