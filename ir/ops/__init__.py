"""The table of all ops."""

from gradkiln.ir.op import Op
from gradkiln.ir.ops import (
    attention,
    collectives,
    convolution,
    elementwise,
    indexing,
    movement,
    neural,
    products,
    reductions,
    sources,
)

_FAMILIES = sources, movement, elementwise, reductions, products, indexing, neural, attention, convolution, collectives
OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.RECORDS}
