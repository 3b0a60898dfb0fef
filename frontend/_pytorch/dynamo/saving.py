"""Chooses what a forward graph saves for the backward graph, and the layouts in which tensors leave each.

PyTorch's plain partitioner saves whatever the backward ops read. So what is better computed again is first copied to
just before them. That takes one pass over the graph, where a minimum cut takes seconds.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import default_partition, must_recompute
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.passes.shape_prop import _extract_tensor_metadata

from gradkiln._pytorch.dynamo import nodes
from gradkiln._pytorch.dynamo.nodes import base_of, fake, is_number, is_tensor, maker_of

aten = torch.ops.aten
_TAG = "partitioner_tag"
_FORWARD_WRITE = "must_be_in_forward"


def _forward_nodes(graph: fx.Graph, outputs: int) -> list[fx.Node]:
    """Return the calls up to the last of the forward pass."""
    calls = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    results = set(filter(is_tensor, graph.find_nodes(op="output")[0].args[0][:outputs]))
    # PyTorch 2.9 tags only the backward pass.
    is_tagged = any(node.meta.get(_TAG) == "is_forward" for node in calls)
    ends = [
        n for n, node in enumerate(calls) if (node.meta.get(_TAG) == "is_forward" if is_tagged else node in results)
    ]
    return calls[: max(ends, default=-1) + 1]


class _Saving:
    """Rewrites the joint graph, whose first so many `outputs` are those of the forward pass."""

    def __init__(self, graph: fx.Graph, outputs: int) -> None:
        self._graph = graph
        self._outputs = outputs
        self._forward = dict.fromkeys(_forward_nodes(graph, outputs))
        calls = (node for node in graph.nodes if node.op not in ("placeholder", "output"))
        self._backward = [node for node in calls if node not in self._forward and node.meta.get(_TAG) != _FORWARD_WRITE]
        self._written = nodes.written_in(graph)
        # What eager mode would keep. It may be that none of these is saved in the end.
        self._read = {
            base_of(x) for node in self._backward for x in node.all_input_nodes if is_tensor(x) and not is_number(node)
        }
        self._copies: dict[fx.Node, fx.Node] = {}
        self._is_at_hand = functools.cache(self._find_at_hand)
        self._images = self._find_images()

    def _find_images(self) -> set[fx.Node]:
        """Return the results that a program keeps channels last: those of convolutions, and all that follow alike."""
        images: set[fx.Node] = set()
        for node in self._forward:
            maker = maker_of(node)
            follows = not nodes.is_view(node) and not images.isdisjoint(maker.all_input_nodes)
            if is_tensor(node) and fake(node).ndim == 4 and (follows or maker.target is aten.convolution.default):
                images.add(node)
        return images

    def _find_at_hand(self, node: fx.Node) -> bool:
        """Whether the backward pass has a value without saving more."""
        base = base_of(node)
        return not is_tensor(node) or (base not in self._written and (base in self._read or self._is_cheap(base)))

    def _is_cheap(self, node: fx.Node) -> bool:
        """Whether the node is elementwise work on what is at hand, which the forward pass would not otherwise store."""
        if node not in self._forward or not _is_elementwise(node):
            return False
        is_fused = all(map(_is_elementwise, (user for user in node.users if user in self._forward)))
        return is_fused and all(map(self._is_at_hand, node.all_input_nodes))

    def _is_repeated(self, node: fx.Node) -> bool:
        maker = maker_of(node)
        if node not in self._forward or not nodes.is_op(maker) or is_number(node) or nodes.is_write(maker):
            return False
        if any(base_of(operand) in self._written for operand in maker.all_input_nodes):
            return False
        if must_recompute(maker):
            # Random numbers are kept, and so are the results whose sizes come from data.
            return not (_draws(maker) or maker.meta.get("unbacked_bindings") or self._enters_checkpoint(node))
        return nodes.is_view(node) or self._is_cheap(node)

    def _enters_checkpoint(self, node: fx.Node) -> bool:
        """Whether a result of one checkpoint goes into another, which is to start from there."""
        region = maker_of(node).meta.get("ac_graph_id")
        users = (user for user in node.users if user in self._forward and user.target is not operator.getitem)
        return any(must_recompute(user) and user.meta.get("ac_graph_id") != region for user in users)

    def _call(self, like: fx.Node, tag: str, result: Any, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(op, args, kwargs)
        node.meta = {"val": result, "stack_trace": like.meta.get("stack_trace"), _TAG: tag}
        return node

    def _for_backward(self, node: fx.Node) -> fx.Node:
        """Return what the backward pass uses for a value. New nodes go where the graph is inserting."""
        # A checkpoint may be deeper than Python's stack.
        waiting = [node]
        while node not in self._copies:
            last = waiting[-1]
            operands = last.all_input_nodes if last not in self._copies and self._is_repeated(last) else ()
            if missing := [operand for operand in operands if operand not in self._copies]:
                waiting += missing
            elif waiting.pop() not in self._copies:
                self._copies[last] = self._new_copy(last)
        return self._copies[node]

    def _new_copy(self, node: fx.Node) -> fx.Node:
        maker = maker_of(node)
        if self._is_repeated(node):
            copy = self._graph.node_copy(node, self._for_backward)
            copy.meta.pop("recompute", None)
            copy.meta[_TAG] = "is_backward"
            return copy
        is_dropout = node in self._forward and maker.target is aten.native_dropout.default
        if is_dropout and must_recompute(maker) and not self._enters_checkpoint(node):
            mask = next((user for user in maker.users if user.args[1] == 1), None)
            source, p, is_training = maker.args
            if mask not in (None, node) and is_training and type(p) is float and p < 1:
                operands = self._for_backward(source), mask, 1 / (1 - p)
                return self._call(node, "is_backward", fake(node), aten.native_dropout_backward.default, *operands)
        if node in self._images and fake(node).is_cpu and _is_row_major(fake(node)):
            return self._saved_channels_last(node)
        return node

    def _saved_channels_last(self, node: fx.Node) -> fx.Node:
        """Save an image as it lies in the program. Neither of the two copies that say so costs anything there."""
        with fake(node).fake_mode:
            result = fake(node).clone(memory_format=torch.channels_last)
        with self._graph.inserting_after(node):
            saved = self._call(node, "is_forward", result, aten.clone.default, node, memory_format=torch.channels_last)
        return self._call(
            node, "is_backward", fake(node), aten.clone.default, saved, memory_format=torch.contiguous_format
        )

    def repeat(self) -> None:
        """Let the backward pass compute again what is not to be saved."""
        for node in self._forward:
            # In order, so that the search never goes deep.
            self._is_at_hand(node)
        for node in self._backward:
            if not is_number(node) and node.target is not operator.getitem:
                with self._graph.inserting_before(node):
                    for operand in node.all_input_nodes:
                        if operand in self._forward:
                            node.replace_input_with(operand, self._for_backward(operand))
        for node in self._graph.nodes:
            if must_recompute(node):
                del node.meta["recompute"]

    def lay_out_gradients(self) -> None:
        """Give each gradient the strides of its input, so that autograd takes it as `.grad` without a copy."""
        (output,) = self._graph.find_nodes(op="output")
        results = list(output.args[0])
        primals = [node for node in self._graph.find_nodes(op="placeholder") if node.name.startswith("primals")]
        if len(primals) != len(results) - self._outputs:
            return
        for place, primal in enumerate(primals, self._outputs):
            grad, wanted = results[place], fake(primal)
            if not (is_tensor(grad) and is_tensor(primal) and wanted.is_cpu and nodes.is_dense(wanted)):
                continue
            if (
                base_of(grad).op != "placeholder"
                and fake(grad).layout is torch.strided
                and not _is_like(fake(grad), wanted)
            ):
                with wanted.fake_mode:
                    result = torch.empty_strided(wanted.shape, wanted.stride(), dtype=fake(grad).dtype, device="cpu")
                with self._graph.inserting_before(output):
                    results[place] = self._call(grad, "is_backward", result, aten.clone.default, grad)
        output.args = (type(output.args[0])(results),)


def _is_elementwise(node: fx.Node) -> bool:
    return nodes.has_tag(node, torch.Tag.pointwise) and not nodes.is_random(node) and not nodes.is_write(node)


def _draws(node: fx.Node) -> bool:
    """Whether the call draws random numbers. The CPU's fused attention could, but has no dropout."""
    return nodes.is_random(node) and node.target is not aten._scaled_dot_product_flash_attention_for_cpu.default


def _is_like(tensor: Any, other: Any) -> bool:
    axes = zip(other.shape, tensor.stride(), other.stride(), strict=True)
    is_alike = all(
        statically_known_true(ours == theirs) or statically_known_true(size == 1) for size, ours, theirs in axes
    )
    return is_alike and statically_known_true(tensor.storage_offset() == 0)


def _is_row_major(image: Any) -> bool:
    return all(statically_known_true(image.stride(axis) == math.prod(image.shape[axis + 1 :])) for axis in range(4))


def partition(joint: fx.GraphModule, inputs: Any, outputs: int, hints: Mapping[str, Any]) -> Any:
    """Return the forward and the backward graph. The joint graph's first so many `outputs` are the former's."""
    saving = _Saving(joint.graph, outputs)
    saving.repeat()
    saving.lay_out_gradients()
    for node in filter(is_tensor, joint.graph.nodes):
        # PyTorch 2.9 takes a node without this for a tuple, and its own passes leave some so.
        if "tensor_meta" not in node.meta:
            node.meta["tensor_meta"] = _extract_tensor_metadata(fake(node), include_contiguity=False)
    return default_partition(joint, inputs, num_fwd_outputs=outputs, **hints)
