"""Lowers the arithmetic on an optimizer's hyperparameters and on sizes into the graph, where C can run it too.

Each hyperparameter becomes a float64 of the state. Where Python branched on one, the graph gets a `check` op in the
place of a guard.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from gradkiln._capture.recording.scalars import Step, SymbolicScalar, can_be_symbolic
from gradkiln._capture.recording.scalars.formulas import GRAPH_OPS
from gradkiln._core.settings import Settings
from gradkiln.aot._state import StateLayout
from gradkiln.ir.graph import Builder, Symbol
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import F64, I64, TensorType

_NUMBER = TensorType(F64, ())
_CONDITIONS: dict[Callable[..., Any], Callable[..., Symbol]] = {
    **{function: function for function in (operator.lt, operator.le, operator.gt, operator.ge)},
    operator.eq: Symbol.eq,
    operator.ne: lambda a, b: ~a.eq(b),
    bool: lambda a: ~a.eq(0),
}


class ScalarLowering:
    """Turns the symbolic scalars of one entry point into values of its graph."""

    def __init__(self, builder: Builder, state: StateLayout) -> None:
        self._builder, self._state = builder, state
        # The graph's input for each hyperparameter, by the number of its block.
        self.inputs: dict[int, Symbol] = {}
        # The blocks on whose values a check depends.
        self.specialized: set[int] = set()
        # By the `id` of each symbolic scalar: its value in the graph, and the blocks that it is computed from.
        self._lowered: dict[int, tuple[Symbol, frozenset[int]]] = {}

    def input(self, block: int) -> Symbol:
        """Return the value that a hyperparameter has when the call starts."""
        if block not in self.inputs:
            value = self._builder.graph.add_input(_NUMBER, list(self._state.blocks)[block])
            self.inputs[block] = Symbol(self._builder, value)
        return self.inputs[block]

    def symbol(self, number: Any) -> Symbol:
        """Return the graph's value for a symbolic scalar or a Python number."""
        if type(number) is SymbolicScalar and number.dim is None:
            return self._lowered[id(number)][0]
        if type(number) is SymbolicScalar:
            number = number.scalars.final_size(number)
        if is_symbolic(number):
            return self._builder.emit(OPS["full_symbolic"], (), {"type": _NUMBER, "value": number})[0]
        return self._builder.emit(OPS["full"], (), {"type": _NUMBER, "value": float(number)})[0]

    def _require(self, holds: Symbol, blocks: frozenset[int]) -> None:
        self.specialized |= blocks
        names = list(self._state.blocks)
        values = " and ".join(f"{names[b]} was {self._state.blocks[names[b]].item():g}" for b in sorted(blocks))
        message = f"Python code chose this program because {values}; put that back, or export again with the new value"
        zero = holds.full(0, TensorType(I64, ()))
        holds.emit("check", [holds, zero], {"error": "RuntimeError", "message": message})

    def lower(self, step: Step) -> None:
        """Emit the ops for one step of the trace's scalar arithmetic."""
        function, operands, result, *_ = step
        if isinstance(operands[0], Settings):
            if type(result) is SymbolicScalar:
                block = self._state.hyperparameter(*operands)
                self._lowered[id(result)] = self.input(block), frozenset([block])
            return
        if type(result) is SymbolicScalar and result.dim is not None:
            return
        symbolic = [operand for operand in operands if type(operand) is SymbolicScalar and operand.dim is None]
        blocks = frozenset[int]().union(*(self._lowered[id(operand)][1] for operand in symbolic))
        first, *others = map(self.symbol, operands)
        if function in _CONDITIONS:
            holds = _CONDITIONS[function](first, *others)
            self._require(holds if result else ~holds, blocks)
        elif (
            type(result) is SymbolicScalar and can_be_symbolic(result.value) and (function, len(operands)) in GRAPH_OPS
        ):
            op = GRAPH_OPS[function, len(operands)]
            self._lowered[id(result)] = first if op == "cast" else first.apply(op, *others), blocks
        else:
            # The IR has no such op, so the graph is specialized on the operands' values.
            for operand in symbolic:
                if operand.formula is None:
                    self._require(self.symbol(operand).eq(operand.value), self._lowered[id(operand)][1])
            if type(result) is SymbolicScalar:
                self._lowered[id(result)] = self.symbol(result.value), frozenset()
