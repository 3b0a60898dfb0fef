"""Moves the arithmetic on an optimizer's numbers from Python into the graph, where C can run it too.

Each number becomes a float64 of the state. What Python decided from one becomes a check.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from gradkiln._capture.recording.scalars import Step, SymbolicScalar
from gradkiln._core.settings import Settings
from gradkiln.aot._state import State
from gradkiln.ir.graph import Builder, Symbol
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import F64, I64, TensorType

_NUMBER = TensorType(F64, ())
# The op for each function and number of operands.
_ARITHMETIC: dict[tuple[Callable[..., Any], int], str] = {
    **{(getattr(operator, name), 2): name for name in ("add", "sub", "mul", "pow")},
    **{(getattr(operator, name), 1): name for name in ("neg", "abs")},
    **{(getattr(math, name), 1): name for name in ("sqrt", "exp", "log", "sin", "cos")},
    (operator.truediv, 2): "div",
    (math.pow, 2): "pow",
}
_CONDITIONS: dict[Callable[..., Any], Callable[..., Symbol]] = {
    **{function: function for function in (operator.lt, operator.le, operator.gt, operator.ge)},
    operator.eq: Symbol.eq,
    operator.ne: lambda a, b: ~a.eq(b),
    bool: lambda a: ~a.eq(0),
}


class Arithmetic:
    """The numbers of one entry point. `inputs` are by their block, and Python has `decided` something from some."""

    def __init__(self, builder: Builder, state: State) -> None:
        self._builder, self._state = builder, state
        self.inputs: dict[int, Symbol] = {}
        self.decided: set[int] = set()
        # Each open number, and the blocks that it comes from.
        self._open: dict[int, tuple[Symbol, frozenset[int]]] = {}

    def input(self, block: int) -> Symbol:
        """Return a setting as the call finds it."""
        if block not in self.inputs:
            value = self._builder.graph.add_input(_NUMBER, list(self._state.blocks)[block])
            self.inputs[block] = Symbol(self._builder, value)
        return self.inputs[block]

    def symbol(self, number: Any) -> Symbol:
        """Return an open or a plain number."""
        if type(number) is SymbolicScalar:
            return self._open[id(number)][0]
        return self._builder.emit(OPS["full"], (), {"type": _NUMBER, "value": float(number)})[0]

    def _require(self, holds: Symbol, blocks: frozenset[int]) -> None:
        self.decided |= blocks
        names = list(self._state.blocks)
        values = " and ".join(f"{names[b]} was {self._state.blocks[names[b]].item():g}" for b in sorted(blocks))
        message = f"Python code chose this program because {values}; put that back, or export again with the new value"
        zero = holds.full(0, TensorType(I64, ()))
        holds.emit("check", [holds, zero], {"error": "RuntimeError", "message": message})

    def add(self, step: Step) -> None:
        """Repeat a step of the trace."""
        function, operands, result, _ = step
        if isinstance(operands[0], Settings):
            if type(result) is SymbolicScalar:
                block = self._state.setting(*operands)
                self._open[id(result)] = self.input(block), frozenset([block])
            return
        live = [operand for operand in operands if type(operand) is SymbolicScalar]
        blocks = frozenset[int]().union(*(self._open[id(operand)][1] for operand in live))
        first, *others = map(self.symbol, operands)
        if function in _CONDITIONS:
            holds = _CONDITIONS[function](first, *others)
            self._require(holds if result else ~holds, blocks)
        elif type(result) is SymbolicScalar and (function, len(operands)) in _ARITHMETIC:
            self._open[id(result)] = first.apply(_ARITHMETIC[function, len(operands)], *others), blocks
        else:
            for operand in live:
                self._require(self.symbol(operand).eq(operand.value), self._open[id(operand)][1])
            if type(result) is SymbolicScalar:
                self._open[id(result)] = self.symbol(result.value), frozenset()
