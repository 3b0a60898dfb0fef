"""PyTorch's `cond`, `while_loop` and `scan`, whose bodies are plain graphs on flat lists of tensors and numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._capture.control.entry import cond, scan, while_loop
from gradkiln._capture.recording.scalars import SymbolicScalar
from gradkiln._core.modes import modes
from gradkiln._ops.creation import as_tensor
from gradkiln._pytorch.formulas import FUNCTIONS
from gradkiln._pytorch.graph import Formula, Graph, Value
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F64

# Runs a body on some inputs, with the numbers of the graph around it.
Run = Callable[[Graph, Sequence[Any]], list[Any]]
_ON_TENSORS = ("Equality", "Unequality", "LessThan", "StrictLessThan", "GreaterThan", "StrictGreaterThan", "And", "Or")


def _as_declared(declared: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """Turn tensors back into the numbers that PyTorch has. In a trace they stay, and formulas are computed on them."""
    pairs = zip(declared, given, strict=True)
    return [x.item() if isinstance(x, Tensor) and type(d) is not Value and not modes.trace else x for d, x in pairs]


def predicate(pred: Any, value_of: Callable[[Any], Any]) -> Any:
    """Evaluate the predicate of a `cond`. A trace compares sizes that vary as tensors, and so keeps both branches."""
    if type(pred) is not Formula or pred.function not in _ON_TENSORS:
        return value_of(pred)
    operands = [predicate(operand, value_of) for operand in pred.operands]
    if any(isinstance(x, Tensor) or type(x) is SymbolicScalar for x in operands):
        operands = [as_tensor(x, dtype=F64 if isinstance(x, float) else None) for x in operands]
    return FUNCTIONS[pred.function](*operands)


def _cond(run: Run, pred: Any, then: Graph, otherwise: Graph, operands: list[Any]) -> list[Any]:
    results = cond(pred, lambda *given: run(then, given), lambda *given: run(otherwise, given), operands)
    return _as_declared(then.outputs, results)


def _while_loop(run: Run, goes_on: Graph, body: Graph, carried: list[Any], captured: list[Any]) -> list[Any]:
    declared = body.inputs[: len(carried)]

    def function_of(graph: Graph, carry: Sequence[Any]) -> list[Any]:
        return run(graph, [*_as_declared(declared, carry), *captured])

    results = while_loop(lambda *xs: function_of(goes_on, xs)[0], lambda *xs: function_of(body, xs), carried)
    return _as_declared(declared, results)


def _scan(run: Run, body: Graph, init: list[Any], xs: list[Any], captured: list[Any]) -> list[Any]:
    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(body, [*carry, *rows, *captured])
        return results[: len(init)], results[len(init) :]

    final, stacks = scan(step, init, xs)
    return [*final, *stacks]


# By the names of PyTorch's higher-order ops. Each takes a `Run`, and then the op's own arguments.
CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan}
