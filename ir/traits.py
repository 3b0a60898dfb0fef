"""The questions that passes and back ends ask of an op, and the answers that each kind of op gives by default."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradkiln.ir import iteration as loops
from gradkiln.ir.expr import Expr
from gradkiln.ir.types import DType, Scalar, TensorType

_ALL_OPERANDS = sys.maxsize


class Fusion(enum.Enum):
    """What else a kernel that holds the op can compute."""

    LOOP_NEST = enum.auto()  # anything that fits the same loops
    GEMM = enum.auto()  # elementwise work on each tile of the result: an epilogue
    SEQUENTIAL = enum.auto()  # elementwise work that only this op reads, since its own loops run in order
    ALONE = enum.auto()  # nothing


def no_flops(*operands: TensorType, **attrs: Any) -> int:
    """Count the arithmetic of an op that does none."""
    return 0


def _flop_per_element(*operands: TensorType, **attrs: Any) -> int:
    return operands[-1].numel if operands[-1].dtype.is_floating_point else 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Traits:
    """What is known of an op besides its rules. The defaults hold for an input of a graph, of which nothing is known.

    The traits that are functions take the operands in order and the attributes by name, as the rules do.
    """

    # What the result is.

    # It only names or describes data, and so belongs to no kernel.
    is_free: bool = False
    # The positions `layout` of the operand.
    is_view: bool = False
    # One number everywhere: the attribute `value`, or else 0.
    is_fill: bool = False
    # Its elements are known at compile time.
    is_static: bool = False
    # A kernel makes its elements in registers, and loads nothing.
    is_generated: bool = False
    # Memory whose contents are never read.
    is_undefined: bool = False
    # Each element depends only on the operands' elements at the same position.
    is_elementwise: bool = False
    # It combines the elements along the attribute `axes`.
    is_reduction: bool = False
    # Only decompositions make it. They run after backward, so it has no VJP.
    is_lowered: bool = False

    # What else happens.

    # It may raise. A check does if an element of its first operand is false.
    may_fail: bool = False
    # It is a step on the host, which gives the attribute `symbol` the value of its operand.
    defines_size: bool = False
    # It is a step on the host, which all ranks take together.
    is_collective: bool = False
    # It runs its bodies as often as data or sizes say. Its first `carried` results take their operands' memory.
    is_control: bool = False
    # It may never end, so a call must be able to stop in it.
    may_hang: bool = False

    # How it touches memory.

    iteration: loops.Iteration = field(default_factory=loops.Iteration)
    # How many leading operands must lie in memory; the others are consumed element by element.
    addressed: int = 0
    # Those operands must each be a whole buffer in row-major order, and no other view.
    addresses_whole_buffers: bool = False
    # How many leading operands must have a stride of 1 along their last axis.
    contiguous_rows: int = 0
    # The result is the first operand, its base, with some elements changed.
    overwrites_base: bool = False
    # The result may take the first operand's memory, whichever positions of it are read.
    works_in_place: bool = False
    # An index tensor decides which elements of the first operand are read, or which of the result are written.
    reads_at_indices: bool = False
    writes_at_indices: bool = False
    # The one result holds several side by side, at the attribute `layouts`.
    packs_results: bool = False
    # It takes the narrow floats, which are only stored and never computed with, as every free op does.
    stores: bool = False

    # How it may be rewritten and fused.

    # Given operands, it returns something simpler that equals the result, or None. It need not handle an empty result.
    shortcut: Callable[..., Expr | None] | None = None
    # Its axes may be permuted, with those of its operands, to suit their layout.
    is_permutable: bool = False
    fusion: Fusion = Fusion.ALONE
    # Readers in the same kernel can take its result from registers.
    streams_result: bool = False
    # Rough vector instructions an element, to weigh recomputing against storing.
    cost: int = 1

    # Its arithmetic.

    # For reductions, scans and scatters, the elementwise op that joins two elements.
    combine: str = ""
    # For reductions and scans, the value of no elements; otherwise a second operand that changes nothing.
    identity: Callable[[DType], Scalar] | None = None
    # Given the operands' types, it counts the floating-point operations.
    flops: Callable[..., int] = no_flops
    # Every evaluation of it gives the same bits, so a comparison need not allow for rounding.
    is_exact: bool = False
    # It selects, places or converts elements, and so makes no NaN of its own.
    only_moves: bool = False

    @property
    def is_effect(self) -> bool:
        """Whether the op does more than give results, and so keeps its order and is never dead or repeated."""
        return self.may_fail or self.may_hang or self.is_collective

    @property
    def is_constant(self) -> bool:
        """Whether the result is memory that the program brings along, with the attribute `value` in it."""
        return self.is_static and not self.is_generated

    @property
    def has_layout(self) -> bool:
        """Whether the order of the result's elements in memory matters to those who read it."""
        return not (self.is_generated or self.is_undefined)

    def is_ordered(self, dtype: DType) -> bool:
        """Whether a scan must take such elements one by one, since a part of them could overflow."""
        return self.combine == "mul" and dtype.is_floating_point

    @property
    def steers(self) -> bool:
        """Whether data decides, in this op, which kernels run next or at what sizes. It is no kernel itself."""
        return self.is_control or self.defines_size


