"""What may be evaluated at compile time: what follows from constants, and is not much larger than they are."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.ir.graph import Symbol, Value
from gradkiln.ir.interpreter import evaluate
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.products import WORD_BYTES
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.traits import Fusion
from gradkiln.ir.types import Array, TensorType

# A folded constant may have this many elements, or as many as the constant that it comes from.
_FOLD_LIMIT = 4096
# A GEMM, such as the Winograd transform of filters, is expensive enough to fold into so many times as many.
_FOLD_GROWTH = 4
# The terms of a reduction are not kept, so they too may be that many, and may come from so many ops in a row.
_FOLD_DEPTH = 3
# Only something as small as a bias is kept in a wider type than it came in.
_WIDENED_BYTES = 4096


def static_array(value: Value) -> Array:
    """Evaluate a value that follows from constants."""
    assert value.node is not None
    return evaluate(value.node.op, [static_array(operand) for operand in value.node.inputs], value.node.attrs)[0]


def _largest_constant(values: Sequence[Value], depth: int) -> int | None:
    """Return the elements of the largest constant that values come from, or None if they cannot be evaluated now.

    Up to `depth` ops may lie between, which were left unfolded for their size.
    """
    limit = 0
    for value in values:
        root, layout = value.source()
        node, found = root.node, None
        if not node or is_symbolic((root.type, layout)):
            return None
        if root.traits.is_static:
            found = root.type.numel if root.traits.is_constant else 0
        elif depth and (node.op.is_elementwise or node.op.reads_at_indices):
            found = None if is_symbolic(tuple(node.attrs.values())) else _largest_constant(node.inputs, depth - 1)
            if found is not None and root.type.numel > _FOLD_GROWTH * found:
                return None
        if found is None:
            return None
        limit = max(limit, found)
    return limit


def can_fold(op: Op, operands: Sequence[Symbol], type: TensorType) -> bool:
    """Whether an op's result is to be a constant. That of a narrow weight stays unfolded, until it is narrow again."""
    narrows = op.is_elementwise and type.dtype.is_compact and not any(x.dtype.is_compact for x in operands)
    limit = _largest_constant([operand.value for operand in operands], _FOLD_DEPTH if op.is_reduction or narrows else 0)
    if limit is None or is_symbolic(type):
        return False
    widens = any(x.dtype.is_compact and x.dtype.itemsize < type.dtype.itemsize for x in operands)
    if widens and type.nbytes > _WIDENED_BYTES:
        return False
    # Padding each row to whole words, as products read them, at worst gives every element a word.
    pads = op is OPS["update"] and type.dtype.is_compact and operands[0].value.traits.is_fill
    kept = limit * (_FOLD_GROWTH if op.fusion is Fusion.GEMM else WORD_BYTES // type.dtype.itemsize if pads else 1)
    read = _FOLD_GROWTH * limit if op.is_reduction else kept
    return type.numel <= max(kept, _FOLD_LIMIT) and all(x.type.numel <= max(read, _FOLD_LIMIT) for x in operands)
