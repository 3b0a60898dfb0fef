"""Symbolic scalars: the Python numbers that vary from call to call, and the arithmetic on them.

They start as sizes, as numbers among the arguments, as an optimizer's settings and as a scheduler's counters. Integer
arithmetic on sizes gives sizes (`integers.py`). Any other operation is a *step* (`steps.py`), which each call repeats
in Python, and whose result is an input of the graph if tensors use it. What traced code learns about a number, by
comparing or converting it, becomes a fact or a guard.

An export has no Python, so its graph computes the steps. `formulas.py` says which of those on sizes it can.
"""

from gradkiln._capture.recording.scalars.scalar import SymbolicScalar, can_be_symbolic
from gradkiln._capture.recording.scalars.steps import Step, SymbolicScalars

__all__ = ["Step", "SymbolicScalar", "SymbolicScalars", "can_be_symbolic"]
