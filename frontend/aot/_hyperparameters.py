"""Lowers the arithmetic on an optimizer's hyperparameters and on sizes into the graph, where C can run it too.

Each hyperparameter becomes a float64 of the state. Where Python branched on one, the graph gets a `check` op in the
place of a guard. Arithmetic on sizes alone needs none, since tracing has made facts of all that it could fail on.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from gradkiln._capture.recording.scalars import Step, SymbolicScalar, can_be_symbolic
from gradkiln._capture.recording.scalars.formulas import GRAPH_OPS, depends_only_on_sizes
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
# Where these ops give infinity or NaN for finite operands, Python raises.
_PARTIAL = "div", "pow", "sqrt", "log", "exp"


class _Sources(NamedTuple):
    """What a number is computed from: some blocks of state, and perhaps sizes."""

    blocks: frozenset[int] = frozenset()
    has_sizes: bool = False


def _is_finite(number: Symbol) -> Symbol:
    return number.apply("abs") < math.inf


class ScalarLowering:
    """Turns the symbolic scalars of one entry point into values of its graph."""

    def __init__(self, builder: Builder, state: StateLayout) -> None:
        self._builder, self._state = builder, state
        # The graph's input for each hyperparameter, by the number of its block.
        self.inputs: dict[int, Symbol] = {}
        # The blocks on whose values a check depends.
        self.specialized: set[int] = set()
        # By the `id` of each symbolic scalar: its value in the graph, and what it is computed from.
        self._lowered: dict[int, tuple[Symbol, _Sources]] = {}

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

    def _sources(self, *numbers: Any) -> _Sources:
        scalars = [number for number in numbers if type(number) is SymbolicScalar]
        known = [self._lowered[id(scalar)][1] for scalar in scalars if scalar.dim is None]
        sizes = tuple(scalar.scalars.final_size(scalar) for scalar in scalars if scalar.dim is not None)
        blocks = frozenset[int]().union(*(sources.blocks for sources in known))
        return _Sources(blocks, is_symbolic(sizes) or any(sources.has_sizes for sources in known))

    def _names(self, sources: _Sources) -> list[str]:
        names = list(self._state.blocks)
        return [names[block] for block in sorted(sources.blocks)]

    def _check(self, holds: Symbol, message: str) -> None:
        zero = holds.full(0, TensorType(I64, ()))
        holds.emit("check", [holds, zero], {"error": "RuntimeError", "message": message})

    def _require(self, holds: Symbol, sources: _Sources) -> None:
        self.specialized |= sources.blocks
        values = " and ".join(f"{name} was {self._state.blocks[name].item():g}" for name in self._names(sources))
        advice = "put that back, or export again with the new value"
        if sources.has_sizes:
            values += " and the sizes were the example's"
            advice = "it would choose another for this call, so decide on tensors, as with where()"
        self._check(holds, f"Python code chose this program because {values}; {advice}")

    def _applied(self, op: str, operands: list[Symbol], result: SymbolicScalar, sources: _Sources) -> Symbol:
        """Return the result of an op. Sizes must not take it where float64 and Python disagree."""
        first, *others = operands
        value = first if op == "cast" else first.apply(op, *others)
        if sources.has_sizes and sources.blocks and op in _PARTIAL:
            holds = _is_finite(value)
            for operand in operands:
                holds |= ~_is_finite(operand)
            names = " and ".join(self._names(sources))
            self._check(holds, f"arithmetic on {names} and the sizes of this call has no finite result, in {op}")
        # An integer has no negative zero.
        return value + 0.0 if sources.has_sizes and type(result.value) is int else value

    def lower(self, step: Step) -> None:
        """Emit the ops for one step of the trace's scalar arithmetic."""
        function, operands, result, *_ = step
        if isinstance(operands[0], Settings):
            if type(result) is SymbolicScalar:
                block = self._state.hyperparameter(*operands)
                self._lowered[id(result)] = self.input(block), _Sources(frozenset([block]))
            return
        if type(result) is SymbolicScalar and result.dim is not None:
            return
        sources, values = self._sources(*operands), list(map(self.symbol, operands))
        if function in _CONDITIONS:
            holds = _CONDITIONS[function](*values)
            self._require(holds if result else ~holds, sources)
        elif (
            type(result) is SymbolicScalar and can_be_symbolic(result.value) and (function, len(operands)) in GRAPH_OPS
        ):
            op = GRAPH_OPS[function, len(operands)]
            self._lowered[id(result)] = self._applied(op, values, result, sources), sources
        else:
            # The IR has no such op, so the graph is specialized on the operands' values.
            for operand, value in zip(operands, values, strict=True):
                if type(operand) is SymbolicScalar and not depends_only_on_sizes(operand):
                    self._require(value.eq(operand.value), self._sources(operand))
            if type(result) is SymbolicScalar:
                self._lowered[id(result)] = self.symbol(result.value), _Sources()
