"""Reads an FX graph of ATen ops, whose nodes have fake tensors for their values."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from gradkiln._ops.devices import memory_format
from gradkiln._pytorch.graph import Formula, Graph, Node, Number, Symbol, Value
from gradkiln._pytorch.operators import OPERATORS
from gradkiln.ir.types import DTYPES

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES.values()}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DROPPED = ("layout", "device", "pin_memory")


class Reading(NamedTuple):
    """A plain graph, which can run only if nothing is `lacking`. That says of each such FX node what is missing."""

    graph: Graph
    lacking: dict[fx.Node, str]


def _number(expression: Any) -> Number:
    if expression.is_Symbol:
        return Symbol(expression.name)
    if expression.is_number:
        return int(expression) if expression.is_Integer else float(expression)
    return Formula(type(expression).__name__, tuple(map(_number, expression.args)))


def _plain(obj: Any) -> Any:
    if isinstance(obj, torch.Tensor):
        return Value(_DTYPES[obj.dtype], tuple(map(_plain, obj.shape)), tuple(map(_plain, obj.stride())))
    if isinstance(obj, _SYMBOLIC):
        return _number(obj.node.expr)
    if isinstance(obj, list | tuple):
        return [_plain(item) for item in obj]
    if isinstance(obj, torch.memory_format):
        return memory_format[str(obj).removeprefix("torch.")]
    return _DTYPES[obj] if isinstance(obj, torch.dtype) else obj


def _arguments(node: fx.Node, values: dict[fx.Node, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def converted(obj: Any) -> Any:
        if isinstance(obj, list | tuple):
            return [converted(item) for item in obj]
        return values[obj] if isinstance(obj, fx.Node) else _plain(obj)

    args, kwargs = [], {}
    for place, parameter in enumerate(node.target._schema.arguments):
        given = node.args[place] if place < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
        if parameter.name in _DROPPED:
            continue
        if parameter.kwarg_only:
            kwargs[parameter.name] = converted(given)
        else:
            args.append(converted(given))
    return tuple(args), kwargs


def read(module: fx.GraphModule) -> Reading:
    """Return the plain graph, with one input for each placeholder."""
    values: dict[fx.Node, Any] = {}
    inputs, nodes, lacking = [], [], {}
    outputs: Sequence[Any] = ()
    for node in module.graph.nodes:
        if node.op == "output":
            outputs = [values[item] if isinstance(item, fx.Node) else item for item in node.args[0]]
            continue
        fake = node.meta.get("val")
        values[node] = values[node.args[0]][node.args[1]] if node.target is operator.getitem else _plain(fake)
        if node.op == "placeholder":
            inputs.append(values[node])
        elif node.target is not operator.getitem and not isinstance(fake, (*_SYMBOLIC, int, float)):
            op = str(node.target).removeprefix("aten.").removesuffix(".default")
            if op not in OPERATORS:
                lacking[node] = op
                continue
            results = values[node] if isinstance(values[node], list) else [values[node]]
            nodes.append(Node(op, *_arguments(node, values), tuple(results)))
    return Reading(Graph(tuple(inputs), tuple(nodes), tuple(outputs)), lacking)
