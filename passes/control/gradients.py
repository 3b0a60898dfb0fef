"""The gradients of the branches and loops of a finished graph, such as one from IR text.

A trace has its bodies' tapes, and saves what those need. Here there is none, so a backward body computes its forward
one again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from gradkiln.ir.graph import Graph, Symbol, Value
from gradkiln.ir.op import VJP, Backward, IRError, Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import TensorType

# Takes a graph, some of its values, the types of their gradients, and some of its inputs. Gives a copy of the graph,
# the inputs that it has gained for those gradients, and the gradients of the wanted inputs in it.
Pullback: TypeAlias = Callable[
    [Graph, Sequence[Value], Sequence[TensorType], Sequence[Value]], tuple[Graph, list[Symbol], list[Symbol]]
]


def _results(body: Graph, carried: int) -> list[Value]:
    """Return the value within a body of each of its owner's results."""
    return [*(body.writes.get(value, value) for value in body.inputs[:carried]), *body.outputs]


def _values(symbols: Sequence[Symbol]) -> list[Value]:
    return [symbol.value for symbol in symbols]


def _cond(pullback: Pullback, step: Backward) -> list[Symbol | None]:
    *operands, predicate = step.operands
    grads = {number: grad for number, grad in enumerate(step.grads) if grad is not None}
    wanted = [number for number in range(len(operands)) if step.needed[number]]
    attrs = {"carried": 0, "shapes": tuple(step.types[number].shape for number in wanted)}
    for name in ("then", "otherwise"):
        body = step.attrs[name]
        results, types = _results(body, step.attrs["carried"]), [grad.type for grad in grads.values()]
        graph, _, found = pullback(body, [results[n] for n in grads], types, [body.inputs[n] for n in wanted])
        attrs[name] = Graph(graph.inputs, graph.nodes, _values(found)).without_dead_code()
    given = dict(zip(wanted, predicate.emit("cond", [*operands, *grads.values(), predicate], attrs), strict=True))
    return [given.get(number) for number in range(len(step.types))]


def _scan(pullback: Pullback, step: Backward) -> list[Symbol | None]:
    operands, attrs, body = step.operands, step.attrs, step.attrs["body"]
    carried, first_captured = attrs["carried"], attrs["carried"] + attrs["sliced"]
    emit = operands[0].emit

    # The loop once more, for what it carries at the start of each trip.
    keeping = replace(body, outputs=body.inputs[:carried]).without_dead_code()
    shapes = tuple(type.shape for type in step.types[:carried])
    starts = emit("scan", operands, {**attrs, "shapes": shapes, "body": keeping})[carried:] if carried else ()

    # A later trip may give a gradient to whatever is carried.
    passed = [number for number in range(carried) if step.types[number].dtype.is_floating_point]
    rows = [number for number in range(carried, first_captured) if step.needed[number]]
    summed = [number for number in range(first_captured, len(operands)) if step.needed[number]]
    stacks = {number: grad for number, grad in enumerate(step.grads[carried:], carried) if grad is not None}
    types = [*(step.types[n] for n in passed), *(TensorType(g.dtype, g.shape[1:]) for g in stacks.values())]
    results, wanted = _results(body, carried), [*passed, *summed, *rows]
    graph, seeds, found = pullback(
        body, [results[n] for n in (*passed, *stacks)], types, [body.inputs[n] for n in wanted]
    )
    grads = dict(zip(wanted, found, strict=True))
    writes = {seed.value: grads[number].value for number, seed in zip(passed, seeds, strict=False)}
    for number in summed:
        total = Symbol(grads[number].builder, Value(step.types[number]))
        writes[total.value] = (total + grads[number]).value
    own = graph.inputs[: len(operands)]
    inputs = [*writes, *_values(seeds[len(passed) :]), *own]
    backward = Graph(inputs, graph.nodes, [grads[number].value for number in rows], writes).without_dead_code()

    zeros = functools.partial(operands[0].full, 0.0)
    given = [zeros(step.types[n]) if n >= carried or step.grads[n] is None else step.grads[n] for n in passed + summed]
    parts = {"carried": len(given), "sliced": len(stacks) + first_captured, "reverse": not attrs["reverse"]}
    parts |= {"shapes": tuple(step.types[number].shape[1:] for number in rows), "body": backward}
    finals = emit("scan", [*given, *stacks.values(), *starts, *operands[carried:]], {**attrs, **parts})
    return list(map(dict(zip(wanted, finals, strict=True)).get, range(len(operands))))


def _while_loop(step: Backward) -> list[Symbol | None]:
    location = step.operands[0].builder.graph.location
    where = f" at {location}" if location else ""
    raise IRError(f"a gradient cannot pass through the while_loop{where}, whose number of trips has no bound")


def control_rules(pullback: Pullback) -> dict[Op, VJP]:
    """Return the VJP of each op that has bodies."""
    return {
        OPS["cond"]: VJP(functools.partial(_cond, pullback)),
        OPS["scan"]: VJP(functools.partial(_scan, pullback)),
        OPS["while_loop"]: VJP(_while_loop),
    }
