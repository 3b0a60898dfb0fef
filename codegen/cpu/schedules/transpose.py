"""The schedule of an elementwise kernel that reads along one axis and writes along another.

A task is a square of the two axes. The operands that lie the other way are transposed into scratch memory first.
"""

from __future__ import annotations

import math

from gradkiln.codegen.cpu.point import Frame, Point, Work
from gradkiln.codegen.cpu.pointer import SHORT_STRIDE
from gradkiln.codegen.cpu.schedules.microkernel import Tile
from gradkiln.codegen.cpu.schedules.packing import pack
from gradkiln.codegen.loops.kernel import Load
from gradkiln.ir.types import BOOL

_SIDE = 64
# Squares cost more code than gathers, and waste their lanes on a short axis.
_FEWEST_POINTS, _SHORTEST_AXIS = 1 << 12, 8
_CYCLES_PER_VECTOR = 12


def emit_transposing(frame: Frame) -> Work | None:
    """Write the body of a kernel, if it is of this kind."""
    fn, kernel, (sizes, serial) = frame.fn, frame.kernel, frame.kernel.domain
    long = [axis for axis, size in enumerate(sizes) if size >= _SHORTEST_AXIS]
    axis = next((axis for axis in long if all(store.access.strides[axis] == 1 for store in kernel.stores)), None)
    if (
        axis is None
        or any(serial)
        or kernel.check
        or kernel.domain.numel < _FEWEST_POINTS
        or kernel.stores[0].access.lookup
    ):
        return None
    loads = {
        n: v for n, v in enumerate(kernel.values) if isinstance(v, Load) and not v.access.lookup and v.dtype is not BOOL
    }
    loads = {n: load for n, load in loads.items() if abs(load.access.strides[axis]) > SHORT_STRIDE}
    other = next((other for other in long if any(load.access.strides[other] == 1 for load in loads.values())), None)
    if other is None:
        return None
    loads = {n: load for n, load in loads.items() if load.access.strides[other] == 1}
    lanes = frame.target.vector_bytes // max(4, *(load.dtype.itemsize for load in loads.values()))
    squares = {n: (frame.scratch + i * _SIDE * _SIDE * 8).as_type(loads[n].dtype) for i, n in enumerate(loads)}
    counts = {a: size for a, size in enumerate(sizes) if a not in (axis, other)}
    counts |= {a: -(-sizes[a] // _SIDE) for a in sorted((axis, other), key=lambda a: -sizes[a])}
    width = min(_SIDE, sizes[axis] + -sizes[axis] % lanes)
    roots = [store.value for store in kernel.stores]
    straight = [value.access for value in kernel.values if isinstance(value, Load)] + [s.access for s in kernel.stores]
    straight = [access for access in dict.fromkeys(straight) if access.strides[axis] == 1 and access.strides[other]]
    outside = Point(frame, axis, lanes)
    outside.hoist(roots)
    with fn.loop(frame.first_task, frame.end_task) as task:
        indices = frame.unravel(task, counts)
        first, top = indices.pop(axis) * _SIDE, indices.pop(other) * _SIDE
        end, height = (first + _SIDE).at_most(sizes[axis]), (-top + sizes[other]).at_most(_SIDE)
        square = outside.at(indices)
        for number, load in loads.items():
            source = square.at({axis: first, other: top}).address(load.access), 1, load.access.strides[axis]
            tile = Tile(load.dtype, 0, width // lanes, lanes)
            pack(tile, source, squares[number], height, end - first, sizes[other] % lanes > 0)
        with fn.loop(0, height) as row:

            def body(point: Point) -> None:
                place = row * width + (point.indices[axis] - first)
                point.known.update({number: (start + place).load(lanes) for number, start in squares.items()})
                point.store(kernel.stores)
                # The next square, whose short runs the processor would not foresee.
                mirrored = point.at({axis: first + row, other: top + (point.indices[axis] - first)})
                for where, accesses in ((point, straight), (mirrored, [load.access for load in loads.values()])):
                    for access in accesses:
                        (where.address(access) + _SIDE * access.strides[list(counts)[-1]]).prefetch()

            line = square.at({other: top + row})
            line.hoist(roots)
            line.along_lanes(first, end, body)
    return Work(
        math.prod(counts.values()), kernel.domain.numel / lanes * (_CYCLES_PER_VECTOR + frame.instructions() / 2)
    )
