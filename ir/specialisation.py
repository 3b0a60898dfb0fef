"""Turns a graph with symbolic sizes into the graph for one value of each symbol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gradkiln.ir.arena import offsets_of, stacking_of
from gradkiln.ir.graph import Buffer, Graph, Node, Value
from gradkiln.ir.op import IRError
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import Bindings, SizeError, SizeSymbol, is_symbolic, long_division, size_of, value_at
from gradkiln.ir.types import Shape, convert_scalar


class _Axis(NamedTuple):
    """An axis of an input, whose size is `factor * symbol + constant`."""

    input: int
    axis: int
    factor: int
    constant: int


def defining_axis(graph: Graph, symbol: SizeSymbol) -> _Axis:
    """Return the first axis of an input from whose size the symbol's value follows."""
    for position, value in enumerate(graph.inputs):
        for axis, size in enumerate(value.type.shape):
            factor, constant = long_division(size, size_of(symbol))
            if not is_symbolic((factor, constant)) and factor != 0:
                return _Axis(position, axis, factor, constant)
    raise IRError(f"no input gives {symbol} its value: one needs an axis of a size such as {symbol} or 2*{symbol}+1")


def bind_symbols(graph: Graph, shapes: Sequence[Shape]) -> Bindings:
    """Return the value that inputs of these shapes give each symbol, or raise `IRError` if they do not fit."""
    types = [value.type for value in graph.inputs]
    for type, shape in zip(types, shapes, strict=True):
        if len(shape) != len(type.shape):
            raise IRError(f"expected an input of type {type}, but got one of shape {list(shape)}")
    axes = [defining_axis(graph, symbol) for symbol in graph.symbols]
    try:
        bindings = bindings_of(graph, [(shapes[a.input][a.axis] - a.constant) // a.factor for a in axes])
    except SizeError as error:
        raise IRError(str(error)) from None
    for type, shape in zip(types, shapes, strict=True):
        if value_at(type.shape, bindings) != shape:
            where = format_bindings(bindings)
            raise IRError(f"expected an input of type {type} with {where}, but got one of shape {list(shape)}")
    return bindings


def bindings_of(graph: Graph, sizes: Sequence[int]) -> Bindings:
    """Return the symbols of a graph with these values, or raise `SizeError` if they miss a requirement."""
    if len(sizes) != len(graph.symbols):
        raise SizeError(f"expected an integer for each of {len(graph.symbols)} symbols, but got {list(sizes)}")
    bindings = dict(zip(graph.symbols, sizes, strict=True))
    for requirement in graph.all_requirements():
        if not requirement.is_met(bindings):
            if "{}" in (message := requirement.message):
                raise SizeError(message.replace("{}", str(value_at(requirement.left, bindings))))
            raise SizeError(f"{message}, with {format_bindings(bindings)}")
    return bindings


def format_bindings(bindings: Bindings) -> str:
    """Return the values of symbols as text, for a message."""
    return ", ".join(f"{symbol} = {number}" for symbol, number in bindings.items())


def add_specialised(graph: Graph, node: Node, operands: Sequence[Value], bindings: Bindings) -> Node:
    """Append to `graph` what a node of another is when the symbols have these values."""
    op = node.op
    attrs = {name: value_at(value, bindings) for name, value in node.attrs.items()}
    attrs.update({name: specialise(subgraph, bindings) for name, subgraph in node.subgraphs.items()})
    if op is OPS["full_symbolic"]:
        op = OPS["full"]
        attrs["value"] = convert_scalar(attrs["value"], node.types[0].dtype)
    graph.location = node.location
    return graph.add(op, operands, attrs)


def specialise(graph: Graph, bindings: Bindings) -> Graph:
    """Return `graph` with numbers for its symbols. It keeps its nodes, kernels and buffers: nothing is chosen anew.

    Symbols that come from data need values too, and the result fails on data that gives others.
    """
    result = Graph()
    values: dict[Value, Value] = {}
    buffers: dict[Buffer, Buffer] = {}

    def carry_over(old: Value, new: Value) -> None:
        values[old] = new
        new.name, new.is_stored, new.is_gradient = old.name, old.is_stored, old.is_gradient
        if old.buffer:
            new.buffer = buffers.setdefault(old.buffer, replace(old.buffer, nbytes=new.type.nbytes))

    for value in graph.inputs:
        carry_over(value, result.add_input(value_at(value.type, bindings)))
    for node in graph.nodes:
        fixed = add_specialised(result, node, [values[value] for value in node.inputs], bindings)
        fixed.kernel = node.kernel
        for old, new in zip(node.outputs, fixed.outputs, strict=True):
            carry_over(old, new)
    result.outputs = [values[value] for value in graph.outputs]
    result.writes = {values[target]: values[value] for target, value in graph.writes.items()}
    if bindings and any(buffer.offset is not None for buffer in buffers):
        for buffer, offset in offsets_of(stacking_of(graph), lambda buffer: buffers[buffer].nbytes).items():
            buffers[buffer].offset = offset
    return result


def specialise_if_known(graph: Graph, bindings: Bindings) -> tuple[Graph, Bindings]:
    """Specialise a graph unless it has sizes from data. Return it, and the bindings that it still needs."""
    is_known = bindings and len(graph.all_symbols()) == len(bindings)
    return (specialise(graph, bindings), {}) if is_known else (graph, bindings)
