"""Finds the values whose elements decide a shape or a branch.

Such a value is worked out while tracing, from constants and sizes, unless it is *data*: computed from a weight, from a
random number, or from an input that is a tensor. Data gives a size from data, or a branch that each call takes anew.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gradkiln.onnx._graph import Body, Use
from gradkiln.onnx._operators import RANDOM
from gradkiln.onnx._shape_arithmetic import HAS_RULES

# An input that reaches one of these is best given as an array.
NUMBERS = frozenset({Use.KNOWN, Use.INTS, Use.SIZES, Use.AXES, Use.BOUNDS})
# These are worth a fact about sizes.
DECISIONS = NUMBERS | {Use.DECISION}
# A model is compiled for the values of an input that reaches one of these, if it is given as an array.
ALL = DECISIONS | {Use.SELECTION}


def _spread(body: Body, data: set[str]) -> None:
    """Add all that is computed from data. What a loop gives to its body counts as data."""
    data.update(body.inputs)
    for node in body.nodes:
        for branch in node.branches:
            _spread(branch, data)
        if node.op in RANDOM or any(name in data for name, use in node.reads() if use is not Use.TYPE):
            data.update(filter(None, node.outputs))


def _collect(body: Body, uses: Collection[Use], data: set[str], found: set[str]) -> None:
    for node in reversed(body.nodes):
        is_needed, is_data = not found.isdisjoint(node.outputs), not data.isdisjoint(node.outputs)
        for branch in node.branches:
            if is_needed and not is_data:
                found.update(branch.outputs)
            _collect(branch, uses, data, found)
        for name, use in zip(node.inputs, node.uses, strict=True):
            if name in data:
                # Data is followed only as far as sizes from it could be.
                decides = use in NUMBERS or (is_needed and node.op in HAS_RULES)
            else:
                decides = use in uses or (is_needed and not is_data and use is not Use.TYPE)
            if name and decides:
                found.add(name)


def deciding_values(body: Body, tensors: Iterable[str], uses: Collection[Use]) -> set[str]:
    """Return the values that nodes take in one of these ways, and all that those are computed from.

    `tensors` are the inputs and the weights that are data.
    """
    data, found = set(tensors), set[str]()
    _spread(body, data)
    _collect(body, uses, data, found)
    return found
