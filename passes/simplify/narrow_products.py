"""Turns products and convolutions whose operands both come from narrow data into contractions of that data.

With scales and zero points that are constant along the `n` terms of each sum,

    sum(sa (a - za) * sb (b - zb))  =  sa sb (sum(a b) - za (sum(b) - n zb) - zb sum(a))

so the GEMM multiplies bytes, exactly, and the rest is its epilogue. The sums of a frozen weight are folded, and those
of the other operand are needed only if the weight has zero points. Activations become unsigned and weights signed, as
x86 multiplies them. Other targets adapt within the microkernel, so that packed weights are alike for all.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from gradkiln.ir.graph import Node, Symbol
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS, channels_last, winograd
from gradkiln.ir.ops.channels_last import Windows
from gradkiln.ir.ops.products import as_columns, as_rows
from gradkiln.ir.sizes import Dim, possible
from gradkiln.ir.types import F32, I8, I32, U8, Shape
from gradkiln.passes.simplify.absorbing import Absorber
from gradkiln.passes.simplify.codes import Codes, Tracer, with_sign
from gradkiln.passes.simplify.movement import fill_of
from gradkiln.passes.simplify.requantizing import Requantized

# Up to so many terms, no sum of products of centred bytes leaves the range of int32.
_MOST_TERMS = 2**31 // 255**2
_CONVOLUTIONS: dict[Op, Callable[[Symbol, Symbol, Shape, Windows], Symbol]] = {
    OPS["conv"]: channels_last.response,
    OPS["conv_image"]: channels_last.image_gradient,
    OPS["conv_filters"]: channels_last.filters_gradient,
}


def _integer_contraction(a: Codes, b: Codes, depth: int) -> Symbol:
    rank = len(a.codes.shape) - depth

    def for_results(x: Symbol) -> Symbol:
        return x.reshape(x.shape[:rank])

    def total(x: Codes) -> Symbol:
        return for_results(x.codes.cast(I32).sum(range(rank, rank + depth)))

    sums, terms = a.codes.contract(b.codes, depth), math.prod(a.codes.shape[rank:])
    a_zeros, b_zeros = (for_results(x.zeros).cast(I32) for x in (a, b))
    if fill_of(a_zeros) != 0:
        sums -= a_zeros * (total(b) - b_zeros * terms)
    if fill_of(b_zeros) != 0:
        sums -= b_zeros * total(a)
    return sums.cast(F32) * (for_results(a.scales) * for_results(b.scales)) if a.scales and b.scales else sums


def _windows(node: Node) -> Windows:
    return Windows(*(node.attrs[name] for name in Windows._fields))


class NarrowProducts:
    """The rules for the graph that an absorber rewrites."""

    def __init__(self, absorber: Absorber) -> None:
        self._symbols, self._uses = absorber.symbols, absorber.uses
        self._tracer = Tracer(absorber.symbols, absorber.encodings)
        self._requantized: dict[Node, Requantized] = {}
        # The products that became integer ones.
        self._of_bytes: set[Node] = set()
        # The nodes that depend on one with scales, and so differ from eager mode in rounding anyway.
        self._rounded: set[Node | None] = set()

    def emit(self, node: Node, operands: list[Symbol]) -> Symbol | None:
        """Return what stands for a node, if a rule applies."""
        if self._rounded and any(value.node in self._rounded for value in node.inputs):
            self._rounded.add(node)
        if node.op is OPS["quantize"]:
            return self._quantize(node, operands[0], operands[2])
        if node.op is OPS["add"] and node in self._rounded:
            return self._residual(node, operands)
        if node.op is OPS["dequantize"]:
            return self._unsigned(node, *operands)
        if (node.op is not OPS["matmul"] and node.op not in _CONVOLUTIONS) or node.types[0].is_empty:
            return None
        if product := self._integer_convolution(node) if node.op in _CONVOLUTIONS else self._integer_matmul(node):
            self._of_bytes.add(node)
            if product.dtype is F32:
                self._rounded.add(node)
            return product
        if node.op in _CONVOLUTIONS:
            return self._bfloat16_convolution(node, operands)
        narrow = self._bfloat16_matrices(node)
        return narrow and as_rows(narrow[0]).contract(as_columns(narrow[1]))

    def factors(self, matmul: Node) -> tuple[Symbol, Symbol] | None:
        """Return the matrices whose contraction a `matmul` is, unless it needs an epilogue too."""
        a, b = (self._symbols[value] for value in matmul.inputs)
        return None if matmul in self._of_bytes else self._bfloat16_matrices(matmul) or (a, b)

    def _quantize(self, node: Node, x: Symbol, zeros: Symbol) -> Symbol | None:
        if (scale := self._tracer.scale(node)) is None:
            return None
        if codes := self._tracer.moved_codes(node, scale):
            return codes
        if node not in self._rounded:
            return None
        self._requantized[node] = Requantized.of(x, scale, zeros)
        return self._requantized[node].codes(zeros.dtype)

    def _residual(self, node: Node, operands: list[Symbol]) -> Symbol | None:
        """Add a value that is quantised only to be dequantised for this sum. It stays in registers, and in floats."""
        found = []
        for place, value in enumerate(node.inputs):
            dequantize = value.node if value.node and value.node.op is OPS["dequantize"] else None
            quantize = dequantize and dequantize.inputs[0].node
            if not dequantize or not quantize or quantize not in self._requantized:
                continue
            if self._uses[value] == self._uses[dequantize.inputs[0]] == 1 and self._tracer.undoes(dequantize, quantize):
                found.append((quantize.serial, place, quantize))
        if not found:
            return None
        # Only the later of two products can share a kernel with the sum. The earlier stores its codes.
        _, place, quantize = max(found)
        return operands[1 - place] + self._requantized[quantize].dequantized()

    def _unsigned(self, node: Node, codes: Symbol, scales: Symbol, zeros: Symbol) -> Symbol | None:
        """Read signed activations as a product would, so that a residual connection needs no second copy of them."""
        producer = node.inputs[0].source()[0].node
        if not producer or producer.op is not OPS["quantize"] or codes.dtype is not I8 or codes.is_constant:
            return None
        if node.attrs["bits"] != 8:
            return None
        return with_sign(codes, U8).apply("dequantize", scales, with_sign(zeros, U8), bits=8)

    def _bfloat16(self, node: Node) -> tuple[Symbol, Symbol] | None:
        a = self._tracer.bfloat16(node.inputs[0])
        b = a and self._tracer.bfloat16(node.inputs[1])
        return (a, b) if a and b else None

    def _bfloat16_matrices(self, node: Node) -> tuple[Symbol, Symbol] | None:
        # A single row is bound by reading the weight, and is left to the kernels that decode it.
        return self._bfloat16(node) if possible(node.types[0].shape[-2] > 1) else None

    def _bfloat16_convolution(self, node: Node, widened: list[Symbol]) -> Symbol | None:
        narrow, windows, size = self._bfloat16(node), _windows(node), node.attrs["size"]
        # Groups are mostly depthwise, and make no GEMM.
        if not narrow or windows.groups > 1:
            return None
        if node.op is not OPS["conv_filters"]:
            image, filters = widened
            if node.op is OPS["conv_image"]:
                image, filters = filters, image.permute((1, 0, *range(2, len(image.shape))))
            # Winograd's transforms save more than words do, but would widen a frozen weight.
            if not any(x.is_constant for x in narrow) and winograd.best_side(image, filters, size, windows):
                return None
        return _CONVOLUTIONS[node.op](*narrow, size, windows)

    def _bytes(self, node: Node, terms: Dim) -> tuple[Codes, Codes] | None:
        """Return both operands as codes of opposite signs. A sum in int32 may wrap, but one of floats must not."""
        if node.types[0].dtype is not I32 and possible(terms > _MOST_TERMS):
            return None
        left, right = node.inputs
        a = self._tracer.codes(left, U8)
        b = a and self._tracer.codes(right, I8)
        if a and b and a.codes.is_constant and not b.codes.is_constant:
            a, b = self._tracer.codes(left, I8), self._tracer.codes(right, U8)
        return (a, b) if a and b else None

    def _integer_matmul(self, node: Node) -> Symbol | None:
        operands, rank = self._bytes(node, node.inputs[0].type.shape[-1]), len(node.types[0].shape)
        if not operands:
            return None
        a, b = operands
        if not (a.is_uniform(range(rank - 1, rank)) and b.is_uniform(range(rank - 2, rank - 1))):
            return None
        return _integer_contraction(a.each(as_rows), b.each(as_columns), 1)

    def _integer_convolution(self, node: Node) -> Symbol | None:
        features, *terms = node.inputs[1].type.shape
        operands = self._bytes(node, math.prod(terms)) if node.op is OPS["conv"] else None
        if not operands or not all(x.is_uniform(range(1, len(terms) + 1)) for x in operands):
            return None
        (image, filters), windows, size = operands, _windows(node), node.attrs["size"]
        patches = channels_last.patches(image.codes, tuple(terms[1:]), size, windows, border=image.zeros)
        ones = (1,) * (len(patches.shape) - 1)
        a = image.each(lambda x: patches if x is image.codes else x.reshape((x.shape[0], *ones)))
        b = filters.each(lambda x: channels_last.grouped(x.broadcast((features, *x.shape[1:])), windows.groups))
        sums = _integer_contraction(a, b, len(terms))
        return channels_last.channels_first(sums.reshape((patches.shape[0], *size, features)))
