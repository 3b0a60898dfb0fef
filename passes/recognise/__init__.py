"""Finds layer norm, GELU, softmax and attention that are spelled out in small ops, and puts the whole op there.

A formula is replaced only if nothing else reads the values within it. The backward pass does, so this serves inference.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from gradkiln.ir.graph import Builder, Graph, Node, Symbol, Value
from gradkiln.passes.recognise.attention import attention
from gradkiln.passes.recognise.formulas import gelu, layer_norm, log_softmax, softmax
from gradkiln.passes.recognise.terms import Match, Term

# Each formula by the op in which it ends.
_FORMULAS: dict[str, tuple[Callable[[Term], Match | None], ...]] = {
    "matmul": (attention,),
    "mul": (layer_norm, gelu, softmax),
    "div": (layer_norm, gelu, softmax),
    "sub": (log_softmax,),
}
# Every formula has one of these ops, at most so many steps before its end. Looking only there keeps the pass cheap.
_ANCHORS = ("sum", "erf", "softmax")
_REACH = 8


def _candidates(graph: Graph) -> list[Node]:
    """Return the forward nodes in which a formula might end."""
    # For each value that follows an anchor, how many more steps a formula could take.
    reach: dict[Value, int] = {}
    found = []
    for node in graph.nodes:
        left = max((reach.get(value, 0) for value in node.inputs), default=0)
        if node.location and node.location.gradient_of:
            continue
        may_end_formula = left and node.op.name in _FORMULAS
        if may_end_formula and node.types[0].dtype.is_floating_point and not node.types[0].is_empty:
            found.append(node)
        if node.op.name in _ANCHORS:
            reach[node.outputs[0]] = _REACH
        elif left and node.op.is_view:
            reach[node.outputs[0]] = left
        elif left and node.op.is_elementwise:
            reach[node.outputs[0]] = left - 1
    return found


def _interior(end: Node, match: Match, readers: Mapping[Value, Sequence[Node | None]]) -> set[Node] | None:
    """Return the working nodes between a formula's operands and its end, unless something else reads one of them."""
    operands, nodes, inside = {term.root for term in match.operands}, [end], {end}
    for node in nodes:
        for term in map(Term.of, node.inputs):
            if term.root not in operands and term.node and term.node not in inside and term.number() is None:
                inside.add(term.node)
                nodes.append(term.node)
    inner = (value for node in nodes[1:] if not node.op.is_free for value in node.outputs)
    return inside if all(inside.issuperset(readers[value]) for value in inner) else None


def recognise(graph: Graph) -> Graph:
    """Return an equivalent graph, but for rounding and for what the manual says of infinities and NaN."""
    live = graph.without_dead_code()
    candidates = _candidates(live)
    if not candidates:
        return graph
    readers: dict[Value, list[Node | None]] = defaultdict(list)
    for node in (node for node in live.nodes if not node.op.is_free):
        for value in node.inputs:
            readers[Term.of(value).root].append(node)
    for value in live.results():
        readers[Term.of(value).root].append(None)
    matches: dict[Node, Match] = {}
    covered: set[Node] = set()
    # From the last, so that attention takes in its softmax.
    for node in reversed(candidates):
        if node in covered:
            continue
        for formula in _FORMULAS[node.op.name]:
            match = formula(Term.of(node.outputs[0]))
            if match and (inside := _interior(node, match, readers)):
                matches[node] = match
                covered |= inside
                break
    if not matches:
        return graph
    builder = Builder(live)

    def rule(node: Node, operands: list[Symbol]) -> list[Symbol] | None:
        if node not in matches:
            return None
        return [matches[node].build(lambda term: builder.symbols[term.root].view(term.layout))]

    builder.translate(rule)
    return builder.finish().without_dead_code()
