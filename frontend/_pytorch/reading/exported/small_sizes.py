"""Finds whether a model's program is also right where a size that varies is 1 or 0.

Export follows the model's Python as if no such size were below 2, and keeps no record of a branch like
`if length > 1`. Most of those only skip work, so to refuse them all would cost every transformer its single tokens.
Instead, the model and its program are both run in PyTorch at those sizes.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Sequence

from gradkiln._pytorch.exported.signature import Condition, Root, Signature
from gradkiln._pytorch.formulas import value_of
from gradkiln._pytorch.graph import Formula, Symbol
from gradkiln._pytorch.reading.exported.trials import Trial


def _size(root: Root, value: int) -> int:
    return root.factor * value + root.constant


def _largest(roots: Sequence[Root]) -> Formula:
    return Formula("Max", tuple(root.symbol for root in roots))


def _not_all(roots: Sequence[Root], value: int, objection: str) -> Condition:
    text = " or ".join(f"{root.source} > {_size(root, value)}" for root in roots)
    return Condition(Formula("StrictGreaterThan", (_largest(roots), value)), f"{text} (otherwise {objection})")


def _not_alone(root: Root, group: Sequence[Root], value: int, objection: str) -> Condition:
    holds = Formula("GreaterThan", (root.symbol, Formula("Min", (_largest(group), value + 1))))
    others = " and ".join(other.source for other in group if other is not root)
    return Condition(holds, f"{root.source} > {_size(root, value)} or no less than {others} (otherwise {objection})")


def _axis(root: Root) -> str:
    return root.source.rpartition(".")[2]


class _Narrower:
    """Narrows `signature`, a finding at a time."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self.signature = trial, trial.signature

    def _symbols(self, roots: Sequence[Root], value: int) -> dict[Symbol, int]:
        return self._trial.usual | {root.symbol: value for root in roots}

    def _objection(self, roots: Sequence[Root], value: int) -> str | None:
        """Say why the program must not run where some symbols have a value, if a call could still give them that."""
        symbols = self._symbols(roots, value)
        if any(symbols[root.symbol] < root.lowest for root in self.signature.roots):
            return None
        with contextlib.suppress(ArithmeticError):
            if all(value_of(condition.holds, symbols) for condition in self.signature.conditions):
                difference = self._trial.difference(symbols)
                # If the two differ at the example's own sizes too, as by their random draws, size is not the cause.
                return None if difference is None or self._trial.difference(self._trial.usual) else difference
        return None

    def _require(self, condition: Condition) -> None:
        self.signature = dataclasses.replace(self.signature, conditions=(*self.signature.conditions, condition))

    def try_alone(self, root: Root, equals: Sequence[Root], value: int) -> None:
        """Try one symbol. `equals` are those that have its value in the examples.

        Some of those may be the same size, which export has not tied, as with the batch of tokens and that of their
        mask. Then it may be small when they are too.
        """
        if (objection := self._objection([root], value)) is None:
            return
        for group in [other for other in equals if _axis(other) == _axis(root)], equals:
            if len(group) > 1 and not self._trial.difference(self._symbols(group, value)):
                return self._require(_not_alone(root, group, value, objection))
        narrower = root._replace(lowest=value + 1, reason=f"at {_size(root, value)}, {objection}")
        roots = tuple(narrower if other.symbol == root.symbol else other for other in self.signature.roots)
        self.signature = dataclasses.replace(self.signature, roots=roots)

    def try_together(self, roots: Sequence[Root], value: int) -> None:
        """Try several symbols at once."""
        if len(roots) > 1 and (objection := self._objection(roots, value)):
            self._require(_not_all(roots, value, objection))


def without_wrong_sizes(trial: Trial) -> Signature:
    """Return a signature that refuses the sizes below 2 at which a module and its exported program differ."""
    narrower = _Narrower(trial)
    for value in (1, 0):
        groups = collections.defaultdict(list)
        for root in narrower.signature.roots:
            if root.lowest <= value:
                groups[trial.usual[root.symbol]].append(root)
        for group in groups.values():
            for root in group:
                narrower.try_alone(root, group, value)
            narrower.try_together(group, value)
        if value and len(groups) > 1:
            narrower.try_together([root for root in narrower.signature.roots if root.lowest <= value], value)
    return narrower.signature
