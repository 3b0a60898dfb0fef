"""Decomposition, constant folding, common subexpressions, dead code and the choice of layouts.

The first sweep rewrites node by node. The second makes the choices that need the whole simplified graph. Loops
of awkward lengths are peeled: a GEMM's before its weights are laid out, and a reduction's once its layout is known.

Every rewrite is exact for NaN, infinities and signed zeros, apart from sums, contractions and the requantising of their
results. Afterwards there is no composite op, no view of a view, and no work on tensors that are provably empty.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.ir.graph import Graph, Node, Symbol
from gradkiln.ir.ops import OPS
from gradkiln.passes.simplify.absorbing import Absorber
from gradkiln.passes.simplify.interning import Slabs
from gradkiln.passes.simplify.layouts import Layouts
from gradkiln.passes.simplify.narrow_products import NarrowProducts
from gradkiln.passes.simplify.peeling import peel
from gradkiln.passes.simplify.products import Panels, ragged_columns, transposed_product
from gradkiln.passes.simplify.rewriter import Rewriter
from gradkiln.passes.simplify.split_k import ragged_rows
from gradkiln.passes.simplify.stacking import Stacks
from gradkiln.passes.simplify.word_panels import WordPanels, tied_products


def _decomposed(graph: Graph) -> Graph:
    rewriter = Absorber(graph)
    narrow_products = NarrowProducts(rewriter)

    def rule(node: Node, operands: list[Symbol]) -> Sequence[Symbol] | None:
        if result := narrow_products.emit(node, operands):
            return [result]
        return transposed_product(node, narrow_products.factors, rewriter.uses)

    rewriter.translate(rule)
    return rewriter.finish()


def _arranged(graph: Graph) -> Graph:
    # What this sweep folds is the final form of the weights.
    rewriter = Rewriter(graph, Slabs().take)
    layouts, panels, stacks = Layouts(graph), Panels(graph), Stacks(graph, rewriter.uses)
    word_panels = WordPanels(graph, rewriter)

    def rule(node: Node, operands: list[Symbol]) -> Sequence[Symbol] | None:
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


def simplify(graph: Graph) -> Graph:
    """Return an equivalent graph of fewer and simpler nodes."""
    graph = _decomposed(graph.without_dead_code())
    # Panels that are shared with a gather are padded instead.
    tied = tied_products(graph)
    graph = _arranged(peel(graph, {node: rest for node, rest in ragged_columns(graph).items() if node not in tied}))
    return peel(graph, ragged_rows(graph))
