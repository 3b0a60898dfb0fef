"""Loads and stores of vectors: contiguous or at any offsets, whole or masked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gradkiln.codegen.cpu.emitter import Function, Vec, type_name
from gradkiln.codegen.loops.tiling import next_power_of_two
from gradkiln.ir.sizes import Dim
from gradkiln.ir.types import BOOL, F32, F64, I64, U8, DType

CACHE_LINE = 64
# Up to this stride, shuffling whole vectors beats a gather or a scatter.
SHORT_STRIDE = 4


def is_short(stride: Dim) -> bool:
    """Whether elements so far apart are reached by shuffles. A symbolic stride never is."""
    return isinstance(stride, int) and 1 < stride <= SHORT_STRIDE


@dataclass(frozen=True)
class Pointer:
    """The address of elements of one type. A mask's false lanes touch no memory, and load as 0."""

    fn: Function
    ref: str
    dtype: DType

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @property
    def _stored(self) -> DType:
        return U8 if self.dtype is BOOL else self.dtype

    def __add__(self, elements: Vec | Dim) -> Pointer:
        if elements == 0:
            return self
        address = f"getelementptr {type_name(self._stored)}, {self}, {self.fn.integer(elements)}"
        return Pointer(self.fn, self.fn.assign(address), self.dtype)

    @staticmethod
    def at(address: Vec, dtype: DType) -> Pointer:
        """Return the pointer that an integer stands for."""
        return Pointer(address.fn, address.fn.assign(f"inttoptr {address} to ptr"), dtype)

    def address(self) -> Vec:
        """Return the address as an integer."""
        return self.fn.value(f"ptrtoint {self} to i64", I64)

    def as_type(self, dtype: DType) -> Pointer:
        """Return the same address for other elements."""
        return Pointer(self.fn, self.ref, dtype)

    def prefetch(self, *, near: bool = False) -> None:
        """Prefetch into the L2 cache, or into L1 if `near`. The address need not be valid."""
        for_reading, of_data = "i32 0", "i32 1"
        locality = "i32 3" if near else "i32 2"
        self.fn.emit(self.fn.external("llvm.prefetch.p0", "void", [str(self), for_reading, locality, of_data]))

    def _masked_operands(self, lanes: int, offsets: Vec | None, mask: Vec | None) -> tuple[str, str, list[str]]:
        """Return the pointer type's suffix, the addresses, and the alignment and mask of a masked intrinsic."""
        rest = [f"i32 {self.dtype.itemsize}", str(mask or self.fn.constant(True, BOOL, lanes))]
        if offsets is None:
            return "p0", str(self), rest
        addresses = self.fn.assign(f"getelementptr {type_name(self._stored)}, {self}, {offsets}")
        return f"v{lanes}p0", f"<{lanes} x ptr> {addresses}", rest

    def load(self, lanes: int = 1, mask: Vec | None = None, offsets: Vec | None = None) -> Vec:
        """Read consecutive elements, or those at `offsets`."""
        zero = self.fn.constant(0, self._stored, lanes)
        if mask is None and offsets is None:
            loaded = zero.derive(f"load {zero.type}, {self}, align {self.dtype.itemsize}")
        else:
            suffix, addresses, rest = self._masked_operands(lanes, offsets, mask)
            name = f"llvm.masked.{'load' if offsets is None else 'gather'}.{zero.suffix}.{suffix}"
            loaded = zero.derive(self.fn.external(name, zero.type, [addresses, *rest, str(zero)]))
        return ~loaded.eq(0) if self.dtype is BOOL else loaded

    def store(self, value: Vec, mask: Vec | None = None, offsets: Vec | None = None) -> None:
        """Write consecutive elements, or those at `offsets`."""
        if self.dtype is BOOL:
            value = value.convert("zext", U8)
        if mask and offsets is None and self.dtype not in (F32, F64) and self.fn.module.target.has_avx512:
            # LLVM 22 merges a truncation of integers into the store. If it then sees that a register's mask has one
            # lane, it stores that lane at its width before the truncation, over the elements that follow.
            mask = self.fn.opaque(mask)
        if mask is None and offsets is None:
            self.fn.emit(f"store {value}, {self}, align {self.dtype.itemsize}")
        else:
            suffix, addresses, rest = self._masked_operands(value.lanes, offsets, mask)
            name = f"llvm.masked.{'store' if offsets is None else 'scatter'}.{value.suffix}.{suffix}"
            self.fn.emit(self.fn.external(name, "void", [str(value), addresses, *rest]))

    def _span(self, lanes: int, stride: int, mask: Vec | None) -> tuple[list[int], Vec]:
        """Describe the consecutive elements that cover a strided vector, for a masked access and a shuffle.

        Return the lane that each element belongs to, which is `lanes` for one in a gap, and a mask without the gaps.
        """
        owners = [lanes] * (lanes * next_power_of_two(stride))
        for lane in range(lanes):
            owners[lane * stride] = lane
        if mask and not mask.numbers:
            return owners, mask.shuffle(mask.like(False), owners)
        # If LLVM 22 folds this shuffle itself, then on AVX2 a second load reads a register that is masked off whole.
        exists = [*(mask.numbers if mask else [True] * lanes), False]
        return owners, self.fn.vector([exists[owner] for owner in owners], BOOL)

    def _lane_offsets(self, lanes: int, stride: Dim) -> Vec | None:
        return None if stride == 1 else self.fn.lane_offsets(stride, lanes)

    def load_strided(self, stride: Dim, lanes: int, mask: Vec | None) -> Vec:
        """Read elements that are `stride` apart."""
        if is_short(stride):
            owners, span_mask = self._span(lanes, stride, mask)
            span = self.load(len(owners), span_mask)
            return span.shuffle(span, range(0, lanes * stride, stride))
        return self.load(lanes, mask, self._lane_offsets(lanes, stride))

    def store_strided(self, stride: Dim, value: Vec, mask: Vec | None) -> None:
        """Write elements that are `stride` apart."""
        if is_short(stride):
            owners, span_mask = self._span(value.lanes, stride, mask)
            self.store(value.shuffle(value, owners), span_mask)
        else:
            self.store(value, mask, self._lane_offsets(value.lanes, stride))


class StridedMatrix(NamedTuple):
    """A matrix in memory. The strides count elements."""

    start: Pointer
    row_stride: Dim
    column_stride: Dim = 1

    def from_row(self, index: Vec) -> StridedMatrix:
        """Return the matrix without the rows before `index`."""
        return self._replace(start=self.row(index))

    def row(self, index: Vec) -> Pointer:
        """Return the address of a row."""
        return self.start + index * self.row_stride

    def transposed(self) -> StridedMatrix:
        """Return the transpose, in the same memory."""
        return StridedMatrix(self.start, self.column_stride, self.row_stride)