class Kind(enum.Enum):
    """A family of ops that one rule lowers to loops, with the traits that its members have unless they say otherwise.

    Only the lowering switches on it. All other code asks for a trait.
    """

    FILL = Traits(is_free=True, is_fill=True, is_static=True, is_generated=True, is_exact=True)
    # The positions themselves.
    IOTA = Traits(is_free=True, is_static=True, is_generated=True, is_exact=True)
    CONSTANT = Traits(is_free=True, is_static=True, is_exact=True)
    EMPTY = Traits(is_free=True, is_undefined=True, is_exact=True)
    VIEW = Traits(is_free=True, is_view=True, is_exact=True, only_moves=True)
    ELEMENTWISE = Traits(
        is_elementwise=True,
        is_permutable=True,
        fusion=Fusion.LOOP_NEST,
        streams_result=True,
        flops=_flop_per_element,
    )
    REDUCTION = Traits(
        is_reduction=True,
        iteration=loops.OverAxes(),
        is_permutable=True,
        fusion=Fusion.LOOP_NEST,
        streams_result=True,
        flops=_flop_per_element,
    )
    SCAN = Traits(iteration=loops.AlongAxis(), fusion=Fusion.SEQUENTIAL, flops=_flop_per_element)
    SORT = Traits(iteration=loops.AlongAxis(), addressed=1, is_exact=True)
    # A GEMM over strided views.
    CONTRACTION = Traits(
        is_lowered=True, iteration=loops.OverResults(), addressed=2, fusion=Fusion.GEMM, streams_result=True
    )
    # FlashAttention: it works through blocks of scores that never lie in memory.
    ATTENTION = Traits(is_lowered=True, iteration=loops.OverHeads(), addressed=_ALL_OPERANDS, packs_results=True)
    GATHER = Traits(
        iteration=loops.Gathering(),
        addressed=1,
        reads_at_indices=True,
        fusion=Fusion.LOOP_NEST,
        streams_result=True,
        is_exact=True,
        only_moves=True,
    )
    # The first operand with a strided region replaced.
    UPDATE = Traits(
        iteration=loops.OverRegion(),
        addressed=1,
        addresses_whole_buffers=True,
        overwrites_base=True,
        works_in_place=True,
        is_permutable=True,
        fusion=Fusion.LOOP_NEST,
        is_exact=True,
        only_moves=True,
    )
    # The first operand with indexed elements of a strided region replaced, or joined to others in order.
    SCATTER = Traits(
        iteration=loops.Scattering(),
        addressed=1,
        addresses_whole_buffers=True,
        overwrites_base=True,
        works_in_place=True,
        writes_at_indices=True,
        fusion=Fusion.SEQUENTIAL,
        is_exact=True,
        only_moves=True,
    )
    CHECK = Traits(may_fail=True, fusion=Fusion.SEQUENTIAL, is_exact=True)
    DEFINITION = Traits(may_fail=True, defines_size=True, addressed=1, addresses_whole_buffers=True, is_exact=True)
    COLLECTIVE = Traits(
        is_collective=True, addressed=1, addresses_whole_buffers=True, works_in_place=True, is_exact=True
    )
    # A branch or a loop. Its bodies have kernels of their own.
    CONTROL = Traits(
        is_control=True, iteration=loops.Once(), addressed=_ALL_OPERANDS, addresses_whole_buffers=True, stores=True
    )
    # It stays whole through backward, and is then decomposed, so no kernel ever holds it.
    COMPOSITE = Traits()
