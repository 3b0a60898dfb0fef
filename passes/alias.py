"""Gives each stored value of a fused graph a buffer, and so undoes functionalization: writes mutate again.

Values that follow each other in one buffer form an alias set. A result takes over a buffer when nothing needs the
old contents any more; where that fails for a write, a `copy` is inserted that says why.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from gradkiln.ir.access import write_layout
from gradkiln.ir.graph import Buffer, Builder, Graph, Node, Role, Symbol, Value, described
from gradkiln.ir.layout import Layout, are_disjoint, coalesce
from gradkiln.ir.op import IRError


class _Read(NamedTuple):
    node: Node
    operand: int
    layout: Layout


def _named(node: Node) -> str:
    return described(node.op.name, node.location)


class _Planner:
    """Walks the kernels in order and rebuilds them. Its tables are about the old graph's values."""

    def __init__(self, graph: Graph, *, guards_inputs: bool) -> None:
        self.builder = Builder(graph)
        self.kernels = graph.kernels()
        self.kernel_count = 0
        self.last_reader: dict[Value, Node] = {}
        self.stored: set[Value] = set()
        self.last_check: Node | None = None
        for index, nodes in enumerate(self.kernels):
            for node in nodes:
                if node.kernel != index:
                    raise IRError("alias needs a fused graph")
                if guards_inputs and node.may_stop:
                    self.last_check = node
                if node.op.is_collective or node.op.is_control:
                    self.stored.update(node.outputs)
                for root, _ in map(Value.source, node.inputs):
                    self.last_reader[root] = node
                    if root.node and root.node.kernel != index:
                        self.stored.add(root)
        self.results = {value.source()[0] for value in graph.results()}
        self.stored |= self.results
        # The input in whose memory a value should be made: the final value of a write, and the bases beneath it.
        self.destination: dict[Value, Value] = {}
        for target, final in graph.writes.items():
            value = final.source()[0]
            while value.node and value not in self.destination:
                self.destination[value] = target
                if not value.base:
                    break
                value = value.base.source()[0]
        # Why the new value of an input was not made in its memory.
        self.displaced: dict[Value, str] = {}
        self.occupant: dict[Buffer, Value] = {}
        for value in graph.inputs:
            self.settle(value, Buffer(Role.INPUT, value.type.nbytes))

    def buffer_of(self, value: Value) -> Buffer | None:
        return self.builder.symbols[value].value.buffer

    def settle(self, value: Value, buffer: Buffer) -> None:
        """Note that `buffer` holds `value` from now on."""
        self.builder.symbols[value].value.buffer = buffer
        self.occupant[buffer] = value

    def symbol(self, value: Value) -> Symbol:
        """Return the new form of a value, emitting it first if it is a view or a source."""
        if value not in self.builder.symbols:
            node = value.node
            assert node is not None
            self.builder.bind([value], self.builder.emit(node.op, list(map(self.symbol, node.inputs)), node.attrs))
            if node.op.is_constant:
                self.settle(value, Buffer(Role.CONSTANT, value.type.nbytes))
        return self.builder.symbols[value]

    def copy(self, symbol: Symbol, buffer: Buffer, why: str) -> Symbol:
        """Emit a kernel that copies a value into `buffer`."""
        result = symbol.apply("copy", why=why)
        result.value.buffer = buffer
        self.builder.graph.nodes[-1].kernel = self.kernel_count
        self.kernel_count += 1
        return result

    def obstacle(self, buffer: Buffer, result: Value, reads: dict[Value, list[_Read]]) -> str | None:
        """Return why `result` may not be stored in `buffer`, or None if it may."""
        writer = result.node
        assert writer is not None and writer.kernel is not None
        old, now = self.occupant[buffer], writer.kernel
        if buffer.role is Role.CONSTANT:
            return "the old value is a constant"
        if buffer.role is Role.INPUT:
            target = self.destination.get(result)
            if target is None or self.buffer_of(target) is not buffer:
                return "the old value belongs to the caller"
            if (check := self.last_check) and now <= (check.kernel or 0):
                return f"the later {_named(check)} could still fail, and must find the state unchanged"
        if old in self.results:
            return "the old value is also a result"
        reader = self.last_reader.get(old)
        if reader and (reader.kernel or 0) > now:
            return f"{_named(reader)} still reads the old value"
        if old.node and old.node.kernel == now:
            return "the kernel already stores another value there"
        if writer.op.is_control:
            others = [read for read in reads.get(old, ()) if not result.base or read.operand != result.index]
            return f"{_named(writer)} also reads the old value" if others else None
        region = write_layout(writer)
        for read in reads.get(old, ()):
            if read.node is writer and read.operand == 0 and writer.op.works_in_place:
                continue
            # A kernel loads all that it needs for a point before it stores that point.
            same_point = read.operand >= read.node.op.addressed and coalesce(read.layout) == coalesce(region)
            if writer.op.writes_at_indices or not (same_point or are_disjoint(read.layout, region)):
                return f"{_named(read.node)} reads the old value at other positions"
        return None

    def choose(self, node: Node, result: Value, reads: dict[Value, list[_Read]]) -> tuple[Buffer, Symbol | None]:
        """Return the buffer for a node's result, and the copy that must stand in for its base, if any."""
        fresh = Buffer(Role.TEMPORARY, result.type.nbytes)
        if result.base and not result.base.source()[0].traits.is_undefined:
            base = self.symbol(result.base)
            buffer = self.buffer_of(result.base.source()[0])
            assert buffer is not None
            why = self.obstacle(buffer, result, reads)
            if why and result in self.destination:
                self.displaced.setdefault(self.destination[result], why)
            return (buffer, None) if why is None else (fresh, self.copy(base, fresh, why))
        target = self.destination.get(result)
        if target and (home := self.buffer_of(target)):
            why = self.obstacle(home, result, reads)
            if why is None:
                return home, None
            self.displaced.setdefault(target, why)
        options = []
        if not node.op.overwrites_base and not node.op.is_control:
            # Reusing an operand that dies here keeps the working set small.
            for value in reads:
                alike = value.type.dtype is result.type.dtype and value.type.numel == result.type.numel
                buffer = self.buffer_of(value) if alike and value in self.builder.symbols else None
                if buffer and buffer.role is Role.TEMPORARY and self.occupant[buffer] is value:
                    options.append(buffer)
        return next((b for b in options if not self.obstacle(b, result, reads)), fresh), None

    def plan_kernel(self, nodes: list[Node]) -> None:
        """Choose a buffer for each value that the kernel stores, and emit it after the copies that this takes."""
        reads: dict[Value, list[_Read]] = defaultdict(list)
        for node in nodes:
            for index, (root, layout) in enumerate(map(Value.source, node.inputs)):
                reads[root].append(_Read(node, index, layout))
        choices = {}
        for node in nodes:
            self.builder.graph.location = node.location
            for result in filter(self.stored.__contains__, node.outputs):
                choices[result] = self.choose(node, result, reads)
                self.occupant[choices[result][0]] = result
        for node in nodes:
            self.builder.graph.location = node.location
            operands = list(map(self.symbol, node.inputs))
            chosen = [(result, *choices[result]) for result in node.outputs if result in choices]
            for result, _, base in chosen:
                if base is not None:
                    operands[result.index] = base
            self.builder.bind(node.outputs, self.builder.emit(node.op, operands, node.attrs))
            self.builder.graph.nodes[-1].kernel = self.kernel_count
            for result, buffer, _ in chosen:
                self.settle(result, buffer)
        self.kernel_count += 1

    def deliver(self) -> Graph:
        """Give every output a buffer of its own, and move final values that were not made in place."""
        old, graph = self.builder.old, self.builder.graph
        for value in old.outputs:
            graph.location = value.location
            symbol, root = self.symbol(value), value.source()[0]
            if root.traits.is_undefined:
                symbol = symbol.create("empty", value.type)
                symbol.value.buffer = Buffer(Role.RESULT, value.type.nbytes)
            elif (buffer := self.buffer_of(root)) and buffer.role is Role.TEMPORARY:
                buffer.role = Role.RESULT
            else:
                symbol = self.copy(symbol, Buffer(Role.RESULT, value.type.nbytes), "each output has its own memory")
            graph.outputs.append(symbol.value)

        written = {self.buffer_of(target) for target in old.writes}
        moves = []
        for target, value in old.writes.items():
            graph.location = value.location
            symbol, root = self.symbol(value), value.source()[0]
            graph.writes[self.symbol(target).value] = symbol.value
            if self.buffer_of(root) is not self.buffer_of(target) and not root.traits.is_undefined:
                if self.buffer_of(root) in written:
                    symbol = self.copy(
                        symbol,
                        Buffer(Role.TEMPORARY, value.type.nbytes),
                        "the value lies in an input that is written too",
                    )
                why = self.displaced.get(target, "the new value lies elsewhere, where it is needed too")
                moves.append((self.symbol(target).value, symbol, why, graph.location))
        for target, symbol, why, location in moves:
            graph.location = location
            assert target.buffer is not None
            moved = self.copy(symbol, target.buffer, f"the write could not be made in place: {why}")
            graph.writes[target] = moved.value
        return graph


def _planned(planner: _Planner) -> Graph:
    for nodes in planner.kernels:
        planner.plan_kernel(nodes)
    return planner.deliver()


def alias(graph: Graph) -> Graph:
    """Return `graph` with a buffer on each input, constant and stored value. Inputs change after the last check."""
    return _planned(_Planner(graph, guards_inputs=True))


def alias_body(body: Graph) -> Graph:
    """Do as `alias` does, but write at any time: if a body can fail, its owner carries none of the caller's memory."""
    return _planned(_Planner(body, guards_inputs=False))
