"""The loop IR. A `Kernel` says what one fused group of nodes computes, and a back end chooses the loops.

| Term | Meaning |
| --- | --- |
| domain | The iteration space: a box of axes, each either parallel or a reduction axis. |
| point | One index for each axis of the domain. |
| row | The points that agree on every parallel axis, and so are reduced together. |
| value | A scalar for each point, in SSA form. Values refer to earlier ones by their position in `Kernel.values`. |
| sweep | One loop over a row. Softmax takes three: for the maximum, for the sum, and to store. |
| anchor | A GEMM, attention or sort, which needs a schedule of its own. The other values are its epilogue. |

Memory is reached through numbered parameters, at affine functions of the point. A kernel names no buffer or address,
so equal kernels are equal objects and compile once.

A back end may visit points in any order, with two exceptions. Scans and scatters go along the reduction axes in order.
Every load of a point comes before that point's stores, because a result may take an operand's place.
"""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gradkiln.ir.domain import Domain
from gradkiln.ir.sizes import Dim
from gradkiln.ir.types import DType, Scalar, Shape

# Some axes, outermost first: the size of each by its number.
Axes: TypeAlias = dict[int, Dim]


def moves(stride: Dim) -> bool:
    """Whether an address may change along an axis with this stride. A symbolic one is taken not to be 0."""
    return not isinstance(stride, int) or stride != 0


@dataclass(frozen=True, slots=True)
class IndirectIndex:
    """The part of an address that comes from data: `stride` times value `index`, clamped to `0 .. size - 1`."""

    index: int
    stride: Dim
    size: Dim


@dataclass(frozen=True, slots=True)
class Access:
    """The element of parameter `param` at the dot product of the point and `strides`.

    With an `indirect` index, a load is a gather and a store is a scatter.
    """

    param: int
    strides: tuple[int, ...]
    indirect: IndirectIndex | None = None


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
    strides: tuple[Dim, ...]
    offset: Dim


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
    """The IR's reduction `op` of value `arg` over the row. A scan gives each point the result up to that point."""

    dtype: DType
    op: str
    arg: int
    is_scan: bool


class GemmAxes(NamedTuple):
    """The axes of a GEMM's result: those along which both operands move, only A does, and only B does."""

    batch: Axes
    m: Axes
    n: Axes


@dataclass(frozen=True, slots=True)
class Table:
    """Something for each row or column of a GEMM and each group of its terms, such as the scales."""

    access: Access
    k_strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Decoding:
    """How the narrow B of a GEMM is read. It comes from a `decoding_contract` node, which gives the meaning.

    The last axis of K counts the 32-bit words of B in a group, and the axis before it the groups. The terms of a word
    are contiguous in both operands. If A is of codes too, `a_tables` are its scales and its sums.
    """

    bits: int
    zero: int
    scales: Table | None
    zeros: Table | None
    a_tables: tuple[Table, ...]


@dataclass(frozen=True, slots=True)
class Gemm:
    """An element of C = A B: the sum over k of `a[point, k] * b[point, k]`. It comes from a `contract` node.

    The domain spans C. K lies outside it, and may have several axes, as a convolution's channels and window do. They
    have the sizes `k_sizes`, and each operand has its own strides along them.

    A is constant along the last axis of the domain, which therefore belongs to N. If there is a `factor`, A is the
    Kronecker product of that matrix with itself.

    A and B may be narrower than the sum. A back end may then restate the GEMM in 32-bit `words` of those two types.
    """

    dtype: DType
    a: Access
    b: Access
    k_sizes: Shape
    a_k_strides: tuple[int, ...]
    b_k_strides: tuple[int, ...]
    factor: tuple[tuple[float, ...], ...] = ()
    words: tuple[DType, DType] | None = None
    decoding: Decoding | None = None

    @property
    def of_rows(self) -> list[Access]:
        """What is read for each row: A and its tables."""
        return [self.a, *(table.access for table in (self.decoding.a_tables if self.decoding else ()))]

    @property
    def of_columns(self) -> list[Access]:
        """What is read for each column: B and its tables."""
        tables = (self.decoding.scales, self.decoding.zeros) if self.decoding else ()
        return [self.b, *(table.access for table in tables if table)]

    def classify_axes(self, sizes: Shape) -> GemmAxes:
        """Sort the axes of the domain into batch, M and N."""
        axes = GemmAxes({}, {}, {})
        for axis, size in enumerate(sizes):
            # Columns may share their codes, and differ only in their scales.
            in_a, in_b = (any(moves(x.strides[axis]) for x in side) for side in (self.of_rows, self.of_columns))
            if in_a and in_b:
                axes.batch[axis] = size
            elif in_b or axis == len(sizes) - 1:
                axes.n[axis] = size
            else:
                axes.m[axis] = size
        return axes


