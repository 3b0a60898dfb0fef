"""The table of all ops."""

from gradkiln.ir.op import Op
from gradkiln.ir.ops import (
    attention,
    calls,
    collectives,
    control,
    convolution,
    decoding,
    elementwise,
    extents,
    float_products,
    indexing,
    movement,
    neural,
    products,
    quantization,
    reductions,
    running_products,
    sources,
    trigonometry,
)

_FAMILIES = (
    sources, movement, elementwise, trigonometry, reductions, running_products, float_products, products, indexing,
    neural, attention, convolution, quantization, decoding, collectives, calls, control, extents,
)  # fmt: skip
OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.RECORDS}
