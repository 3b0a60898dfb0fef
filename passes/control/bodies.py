"""A branch or a loop in its parts, and passes that reach its bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradkiln.ir.graph import Builder, Graph, Node, Symbol
from gradkiln.ir.op import Op
from gradkiln.ir.types import Shape

Pass = Callable[[Graph], Graph]


def count_passed(node: Node) -> int:
    """Return how many of a control node's operands its bodies take. The rest is the predicate."""
    return len(next(iter(node.subgraphs.values())).inputs)


@dataclass(frozen=True)
class Control:
    """A control node that is yet to be emitted. Only a `cond` has a `predicate`, and only a `scan` has rows."""

    op: Op
    carried: Sequence[Symbol]
    sliced: Sequence[Symbol]
    captured: Sequence[Symbol]
    predicate: Sequence[Symbol]
    bodies: Mapping[str, Graph]
    shapes: Sequence[Shape]
    attrs: Mapping[str, Any]

    @staticmethod
    def of(node: Node, operands: Sequence[Symbol]) -> Control:
        """Take a node apart, with new operands."""
        bodies, attrs = node.subgraphs, node.attrs
        a = attrs["carried"]
        b, c = a + attrs.get("sliced", 0), count_passed(node)
        parts = operands[:a], operands[a:b], operands[b:c], operands[c:]
        return Control(node.op, *parts, bodies, attrs.get("shapes", ()), attrs)

    @property
    def first_captured(self) -> int:
        """The position of the first captured value among a body's inputs."""
        return len(self.carried) + len(self.sliced)

    @property
    def is_loop(self) -> bool:
        """Whether a body may run more than once."""
        return not self.predicate

    def with_bodies(self, run: Pass, owner: Graph) -> Control:
        """Put each body through a pass, which sees the symbols of the graph that owns the node."""
        symbols = *owner.symbols, *owner.defined_symbols()
        bodies = {name: run(replace(body, symbols=symbols)) for name, body in self.bodies.items()}
        return replace(self, bodies={name: replace(body, symbols=()) for name, body in bodies.items()})

    def emit(self, builder: Builder) -> tuple[Symbol, ...]:
        """Append the node, and return its results."""
        parts = {"carried": len(self.carried), "sliced": len(self.sliced), "shapes": tuple(self.shapes), **self.bodies}
        attrs = {name: parts.get(name, value) for name, value in self.attrs.items()}
        return builder.emit(self.op, [*self.carried, *self.sliced, *self.captured, *self.predicate], attrs)


def has_control(graph: Graph) -> bool:
    """Whether any node of the graph is a branch or a loop."""
    return any(node.op.is_control for node in graph.nodes)


def rewrite_controls(
    graph: Graph, rule: Callable[[Builder, Control], Sequence[Symbol]], *, keeps_plan: bool = False
) -> Graph:
    """Put what `rule` emits in the place of each of the graph's own branches and loops."""
    if not has_control(graph):
        return graph
    builder = Builder(graph)
    builder.translate(lambda node, operands: rule(builder, Control.of(node, operands)) if node.op.is_control else None)
    if keeps_plan:
        builder.keep_plan()
    return builder.finish()


def with_bodies(run: Pass, run_on_body: Pass | None = None) -> Pass:
    """Return a pass that is `run` on a graph, and then on every body within it, unless bodies have their own."""

    def rule(builder: Builder, control: Control) -> Sequence[Symbol]:
        return control.with_bodies(with_bodies(run_on_body or run), builder.old).emit(builder)

    return lambda graph: rewrite_controls(run(graph), rule, keeps_plan=True)
