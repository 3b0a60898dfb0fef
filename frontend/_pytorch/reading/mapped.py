"""Reads the regions that `torch.vmap` leaves in an exported graph. `transformers` makes some masks in that way.

Within one, ops take batched tensors, whose shapes leave the mapped axes out. So the region is run in the sandbox, where
PyTorch's batching rules turn it into ops on whole tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._C import _functorch
from torch._functorch import predispatch

from gradkiln._pytorch.reading.derivatives import FUNCTION
from gradkiln._pytorch.reading.plain import SYMBOLIC, Lacking
from gradkiln._pytorch.reading.sandbox import Recorder, Recording, Sandbox

_DEPTH_CHANGES = {predispatch._vmap_increment_nesting: 1, predispatch._vmap_decrement_nesting: -1}
_FUNCTIONS = {*_DEPTH_CHANGES, predispatch._add_batch_dim, predispatch._remove_batch_dim, operator.getitem}
# The Function by which `transformers` indexes with a batched scalar.
_INDEXING = "torch._dynamo._trace_wrapped_higher_order_op.ModIndex"


def with_regions(nodes: Iterable[fx.Node]) -> Iterator[fx.Node | list[fx.Node]]:
    """Yield a graph's nodes, with a list for the calls within each outermost `vmap`. Its constants come before it."""
    region, depth = list[fx.Node](), 0
    for node in nodes:
        if node.target is predispatch.lazy_load_decompositions:
            continue
        depth += _DEPTH_CHANGES.get(node.target, 0)
        if node.op != "call_function" or not (depth or region):
            yield node
            continue
        region.append(node)
        if not depth:
            yield region
            region = []
    yield from region


def results_of(region: Sequence[fx.Node]) -> list[fx.Node]:
    """Return the nodes of a region that are used after it."""
    inside = set(region)
    return [node for node in region if not inside.issuperset(node.users)]


def _applied(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    if node.target is torch.ops.higher_order.flat_apply and node.args[2] == _INDEXING:
        source, *indices = fx.node.map_arg(node.args[3:], value_of)
        return torch.ops.aten.index(source, indices)
    is_op = isinstance(node.target, torch._ops.OpOverload) and FUNCTION not in node.meta
    if not (is_op or node.target in _FUNCTIONS or isinstance(node.meta.get("val"), SYMBOLIC)):
        raise Lacking(f"it maps {node.meta.get(FUNCTION, node.name)}")
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    return node.target(*args, **kwargs)


def unmapped(region: Sequence[fx.Node], outer: Callable[[fx.Node], Any], sandbox: Sandbox) -> Recording:
    """Return the calls that give the `results_of` a region. `outer` gives the plain value of a node before it."""
    predispatch.lazy_load_decompositions()
    inside = set(region)
    used = {source: None for node in region for source in node.all_input_nodes if source not in inside}
    if any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) and node.args[0] in used for node in region):
        raise Lacking("it changes the shape or the history of a tensor from outside")

    def code(recorder: Recorder) -> Any:
        values, depth = {node: recorder.fake(outer(node)) for node in used}, _functorch.get_dynamic_layer_stack_depth()
        try:
            with recorder:
                for node in region:
                    values[node] = _applied(node, values.__getitem__)
        finally:
            _functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        return [values[node] for node in results_of(region)]

    return sandbox.record(code)
