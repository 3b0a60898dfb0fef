"""Proves a memory plan sound from the planned graph alone, with none of the passes' own analyses."""

import itertools
import operator

from gradkiln.ir.sizes import hint


def _root(value):
    return value.node.inputs[0] if value.node and value.node.op.is_view else value


def lifetimes(graph):
    """Return, for each value in memory, the kernel that writes it and the last that reads it."""
    spans = {value: [-1, -1] for value in graph.inputs}
    for node in graph.nodes:
        if node.kernel is not None:
            for root in map(_root, node.inputs):
                if root in spans:
                    spans[root][1] = node.kernel
                elif root.node.kernel is not None:
                    assert root.node.kernel == node.kernel, "a value that crosses kernels has no buffer"
        for value in node.outputs:
            if value.buffer is not None:
                spans[value] = [-1 if node.kernel is None else node.kernel] * 2
    for root in map(_root, graph.results()):
        spans[root][1] = len(graph.nodes)
    for value in graph.inputs:
        if value not in graph.writes:
            spans[value][1] = len(graph.nodes)
    return spans


def _are_apart(one, other):
    starts, lengths = zip(one, other, strict=True)
    return max(starts) >= min(map(operator.add, starts, lengths))


def _check_control(node, places, alive):
    """A body writes its carried inputs and its outputs at any time, so each needs memory to itself."""
    carried, operands = node.attrs["carried"], [_root(value).buffer for value in node.inputs]
    results = [value.buffer for value in node.outputs]
    assert None not in (*operands, *results), "a body is handed a value that lies nowhere"
    assert results[:carried] == operands[:carried], "a carried value changes its place"
    assert len(set(results)) == len(results) and set(results).isdisjoint(operands[carried:]), "a body's memory overlaps"
    for body in node.subgraphs.values():
        check_plan(body, places)
        within = {value.buffer for inner in body.walk() for value in inner.outputs}
        for pair in itertools.product(*([places[b] for b in each if b in places] for each in (within, alive))):
            assert _are_apart(*pair), "a body's temporary overlaps its owner's"


def check_plan(graph, places=None):
    """Require that values which are alive together share no byte, unless a kernel replaces one by the other.

    `places` has the offset and the bytes of temporaries at some sizes, also within bodies. The default is in the graph.
    """
    spans, places = lifetimes(graph), places or {}
    for node in (node for node in graph.nodes if node.op.is_control):
        _check_control(node, places, {v.buffer for v, (born, dead) in spans.items() if born <= node.kernel <= dead})
    buffers = {value.buffer for value in spans if value.buffer.offset is not None}
    places = {b: (b.offset + (k << 50), hint(b.nbytes)) for b, k in graph.segments().items() if b in buffers} | places
    for (a, (a_born, a_dead)), (b, (b_born, b_dead)) in itertools.combinations(spans.items(), 2):
        if a.buffer is b.buffer:
            assert a_born < b_born and a_dead <= b_born, "a value is overwritten while it is still needed"
        elif a.buffer in buffers and b.buffer in buffers and a_born <= b_dead and b_born <= a_dead:
            assert _are_apart(places[a.buffer], places[b.buffer]), "buffers that are alive together overlap"
    for target, value in graph.writes.items():
        assert _root(value).buffer is target.buffer, "a write does not end in its input's memory"
