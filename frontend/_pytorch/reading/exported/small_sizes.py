"""Finds whether a model's program is also right where a size that varies is 1 or 0.

Export follows the model's Python as if no such size were below 2, and keeps no record of a branch like
`if length > 1`. Most of those only skip work, so to refuse them all would cost every transformer its single tokens.
Instead, the model and its program are both run in PyTorch at those sizes.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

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


def _limits(trial: Trial, group: Sequence[Root], value: int) -> Iterator[Root | Condition]:
    """Yield narrower roots and new conditions for some symbols that are equal in the examples.

    Those may be one size that export has not tied, such as the batch of tokens and that of their mask.
    """
    together = _objection(trial, group, value)
    alone = [together] if len(group) == 1 else [_objection(trial, [root], value) for root in group]
    for root, objection in zip(group, alone, strict=True):
        if objection and together:
            yield root._replace(lowest=value + 1, reason=f"at {_size(root, value)}, {objection}")
        elif objection:
            yield _not_alone(root, group, value, objection)
    if together and not any(alone):
        yield _not_all(group, value, together)


def _with(signature: Signature, limit: Root | Condition) -> Signature:
    if isinstance(limit, Condition):
        return dataclasses.replace(signature, conditions=(*signature.conditions, limit))
    roots = tuple(limit if root.symbol == limit.symbol else root for root in signature.roots)
    return dataclasses.replace(signature, roots=roots)


def without_wrong_sizes(trial: Trial) -> Signature:
    """Return a signature that refuses the sizes below 2 at which a module and its exported program differ."""
    signature = trial.signature
    for value in (1, 0):
        groups = collections.defaultdict(list)
        for root in signature.roots:
            if root.lowest <= value:
                groups[trial.usual[root.symbol]].append(root)
        limits = [limit for group in groups.values() for limit in _limits(trial, group, value)]
        small = [root for group in groups.values() for root in group]
        if value and len(groups) > 1 and not limits and (objection := _objection(trial, small, value)):
            limits.append(_not_all(small, value, objection))
        signature = functools.reduce(_with, limits, signature)
    return signature
