"""Checks that a graph is well formed."""

from __future__ import annotations

from gradkiln.ir.graph import Graph, Node, Value
from gradkiln.ir.op import IRError
from gradkiln.ir.sizes import SizeSymbol, possible, symbols_of


def _verify_symbols(graph: Graph) -> None:
    symbols = graph.all_symbols()
    if len({symbol.name for symbol in symbols}) < len(symbols):
        raise IRError("two symbols have one name")
    for number, symbol in enumerate(graph.symbols):
        if not symbol.depends_on.issubset(graph.symbols[:number]):
            raise IRError(f"a bound of {symbol} depends on a symbol that is not listed before it")
    if graph.requirements and not graph.symbols:
        raise IRError("a graph without symbols can have no requirements")
    _require_known(symbols_of(graph.requirements), set(graph.symbols))
    _verify_definitions(graph, set(graph.symbols))


def _require_known(used: frozenset[SizeSymbol], known: set[SizeSymbol]) -> None:
    for symbol in sorted(used - known, key=repr):
        if symbol.from_data:
            raise IRError(f"a size depends on {symbol} before its definition, or outside the body that defines it")
        raise IRError(f"a size depends on {symbol!r}, which the graph does not list")


def _verify_definitions(graph: Graph, known: set[SizeSymbol]) -> None:
    """Require that each symbol is `known` or defined before it is mentioned."""
    _require_known(symbols_of(tuple(value.type for value in graph.inputs)), known)
    for node in graph.nodes:
        if symbol := node.defined_symbol:
            if symbol in known:
                raise IRError(f"the symbol {symbol} is defined twice")
            _require_known(symbol.depends_on, known)
            known.add(symbol)
        for subgraph in node.subgraphs.values():
            # A `call` runs once, so what it defines may leave it.
            _verify_definitions(subgraph, set(known) if node.op.is_control else known)
        _require_known(symbols_of((*node.types, *node.attrs.values())), known)


def _verify_subgraph(owner: Node, graph: Graph, what: str) -> None:
    if graph.writes and not owner.op.is_control:
        raise IRError(f"{what} writes to an input, and must return the new value instead")
    try:
        _verify_nodes(graph)
    except IRError as error:
        raise IRError(f"in {what}: {error}") from None


def verify(graph: Graph) -> None:
    """Raise `IRError` unless values are defined once and before use, types agree, and kernels are in one piece."""
    _verify_symbols(graph)
    _verify_nodes(graph)


def _verify_nodes(graph: Graph) -> None:
    defined: set[Value] = set()

    def define(value: Value) -> None:
        if value in defined:
            raise IRError(f"a value of type {value.type} is defined twice")
        if value.buffer is not None and possible(value.buffer.nbytes != value.type.nbytes):
            raise IRError(f"a value of type {value.type} lies in a buffer of {value.buffer.nbytes} bytes")
        defined.add(value)

    for value in graph.inputs:
        define(value)
    for position, node in enumerate(graph.nodes):
        if not defined.issuperset(node.inputs):
            raise IRError(f"node {position} ({node.op.name}) uses a value before its definition")
        if any(value.node and value.node.serial >= node.serial for value in node.inputs):
            raise IRError(f"node {position} ({node.op.name}) has a lower serial number than an operand's node")
        for name, subgraph in node.subgraphs.items():
            _verify_subgraph(node, subgraph, f"the {name} of node {position} ({node.op.name})")
        types = node.op.result_types([value.type for value in node.inputs], node.attrs)
        if types != tuple(value.type for value in node.outputs):
            raise IRError(f"node {position} ({node.op.name}) gives {', '.join(map(str, types))}, not what it declares")
        takes_narrow = node.op.is_free or node.op.stores or node.op.reads_at_indices
        if not takes_narrow and any(value.type.dtype.is_narrow for value in node.inputs):
            raise IRError(f"node {position} ({node.op.name}) computes on a type that is only stored; cast it to f32")
        for value in node.outputs:
            define(value)
    if not defined.issuperset(graph.results()):
        raise IRError("the graph returns or writes a value that it does not define")
    for target, value in graph.writes.items():
        if target not in defined or target.node is not None:
            raise IRError("only an input can be written")
        if target.type.dtype is not value.type.dtype or possible(target.type.numel != value.type.numel):
            raise IRError(f"a value of type {value.type} is written to an input of type {target.type}")
    kernels = [nodes[0].kernel for nodes in graph.kernels()]
    if kernels != [None] and kernels != list(range(len(kernels))):
        raise IRError("kernels must hold every working node, each in one piece, and be numbered in order")
