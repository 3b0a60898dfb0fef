"""Where a kernel lies among branches and loops, and in which trips it runs, as the debugging tools tell it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradkiln.ir.graph import Graph, Node, described
from gradkiln.ir.ops import OPS

_WORDS = {"then": "the true branch", "otherwise": "the false branch", "body": "the body"}


class Level(NamedTuple):
    """One body of a branch or a loop, by the `name` of its attribute."""

    owner: Node
    name: str

    @property
    def graph(self) -> Graph:
        """The body itself."""
        body: Graph = self.owner.attrs[self.name]
        return body

    @property
    def is_loop(self) -> bool:
        """Whether it may run more than once."""
        return self.owner.op is not OPS["cond"]

    @property
    def of_owner(self) -> str:
        """The words that say whose body it is."""
        name, location = self.owner.op.name, self.owner.location
        if location and location.gradient_of and not location.is_users_backward:
            name, location = f"backward {name}", location._replace(gradient_of="")
        return f"of the {described(name, location)}"

    def __str__(self) -> str:
        return f"{_WORDS[self.name]} {self.of_owner}"


def levels_of(node: Node) -> list[Level]:
    """Return the bodies of a branch or a loop, in the order in which their steps lie."""
    return [Level(node, name) for name in _WORDS if name in node.attrs] if node.op.is_control else []


def label_of(levels: Sequence[Level], *kernel: int | None) -> str:
    """Name a body of a fused graph, or a kernel in it: `3.then.0` is the first in the true branch of kernel 3."""
    path = (f"{level.owner.kernel}" + ("" if level.is_loop else f".{level.name}") for level in levels)
    return ".".join((*path, *map(str, kernel)))


def bodies_of(graph: Graph, outer: tuple[Level, ...] = ()) -> Iterator[tuple[Level, ...]]:
    """Yield the levels that lead to each body, the outermost first."""
    for level in (level for node in graph.nodes for level in levels_of(node)):
        yield (*outer, level)
        yield from bodies_of(level.graph, (*outer, level))


class Site(NamedTuple):
    """The nodes of a kernel, and the bodies around it, the outermost first."""

    nodes: list[Node]
    levels: tuple[Level, ...]

    @property
    def label(self) -> str:
        """Its number, after those of the kernels around it."""
        return label_of(self.levels, self.nodes[0].kernel)


def sites_of(graph: Graph, outer: tuple[Level, ...] = ()) -> Iterator[Site]:
    """Yield the kernel of each step. A branch or a loop has those of its bodies, and a definition has none."""
    for nodes in graph.kernels():
        for level in levels_of(nodes[0]):
            yield from sites_of(level.graph, (*outer, level))
        if not nodes[0].op.steers:
            yield Site(nodes, outer)


class Trip(NamedTuple):
    """One run of a body, after so many `earlier` ones in the same run of its owner, which makes `length` if a scan."""

    level: Level
    earlier: int
    length: int

    @property
    def number(self) -> int:
        """Counts from 0. A scan's trip has the number of its row, whichever way it goes."""
        return self.length - 1 - self.earlier if self.level.owner.attrs.get("reverse") else self.earlier

    def __str__(self) -> str:
        return f"trip {self.number} {self.level.of_owner}" if self.level.is_loop else str(self.level)


def during(trips: Sequence[Trip]) -> str:
    """Say when something happened, from the innermost body outward. It follows other words, and may be empty."""
    return "".join(f", in {trip}" for trip in reversed(trips))
