"""How a loop nest is vectorised: along which axis, how wide, and whether a short row is unrolled."""

from __future__ import annotations

from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext
from gradkiln.codegen.cpu.pointer import is_short
from gradkiln.codegen.loops.kernel import Kernel
from gradkiln.codegen.loops.tiling import next_power_of_two, round_up
from gradkiln.ir.sizes import Dim, is_symbolic, upper_bound
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import F32

# A kernel of this many points is worth more code: wider vectors, and unrolled rows.
_LARGE_POINTS = 1 << 16
# Sizes of a loop body, in instructions.
_TINY_BODY = 16
_SHORT_BODY = 64
_LONG_BODY = 160
# The window of a 3 x 3 filter.
_MAX_UNROLLED_ROW = 9
# What a strided access costs, in instructions: shuffles for each unit of a short stride, or a gather for each lane.
_SHUFFLE_COST = 3
_GATHER_COST = 2


class Vectorisation(NamedTuple):
    """A loop takes `lanes` points at a time along `axis`. That may be several registers of `register_lanes` each."""

    axis: int | None
    lanes: int
    register_lanes: int
    unrolls_rows: bool

    @property
    def tail_lanes(self) -> int:
        """The points of one register, in which a loop takes a tail whose length is known only at run time."""
        return min(self.lanes, self.register_lanes)


def vectorise(ctx: KernelContext) -> Vectorisation:
    """Choose how to vectorise a kernel that has no anchor."""
    kernel = ctx.kernel
    float_lanes = [ctx.target.lanes(value.dtype) for value in kernel.values if value.dtype.is_floating_point]
    register_lanes = max(float_lanes, default=ctx.target.lanes(F32))
    axis = _choose_axis(kernel, register_lanes)
    lanes = 1 if axis is None else _choose_lanes(ctx, kernel.domain.sizes[axis], register_lanes)
    row = kernel.row_length
    is_row_short = not is_symbolic(row) and row <= _MAX_UNROLLED_ROW and row * ctx.instructions() <= 2 * _LONG_BODY
    return Vectorisation(axis, lanes, register_lanes, is_row_short and _is_large(kernel))


def _is_large(kernel: Kernel) -> bool:
    return typical(kernel.domain.numel) >= _LARGE_POINTS


def _choose_axis(kernel: Kernel, lanes: int) -> int | None:
    """Choose the axis along which the fewest accesses are strided and the fewest lanes idle. Later axes win ties."""
    sizes, accesses = kernel.domain.sizes, kernel.accesses

    def extra_cost(stride: Dim) -> int:
        if stride in (0, 1):
            return 0
        return _SHUFFLE_COST * stride if is_short(stride) else _GATHER_COST * lanes

    def cost_per_point(axis: int) -> float:
        instructions = len(kernel.values) + sum(extra_cost(access.strides[axis]) for access in accesses)
        return instructions / min(typical(sizes[axis]), lanes)

    # Scans and scatters must go along a row one point at a time.
    keeps_order = kernel.scans or any(store.access.indirect for store in kernel.stores)
    allowed = list(kernel.parallel_axes if keeps_order else range(len(sizes)))
    return min(reversed(allowed), key=cost_per_point, default=None)


def _choose_lanes(ctx: KernelContext, size: Dim, register_lanes: int) -> int:
    """Interleave several registers where latency would bound the loop, unless an axis of `size` leaves them idle."""
    instructions = ctx.instructions()
    if ctx.kernel.reduction_axes and instructions <= _TINY_BODY:
        registers = 4
    elif instructions <= _SHORT_BODY:
        registers = 2
    else:
        registers = 1
    if _is_large(ctx.kernel) and instructions <= _LONG_BODY:
        # Long chains of arithmetic overlap only if they are interleaved.
        registers = max(registers, ctx.target.interleave)
    if not is_symbolic(size):
        # The tail may not idle both a whole register and an eighth of the axis.
        too_many_idle_lanes = max(register_lanes, size // 8)
        while registers > 1 and round_up(size, registers * register_lanes) - size >= too_many_idle_lanes:
            registers //= 2
    return min(registers * register_lanes, next_power_of_two(min(upper_bound(size), _LARGE_POINTS)))
