"""A graph for Graphviz, with a box around each kernel, or before fusion around each module."""

from __future__ import annotations

from collections import defaultdict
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
        return f"kernel {node['kernel']}"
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


def format_dot(data: dict[str, Any]) -> str:
    """Return the DOT text of a stage's data."""
    # The DOT node that defines each value.
    producers: dict[str, str] = {}
    boxes = defaultdict[str, list[str]](list)
    edges = []
    is_fused = any(node["kernel"] is not None for node in data["nodes"])
    for number, value in enumerate(data["inputs"]):
        producers[value["id"]] = f"i{number}"
        boxes[""].append(f'i{number} [{_label(_value(value))}, shape=ellipse, fillcolor="#e8f0fe"];')
    for number, node in enumerate(data["nodes"]):
        boxes[_box_title(node, is_fused)].append(f"n{number} [{_node_attributes(node)}];")
        edges += [f"{producers[value]} -> n{number};" for value in dict.fromkeys(node["inputs"])]
        producers |= {value["id"]: f"n{number}" for value in node["outputs"]}
    if data["outputs"]:
        boxes[""].append(f"result [{_label('return')}, shape=ellipse];")
    edges += [f"{producers[value]} -> result;" for value in data["outputs"]]
    for old, new in data["writes"].items():
        edges.append(f"{producers[new]} -> {producers[old]} [style=dashed, constraint=false];")
    lines = ['node [shape=box, style=filled, fillcolor=white, fontname="sans-serif", fontsize=10];', *boxes.pop("", [])]
    for number, (title, members) in enumerate(boxes.items()):
        lines += [f"subgraph cluster{number} {{", *(f"  {line}" for line in (f"{_label(title)};", *members)), "}"]
    return "\n".join(["digraph {", *(f"  {line}" for line in lines + edges), "}", ""])
