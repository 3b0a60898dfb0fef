"""Runs the native code of a planned graph one step at a time, into its branches and round its loops."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from gradkiln.codegen.cpu.backend import build_program
from gradkiln.codegen.cpu.target import host_target
from gradkiln.codegen.loops.flattening import Scope
from gradkiln.codegen.loops.steps import flattened
from gradkiln.debug._memory import Memory, zeroed
from gradkiln.ir.graph import Graph, Value
from gradkiln.ir.nesting import Level, Trip, bodies_of, sites_of
from gradkiln.ir.sizes import Bindings, symbols_of, value_at
from gradkiln.ir.types import U8, Array, TensorType
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.flow import Action
from gradkiln.runtime.size_program import value_of
from gradkiln.runtime.storage import array_at

# Is given the number of a step, and the function that runs it, which it must call once.
Visitor: TypeAlias = Callable[[int, Callable[[], object]], None]
STEPS = Action.RUN, Action.EXCHANGE
_HEADS = Action.BRANCH, Action.TRIP, Action.TRIP_BACKWARD


class NativeCall:
    """One call on copies of the inputs, whose sizes are the hints. `sites` has the kernel of each step.

    `entries` counts how often each body has been entered so far, and `steering` how often each command that is
    no step has been done.
    """

    def __init__(self, planned: Graph, inputs: Sequence[Array]) -> None:
        self.graph, self._inputs = planned, inputs
        self.sites = list(sites_of(planned))
        executable = Executable(build_program(planned, host_target()))
        program, given = executable.program, {symbol: symbol.hint for symbol in planned.symbols}
        self.commands, self._starts = program.flow.commands if program.flow else (), program.starts
        self._flat, sizes = flattened(planned), tuple(given.values())
        # A result whose size comes from data gets its memory in the course of the call.
        places = (value.source()[0].type for value in (*planned.inputs, *planned.outputs))
        buffers = [zeroed(value_at(t.nbytes, given) if symbols_of(t.nbytes) <= given.keys() else 0) for t in places]
        arena = zeroed(value_of(program.arena_bytes, executable.values(sizes)))
        self.stepper = executable.stepper(buffers, arena, sizes)
        self.restore(set(planned.inputs))

        # Each branch and loop begins with one command that decides, and they lie in the same order.
        heads = (number for number, command in enumerate(self.commands) if command.action in _HEADS)
        firsts = [levels for levels in bodies_of(planned) if levels[-1].name != "otherwise"]
        self._bodies = dict(zip(heads, firsts, strict=True))
        self._trips: dict[tuple[Level, ...], Trip] = {}
        self.entries, self.steering = Counter[tuple[Level, ...]](), Counter[int]()

    def restore(self, inputs: Container[Value]) -> None:
        """Give some inputs the elements with which they began."""
        memory = self.memory()
        for value, array in zip(self.graph.inputs, self._inputs, strict=True):
            if value in inputs:
                memory.array(value)[...] = array

    def _scope(self, step: int | None) -> Scope:
        return self._flat.scopes[0] if step is None else self._flat.kernels[step][1]

    def bindings(self, step: int | None) -> Bindings:
        """Return the present value of each symbol that a step may use. One that is yet to be defined has any."""
        return {symbol: self.stepper.value(size) for symbol, size in self._scope(step).sizes.symbols.items()}

    def memory(self, step: int | None = None) -> Memory:
        """Return the buffers of the outermost graph, or those that a step which is about to run sees."""
        places, bindings = self._scope(step).places, self.bindings(step)

        def locate(value: Value) -> Array:
            assert value.buffer is not None
            nbytes = value_at(value.buffer.nbytes, bindings)
            return array_at(self.stepper.address(*places[value.buffer]), TensorType(U8, (nbytes,)))

        return Memory(locate, bindings)

    def trips(self, step: int) -> list[Trip]:
        """Return the present trip of each body around a step, the outermost first."""
        levels = self.sites[step].levels
        return [self._trips[levels[: depth + 1]] for depth in range(len(levels))]

    def _decide(self, head: int) -> int:
        """Do the command that enters a body or passes it by, and return the number of the next."""
        following, levels = self.stepper.command(head), self._bodies[head]
        level, last = levels[-1], self._trips.pop(levels, None)
        if following != head + 1:
            if level.is_loop:
                return following
            levels = *levels[:-1], level._replace(name="otherwise")
        earlier = last.earlier + 1 if last else 0
        self._trips[levels] = Trip(levels[-1], earlier, self.stepper.value(self.commands[head].size))
        self.entries[levels] += 1
        return following

    def run(self, kernel: int, visit: Visitor) -> None:
        """Run a kernel of the outermost graph, which may be a whole loop, and have `visit` run each step in it."""
        if not self.commands:
            visit(kernel, functools.partial(self.stepper, kernel, 1))
            return
        number, end = self._starts[kernel : kernel + 2]
        while number < end:
            command = self.commands[number]
            if command.action in STEPS:
                visit(command.number, functools.partial(self.stepper.command, number))
                number += 1
            else:
                self.steering[number] += 1
                number = self._decide(number) if number in self._bodies else self.stepper.command(number)
