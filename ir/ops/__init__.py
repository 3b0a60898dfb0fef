"""The table of all ops."""

from gradkiln.ir.op import Op
from gradkiln.ir.ops import (
    attention,
    convolution,
    elementwise,
    indexing,
    movement,
    neural,
    products,
    reductions,
    sources,
)

OPS: dict[str, Op] = {
    op.name: op
    for family in (sources, movement, elementwise, reductions, products, indexing, neural, attention, convolution)
    for op in family.RECORDS
}
