"""Decomposition, constant folding, common subexpressions, dead code and the choice of layouts, in one sweep.

Every rewrite is exact for NaN, infinities and signed zeros, apart from the order of sums. Afterwards there is no
composite op, no view of a view, and no work on empty tensors.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Builder, Graph, Node, Symbol, Value
from gradkiln.ir.interpreter import evaluate
from gradkiln.ir.layout import Layout, coalesce, compose, dense, is_permutation, is_reshape, memory_order
from gradkiln.ir.op import Kind, Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import Array, Scalar, TensorType

# A folded constant may have this many elements, or as many as the constant that it comes from.
_FOLD_LIMIT = 4096
# A reduction over this many elements is cut into stages if it has too few rows to share among threads.
_LONG_REDUCTION = 1 << 17
_ENOUGH_ROWS = 8
_ROW_BLOCK = 64
_STATIC = (Kind.FILL, Kind.IOTA, Kind.CONSTANT)


def _fill_of(x: Symbol) -> Scalar | None:
    node = x.value.node
    return node.attrs.get("value", 0) if node and node.op.kind is Kind.FILL else None


def _source(x: Symbol) -> tuple[Symbol, Layout]:
    root, layout = x.value.source()
    return Symbol(x.builder, root), layout


def _as_placement(x: Symbol) -> tuple[Symbol, Layout] | None:
    """If `x` only reorders some value, return that value and where each of its elements stands in `x`."""
    root, layout = _source(x)
    if not is_reshape(layout, root.type.numel):
        if not is_permutation(layout, root.type.numel):
            return None
        placement = dense(layout.shape).permuted(memory_order(layout))
        return root.reshape(placement.shape), placement
    node = root.value.node
    if node and node.op.kind is Kind.UPDATE and is_permutation(node.attrs["layout"], root.type.numel):
        return Symbol(x.builder, node.inputs[1]), node.attrs["layout"]
    return None


def _view(x: Symbol, *, layout: Layout) -> Symbol | None:
    node, type = x.value.node, TensorType(x.dtype, layout.shape)
    if (fill := _fill_of(x)) is not None:
        return x.full(fill, type)
    if x.value.kind is Kind.EMPTY:
        return x.create("empty", type)
    if x.value.kind is Kind.VIEW:
        root, inner = _source(x)
        if direct := compose(layout, inner):
            return root.view(direct)
        # As a write, the reordering can be done by the kernel that computes the value.
        if placed := _as_placement(x):
            return x.create("empty", x.type).apply("update", placed[0], layout=placed[1]).view(layout)
        return x.apply("copy", why="no strides express this view of a view").view(layout)
    if node and node.op.kind is Kind.UPDATE and coalesce(node.attrs["layout"]) == coalesce(layout):
        return Symbol(x.builder, node.inputs[1]).reshape(layout.shape)
    # The stride of a unit axis means nothing; fixing it lets equal views be recognised.
    units = dense(layout.shape).strides
    strides = tuple(s if size > 1 else unit for size, s, unit in zip(*layout[:2], units, strict=True))
    return x.view(layout._replace(strides=strides)) if strides != layout.strides or layout == dense(x.shape) else None


def _scatter_into(base: Symbol, value: Symbol, layout: Layout) -> Symbol | None:
    """If `value` is a region of `base` after a scatter, scatter into `base` instead, and spare the rest of it."""
    (base_root, base_layout), (result, order) = base.value.source(), value.value.source()
    node = result.node
    if not node or node.op.kind is not Kind.SCATTER or order.numel != result.type.numel:
        return None
    root, region = node.inputs[0].source()
    returns_to, target = compose(order, region), compose(node.attrs["layout"], region)
    if root is not base_root or not is_reshape(base_layout, root.type.numel) or not returns_to or not target:
        return None
    if coalesce(returns_to) != coalesce(layout):
        return None
    index, elements = (Symbol(base.builder, operand) for operand in node.inputs[1:])
    return base.scatter(index, elements, node.attrs["axis"], node.attrs["accumulate"], target)


def _update(base: Symbol, value: Symbol, *, layout: Layout) -> Symbol | None:
    (base_root, base_layout), (value_root, value_layout) = base.value.source(), value.value.source()
    rewrites_itself = value_root is base_root and value_layout == compose(layout, base_layout)
    if not layout.numel or rewrites_itself:
        return base
    if is_reshape(layout, base.type.numel):
        return value.reshape(base.shape)
    if scattered := _scatter_into(base, value, layout):
        return scattered
    if layout.numel == base.type.numel and base.value.kind is not Kind.EMPTY:
        return base.create("empty", base.type).apply("update", value, layout=layout)
    if (placed := _as_placement(value)) and (direct := compose(placed[1], layout)):
        return base.apply("update", placed[0], layout=direct)
    return None


def _elementwise(op: Op, operands: Sequence[Symbol]) -> Symbol | None:
    if op is OPS["where"] and (mask := _fill_of(operands[0])) is not None:
        return operands[1 if mask else 2]
    if op.identity and (fill := _fill_of(operands[1])) is not None:
        identity = op.identity(operands[0].dtype)
        if fill == identity and math.copysign(1, fill) == math.copysign(1, identity):
            return operands[0]
    return None


def _reduction(op: Op, x: Symbol, type: TensorType, axes: Sequence[int]) -> Symbol | None:
    assert op.identity is not None
    if not x.type.numel:
        return x.full(op.identity(x.dtype), type)
    if x.type == type:
        return x
    domain = Domain.of(x.shape, axes)
    rows = domain.rows if domain.serial[-1] else domain.rows // _ROW_BLOCK
    if domain.numel < _LONG_REDUCTION or rows >= _ENOUGH_ROWS or not domain.serial[0]:
        return None
    outer, *rest = domain.sizes
    pieces = next((p for p in range(_ROW_BLOCK, _ENOUGH_ROWS - 1, -1) if outer % p == 0 and outer > p), None)
    root, layout = _source(x)
    staged = pieces and compose(dense((pieces, outer // pieces, *rest)), layout)
    if not staged:
        return None
    serial = [axis + 1 for axis, is_serial in enumerate(domain.serial) if is_serial]
    return root.view(staged).reduce(op.name, serial).reduce(op.name, [0]).reshape(type.shape)


def _matmul(a: Symbol, b: Symbol, type: TensorType) -> Symbol | None:
    """With a single row, column or term, nothing is reused, and a reduction reads each operand once."""
    *batch, rows, depth = a.shape
    columns = b.shape[-1]
    if min(rows, columns, depth) > 1:
        return None
    terms = a.reshape((*batch, rows, depth, 1)) * b.reshape((*batch, 1, depth, columns))
    return terms.sum([-2]).reshape(type.shape)


def _static_array(value: Value) -> Array:
    assert value.node is not None
    return evaluate(value.node.op, [_static_array(operand) for operand in value.node.inputs], value.node.attrs)[0]


def _attribute_key(value: Any) -> Hashable:
    # Equality would confuse 0.0 with -0.0, and never match NaN.
    return id(value) if isinstance(value, np.ndarray) else repr(value) if isinstance(value, float) else value


class _Simplifier(Builder):
    """A builder that applies the rewrites to whatever it is asked to emit, so that their results are simple too."""

    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.known: dict[Hashable, tuple[Symbol, ...]] = {}
        self.uses = Counter([*(value for node in old.nodes for value in node.inputs), *old.results()])

    def emit(self, op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> tuple[Symbol, ...]:
        key = op, *(operand.value for operand in operands), *map(_attribute_key, attrs.values())
        if key not in self.known:
            results = self.rewrite(op, operands, attrs) if operands else None
            if results is None:
                results = super().emit(op, operands, attrs)
            self.known[key] = results if isinstance(results, tuple) else (results,)
        return self.known[key]

    def rewrite(self, op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> Any:
        if op.decompose:
            return op.decompose(*operands, **attrs)
        first, kind = operands[0], op.kind
        if kind is Kind.CHECK:
            holds = not first.type.numel or (self.can_fold([first], first.type) and _static_array(first.value).all())
            return () if holds else None
        (type,) = op.result_types([operand.type for operand in operands], attrs)
        if not type.numel:
            return first.create("empty", type)
        if kind is Kind.VIEW:
            return _view(first, **attrs)
        if kind is Kind.ELEMENTWISE and all(operand.value.kind is Kind.FILL for operand in operands):
            elements = [_static_array(operand.value).flat[:1] for operand in operands]
            return first.full(evaluate(op, elements, attrs)[0].item(), type)
        if self.can_fold(operands, type):
            (folded,) = evaluate(op, [_static_array(operand.value) for operand in operands], attrs)
            if folded.size == 1:
                return first.full(folded.item(), type)
            return first.create("constant", type, value=np.ascontiguousarray(folded))
        rules: dict[Kind, Callable[[], Symbol | None]] = {
            Kind.UPDATE: lambda: _update(*operands, **attrs),
            Kind.ELEMENTWISE: lambda: _elementwise(op, operands),
            Kind.REDUCTION: lambda: _reduction(op, first, type, attrs["axes"]),
            Kind.MATMUL: lambda: _matmul(first, operands[1], type),
            Kind.GATHER: lambda: None if first.type.numel else first.full(0, type),
            Kind.SCATTER: lambda: None if operands[1].type.numel and attrs["layout"].numel else first,
            Kind.SCAN: lambda: first if type.shape[attrs["axis"]] == 1 else None,
            Kind.SORT: lambda: first.full(0, type) if type.shape[attrs["axis"]] == 1 else None,
        }
        return rules[kind]()

    def can_fold(self, operands: Sequence[Symbol], type: TensorType) -> bool:
        limit = _FOLD_LIMIT
        for operand in operands:
            root, _ = operand.value.source()
            if root.kind not in _STATIC:
                return False
            if root.kind is Kind.CONSTANT:
                limit = max(limit, root.type.numel)
        return max(type.numel, *(operand.type.numel for operand in operands)) <= limit

    def transpose_product(self, node: Node, operands: list[Symbol]) -> list[Symbol] | None:
        """Compute a product that is only used transposed, such as a weight's gradient, the other way round."""
        if node.op.kind is not Kind.VIEW or node.inputs[0].kind is not Kind.MATMUL or self.uses[node.inputs[0]] > 1:
            return None
        product, layout = operands[0].value.node, node.attrs["layout"]
        if not product or product.op.kind is not Kind.MATMUL or coalesce(layout).strides[-1:] != operands[0].shape[-1:]:
            return None
        a, b = (Symbol(self, value) for value in product.inputs)
        return [(b.transposed() @ a.transposed()).transposed().view(layout)]


def simplify(graph: Graph) -> Graph:
    """Return an equivalent graph of fewer and simpler nodes."""
    simplifier = _Simplifier(graph.without_dead_code())
    simplifier.translate(simplifier.transpose_product)
    result = simplifier.finish()
    result.outputs = [
        value if value.type.numel else simplifier.emit(OPS["empty"], (), {"type": value.type})[0].value
        for value in result.outputs
    ]
    for target, value in list(result.writes.items()):
        root, layout = value.source()
        if not target.type.numel or (root is target and is_reshape(layout, target.type.numel)):
            del result.writes[target]
    return result.without_dead_code()
