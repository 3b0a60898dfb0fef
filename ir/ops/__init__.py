"""The table of all ops."""

from gradkiln.ir.op import Op
from gradkiln.ir.ops import convolution, elementwise, indexing, movement, neural, reductions, sources

OPS: dict[str, Op] = {
    op.name: op
    for family in (sources, movement, elementwise, reductions, indexing, neural, convolution)
    for op in family.RECORDS
}
