"""`Loop` and `Scan`.

A traced `Loop` whose trips are all alike is a `scan`, or a `while_loop` if its body says when to stop. One that does
and also stacks outputs is both: the first counts the trips for the second. Any other is unrolled.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradkiln._capture.control.closing import running_trace
from gradkiln._capture.control.entry import scan, while_loop
from gradkiln._core.data_sizes import size_from
from gradkiln._core.modes import modes
from gradkiln._core.tensors import read, shape_of
from gradkiln._ops.creation import arange, zeros
from gradkiln._ops.rearranging import cat, stack
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import same_type
from gradkiln.ir.sizes import Dim, is_from_data, maximum, provable
from gradkiln.ir.types import I64
from gradkiln.onnx._operators.branches import on_trial, rehearsal
from gradkiln.onnx._operators.record import Decision, Subgraph, Translations
from gradkiln.onnx._operators.sequences import Raw
from gradkiln.onnx._size_arrays import SizeArray, array_of_sizes, as_number
from gradkiln.onnx._values import TensorSequence, Value, as_tensor, type_of

_TRUE = np.array(True)
# Exporters give a `while` the greatest int64 as its count, or thereabouts.
_ENDLESS = 2**62
# Up to this count, a loop is unrolled if its trip decides a shape, or picks from a sequence, whose shapes may differ.
_SHORT = 64


def _is_true(condition: Value) -> bool:
    return isinstance(condition, np.ndarray) and bool(condition.item())


def _is_tensor(value: Value) -> bool:
    return value is not None and not isinstance(value, TensorSequence)


def _only_grows(body: Subgraph, place: int) -> bool:
    """Whether all that a body does with a carried sequence is to add an element at its end."""
    graph = body.graph
    old, new = graph.inputs[2 + place], graph.outputs[1 + place]
    reads = [name for name, _ in graph.reads()]
    inserts = (node for node in graph.nodes if node.op == "SequenceInsert" and node.outputs == (new,))
    return reads.count(old) == reads.count(new) == 1 and any(node.inputs[:-1] == (old,) for node in inserts)


class _Loop:
    """One application of `Loop`. `limit` is the most trips, as a size or as a tensor, or None if there is no limit."""

    def __init__(self, body: Subgraph, limit: Dim | Tensor | None, condition: Value, initial: Sequence[Value]) -> None:
        self.body, self.limit, self.condition, self.initial = body, limit, condition, initial
        self.tensors = [place for place, value in enumerate(initial) if _is_tensor(value)]
        self.sequences = [place for place in range(len(initial)) if place not in self.tensors]

    def unrolled(self, why: str = "") -> list[Value]:
        """Run trip by trip. In a trace, `why` says what stands in the way of a loop."""

        def known(value: Any) -> Any:
            if modes.trace and (isinstance(value, Tensor) or is_from_data(value)):
                problem = f"a Loop node must be unrolled, since {why}, but data decides the number of its trips"
                running_trace().refuse(f"{problem}; {self.body.advice}")
            return value.item() if isinstance(value, Tensor | np.ndarray) else value

        condition, carried, rows = self.condition, self.initial, []
        for trip in itertools.count() if self.limit is None else range(operator.index(known(self.limit))):
            if not known(condition):
                break
            condition, *results = self.body(np.array(trip, np.int64), _TRUE, *carried)
            carried = results[: len(carried)]
            rows.append(list(map(as_tensor, results[len(carried) :])))
        if not rows and len(self.body.graph.outputs) > 1 + len(carried):
            # Only a trace of the body knows the types of what it would have stacked.
            return [*carried, *self.scanned(0)[len(carried) :]]
        return [*carried, *map(stack, zip(*rows, strict=True))]

    def start(self) -> list[Tensor]:
        """Return the tensors that the first trip is given."""
        return [as_tensor(self.initial[place]) for place in self.tensors]

    def trip(self, number: Tensor, *tensors: Tensor) -> tuple[Value, list[Tensor], list[Tensor]]:
        """Return whether to go on, the next tensors, and the rows: what each sequence gains, and then the outputs."""
        index: Value = number
        if self.body.decides(0) and not isinstance(self.limit, Tensor | None):
            index = array_of_sizes([size_from(read(number), "the number of a trip", self.limit - 1)], ())
        given = dict(zip(self.tensors, tensors, strict=True))
        carried = [given.get(place, TensorSequence(())) for place in range(len(self.initial))]
        condition, *results = self.body(index, _TRUE, *carried)
        gained = [x.elements()[0] for place in self.sequences if isinstance(x := results[place], TensorSequence)]
        rows = map(as_tensor, (*gained, *results[len(carried) :]))
        return condition, [as_tensor(results[place]) for place in self.tensors], list(rows)

    def step(self, tensors: list[Tensor], number: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Make a trip of a `scan`."""
        return self.trip(number, *tensors)[1:]

    def scanned(self, count: Any) -> list[Value]:
        """Make a number of trips, which is a size or a tensor."""
        tensors, stacks = scan(self.step, self.start(), arange(count))
        finals: dict[int, Value] = dict(zip(self.tensors, tensors, strict=True))
        for place, rows in zip(self.sequences, stacks, strict=False):
            before = self.initial[place]
            assert isinstance(before, TensorSequence)
            is_empty = isinstance(before.held, tuple) and not before.held
            finals[place] = TensorSequence(rows if is_empty else cat([before.rows(), rows]))
        return [*(finals[place] for place in sorted(finals)), *stacks[len(self.sequences) :]]

    def goes_on(self, number: Tensor, condition: Tensor, *tensors: Tensor) -> Tensor:
        """Whether a `while_loop` makes another trip."""
        if self.limit is None:
            return condition
        return condition & (number < (self.limit if isinstance(self.limit, Tensor) else as_number(self.limit)))

    def advanced(self, number: Tensor, _: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Make a trip of a `while_loop`."""
        condition, carried, _rows = self.trip(number, *tensors)
        return number + 1, as_tensor(condition).reshape(()), *carried

    def until_stopped(self) -> tuple[Tensor, list[Tensor]]:
        """Return the number of trips, and the final tensors."""
        first = zeros((), dtype=I64), as_tensor(self.condition).reshape(()), *self.start()
        count, _, *tensors = while_loop(self.goes_on, self.advanced, first)
        return count, tensors

    def traced(self) -> list[Value]:
        """Record the loop in the best form that it allows."""
        if not all(isinstance(self.initial[n], TensorSequence) and _only_grows(self.body, n) for n in self.sequences):
            return self.unrolled("it carries an optional, or does more to a sequence than to add one element a trip")
        is_short = isinstance(self.limit, int) and self.limit <= _SHORT and _is_true(self.condition)
        takes_elements = any(node.op == "SequenceAt" for node in self.body.graph.walk())
        if is_short and (takes_elements or self.body.decides(0)) and self.never_stops():
            return self.unrolled()
        (condition, tensors, rows), is_outer = on_trial(self.trip, zeros((), dtype=I64), *self.start())
        for place, new in zip(self.tensors, map(type_of, tensors), strict=True):
            old = type_of(self.initial[place])
            if not (all(map(is_outer, new.shape)) and same_type(old, new)):
                return self.unrolled(f"it carries {old}, which one trip makes {new}")
        if not all(is_outer(size) for row in rows for size in shape_of(row)):
            return self.unrolled("the sizes of its outputs change from trip to trip")
        if _is_true(condition) and self.limit is not None:
            if _is_true(self.condition) and not isinstance(self.limit, Tensor):
                return self.scanned(as_number(self.limit))
            limit = self.limit if isinstance(self.limit, Tensor) else as_number(self.limit)
            return self.scanned(as_tensor(self.condition).reshape(()).long() * limit)
        if not rows:
            return list(self.until_stopped()[1])
        with rehearsal(self.body):
            count, _ = self.until_stopped()
        return self.scanned(count)

    def never_stops(self) -> bool:
        """Whether the body only hands its condition on, or gives a constant."""
        graph = self.body.graph
        known = {graph.inputs[1], *graph.constants}
        for node in graph.nodes:
            if node.op in ("Cast", "Constant", "Identity") and known.issuperset(node.inputs):
                known.update(node.outputs)
        return graph.outputs[0] in known or all(graph.outputs[0] not in node.outputs for node in graph.nodes)


def _loop(
    count: Decision | None = None, condition: Decision | None = None, *initial: Raw, body: Subgraph
) -> list[Value]:
    limit: Dim | Tensor | None = None
    if isinstance(count, Tensor):
        limit = count.reshape(()).clamp(min=0)
    elif count is not None:
        (size,) = count.elements if isinstance(count, SizeArray) else count.ravel().tolist()
        limit = None if provable(size >= _ENDLESS) else maximum(size, 0)
    if len(body.graph.inputs) != 2 + len(initial) or len(body.graph.outputs) <= len(initial):
        raise RuntimeError(f"the body's inputs or outputs do not fit {len(initial)} carried values")
    loop = _Loop(body, limit, _TRUE if condition is None else condition, initial)
    return loop.traced() if modes.trace else loop.unrolled()


def _with_settings(
    tensors: list[Tensor], axes: list[int] | None, directions: list[int] | None
) -> Iterator[tuple[Tensor, int, int]]:
    return zip(tensors, axes or [0] * len(tensors), directions or [0] * len(tensors), strict=True)


def _scan(
    *inputs: Raw,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[Tensor]:
    carried = len(inputs) - num_scan_inputs

    def step(states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = list(map(as_tensor, body(*states, *rows)))
        return results[:carried], results[carried:]

    tensors = list(map(as_tensor, inputs))
    xs = [
        (x.flip(axis) if is_reversed else x).movedim(axis, 0)
        for x, axis, is_reversed in _with_settings(tensors[carried:], scan_input_axes, scan_input_directions)
    ]
    finals, stacks = scan(step, tensors[:carried], xs)
    ys = _with_settings(stacks, scan_output_axes, scan_output_directions)
    return [*finals, *((y.flip(0) if is_reversed else y).movedim(0, axis) for y, axis, is_reversed in ys)]


TRANSLATIONS: Translations = {"Loop": _loop, "Scan": _scan}
