"""Attention that is spelled out as a product, masks, a softmax and another product, becomes FlashAttention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradkiln.ir.graph import Symbol
from gradkiln.ir.layout import compose, dense
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.attention import is_tiled
from gradkiln.ir.types import Shape, TensorType
from gradkiln.passes.recognise.formulas import softmax_operand
from gradkiln.passes.recognise.masks import mask_elements
from gradkiln.passes.recognise.terms import Match, Term, scaled

# A score that is replaced by this or less has no weight beside any other.
_HIDING = -1e9
_MOST_STEPS = 8
_New = Callable[[Term], Symbol]


class _Bias(NamedTuple):
    """A term that is added to the scores, times a factor."""

    term: Term
    factor: float


class _Mask(NamedTuple):
    """Scores are replaced by `fill` where the term is `hides`."""

    term: Term
    hides: bool
    fill: float


class _Scores(NamedTuple):
    """`a @ b * scale`, and what is then done to it."""

    a: Term
    b: Term
    scale: float
    changes: tuple[_Bias | _Mask, ...]


def _scores(term: Term, factor: float = 1, steps: int = _MOST_STEPS) -> _Scores | None:
    """Take scores apart, which are yet to be multiplied by `factor`. Their batch axes may be reshaped on the way."""
    coefficient, inner = scaled(term)
    whole, factor = inner.whole(2), factor * coefficient
    if not (steps and whole and whole.node and factor > 0):
        return None
    if whole.node.op is OPS["matmul"]:
        a, b = map(Term.of, whole.node.inputs)
        return _Scores(a, b, factor, ())
    options: list[tuple[Term, _Bias | _Mask]] = []
    if pair := whole.operands("add"):
        options = [(rest, _Bias(other, factor)) for rest, other in (pair, pair[::-1])]
    elif pair := whole.operands("sub"):
        options = [(pair[0], _Bias(pair[1], -factor))]
    elif choice := whole.operands("where"):
        for hides, filled, rest in ((True, choice[1], choice[2]), (False, choice[2], choice[1])):
            if (fill := filled.number()) is not None and fill * factor <= _HIDING and (factor == 1 or math.isinf(fill)):
                options.append((rest, _Mask(choice[0], hides, fill)))
    for rest, change in options:
        if found := _scores(rest, factor, steps - 1):
            return found._replace(changes=(*found.changes, change))
    return None


def _unguarded(term: Term) -> Term | None:
    """Return the weights in `where(isnan(weights), 0, weights)`, with which PyTorch exports its own attention."""
    choice = term.operands("where")
    sides = [side for same in choice[0].operands("not") for side in same.operands("eq")] if choice else []
    return choice[2] if sides and choice[1].number() == 0 and all(map(choice[2].is_like, sides)) else None


def _is_causal(change: _Bias | _Mask) -> bool:
    """Whether a change is known to hide from each query just the keys that come after it."""
    array = mask_elements(change.term)
    if array is None:
        return False
    visible = np.tri(*array.shape[-2:], dtype=np.bool_)
    if isinstance(change, _Mask):
        return bool(((array != change.hides) == visible).all())
    return change.factor == 1 and bool(np.where(visible, array == 0, array <= _HIDING).all())


def _in_frame(term: Term, frame: Shape, new: _New) -> Symbol:
    """Return a term of the scores' size with the axes of `frame`, and if possible without its repeats."""
    layout = compose(dense(frame), term.layout)
    return new(Term(term.root, layout.without_repeats())) if layout else new(term).reshape(frame)


def _attend(scores: _Scores, values: Term, causal: bool, is_guarded: bool, new: _New) -> Symbol:
    """Emit the op, with all masks and biases as one bias. `is_guarded` says that weights of NaN were replaced by 0."""
    (queries, width), keys = scores.a.shape[-2:], scores.b.shape[-1]
    frame = max((c.term.shape for c in scores.changes), key=len, default=(*scores.a.shape[:-1], keys))
    batch = frame[:-2]
    a_scale, a = scaled(scores.a)
    b_scale, b = scaled(scores.b)
    q, k = new(a).reshape((*batch, queries, width)), new(b).transposed().reshape((*batch, keys, width))
    bias: Symbol | None = None
    for change in scores.changes:
        x = _in_frame(change.term, frame, new)
        if isinstance(change, _Bias):
            bias = x * change.factor if bias is None else bias + x * change.factor
            continue
        hidden = x if change.hides else ~x
        if math.isfinite(change.fill):
            # A query whose keys are all hidden has equal scores, and weighs them all alike.
            is_blind = hidden.reduce("min", [-1])
            q, hidden = is_blind.where(0, q), hidden & ~is_blind
        bias = hidden.where(-math.inf, x.full(0, TensorType(q.dtype, x.shape)) if bias is None else bias)
    if bias is not None and not is_guarded:
        # A softmax over nothing but minus infinity is NaN, where the op gives 0.
        bias = bias.reduce("max", [-1]).eq(-math.inf).where(math.nan, bias)
    v = new(values).reshape((*batch, *values.shape[-2:]))
    operands = q, k, v, *([] if bias is None else [bias.broadcast(frame)])
    scale = float(scores.scale * a_scale * b_scale)
    y, statistics = q.emit("attention", operands, {"scale": scale, "causal": causal})
    if not is_guarded:
        return y
    # A softmax is NaN in a whole row or nowhere in it, and the factor that scales the row tells which.
    has_weights = statistics.narrow(len(batch), 1, 1).transposed() < math.inf
    return has_weights.where(y, (v * 0).sum([-2]))


def attention(term: Term) -> Match | None:
    """Find `softmax(q @ k.mT * scale + bias) @ v`, with any number of biases and masks."""
    assert term.node is not None
    weights, values = map(Term.of, term.node.inputs)
    unguarded = _unguarded(weights)
    whole = (unguarded or weights).whole(2)
    found = softmax_operand(whole) if whole else None
    if not found:
        return None
    logits, axis = found
    scores = _scores(logits) if axis == len(logits.shape) - 1 else None
    if not scores:
        return None
    changes = scores.changes
    is_exact = all(isinstance(c, _Bias) or math.isinf(c.fill) for c in changes)
    # A finite fill stands for a hidden key only if nothing else can hide the others.
    if not (is_exact or len(changes) == 1) or not is_tiled(scores.a.shape, values.shape):
        return None
    causal = len(changes) == 1 and _is_causal(changes[0])
    # A mask becomes a bias, through which a hidden NaN shows. The guard would then pass that row off as zeros.
    if unguarded and not causal and any(isinstance(change, _Mask) for change in changes):
        return None
    rest = scores._replace(changes=() if causal else changes)
    return Match(
        [scores.a, scores.b, values, *(change.term for change in changes)],
        lambda new: _attend(rest, values, causal, unguarded is not None, new).reshape(term.shape),
    )
