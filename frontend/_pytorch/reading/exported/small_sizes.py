"""Finds whether a model's program is also right where a size that varies is 1 or 0.

Export follows the model's Python as if no such size were below 2, and keeps no record of a branch like
`if length > 1`. Most of those only skip work, so to refuse them all would cost every transformer its single tokens.
Instead, the model and its program are both run in PyTorch at those sizes.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from gradkiln._pytorch.exported.signature import Condition, Root, Signature
from gradkiln._pytorch.formulas import value_of
from gradkiln._pytorch.graph import Formula
from gradkiln._pytorch.reading.exported.trials import Trial


def _objection(trial: Trial, roots: Sequence[Root], value: int) -> str | None:
    """Say why the program must not run where some symbols have a value, if there is a reason."""
    symbols = trial.usual | {root.symbol: value for root in roots}
    with contextlib.suppress(ArithmeticError):
        if all(value_of(condition.holds, symbols) for condition in trial.signature.conditions):
            difference = trial.difference(symbols)
            # If the two differ at the example's own sizes too, as by their random draws, size is not the cause.
            return None if difference is None or trial.difference(trial.usual) else difference
    return None


def _narrowed(trial: Trial, root: Root) -> Root:
    for value in (1, 0):
        if root.lowest <= value and (objection := _objection(trial, [root], value)):
            return root._replace(lowest=value + 1, reason=f"at {root.factor * value + root.constant}, {objection}")
    return root


def without_wrong_sizes(trial: Trial) -> Signature:
    """Return a signature that refuses the sizes below 2 at which a module and its exported program differ."""
    roots, conditions = tuple(_narrowed(trial, root) for root in trial.signature.roots), trial.signature.conditions
    small = [root for root in roots if root.lowest <= 1]
    if len(small) > 1 and (objection := _objection(trial, small, 1)):
        holds = Formula("StrictGreaterThan", (Formula("Max", tuple(root.symbol for root in small)), 1))
        text = " or ".join(f"{root.source} > {root.factor + root.constant}" for root in small)
        conditions += (Condition(holds, f"{text} (otherwise {objection})"),)
    return dataclasses.replace(trial.signature, roots=roots, conditions=conditions)
