"""Kernels: scalar values over a domain, with affine accesses to numbered parameters.

A kernel names no buffer or address, so equal kernels are equal objects and compile once. Values refer to earlier
ones by position. A back end may visit points in any order, except that it visits serial axes in order for scans
and indexed stores, and finishes every load for a point before it stores that point.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import TypeAlias

from gradkiln.ir.domain import Domain
from gradkiln.ir.types import DType, Scalar, Shape


@dataclass(frozen=True, slots=True)
class IndirectIndex:
    """Adds `stride` times value `index`, clamped to `0 .. size - 1`, to an address."""

    index: int
    stride: int
    size: int


@dataclass(frozen=True, slots=True)
class Access:
    """The element of parameter `param` at the dot product of the point and `strides`."""

    param: int
    strides: tuple[int, ...]
    lookup: IndirectIndex | None = None


@dataclass(frozen=True, slots=True)
class Constant:
    """A number, held as its `repr` so that zeros of either sign differ and NaN equals itself."""

    dtype: DType
    literal: str

    @property
    def number(self) -> Scalar:
        """The number itself."""
        return float(self.literal) if self.dtype.is_floating_point else ast.literal_eval(self.literal)


@dataclass(frozen=True, slots=True)
class Iota:
    """The dot product of the point and `strides`, plus `offset`."""

    dtype: DType
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class Load:
    """An element in memory."""

    dtype: DType
    access: Access


@dataclass(frozen=True, slots=True)
class Apply:
    """An elementwise op of the IR, whose record gives its meaning."""

    dtype: DType
    op: str
    args: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Reduction:
    """A reduction of the IR over the serial axes or, if `running`, a scan along them."""

    dtype: DType
    op: str
    arg: int
    is_scan: bool


@dataclass(frozen=True, slots=True)
class Gemm:
    """A sum of products over further axes of the sizes `depth`, along which the operands move by their `steps`.

    `left` does not change along the last axis of the domain.
    """

    dtype: DType
    left: Access
    right: Access
    depth: Shape
    steps: tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Matrix:
    """A matrix for each point, which starts at `access`."""

    access: Access
    shape: Shape
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Attention:
    """An attention op of the IR, for the head that each point names. It stores its own `results`."""

    dtype: DType
    op: str
    operands: tuple[Matrix, ...]
    results: tuple[Matrix, ...]
    scale: float
    causal: bool


@dataclass(frozen=True, slots=True)
class Argsort:
    """The serial index of the element that sorts to this point."""

    dtype: DType
    keys: Access
    descending: bool


@dataclass(frozen=True, slots=True)
class HostCollective:
    """A collective from the first parameter to the last. The host performs it, so its kernel has no code."""

    dtype: DType
    text: str


Instruction: TypeAlias = Constant | Iota | Load | Apply | Reduction | Gemm | Attention | Argsort | HostCollective


@dataclass(frozen=True, slots=True)
class Store:
    """Writes a value, or adds it to what is there."""

    access: Access
    value: int
    accumulate: bool = False


@dataclass(frozen=True, slots=True)
class Check:
    """Fails the call, and reports `value`, at a point where `ok` is false."""

    ok: int
    value: int


@dataclass(frozen=True, slots=True)
class Kernel:
    """One loop nest."""

    domain: Domain
    params: tuple[DType, ...]
    values: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    check: Check | None

    @property
    def leader(self) -> tuple[int, Gemm | Attention | Argsort | HostCollective | None]:
        """The value whose schedule the kernel takes, and its position. A plain loop nest has none."""
        found = (
            (n, x) for n, x in enumerate(self.values) if isinstance(x, Gemm | Attention | Argsort | HostCollective)
        )
        return next(found, (0, None))


def arguments(instruction: Instruction) -> tuple[int, ...]:
    """Return the values that an instruction reads."""
    if isinstance(instruction, Apply):
        return instruction.args
    if isinstance(instruction, Reduction):
        return (instruction.arg,)
    if isinstance(instruction, Load) and instruction.access.lookup:
        return (instruction.access.lookup.index,)
    return ()


def varying_axes(kernel: Kernel) -> list[frozenset[int]]:
    """Return, for each value, the axes along which it may change."""
    every = frozenset(range(len(kernel.domain.sizes)))
    serial = frozenset(axis for axis in every if kernel.domain.reduced[axis])
    varying: list[frozenset[int]] = []
    for value in kernel.values:
        axes = frozenset[int]().union(*(varying[arg] for arg in arguments(value)))
        if isinstance(value, Iota | Load):
            strides = value.strides if isinstance(value, Iota) else value.access.strides
            axes |= {axis for axis in every if strides[axis]}
        elif isinstance(value, Reduction):
            axes = every if value.is_scan else every - serial
        elif isinstance(value, Gemm | Attention | Argsort):
            axes = every
        varying.append(axes)
    return varying


def is_swept(kernel: Kernel, store: Store) -> bool:
    """Whether a store is made along the serial axes, and not once for each row."""
    along = [stride for stride, serial in zip(store.access.strides, kernel.domain.reduced, strict=True) if serial]
    return bool(along) and bool(store.access.lookup or any(along))


def generations(kernel: Kernel) -> list[list[int]]:
    """Return the reductions, in groups that each need only the groups before."""
    depths: list[int] = []
    groups: dict[int, list[int]] = {}
    for number, value in enumerate(kernel.values):
        depth = max((depths[arg] for arg in arguments(value)), default=0)
        if isinstance(value, Reduction) and not value.is_scan:
            groups.setdefault(depth, []).append(number)
            depth += 1
        depths.append(depth)
    return [groups[depth] for depth in sorted(groups)]
