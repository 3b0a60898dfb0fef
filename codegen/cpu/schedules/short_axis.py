"""A second version of a kernel with no anchor, for a symbolic last axis that was short in the traced call.

A symbolic axis is vectorised as if it were long, which leaves most lanes idle on points, colours or a few classes.
Such an axis seldom varies in fact. So the kernel also holds the schedule for just that length, and chooses at run time.
"""

from __future__ import annotations

from collections.abc import Callable

from gradkiln.codegen.cpu.context import KernelContext, Work
from gradkiln.codegen.loops.kernel import Kernel
from gradkiln.codegen.loops.specialising import with_hints
from gradkiln.ir.sizes import Dim, hint, is_symbolic, minimum, size_of, symbols_of
from gradkiln.ir.sizes.estimates import typical

# Up to this length, an axis gains enough for more code if the traced call had so many rows.
_SHORT_AXIS, _MANY_ROWS = 48, 256
# Up to this length it gains so much that the rows need only be able to grow beyond a few.
_TINY_AXIS, _FEW_ROWS = 4, 16


def emit_versions(ctx: KernelContext, schedule: Callable[[KernelContext], Work]) -> Work:
    """Have `schedule` write the body of a kernel, and that of any second version."""
    length = _short_length(ctx.kernel)
    symbols = sorted(symbols_of(length), key=str)
    short = with_hints(ctx.kernel, symbols) if symbols else None
    if short is None or not _has_enough_rows(short, hint(length)):
        return schedule(ctx)
    differs = minimum(sum(abs(size_of(symbol) - symbol.hint) for symbol in symbols), 1)
    with ctx.fn.when_at_most(differs, 0):
        at_hints = schedule(ctx.for_version(short))
        ctx.fn.leave(0)
    otherwise = schedule(ctx)
    return Work(*((1 - differs) * a + differs * b for a, b in zip(at_hints, otherwise, strict=True)))


def _short_length(kernel: Kernel) -> Dim:
    """Return the shortest symbolic size that is the length of a contiguous axis or a stride, if it is short, or 0."""
    lengths = []
    for access in kernel.accesses:
        for size, stride in zip(kernel.domain.sizes, access.strides, strict=True):
            lengths.append(size if stride == 1 else stride)
    short = [length for length in lengths if is_symbolic(length) and 0 < hint(length) <= _SHORT_AXIS]
    return min(short, key=hint, default=0)


def _has_enough_rows(kernel: Kernel, length: int) -> bool:
    points = kernel.domain.numel
    return hint(points) >= _MANY_ROWS * length or (length <= _TINY_AXIS and typical(points) > _FEW_ROWS * length)
