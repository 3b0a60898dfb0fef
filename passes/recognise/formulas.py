"""Layer norm, GELU and softmax, as people and exporters spell them out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from gradkiln.ir.graph import Symbol
from gradkiln.ir.sizes import is_symbolic
from gradkiln.passes.recognise.terms import Match, Product, Term, is_near, scaled, shifted


def _applied(op: str, x: Term, **attrs: int) -> Match:
    return Match([x], lambda new: new(x).apply(op, **attrs))


def _mean(term: Term) -> tuple[Term, tuple[int, ...]] | None:
    coefficient, above, below = Product.of(term)
    found = above[0].reduced("sum") if len(above) == 1 else None
    if not found:
        return None
    count = math.prod(term.shape[axis] for axis in found[1])
    if is_symbolic(count):
        return found if coefficient == len(below) == 1 and below[0].is_size(count) else None
    return found if not below and is_near(coefficient, 1 / count, term) else None


def _centred(term: Term) -> tuple[Term, tuple[int, ...]] | None:
    """Return `x` and the axes, if the term is `x` less its mean over them."""
    pair = term.operands("sub")
    found = _mean(pair[1]) if pair else None
    return found if found and found[0].is_like(pair[0]) else None


def _is_biased_variance(term: Term, centred: Term, x: Term, axes: tuple[int, ...]) -> bool:
    """Whether the term is the variance of `x` over `axes`: by the op, or as the mean square of `centred`."""
    if squares := _mean(term):
        factors = squares[0].operands("mul")
        return bool(factors) and squares[1] == axes and all(map(centred.is_like, factors))
    (wide,) = term.operands("cast") or [term]
    if not (wide.node and (found := wide.reduced("variance"))):
        return False
    return (
        found[0].is_like(x) and found[1] == axes and wide.node.attrs["freedom"] == math.prod(x.shape[a] for a in axes)
    )


def _normalization(centred: Term, deviation: Term) -> tuple[Term, tuple[int, ...], float] | None:
    """Return `x`, the axes and `eps`, if the terms are `x - mean` and `sqrt(variance + eps)`."""
    root = deviation.operands("sqrt")
    padded = shifted(root[0]) if root else None
    found = _centred(centred) if padded else None
    if not (padded and found):
        return None
    eps, variance = padded
    return (*found, eps) if eps >= 0 and _is_biased_variance(variance, centred, *found) else None


def layer_norm(term: Term) -> Match | None:
    """Find `(x - mean) / sqrt(variance + eps)` over any axes, perhaps times a weight."""
    coefficient, above, below = Product.of(term)
    if coefficient != 1 or len(below) != 1 or len(above) not in (1, 2):
        return None
    for centred, *weight in itertools.permutations(above):
        if found := _normalization(centred, below[0]):
            return _normalized(*found, weight)
    return None


def _normalized(x: Term, axes: tuple[int, ...], eps: float, weight: list[Term]) -> Match:
    def build(new: Callable[[Term], Symbol]) -> Symbol:
        normal = new(x).apply("normalize", axes=axes, eps=eps)
        return normal * new(weight[0]) if weight else normal

    return Match([x, *weight], build)


def gelu(term: Term) -> Match | None:
    """Find `x * (1 + erf(x / sqrt(2))) / 2`."""
    coefficient, above, below = Product.of(term)
    if len(above) != 2 or below:
        return None
    for x, gate in itertools.permutations(above):
        if not (found := shifted(gate)):
            continue
        height, curve = scaled(found[1])
        if (inner := curve.operands("erf")) and height == found[0] and coefficient * height == 0.5:
            slope, argument = scaled(inner[0])
            if is_near(slope, math.sqrt(0.5), term) and argument.is_like(x):
                return _applied("gelu", x)
    return None


def _first_largest(term: Term) -> tuple[Term, tuple[int, ...]] | None:
    """Find `x.max(axis).values`, which gathers at the least index where `x` is its maximum or NaN."""
    node = term.spread_from("gather")
    if not node or node.inputs[0].type.shape != term.shape or not (index := Term.of(node.inputs[1]).spread_from("min")):
        return None
    x, axis = Term.of(node.inputs[0]), node.attrs["axis"]
    choice = Term.of(index.inputs[0]).operands("where")
    wins = choice[0].operands("or") if choice else []
    equal = wins[0].operands("eq") if wins else []
    if not equal:
        return None
    steps = tuple(int(a == axis) for a in range(len(x.shape)))
    counts = choice[1].is_like(Term(choice[1].root, x.layout._replace(strides=steps, offset=0)))
    is_index = counts and choice[1].is_made_by("iota") and choice[2].is_size(x.shape[axis])
    is_nan = [side for same in wins[1].operands("not") for side in same.operands("eq")]
    found = equal[1].reduced("max")
    if is_index and is_nan and found and found[1] == index.attrs["axes"] == (axis,):
        return found if all(x.is_like(other) for other in (found[0], equal[0], *is_nan)) else None
    return None


def _below_largest(term: Term, total: Term) -> tuple[Term, int] | None:
    """Return `x` and the axis, if `term` is `x` less its maximum along it, and `total` the sum of the powers of that.

    Without the maximum the formula overflows, so it is not a softmax.
    """
    pair = term.operands("sub")
    summed = total.reduced("sum")
    if not (pair and summed):
        return None
    x, subtracted = pair
    powers, axes = summed
    largest = subtracted.reduced("max") or _first_largest(subtracted)
    exponent = powers.operands("exp")
    if len(axes) != 1 or not (largest and exponent):
        return None
    fits = largest[1] == axes and largest[0].is_like(x) and term.is_like(exponent[0])
    return (x, axes[0]) if fits else None


def softmax_operand(term: Term) -> tuple[Term, int] | None:
    """Return the operand and the axis, if the term is a softmax, whole or spelled out."""
    if (node := term.spread_from("softmax")) and node.types[0].shape == term.shape:
        return Term.of(node.inputs[0]), node.attrs["axis"]
    coefficient, above, below = Product.of(term)
    exponent = above[0].operands("exp") if coefficient == len(above) == len(below) == 1 else []
    return _below_largest(exponent[0], below[0]) if exponent else None


def _along(op: str, found: tuple[Term, int] | None) -> Match | None:
    return _applied(op, found[0], axis=found[1]) if found else None


def softmax(term: Term) -> Match | None:
    """Find `exp(x - max) / sum(exp(x - max))`."""
    return _along("softmax", softmax_operand(term))


def log_softmax(term: Term) -> Match | None:
    """Find `(x - max) - log(sum(exp(x - max)))`."""
    lowered, logarithm = term.operands("sub")
    total = logarithm.operands("log")
    return _along("log_softmax", _below_largest(lowered, total[0]) if total else None)
