"""Activation checkpointing: a backward pass gets a saved value back by computing it again, instead of keeping it.

A checkpoint is recorded as a subtrace, and becomes a `call`. When a VJP first reads a value from within it,
a second `call` of the same body, less its effects, is added to the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from gradkiln._capture.recording.subtrace import Subtrace
from gradkiln._core.modes import Tracer, modes
from gradkiln.ir.graph import Builder, Graph, Location, Node, Symbol, Value, next_serial
from gradkiln.ir.ops import OPS
from gradkiln.passes.inline import inline
from gradkiln.runtime.storage import CPU


class Recipe(NamedTuple):
    """How to compute the `results` of a checkpoint again: `body` gives them, in that order, from `operands`."""

    body: Graph
    operands: list[Value]
    results: dict[Value, int]


def recipe_for(call: Node, wanted: Iterable[Value]) -> Recipe:
    """Cut a call's body down to some results. Effects are not repeated, so what they gave becomes an operand."""
    body = inline(call.attrs["body"])
    builder, operands = Builder(body), list(call.inputs)
    result_of = dict(zip(body.outputs, call.outputs, strict=True))

    def rule(node: Node, _: list[Symbol]) -> list[Symbol] | None:
        if node.op.is_effect:
            operands.extend(result_of[value] for value in node.outputs)
            return [Symbol(builder, builder.graph.add_input(type)) for type in node.types]
        builder.graph.location = (node.location or Location("", 0))._replace(gradient_of="checkpoint")
        return None

    builder.translate(rule)
    whole, given = builder.finish(), set(operands)
    results = list(dict.fromkeys(value for value in wanted if value.node is call and value not in given))
    live = Graph(whole.inputs, whole.nodes, [whole.outputs[value.index] for value in results]).without_dead_code()
    used = {value for node in live.nodes for value in node.inputs}
    needed = {inner: outer for inner, outer in zip(whole.inputs, operands, strict=True) if inner in used}
    live.inputs = list(needed)
    return Recipe(live, list(needed.values()), {value: index for index, value in enumerate(results)})


def is_free(value: Value) -> bool:
    """Whether a value takes no work, as a view or a constant does, and so is always made again.

    That goes for widened data too: its reader decodes it in registers, and to keep it would be to store it wide.
    """
    return value.node is not None and (value.node.op.is_free or value.node.widens)


def ancestry(value: Value, known: Container[Value], is_repeated: Callable[[Value], bool]) -> Iterator[Value]:
    """Yield what is not `known` of a value and of those that it is made from again, operands first.

    The caller must add each to `known` before it asks for the next.
    """
    stack = [value]
    while stack:
        top = stack[-1]
        operands = top.node.inputs if top.node and top not in known and is_repeated(top) else ()
        if missing := [operand for operand in operands if operand not in known]:
            stack += missing
        elif stack.pop() not in known:
            yield top


class Recomputation:
    """Brings saved values into the running trace: by a recipe, by repeating their ops, or else through `fetch`.

    `placement` has the devices of the saved values.
    """

    def __init__(
        self,
        recipe: Recipe | None,
        placement: Mapping[Value, str],
        fetch: Callable[[Value], Value],
        is_repeated: Callable[[Value], bool] = is_free,
    ) -> None:
        self._recipe = recipe
        self._placement = placement
        self._fetch = fetch
        self._is_repeated = is_repeated
        self._known: dict[Value, Value] = {}

    def get(self, value: Value) -> Value:
        """Return a value of the running trace that equals `value`."""
        trace, recipe = modes.trace, self._recipe
        assert trace is not None
        if recipe and value in recipe.results and value not in self._known:
            operands = [self.get(operand) for operand in recipe.operands]
            results = trace.emit(OPS["call"], operands, {"why": "a checkpoint is computed again", "body": recipe.body})
            self._note_repeated(recipe.results, results)
        for needed in ancestry(value, self._known, self._is_repeated):
            if needed.node and self._is_repeated(needed):
                operands = [self._known[operand] for operand in needed.node.inputs]
                self._note_repeated(needed.node.outputs, trace.emit(needed.node.op, operands, needed.node.attrs))
            else:
                self._known[needed] = self._fetch(needed)
        return self._known[value]

    def _note_repeated(self, originals: Iterable[Value], twins: Iterable[Value]) -> None:
        """Each twin lies where its original did, which need not be where its operands do."""
        assert modes.trace is not None
        for original, twin in zip(originals, twins, strict=True):
            self._known[original] = twin
            modes.trace.root.place(twin, self._placement.get(original, CPU))


class Checkpoints:
    """The outermost checkpoints of the trace with this `placement`. `is_parameter` tells which inputs are weights."""

    def __init__(self, placement: Mapping[Value, str], is_parameter: Callable[[Value], bool]) -> None:
        self.placement = placement
        self._is_parameter = is_parameter
        # Each `call`, by the serial numbers of the history that was recorded within it.
        self._calls: dict[range, Node] = {}
        # What has been computed again so far. A branch or a loop has its own.
        self.recomputations: dict[Node, Recomputation] = {}

    def recording(self) -> _Recording:
        """Return a context, within which all that is traced makes up one checkpoint."""
        return _Recording(self)

    def add(self, serials: range, call: Node) -> None:
        """Note a checkpoint that has ended. It takes the place of those within it."""
        self._calls = {earlier: node for earlier, node in self._calls.items() if earlier.start < serials.start}
        self._calls[serials] = call

    def around(self, node: Node) -> Node | None:
        """Return the `call` of the checkpoint within which a node of history was recorded, if there is one."""
        return next((call for serials, call in self._calls.items() if node.serial in serials), None)

    def restore(self, node: Node, value: Value) -> Value:
        """Return, for a VJP, a value that a node of history saved."""
        call = self.around(node)
        if call is None:
            return value
        if call not in self.recomputations:
            recipe = recipe_for(call, call.outputs)
            self.recomputations[call] = Recomputation(recipe, self.placement, self._behind_barrier)
        return self.recomputations[call].get(value)

    def _behind_barrier(self, value: Value) -> Value:
        """Keep common subexpression elimination from undoing the checkpoint. Weights need no barrier."""
        assert modes.trace is not None
        if self._is_parameter(value):
            return value
        return modes.trace.emit(OPS["copy"], [value], {"why": "a checkpoint is computed again from this"})[0]


class _Recording:
    """Pushes a subtrace. It is no generator, which Ctrl-C could leave to pop that long after the trace has ended."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        parent: Tracer | None = modes.trace
        assert parent is not None
        self._checkpoints = checkpoints
        self._subtrace = Subtrace(parent)
        self._first_serial = next_serial()

    def __enter__(self) -> None:
        modes.trace = self._subtrace

    def __exit__(self, *exception: object) -> None:
        modes.trace = self._subtrace.parent
        # Also after an error, which the user's code may catch.
        if self._subtrace.graph.nodes:
            call = self._subtrace.close_as_call("checkpoint")
            self._checkpoints.add(range(self._first_serial, call.serial), call)
