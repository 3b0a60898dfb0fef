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
    return " ".join(filter(None, [value["name"], value["type"], value["buffer"] and f"in {value['buffer']}"]))


def format_dot(data: dict[str, Any]) -> str:
    """Return the DOT text of a stage's data."""
    makers, boxes, edges = dict[str, str](), defaultdict[str, list[str]](list), []
    is_fused = any(node["kernel"] is not None for node in data["nodes"])
    for number, value in enumerate(data["inputs"]):
        makers[value["id"]] = f"i{number}"
        boxes[""].append(f'i{number} [{_label(_value(value))}, shape=ellipse, fillcolor="#e8f0fe"];')
    for number, node in enumerate(data["nodes"]):
        place = node["location"] or defaultdict(str)
        line = place["file"] and f"{PurePath(place['file']).name}:{place['line']}"
        label = _label(node["op"], *map(_value, node["outputs"]), node["attributes"].get("why"), line)
        module = place["module"] and place["module"] + " (backward)" * bool(place["gradient_of"])
        box = f"kernel {node['kernel']}" if node["kernel"] is not None else "" if is_fused else module
        boxes[box].append(f'n{number} [{label}, fillcolor="{"#fde8e0" if place["gradient_of"] else "white"}"];')
        edges += [f"{makers[value]} -> n{number};" for value in dict.fromkeys(node["inputs"])]
        makers |= {value["id"]: f"n{number}" for value in node["outputs"]}
    boxes[""] += [f"result [{_label('return')}, shape=ellipse];"] * bool(data["outputs"])
    edges += [f"{makers[value]} -> result;" for value in data["outputs"]]
    edges += [
        f"{makers[new]} -> {makers[old]} [style=dashed, constraint=false];" for old, new in data["writes"].items()
    ]
    lines = ['node [shape=box, style=filled, fillcolor=white, fontname="sans-serif", fontsize=10];', *boxes.pop("", [])]
    for number, (title, members) in enumerate(boxes.items()):
        lines += [f"subgraph cluster{number} {{", *(f"  {line}" for line in (f"{_label(title)};", *members)), "}"]
    return "\n".join(["digraph {", *(f"  {line}" for line in lines + edges), "}", ""])
