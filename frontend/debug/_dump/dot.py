"""A graph for Graphviz, with a box around each body and each kernel, or before fusion around each module."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from gradkiln.ir.printer import printable


def _label(*lines: str | None) -> str:
    """Graphviz reads backslashes and entities even in a plain string."""
    escaped = (printable(x).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in lines if x)
    return 'label="' + "\\n".join(escaped) + '"'


def _value(value: dict[str, Any]) -> str:
    buffer = f"in {value['buffer']}" if value["buffer"] else ""
    return " ".join(filter(None, [value["name"], value["type"], buffer]))


def _box_title(node: dict[str, Any], is_fused: bool) -> str:
    """Return the title of the box that a node is drawn in, or "" for none."""
    if node["kernel"] is not None:
        return f"kernel {node['label']}"
    place = node["location"]
    if is_fused or not place or not place["module"]:
        return ""
    return f"{place['module']} (backward)" if place["gradient_of"] else str(place["module"])


def _node_attributes(node: dict[str, Any]) -> str:
    place = node["location"] or defaultdict(str)
    line = f"{PurePath(place['file']).name}:{place['line']}" if place["file"] else ""
    label = _label(node["op"], *map(_value, node["outputs"]), node["attributes"].get("why"), line)
    colour = "#fde8e0" if place["gradient_of"] else "white"
    return f'{label}, fillcolor="{colour}"'


class _Drawing:
    """The statements that draw a graph and its bodies."""

    def __init__(self) -> None:
        self.edges: list[str] = []
        # The DOT node that defines each value.
        self._producers: dict[str, str] = {}
        self._numbers = defaultdict[str, Iterator[int]](itertools.count)

    def _new(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers[prefix])}"

    def _box(self, title: str, members: list[str]) -> list[str]:
        lines = (f"  {line}" for line in (f"{_label(title)};", *members))
        return [f"subgraph {self._new('cluster')} {{", *lines, "}"]

    def _node(self, node: dict[str, Any]) -> list[str]:
        """A branch or a loop stands below its bodies, whose inputs take its operands."""
        name, lines, operands = self._new("n"), [], node["inputs"]
        for key, body in node.get("bodies", {}).items():
            lines += self._box(f"{node['op']}: {key}", self.graph(body, name))
            for operand, value in zip(node["inputs"], body["inputs"], strict=False):
                self.edges.append(f"{self._producers[operand]} -> {self._producers[value['id']]};")
            operands = node["inputs"][len(body["inputs"]) :]
        self.edges += [f"{self._producers[value]} -> {name};" for value in dict.fromkeys(operands)]
        self._producers |= {value["id"]: name for value in node["outputs"]}
        return [*lines, f"{name} [{_node_attributes(node)}];"]

    def graph(self, data: dict[str, Any], owner: str | None = None) -> list[str]:
        """Return the nodes and boxes of a graph, and add its edges. The results of a body go to its `owner`."""
        boxes, producers = defaultdict[str, list[str]](list), self._producers
        is_fused = any(node["kernel"] is not None for node in data["nodes"])
        for value in data["inputs"]:
            name = producers[value["id"]] = self._new("i")
            boxes[""].append(f'{name} [{_label(_value(value))}, shape=ellipse, fillcolor="#e8f0fe"];')
        for node in data["nodes"]:
            boxes[_box_title(node, is_fused)] += self._node(node)
        if data["outputs"] and not owner:
            boxes[""].append(f"result [{_label('return')}, shape=ellipse];")
        results = dict.fromkeys([*data["writes"].values(), *data["outputs"]]) if owner else data["outputs"]
        self.edges += [f"{producers[value]} -> {owner or 'result'};" for value in results]
        for old, new in data["writes"].items():
            self.edges.append(f"{producers[new]} -> {producers[old]} [style=dashed, constraint=false];")
        return [*boxes.pop("", []), *(line for title, members in boxes.items() for line in self._box(title, members))]


def format_dot(data: dict[str, Any]) -> str:
    """Return the DOT text of a stage's data."""
    drawing = _Drawing()
    lines = ['node [shape=box, style=filled, fillcolor=white, fontname="sans-serif", fontsize=10];']
    lines += drawing.graph(data)
    return "\n".join(["digraph {", *(f"  {line}" for line in lines + drawing.edges), "}", ""])
