"""`cond` in a trace, and its gradient, which is a `cond` on the same predicate."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradkiln._capture.control.closing import Traced, add_node, running_trace
from gradkiln._capture.control.grads import BranchGrads
from gradkiln._capture.control.tapes import BodyTape, add_history, begin_vjp, key_of, resume
from gradkiln._capture.recording.body import Body
from gradkiln._capture.recording.history import hooks_in
from gradkiln._core.recorder import Operand
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Value
from gradkiln.ir.op import VJP, Backward, opaque_op
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import convert_scalar
from gradkiln.runtime.storage import CPU

# Traces the branch for a predicate that is true, or false. A result that is None is zero.
Branch = Callable[[bool], Sequence[Traced | None]]
_NAMES = {True: "true_fn of cond()", False: "false_fn of cond()"}


class _Plan(NamedTuple):
    """What the VJP knows: the `exits` of both tapes, and for each where its residuals lie among the saved values."""

    exits: list[Value]
    residuals: list[dict[Value, int]]


class _Outputs:
    """The outputs of both branches, side by side. A branch that lacks one gives zeros."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        self._bodies = bodies
        self.rows: list[list[Value | None]] = []
        # The positions that only a backward pass reads, and so only if that branch was taken.
        self._spare: list[int] = []

    def add(self, row: Sequence[Value | None]) -> int:
        """Add an output, and return its position."""
        self.rows.append(list(row))
        return len(self.rows) - 1

    def position(self, side: int, value: Value) -> int:
        """Return where one branch gives a value. It takes any place of its type that the branch has left empty."""
        placement = running_trace().placement
        for position, row in enumerate(self.rows):
            if row[side] is value:
                return position
        for position in self._spare:
            row = self.rows[position]
            other = row[1 - side]
            if row[side] is None and other and (other.type, placement.get(other)) == (value.type, placement.get(value)):
                row[side] = value
                return position
        self._spare.append(self.add([None, value] if side else [value, None]))
        return self._spare[-1]

    def of(self, side: int) -> tuple[Body, list[Value]]:
        """Return a branch with its outputs."""
        return self._bodies[side], [row[side] or self._zeros(side, row[1 - side]) for row in self.rows]

    def _zeros(self, side: int, like: Value | None) -> Value:
        assert like is not None
        body = self._bodies[side]
        (zeros,) = body.emit(OPS["full"], (), {"type": like.type, "value": convert_scalar(0, like.type.dtype)})
        body.root.place(zeros, body.root.placement.get(like, CPU))
        return zeros


def _record(branch: Branch, roots: Sequence[object]) -> tuple[list[Body], list[Sequence[Traced | None]]]:
    while True:
        bodies, results = [], []
        for is_taken, name in _NAMES.items():
            bodies.append(Body(name, is_branch=True))
            results.append(bodies[-1].run(functools.partial(branch, is_taken), roots))
        if not running_trace().memory.catch_up():
            return bodies, results


def _cond(predicate: Value, branch: Branch, roots: Sequence[object]) -> list[Traced | None]:
    """Add a `cond` to the graph and, if any result or write has history, to the tape."""
    bodies, results = _record(branch, roots)
    outputs, grads = _Outputs(bodies), BranchGrads(bodies)
    pairs = list(zip(*results, strict=True))
    positions = [outputs.add([x and x.value for x in pair]) if any(pair) else None for pair in pairs]
    grad_positions = [outputs.add(row) for row in zip(*grads.outputs, strict=True)]

    # What has history in either branch: results, and then older tensors that are written.
    tracked = [index for index, pair in enumerate(pairs) if any(x and x.edge for x in pair)]
    view_bases = list(dict.fromkeys(view_base for body in bodies for view_base in body.histories))
    tapes = []
    for body, own in zip(bodies, results, strict=True):
        edges = [x.edge if (x := own[index]) else None for index in tracked]
        tapes.append(BodyTape(body, [*edges, *(body.histories.get(base, base.edge) for base in view_bases)]))
    # Each residual is an output, or else is older than the branch.
    places: list[dict[Value, int | Value]] = []
    for side, (body, tape) in enumerate(zip(bodies, tapes, strict=True)):
        made = {value for node in body.graph.nodes for value in node.outputs}
        places.append({v: outputs.position(side, v) if v in made else body.origins.get(v, v) for v in tape.residuals})

    owned = {"then": outputs.of(0), "otherwise": outputs.of(1)}
    shapes = tuple(value.type.shape for value in owned["then"][1])
    _, values = add_node("cond", owned, (), (), [predicate], {"shapes": shapes})
    grads.apply([values[position] for position in grad_positions])
    new_edges: dict[int, Value] = {}
    if tracked or view_bases:
        saved = {predicate: 0}
        residuals = [
            {v: saved.setdefault(values[at] if isinstance(at, int) else at, len(saved)) for v, at in own.items()}
            for own in places
        ]
        exits = list((tapes[0].exits | tapes[1].exits).values())
        types = [next(filter(None, pair)).type for pair in zip(tapes[0].results, tapes[1].results, strict=True)]
        node = add_history(_COND, tapes, exits, types, list(saved), _Plan(exits, residuals))
        new_edges = {index: node.edge(number) for number, index in enumerate(tracked)}
        for number, view_base in enumerate(view_bases, len(tracked)):
            resume(view_base, node.edge(number))
    return [None if at is None else Traced(values[at], new_edges.get(index)) for index, at in enumerate(positions)]


def _gradient(step: Backward) -> list[Operand | None]:
    grads, saved = begin_vjp(step, "cond")
    tapes, plan = step.attrs["tapes"], step.attrs["plan"]
    wanted = [edge for edge, is_needed in zip(plan.exits, step.needed, strict=True) if is_needed]

    def branch(is_taken: bool) -> list[Traced | None]:
        side = 0 if is_taken else 1
        residuals = {value: saved[position] for value, position in plan.residuals[side].items()}
        return [grad and Traced(grad) for grad in tapes[side].differentiate(grads, wanted, residuals)]

    hooks = hooks_in(node for tape in tapes for node in tape.nodes)
    results = dict(zip(map(key_of, wanted), _cond(saved[0], branch, hooks), strict=True))
    return [Operand(x.value, edge.type) if (x := results.get(key_of(edge))) else None for edge in plan.exits]


_COND = opaque_op("cond", VJP(_gradient))


def trace_cond(predicate: Tensor, branch: Callable[[bool], list[Tensor]], roots: Sequence[object]) -> list[Tensor]:
    """Record a branch on a bool without dimensions. `roots` are the user's functions and operands."""
    results = _cond(Traced.of(predicate).value, lambda is_taken: list(map(Traced.of, branch(is_taken))), roots)
    return [result.tensor() for result in results if result]
