"""Flattens a planned graph and its bodies into one table of kernels, and the commands that say when each runs.

A body's inputs and outputs are its owner's buffers, or rows of them, and its temporaries lie above its owner's. So its
kernels are like any others.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gradkiln.codegen.loops.sizes import SizeBuilder, lay_out_arena
from gradkiln.ir.graph import Buffer, Graph, Node, Value
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import Dim
from gradkiln.runtime.flow import Action, Command, Flow
from gradkiln.runtime.program import Step
from gradkiln.runtime.size_program import Operation, Size

# The number of a base, and a byte offset from it.
Place: TypeAlias = tuple[int, Size]


def constant_nodes(graph: Graph) -> list[Node]:
    """Return the constants of a graph and of its bodies, in the order in which the steps number them."""
    return list(dict.fromkeys(node for node in graph.walk() if node.op.is_constant))


def kernels_before_first_write(graph: Graph) -> int:
    """Return how many kernels run before one writes to an input. Until then, a call can be abandoned."""
    written_inputs = {value.buffer for value in graph.writes}
    kernels = graph.kernels()
    for number, nodes in enumerate(kernels):
        if any(value.buffer in written_inputs for node in nodes for value in node.outputs):
            return number
    return len(kernels)


def _buffer_of(value: Value) -> Buffer:
    buffer = value.source()[0].buffer
    assert buffer is not None, "what a graph or a command takes or gives is in memory"
    return buffer


class Scope(NamedTuple):
    """A graph at one place in the program: where its buffers lie, and what compiles its sizes."""

    graph: Graph
    places: Mapping[Buffer, Place]
    sizes: SizeBuilder

    def place(self, buffer: Buffer, offset: Dim) -> Place:
        """Return the place so many bytes into a buffer."""
        base, start = self.places[buffer]
        return base, self.sizes.apply(Operation.ADD, start, self.sizes.size(offset))

    def place_of(self, value: Value) -> Place:
        """Return where a value starts."""
        return self.place(_buffer_of(value), value.source()[1].offset * value.type.dtype.itemsize)


class Flattened:
    """`kernels` has the nodes and the scope of each step, and `scopes` every graph.

    `starts` are the commands with which the kernels of the outermost graph begin. A branch or a loop is one of those.
    """

    def __init__(self, graph: Graph, sizes: SizeBuilder) -> None:
        self.kernels: list[tuple[list[Node], Scope]] = []
        self.scopes: list[Scope] = []
        self._sizes = sizes
        self._commands: list[Command] = []
        # A step numbers the memory that it addresses: the inputs, the results, the constants, the arena, and the rest.
        outside = [*graph.inputs, *graph.outputs, *(node.outputs[0] for node in constant_nodes(graph))]
        self._outside = {_buffer_of(value): (number, 0) for number, value in enumerate(outside)}
        self.arena = self._last_base = len(outside)
        # For each stage of the size program: the base of its segment, and where the temporaries in that may end.
        self._bases = {0: self.arena}
        self._ends: dict[int, list[Size]] = {0: []}
        # The commands that `flow` completes, each with its stage.
        self._open: dict[int, int] = {}
        self.starts = self._add_graph(graph, sizes, self._outside, {})
        self.arena_bytes = sizes.reduce(Operation.MAXIMUM, self._ends[0])

    def _new_base(self) -> int:
        self._last_base += 1
        return self._last_base

    def _add(self, action: Action, number: int = 0, place: Place = (0, 0), size: Size = 0) -> int:
        self._commands.append(Command(action, number, *place, size))
        return len(self._commands) - 1

    def _land(self, jump: int) -> None:
        """Let a command go to the one that is added next."""
        self._commands[jump] = self._commands[jump]._replace(number=len(self._commands))

    def _lay_out(self, graph: Graph, sizes: SizeBuilder, tops: dict[int, Size]) -> dict[Buffer, Place]:
        """Put a graph's temporaries on the `tops` of the segments, and raise those."""
        own = [sizes.stage_of(sizes.symbols[symbol]) for symbol in graph.defined_symbols()]
        for stage in own:
            self._bases[stage], self._ends[stage] = self._new_base(), []
        layouts = lay_out_arena(graph, sizes)
        places = {}
        # What a body counts as its first segment may have to wait for a size that its owner reads.
        for stage, (offsets, nbytes) in zip((sizes.stage_of(layouts[0][1]), *own), layouts, strict=True):
            floor = sizes.aligned(tops.get(stage, 0))
            for buffer, offset in offsets.items():
                places[buffer] = self._bases[stage], sizes.apply(Operation.ADD, floor, offset)
            tops[stage] = sizes.apply(Operation.ADD, floor, nbytes)
            self._ends[stage].append(tops[stage])
        return places

    def _add_graph(
        self, graph: Graph, sizes: SizeBuilder, given: Mapping[Buffer, Place], tops: dict[int, Size]
    ) -> list[int]:
        """Return the command with which each kernel begins, and then the one after the last."""
        sizes.check_buffers(graph)
        scope = Scope(graph, {**given, **self._lay_out(graph, sizes, tops)}, sizes)
        self.scopes.append(scope)
        starts = []
        for nodes in graph.kernels():
            starts.append(len(self._commands))
            node = nodes[0]
            if node.op.defines_size:
                self._add_definition(node, scope)
            elif node.op is OPS["cond"]:
                self._add_cond(node, scope, tops)
            elif node.op is OPS["while_loop"]:
                self._add_while_loop(node, scope, tops)
            elif node.op is OPS["scan"]:
                self._add_scan(node, scope, tops)
            else:
                self._add(Action.EXCHANGE if node.op.is_collective else Action.RUN, len(self.kernels))
                self.kernels.append((nodes, scope))
        return [*starts, len(self._commands)]

    def _add_body(self, body: Graph, places: Sequence[Place], owner: Scope, tops: Mapping[int, Size]) -> None:
        """`places` are those of its inputs, and then of its outputs."""
        constants = [_buffer_of(node.outputs[0]) for node in body.nodes if node.op.is_constant]
        given = dict(zip(map(_buffer_of, (*body.inputs, *body.outputs)), places, strict=True))
        given |= {buffer: self._outside[buffer] for buffer in constants}
        self._add_graph(body, owner.sizes.within(body), given, dict(tops))

    def _add_cond(self, node: Node, scope: Scope, tops: Mapping[int, Size]) -> None:
        *operands, predicate = map(scope.place_of, node.inputs)
        places = [*operands, *map(scope.place_of, node.outputs[node.attrs["carried"] :])]
        branch = self._add(Action.BRANCH, place=predicate)
        self._add_body(node.attrs["then"], places, scope, tops)
        jump = self._add(Action.JUMP)
        self._land(branch)
        self._add_body(node.attrs["otherwise"], places, scope, tops)
        self._land(jump)

    def _add_while_loop(self, node: Node, scope: Scope, tops: Mapping[int, Size]) -> None:
        places = list(map(scope.place_of, node.inputs))
        branch = self._add(Action.BRANCH, place=places[0])
        self._add_body(node.attrs["body"], places, scope, tops)
        self._add(Action.JUMP, branch)
        self._land(branch)

    def _add_scan(self, node: Node, scope: Scope, tops: Mapping[int, Size]) -> None:
        body, carried, sizes = node.attrs["body"], node.attrs["carried"], scope.sizes
        places = list(map(scope.place_of, (*node.inputs, *node.outputs[carried:])))
        rows = [*body.inputs, *body.outputs]
        action = Action.TRIP_BACKWARD if node.attrs["reverse"] else Action.TRIP
        trip = self._add(action, size=sizes.size(node.attrs["length"]))
        for number in (*range(carried, carried + node.attrs["sliced"]), *range(len(node.inputs), len(places))):
            base = self._new_base()
            self._add(Action.ROW, base, places[number], sizes.size(rows[number].type.nbytes))
            places[number] = base, 0
        self._add_body(body, places, scope, tops)
        self._add(Action.JUMP, trip)
        self._land(trip)

    def _add_definition(self, node: Node, scope: Scope) -> None:
        assert node.defined_symbol is not None
        sizes = scope.sizes
        symbol = sizes.symbols[node.defined_symbol]
        stage = sizes.stage_of(symbol)
        self._add(Action.READ, sizes.instruction_of(symbol), scope.place_of(node.inputs[0]))
        self._open[self._add(Action.FIT)] = self._open[self._add(Action.ALLOCATE, self._bases[stage])] = stage
        # No output of a body has a size that the body defines.
        for buffer in map(_buffer_of, scope.graph.outputs):
            if sizes.stage_of(nbytes := sizes.size(buffer.nbytes)) == stage:
                self._add(Action.ALLOCATE, scope.places[buffer][0], size=nbytes)

    def flow(self, steps: Sequence[Step], work: Sequence[Size]) -> Flow:
        """Return the commands for one target's steps, which do so much `work`."""
        graph, sizes = self.scopes[0].graph, self._sizes
        waiting: dict[int, list[int]] = {}
        for number, step in enumerate(steps):
            stage = max(map(sizes.stage_of, (step.tasks, step.parts, *(offset for _, offset in step.references))))
            waiting.setdefault(stage, []).append(number)
        commands = [c._replace(size=work[c.number]) if c.action is Action.RUN else c for c in self._commands]
        for position, stage in self._open.items():
            command = commands[position]
            if command.action is Action.ALLOCATE:
                commands[position] = command._replace(size=sizes.reduce(Operation.MAXIMUM, self._ends[stage]))
            elif numbers := waiting.get(stage):
                commands[position] = command._replace(number=numbers[0], size=numbers[-1] + 1 - numbers[0])
        return Flow(tuple(commands), self._last_base - self.arena, self.starts[kernels_before_first_write(graph)])
