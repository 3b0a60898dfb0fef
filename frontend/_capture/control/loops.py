"""`while_loop` and `scan` in a trace, and the gradient of `scan`, which is a `scan` in the other direction.

One trace of the body serves every trip. If it ends with more history or more gradients than it started with, the next
trip would differ, so it is traced again from that state.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradkiln._capture.control.closing import Carried, Sliced, Traced, add_node, running_trace
from gradkiln._capture.control.grads import LoopGrads
from gradkiln._capture.control.tapes import BodyTape, add_history, begin_vjp, key_of, resume
from gradkiln._capture.control.trees import Step
from gradkiln._capture.control.unrolling import NeedsUnrolling
from gradkiln._capture.recording.body import Body
from gradkiln._capture.recording.history import hooks_in
from gradkiln._core.impl import ViewBase
from gradkiln._core.modes import modes
from gradkiln._core.recorder import Operand
from gradkiln._core.tape import TapeNode
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Value
from gradkiln.ir.op import VJP, Backward, opaque_op
from gradkiln.ir.sizes import Dim, holds, provable
from gradkiln.ir.types import TensorType

# Traces one trip: from the carried values and the rows, to the next carried values and the outputs.
Trip = Callable[[list[Traced], list[Traced]], tuple[list[Traced], list[Traced]]]


class _Slot(NamedTuple):
    """The history of something that is carried: before the loop, at the start of a trip, and at the end of one."""

    initial: Value | None
    port: Value
    final: Value | None


class _Loop:
    """A loop whose body has been traced. `runs` tells whether it makes a trip at least."""

    def __init__(
        self,
        name: str,
        trip: Trip,
        init: Sequence[Traced],
        xs: Sequence[Traced],
        runs: Callable[[], bool],
        roots: Sequence[object],
    ) -> None:
        self._name, self._init, self.xs = name, init, xs
        self._grads = LoopGrads(name, runs)
        # What is carried with history: positions in the carry, and older view bases with the types of their edges.
        self._tracked = {index for index, item in enumerate(init) if item.edge}
        self._view_bases: dict[ViewBase, TensorType] = {}
        while True:
            self.body = Body(f"the body of {name}()")
            self._final, self.outputs = self.body.run(functools.partial(self._trace, trip), roots)
            if not self._must_retrace():
                break
        for cell in self.body.entries:
            # The next trip reads what this one has written.
            if cell.possible_views:
                cell.possible_views.note_read(cell)

    def _trace(self, trip: Trip) -> tuple[list[Traced], list[Traced]]:
        def parameter(type: TensorType, like: Value, has_history: bool) -> Traced:
            return Traced(self.body.parameter(type, like), self.body.port(type) if has_history else None)

        self._carry = [parameter(x.value.type, x.value, index in self._tracked) for index, x in enumerate(self._init)]
        self.rows = [parameter(_row_type(x.value), x.value, x.edge is not None) for x in self.xs]
        self._ports = {view_base: self.body.port(type) for view_base, type in self._view_bases.items()}
        for view_base, port in self._ports.items():
            resume(view_base, port)
        return trip(self._carry, self.rows)

    def _must_retrace(self) -> bool:
        tracked = {index for index, item in enumerate(self._final) if item.edge} - self._tracked
        written = {base: edge.type for base, edge in self.body.histories.items() if edge and base not in self._ports}
        self._tracked |= tracked
        self._view_bases |= written
        return any([tracked, written, running_trace().memory.catch_up(), self._grads.start_missing(self.body)])

    def slots(self) -> list[_Slot]:
        """Return the history of all that is carried with any."""
        triples = zip(self._init, self._carry, self._final, strict=True)
        own = [_Slot(initial.edge, start.edge, final.edge) for initial, start, final in triples if start.edge]
        return own + [_Slot(base.edge, port, self.body.histories[base]) for base, port in self._ports.items()]

    def varying(self) -> set[Value]:
        """Return the values of the body that may differ from trip to trip, or that only it can compute."""
        body = self.body
        varying = {*(x.value for x in (*self._carry, *self.rows)), *(body.entries[cell] for cell in body.written)}
        for node in body.graph.nodes:
            if not varying.isdisjoint(node.inputs) or node.has_effect or node.subgraphs:
                varying.update(node.outputs)
        return varying

    def add_node(self, outputs: Sequence[Value] = (), **attrs: object) -> tuple[Sequence[Value], Sequence[Value]]:
        """Add the loop to the graph. Return the final carry, and the stacked `outputs`."""
        triples = zip(self._init, self._carry, self._final, strict=True)
        carried = [*(Carried(a.value, b.value, c.value) for a, b, c in triples), *self._grads.carried(self.body)]
        sliced = [Sliced(x.value, row.value) for x, row in zip(self.xs, self.rows, strict=True)]
        finals, stacks = add_node(self._name, {"body": (self.body, outputs)}, carried, sliced, (), attrs)
        self._grads.apply(self.body, iter(finals[len(self._init) :]))
        return finals[: len(self._init)], stacks

    def resume(self, node: TapeNode, finals: Sequence[Value], *, runs: bool) -> list[Traced]:
        """Give what is carried the history of a node, whose first results are the `slots`. Return the final carry."""
        edges = {index: node.edge(number) for number, index in enumerate(sorted(self._tracked))}
        for number, view_base in enumerate(self._ports, len(edges)):
            resume(view_base, node.edge(number))
        pairs = enumerate(zip(finals, self._final, strict=True))
        return [Traced(value, edges.get(index) if final.edge or not runs else None) for index, (value, final) in pairs]


def _row_type(value: Value) -> TensorType:
    return TensorType(value.type.dtype, value.type.shape[1:])


def _initial_edges(slots: Sequence[_Slot]) -> list[Value]:
    return [slot.initial or Value(slot.port.type) for slot in slots]


def _refuse_gradient(step: Backward) -> list[Operand | None]:
    running_trace().refuse(
        "a gradient cannot pass through a compiled while_loop(), whose number of trips has no bound; use scan() over "
        "the most trips that it may take, or detach() its results"
    )


_WHILE_LOOP = opaque_op("while_loop", VJP(_refuse_gradient))


def trace_while_loop(
    goes_on: Callable[[list[Tensor]], Tensor],
    step: Callable[[list[Tensor]], list[Tensor]],
    carry: list[Tensor],
    roots: Sequence[object],
) -> list[Tensor]:
    """Record a loop. Its first carried value is the condition, which is computed before it and after each trip."""

    def with_condition(carry: list[Tensor]) -> list[Traced]:
        return list(map(Traced.of, [goes_on(carry), *carry]))

    def trip(start: list[Traced], rows: list[Traced]) -> tuple[list[Traced], list[Traced]]:
        return with_condition(step([item.tensor() for item in start[1:]])), []

    loop = _Loop("while_loop", trip, with_condition(carry), (), lambda: False, roots)
    slots = loop.slots()
    tape = BodyTape(loop.body, [slot.final for slot in slots])
    finals, _ = loop.add_node()
    inputs = [*_initial_edges(slots), *tape.exits.values()]
    node = add_history(_WHILE_LOOP, (), inputs, [slot.port.type for slot in slots], (), None)
    return [item.tensor() for item in loop.resume(node, finals, runs=False)[1:]]


class _Plan(NamedTuple):
    """What the VJP of a scan knows. Its node's inputs are the `slots`, the tensors that have `rows`, and the exits.

    It saves the values that have a row for each of the `stacked` residuals, and then the `captured` ones.
    """

    slots: list[_Slot]
    rows: list[Value]
    stacked: list[Value]
    captured: list[Value]
    length: Dim
    reverse: bool


def _scan(
    trip: Trip, init: Sequence[Traced], xs: Sequence[Traced], length: Dim, reverse: bool, roots: Sequence[object]
) -> tuple[list[Traced], list[Traced]]:
    """Add a `scan` to the graph and to the tape."""
    loop = _Loop("scan", trip, init, xs, lambda: holds(length > 0), roots)
    body, slots = loop.body, loop.slots()
    tracked = [index for index, y in enumerate(loop.outputs) if y.edge]
    varying, outputs = loop.varying(), [y.value for y in loop.outputs]
    tape = BodyTape(body, [*(s.final for s in slots), *(loop.outputs[i].edge for i in tracked)], varying)

    # A residual is a row of `xs`, or is the same in every trip, or else is one more output.
    wholes = {row.value: x.value for row, x in zip(loop.rows, xs, strict=True)}
    varying.update(tape.sizes)
    stacked = [value for value in tape.residuals if value in varying]
    captured = [value for value in tape.residuals if value not in varying]
    outputs += [value for value in stacked if value not in wholes and value not in outputs]
    shapes = tuple(value.type.shape for value in outputs)
    finals, stacks = loop.add_node(outputs, sliced=len(xs), length=length, reverse=reverse, shapes=shapes)
    wholes.update(zip(outputs, stacks, strict=True))

    plan = _Plan(slots, [row.edge for row in loop.rows if row.edge], stacked, captured, length, reverse)
    inputs = [*_initial_edges(slots), *(x.edge for x in xs if x.edge), *tape.exits.values()]
    types = [*(slot.port.type for slot in slots), *(stacks[index].type for index in tracked)]
    saved = [*(wholes[value] for value in stacked), *(body.origins.get(value, value) for value in captured)]
    node = add_history(_SCAN, [tape], inputs, types, saved, plan)
    edges = {index: node.edge(number) for number, index in enumerate(tracked, len(slots))}
    ys = [Traced(stacks[index], edges.get(index)) for index in range(len(loop.outputs))]
    return loop.resume(node, finals, runs=provable(length > 0)), ys


def _zeros(type: TensorType, like: Value) -> Value:
    zeros: Value = Operand(like, like.type).full(0.0, type).data
    return zeros


def _gradient(step: Backward) -> list[Operand | None]:
    if modes.grad_enabled and not modes.unrolls_scans:
        trace = running_trace()
        trace.fatal = NeedsUnrolling("create_graph=True can pass through a scan() only if the call is traced again")
        raise trace.fatal
    grads, saved = begin_vjp(step, "scan")
    (tape,), plan = step.attrs["tapes"], step.attrs["plan"]
    slots, some = plan.slots, next(filter(None, grads))

    # A slot has a gradient if its final value has one, or if a later trip gives it one.
    active = {number for number, grad in enumerate(grads) if grad}
    while True:
        reached = tape.reached_from(active)
        if not (more := {n for n, slot in enumerate(slots) if key_of(slot.port) in reached} - active):
            break
        active |= more
    carried = [number for number in range(len(slots)) if number in active]
    given = [number for number in range(len(slots), len(grads)) if number in active]
    # By their positions among the node's inputs, the rows and the exits that get a gradient.
    edges = [*(slot.port for slot in slots), *plan.rows, *tape.exits.values()]
    others = [n for n in range(len(slots), len(edges)) if step.needed[n] and key_of(edges[n]) in reached]
    rows = [number for number in others if number < len(slots) + len(plan.rows)]
    summed = others[len(rows) :]
    missing: set[int] = set()

    def trip(carry: list[Traced], sliced: list[Traced]) -> tuple[list[Traced], list[Traced]]:
        seeds = dict(zip([*carried, *given], (x.value for x in (*carry[: len(carried)], *sliced)), strict=False))
        residuals = dict(zip(plan.stacked, (row.value for row in sliced[len(given) :]), strict=True))
        residuals.update(zip(plan.captured, saved[len(plan.stacked) :], strict=True))
        wanted = [*carried, *summed, *rows]
        found = tape.differentiate([seeds.get(n) for n in range(len(grads))], [edges[n] for n in wanted], residuals)
        missing.update(number for number, grad in zip(wanted, found, strict=True) if grad is None)
        new = {number: grad or _zeros(edges[number].type, some) for number, grad in zip(wanted, found, strict=True)}
        for number, total in zip(summed, carry[len(carried) :], strict=True):
            type = total.value.type
            new[number] = (Operand(total.value, type) + Operand(new[number], type)).data
        return [Traced(new[number]) for number in (*carried, *summed)], [Traced(new[number]) for number in rows]

    init = [*(grads[n] or _zeros(edges[n].type, some) for n in carried), *(_zeros(edges[n].type, some) for n in summed)]
    xs = [*filter(None, grads[len(slots) :]), *saved[: len(plan.stacked)]]
    finals, stacks = _scan(
        trip, [*map(Traced, init)], [*map(Traced, xs)], plan.length, not plan.reverse, hooks_in(tape.nodes)
    )
    results = dict(zip([*carried, *summed, *rows], (*finals, *stacks), strict=True))
    # With no trip, the gradient of a final value is that of the initial one.
    for number in missing - (set() if provable(plan.length > 0) else {n for n in carried if grads[n]}):
        del results[number]
    return [Operand(results[n].value, type) if n in results else None for n, type in enumerate(step.types)]


_SCAN = opaque_op("scan", VJP(_gradient))


def trace_scan(
    step: Step, init: list[Tensor], xs: list[Tensor], reverse: bool, roots: Sequence[object]
) -> tuple[list[Tensor], list[Tensor]]:
    """Record a scan along the first axis. Return the final carry, and the stacked outputs."""

    def trip(carry: list[Traced], rows: list[Traced]) -> tuple[list[Traced], list[Traced]]:
        final, outputs = step([item.tensor() for item in carry], [row.tensor() for row in rows])
        return [*map(Traced.of, final)], [*map(Traced.of, outputs)]

    sliced = [*map(Traced.of, xs)]
    final, stacks = _scan(trip, [*map(Traced.of, init)], sliced, sliced[0].value.type.shape[0], reverse, roots)
    return [item.tensor() for item in final], [item.tensor() for item in stacks]
