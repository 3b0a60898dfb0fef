"""Decomposition, constant folding, common subexpressions, dead code and the choice of layouts.

The first sweep rewrites node by node. The second makes the choices that need the whole simplified graph. Loops
of awkward lengths are peeled: a GEMM's before its weights are laid out, and a reduction's once its layout is known.

Every rewrite is exact for NaN, infinities and signed zeros, apart from sums, contractions and the requantising of their
results. Afterwards there is no composite op, no view of a view, and no work on tensors that are provably empty.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial

from gradkiln.ir.graph import Graph, Node, Symbol, Value
from gradkiln.ir.ops import OPS
from gradkiln.passes.control.batching import batch_scans
from gradkiln.passes.control.bodies import Control, has_control, with_bodies
from gradkiln.passes.control.motion import hoist, sink, sink_decoding
from gradkiln.passes.control.pruning import prune
from gradkiln.passes.control.straightening import straightened
from gradkiln.passes.simplify.absorbing import Absorber
from gradkiln.passes.simplify.interning import Slabs
from gradkiln.passes.simplify.layouts import Layouts
from gradkiln.passes.simplify.narrow_products import NarrowProducts
from gradkiln.passes.simplify.peeling import peel
from gradkiln.passes.simplify.products import Panels, ragged_columns, transposed_product
from gradkiln.passes.simplify.rewriter import Rewriter
from gradkiln.passes.simplify.slicing import without_unread_rows
from gradkiln.passes.simplify.split_k import ragged_rows
from gradkiln.passes.simplify.stacking import Stacks
from gradkiln.passes.simplify.word_panels import WordPanels, tied_products


def _swept(rewriter: Rewriter, control: Control, sweep: Callable[[Graph, Container[Value]], Graph]) -> Control:
    """Apply a sweep to the bodies of a node. It is told which of their inputs are the same on many trips."""
    control = sink(rewriter, control)
    first = control.first_captured
    swept = control.with_bodies(lambda body: sweep(body, body.inputs[first:] if control.is_loop else ()), rewriter.old)
    return hoist(rewriter, swept)


def _decomposed(graph: Graph) -> Graph:
    rewriter = Absorber(graph)
    narrow_products = NarrowProducts(rewriter)

    def rule(node: Node, operands: list[Symbol]) -> Sequence[Symbol] | None:
        if node.op.is_control:
            control = _swept(rewriter, Control.of(node, operands), lambda body, _: _decomposed(body))
            results = straightened(rewriter, control)
            return control.emit(rewriter) if results is None else results
        if result := narrow_products.emit(node, operands):
            return [result]
        return transposed_product(node, narrow_products.factors, rewriter.uses)

    rewriter.translate(rule)
    return rewriter.finish()


def _arranged(graph: Graph, invariant: Container[Value], slabs: Slabs) -> Graph:
    # What this sweep folds is the final form of the weights.
    rewriter = Rewriter(graph, slabs.take)
    layouts, panels, stacks = Layouts(graph), Panels(graph, invariant), Stacks(graph, rewriter.uses)
    word_panels = WordPanels(graph, rewriter)

    def rule(node: Node, operands: list[Symbol]) -> Sequence[Symbol] | None:
        if node.op.is_control:
            return _swept(rewriter, Control.of(node, operands), partial(_laid_out, slabs=slabs)).emit(rewriter)
        if node.op is OPS["contract"]:
            product = word_panels.word_contract(node, operands[0]) or stacks.contract(node, *operands)
            return [product or panels.contract(node, *operands)]
        if node.op is OPS["decoding_contract"]:
            return word_panels.contract(node, operands)
        if node.op is OPS["gather"]:
            return word_panels.gather(node, operands)
        return layouts.emit(node, operands)

    rewriter.translate(rule)
    return rewriter.finish()


def _laid_out(graph: Graph, invariant: Container[Value], slabs: Slabs) -> Graph:
    # Panels that are shared with a gather are padded instead.
    tied = tied_products(graph)
    peeled = peel(graph, {node: rest for node, rest in ragged_columns(graph).items() if node not in tied})
    invariant = {new for old, new in zip(graph.inputs, peeled.inputs, strict=True) if old in invariant}
    graph = _arranged(peeled, invariant, slabs)
    return peel(graph, ragged_rows(graph))


def simplify(graph: Graph) -> Graph:
    """Return an equivalent graph of fewer and simpler nodes. Bodies are left without constants, which they capture."""
    graph = prune(graph)
    if has_control(graph):
        graph = prune(with_bodies(lambda each: sink_decoding(batch_scans(each)))(graph))
    graph = _decomposed(graph)
    return _laid_out(without_unread_rows(prune(graph)), (), Slabs())