@dataclass(frozen=True, slots=True)
class Matrix:
    """A matrix for each point, which starts at `access`."""

    access: Access
    shape: Shape
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Attention:
    """Attention or its gradient, for the head that each point names. It stores its own `results`.

    | Op | Operands | Results |
    | --- | --- | --- |
    | `attend` | Q, K, V, any bias | O, statistics |
    | `attend_gradient` | Q, K, V, dO, statistics, delta, any bias | dQ, dK, dV |

    The statistics are two rows with a column for each query: its largest score, and the reciprocal of softmax's
    denominator. Delta is one such row, the dot product of each query's dO and O.
    """

    dtype: DType
    op: str
    operands: tuple[Matrix, ...]
    results: tuple[Matrix, ...]
    scale: float
    causal: bool

    @property
    def is_backward(self) -> bool:
        """Whether this is the gradient."""
        return self.op == "attend_gradient"

    @property
    def has_bias(self) -> bool:
        """Whether the last operand is added to the scores."""
        return len(self.operands) > (6 if self.is_backward else 3)

    @property
    def queries(self) -> int:
        """The rows of Q."""
        return self.operands[0].shape[0]

    @property
    def keys(self) -> int:
        """The rows of K and of V."""
        return self.operands[1].shape[0]

    @property
    def head_dim(self) -> int:
        """The columns of Q and of K."""
        return self.operands[0].shape[1]

    @property
    def value_dim(self) -> int:
        """The columns of V and of O."""
        return self.operands[2].shape[1]


@dataclass(frozen=True, slots=True)
class Argsort:
    """The index, along the one reduction axis, of the key that a stable sort of the row brings to this point."""

    dtype: DType
    keys: Access
    descending: bool


@dataclass(frozen=True, slots=True)
class HostCollective:
    """A collective from the first parameter to the last. The host performs it, so its kernel has no code."""

    dtype: DType
    text: str


Anchor: TypeAlias = Gemm | Attention | Argsort | HostCollective
Instruction: TypeAlias = Constant | Iota | Load | Apply | Reduction | Anchor


def arguments(instruction: Instruction) -> tuple[int, ...]:
    """Return the values that an instruction reads."""
    if isinstance(instruction, Apply):
        return instruction.args
    if isinstance(instruction, Reduction):
        return (instruction.arg,)
    if isinstance(instruction, Load) and instruction.access.indirect:
        return (instruction.access.indirect.index,)
    return ()


@dataclass(frozen=True, slots=True)
class Store:
    """Writes a value, or joins it to what is there by the elementwise op `combine`."""

    access: Access
    value: int
    combine: str = ""


@dataclass(frozen=True, slots=True)
class Check:
    """Fails the call, and reports `value`, at a point where `ok` is false."""

    ok: int
    value: int


@dataclass(frozen=True, slots=True)
class Kernel:
    """Values over a domain, and the stores of some of them. `params` has the element type of each pointer."""

    domain: Domain
    params: tuple[DType, ...]
    values: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    check: Check | None

    @property
    def anchor(self) -> Anchor | None:
        """The value that decides the schedule. Elementwise and reducing kernels have none."""
        return next((value for value in self.values if isinstance(value, Anchor)), None)

    @property
    def reduction_axes(self) -> Axes:
        """The axes along a row."""
        return {axis: size for axis, size in enumerate(self.domain.sizes) if self.domain.reduced[axis]}

    @property
    def parallel_axes(self) -> Axes:
        """The axes that tell rows apart."""
        return {axis: size for axis, size in enumerate(self.domain.sizes) if not self.domain.reduced[axis]}

    @property
    def row_length(self) -> int:
        """The number of points in a row."""
        return math.prod(self.reduction_axes.values())

    @property
    def loads(self) -> list[Load]:
        """The values that read memory, apart from the anchor."""
        return [value for value in self.values if isinstance(value, Load)]

    @property
    def accesses(self) -> list[Access]:
        """Those of the loads, and then those of the stores."""
        return [load.access for load in self.loads] + [store.access for store in self.stores]

    @property
    def scans(self) -> dict[int, Reduction]:
        """The scans, by position."""
        return {n: value for n, value in enumerate(self.values) if isinstance(value, Reduction) and value.is_scan}

    @property
    def point_stores(self) -> list[Store]:
        """The stores that are made at each point of a row, in a last sweep."""
        return [store for store in self.stores if self._moves_along_row(store.access)]

    @property
    def row_stores(self) -> list[Store]:
        """The stores that are made once for each row. With no reduction axes, these are all."""
        return [store for store in self.stores if not self._moves_along_row(store.access)]

    def _moves_along_row(self, access: Access) -> bool:
        return any(access.indirect or moves(access.strides[axis]) for axis in self.reduction_axes)

    def reductions_by_sweep(self) -> list[dict[int, Reduction]]:
        """Return, by position, the reductions that each sweep computes. Each takes the first sweep that can."""
        sweeps: dict[int, dict[int, Reduction]] = {}
        # For each value, how many sweeps must end before it is known.
        waits_for: list[int] = []
        for number, value in enumerate(self.values):
            sweep = max((waits_for[arg] for arg in arguments(value)), default=0)
            if isinstance(value, Reduction) and not value.is_scan:
                sweeps.setdefault(sweep, {})[number] = value
                waits_for.append(sweep + 1)
            else:
                waits_for.append(sweep)
        return [sweeps[sweep] for sweep in sorted(sweeps)]

    def varying_axes(self) -> list[frozenset[int]]:
        """Return, for each value, the axes along which it may change. It is invariant in the loops over the others."""
        every_axis = frozenset(range(len(self.domain.sizes)))
        varying: list[frozenset[int]] = []
        for value in self.values:
            axes = frozenset[int]().union(*(varying[arg] for arg in arguments(value)))
            if isinstance(value, Iota | Load):
                strides = value.strides if isinstance(value, Iota) else value.access.strides
                axes |= {axis for axis in every_axis if moves(strides[axis])}
            elif isinstance(value, Reduction):
                axes = every_axis if value.is_scan else frozenset(self.parallel_axes)
            elif isinstance(value, Anchor):
                axes = every_axis
            varying.append(axes)
        return varying
