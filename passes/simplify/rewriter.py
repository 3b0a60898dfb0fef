"""The builder that decomposes, folds, shares and rewrites whatever it is asked to emit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.graph import Builder, Graph, Symbol, attribute_key
from gradkiln.ir.interpreter import evaluate
from gradkiln.ir.layout import is_reshape
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import is_symbolic, possible
from gradkiln.ir.types import F32, Array, DType, TensorType, dtype_of
from gradkiln.passes.simplify.folding import can_fold, static_array
from gradkiln.passes.simplify.interning import interned, own_bytes
from gradkiln.passes.simplify.movement import fill_of, simpler_update, simpler_view, source_of
from gradkiln.passes.simplify.products import simpler_contraction, with_whole_words
from gradkiln.passes.simplify.shared_heads import tiled_with_shared_heads, whole_with_shared_heads


def _simpler_where(mask: Symbol, a: Symbol, b: Symbol) -> Symbol | None:
    fill = fill_of(mask)
    if fill is None:
        return None
    return a if fill else b


def _simpler_cast(x: Symbol, *, dtype: DType) -> Symbol | None:
    """Return the narrow float that was widened, in place of narrowing it again."""
    root, layout = x.value.source()
    if (
        dtype.is_narrow
        and x.dtype is F32
        and root.node
        and root.node.op is OPS["cast"]
        and root.node.inputs[0].type.dtype is dtype
    ):
        return Symbol(x.builder, root.node.inputs[0]).view(layout)
    return None


# Rewrites of one op each that look at what makes its operands. An op's own `shortcut` sees only their types.
_PATTERNS: dict[Op, Callable[..., Any]] = {
    OPS["cast"]: _simpler_cast,
    OPS["where"]: _simpler_where,
    OPS["update"]: simpler_update,
    OPS["contract"]: simpler_contraction,
    OPS["decoding_contract"]: with_whole_words,
    OPS["attention"]: whole_with_shared_heads,
    OPS["attend"]: tiled_with_shared_heads,
}


def _without_identity(op: Op, operands: Sequence[Symbol]) -> Symbol | None:
    """Return `x` for the likes of `x * 1`."""
    if not (op.is_elementwise and op.identity):
        return None
    x, other = operands
    fill, identity = fill_of(other), op.identity(x.dtype)
    if fill is None or fill != identity or math.copysign(1, fill) != math.copysign(1, identity):
        return None
    return x


def _with_contiguous_rows(op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> Symbol | None:
    """Apply the op to copies of the operands whose rows it needs contiguous, if there are any that are not."""
    fixed = list(operands)
    for index, x in enumerate(operands[: op.contiguous_rows]):
        if possible(source_of(x)[1].strides[-1] != 1) and possible(x.shape[-1] != 1):
            fixed[index] = x.apply("copy", why="attention needs contiguous rows")
    return None if fixed == list(operands) else fixed[0].apply(op.name, *fixed[1:], **attrs)


class Rewriter(Builder):
    """Rewrites emit through it too, so their results are simple. `uses` counts the readers of each old value.

    `allocate` gives the memory of folded constants.
    """

    def __init__(self, old: Graph, allocate: Callable[[int], Array] = own_bytes) -> None:
        super().__init__(old)
        self._allocate = allocate
        self.known: dict[Hashable, tuple[Symbol, ...]] = {}
        self.uses = Counter([*(value for node in old.nodes for value in node.inputs), *old.results()])

    def emit(self, op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> tuple[Symbol, ...]:
        """Append a node, unless something equal or simpler can stand for it."""
        if op.is_undefined or op.is_collective or op.is_control:
            # Chains of writes that began alike would be shared, and each would then need a copy. Other ranks have
            # other operands.
            return super().emit(op, operands, attrs)
        key = op, *(operand.value for operand in operands), *map(attribute_key, attrs.values())
        if key not in self.known:
            results = self._rewrite(op, operands, attrs) if operands else None
            if results is None:
                results = super().emit(op, operands, attrs)
            self.known[key] = results if isinstance(results, tuple) else (results,)
        return self.known[key]

    def _rewrite(self, op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> Any:
        """Return the result, or a tuple of them, in a simpler form. Return None if there is none."""
        if op.decompose:
            pattern = _PATTERNS.get(op)
            return (pattern and pattern(*operands, **attrs)) or op.decompose(*operands, **attrs)
        first = operands[0]
        if op.defines_size:
            return None
        if op.may_fail:
            holds = first.type.is_empty or (can_fold(op, [first], first.type) and static_array(first.value).all())
            return () if holds else None
        (type,) = op.result_types([operand.type for operand in operands], attrs)
        if type.is_empty:
            return first.create("empty", type)
        if op.is_view:
            return simpler_view(first, **attrs)
        if folded := self._folded(op, operands, attrs, type):
            return folded
        for rule in (op.shortcut, _PATTERNS.get(op)):
            if rule and (simpler := rule(*operands, **attrs)):
                return simpler
        return _without_identity(op, operands) or _with_contiguous_rows(op, operands, attrs)

    def _folded(self, op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any], type: TensorType) -> Symbol | None:
        """Evaluate the op now, if its operands are known and the result is not too large to keep."""
        first = operands[0]
        if op.is_elementwise and all(operand.value.traits.is_fill for operand in operands):
            elements = [np.array([fill_of(operand)], operand.dtype.numpy) for operand in operands]
            return first.full(evaluate(op, elements, attrs)[0].item(), type)
        if not can_fold(op, operands, type) or is_symbolic(tuple(attrs.values())):
            return None
        arrays = [static_array(operand.value) for operand in operands]
        (folded,) = evaluate(op, arrays, attrs)
        if folded.size == 1:
            return first.full(folded.item(), type)
        folded = np.ascontiguousarray(folded)
        # An operand may be the user's own memory, which can change once this program is gone.
        is_new = not any(np.may_share_memory(folded, array) for array in arrays)
        return self.constant(folded) if is_new else first.create("constant", type, value=folded)

    def constant(self, array: Array) -> Symbol:
        """Emit a constant that was computed from others."""
        type = TensorType(dtype_of(array.dtype), array.shape)
        value = interned(np.ascontiguousarray(array), self._allocate)
        return self.emit(OPS["constant"], (), {"type": type, "value": value})[0]

    def finish(self) -> Graph:
        """Return the new graph, without dead code or writes that change nothing."""
        result = super().finish()
        result.outputs = [
            self.emit(OPS["empty"], (), {"type": value.type})[0].value if value.type.is_empty else value
            for value in result.outputs
        ]
        for target, value in list(result.writes.items()):
            root, layout = value.source()
            if target.type.is_empty or (root is target and is_reshape(layout, target.type.numel)):
                del result.writes[target]
        return result.without_dead_code()
