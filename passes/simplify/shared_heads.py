"""Lets grouped-query attention read each head of keys and values where it lies, instead of a copy for each reader.

No stride repeats heads along one axis. Once that is split into shared heads and their readers, a stride of 0 does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln.ir.graph import Symbol
from gradkiln.ir.layout import Layout, compose
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.attention import is_tiled
from gradkiln.ir.sizes import is_symbolic


def _split(layout: Layout, group: int) -> Layout:
    """Split the heads, which are the last axis before the matrices, into groups."""
    (*batch, heads, rows, columns), (*steps, step, down, across) = layout.shape, layout.strides
    shape = (*batch, heads // group, group, rows, columns)
    return Layout(shape, (*steps, step * group, step, down, across), layout.offset)


def _uncopied(x: Symbol, group: int) -> Symbol | None:
    """Return `x` with its heads in groups, as a view of what it is a copy of."""
    root, layout = x.value.source()
    if not root.node or root.node.op is not OPS["copy"]:
        return None
    original, repeating = root.node.inputs[0].source()
    direct = compose(_split(layout, group), repeating)
    # A copy that makes rows contiguous is one that attention needs, and would be made again.
    if not direct or direct.strides[-3] != 0 or direct.strides[-1] != 1:
        return None
    return Symbol(x.builder, original).view(direct)


def _grouped(operands: Sequence[Symbol]) -> list[Symbol] | None:
    """Return the operands with their heads in groups, if the keys are a copy that only repeats heads."""
    keys = operands[1]
    if len(keys.shape) < 3 or is_symbolic(keys.shape[-3]):
        return None
    heads = keys.shape[-3]
    group = next((size for size in range(heads, 1, -1) if heads % size == 0 and _uncopied(keys, size)), None)
    if group is None:
        return None
    split = (x.reshape((*x.shape[:-3], heads // group, group, *x.shape[-2:])) for x in operands)
    return [_uncopied(x, group) or plain for x, plain in zip(operands, split, strict=True)]


def tiled_with_shared_heads(*operands: Symbol, layouts: Sequence[Layout], **attrs: Any) -> Symbol | None:
    """Rewrite `attend`, whose results stay where they were."""
    grouped = _grouped(operands)
    if not grouped:
        return None
    split = tuple(_split(layout, grouped[0].shape[-3]) for layout in layouts)
    return grouped[0].apply("attend", *grouped[1:], **attrs, layouts=split)


def whole_with_shared_heads(q: Symbol, k: Symbol, v: Symbol, *bias: Symbol, **attrs: Any) -> tuple[Symbol, ...] | None:
    """Rewrite an `attention` that will not become `attend`, such as that of one query."""
    grouped = None if is_tiled(q.shape, v.shape) else _grouped((q, k, v, *bias))
    if not grouped:
        return None
    return tuple(x.reshape((*q.shape[:-2], *x.shape[-2:])) for x in q.emit("attention", grouped, attrs))
