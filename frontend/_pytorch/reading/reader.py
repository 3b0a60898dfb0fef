"""Reads an FX graph of ATen ops, whose nodes have fake tensors for their values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from gradkiln._pytorch.control import CONTROL_FLOW
from gradkiln._pytorch.formulas import follows
from gradkiln._pytorch.graph import Formula, Graph, Symbol, Value, leaves, values_in
from gradkiln._pytorch.reading.complex_numbers.pairs import (
    Pair,
    has_complex,
    interleaved,
    is_transform,
    lower_complex,
    pair_for,
)
from gradkiln._pytorch.reading.derivatives import FUNCTION
from gradkiln._pytorch.reading.locations import location_of
from gradkiln._pytorch.reading.lowering import Context, Lowering
from gradkiln._pytorch.reading.mapped import results_of, unmapped, with_regions
from gradkiln._pytorch.reading.plain import SYMBOLIC, Lacking, array_of
from gradkiln._pytorch.reading.sandbox import Call
from gradkiln._pytorch.reading.schemas import schema_of

# The functions that FX's nodes apply to numbers, by their names in `formulas.py`.
_ARITHMETIC = {
    operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul", operator.neg: "Neg", operator.pos: "Identity",
    operator.abs: "Abs", operator.floordiv: "FloorDiv", operator.truediv: "FloatTrueDiv", operator.mod: "PythonMod",
    operator.pow: "Pow", operator.lshift: "LShift", operator.rshift: "RShift", operator.and_: "And", operator.or_: "Or",
    operator.xor: "Xor", operator.eq: "Equality", operator.ne: "Unequality", operator.le: "LessThan",
    operator.lt: "StrictLessThan", operator.ge: "GreaterThan", operator.gt: "StrictGreaterThan", round: "RoundToInt",
    math.ceil: "CeilToInt", math.floor: "FloorToInt", math.trunc: "TruncToInt", torch.sym_int: "TruncToInt",
    torch.sym_float: "ToFloat", torch.sym_max: "Max", torch.sym_min: "Min", torch.sym_not: "Not",
    torch.sym_ite: "Where", torch.sym_sum: "Add",
}  # fmt: skip
# The higher-order ops that just call a subgraph, each with the place among its arguments at which the operands start.
_CALLERS = {
    "wrap": 1, "tag_activation_checkpoint": 1, "wrap_activation_checkpoint": 1, "hints_wrapper": 1, "strict_mode": 1,
    "invoke_subgraph": 2, "wrap_with_set_grad_enabled": 2, "wrap_with_autocast": 5,
}  # fmt: skip


class Reading(NamedTuple):
    """A plain graph, which can run only if nothing is `lacking`. That says of each such FX node what is missing."""

    graph: Graph
    lacking: dict[fx.Node, str]


class _Unread(NamedTuple):
    """Stands for a value that gradkiln cannot hold."""

    reason: str


def _name(node: fx.Node) -> str:
    if node.target is operator.getitem:
        return _name(node.args[0])
    if isinstance(node.target, torch._ops.OpOverload):
        return schema_of(node.target).name
    return node.name if node.op != "call_function" else getattr(node.target, "__name__", str(node.target))


class _Reader:
    """Reads a graph, or a subgraph that is inlined. `autocast` is the dtype of the region that it lies in, if any."""

    def __init__(self, module: fx.GraphModule, lowering: Lowering, autocast: Any = None) -> None:
        self.module = module
        self.lowering = lowering
        self.converter = lowering.context.converter
        self.autocast = autocast
        self.values: dict[fx.Node, Any] = {}
        self.inputs: set[Value] = set()
        self.lacking: dict[fx.Node, str] = {}

    def declared(self, node: fx.Node) -> Any:
        """Return a node's value as PyTorch has inferred it."""
        try:
            return self.plain(node.meta.get("val"))
        except Lacking as error:
            return _Unread(str(error))

    def plain(self, fake: Any) -> Any:
        if isinstance(fake, list | tuple):
            return [self.plain(item) for item in fake]
        return pair_for(fake, self.converter) if has_complex(fake) else self.converter.plain(fake)

    def argument(self, argument: Any) -> Any:
        """Return the plain form of a node's argument."""
        if isinstance(argument, fx.Node):
            value = self.values[argument]
            if type(value) is _Unread:
                raise Lacking(value.reason)
            return value
        if isinstance(argument, list | tuple):
            return [self.argument(item) for item in argument]
        return self.converter.symbolic(argument) if isinstance(argument, SYMBOLIC) else argument

    def run(self, inputs: Sequence[Any]) -> Any:
        """Read the nodes, and return what the graph does."""
        self.inputs = set(values_in(inputs))
        given = iter(inputs)
        for node in with_regions(self.module.graph.nodes):
            if isinstance(node, list):
                self.read_mapped(node)
            elif node.op == "placeholder":
                self.values[node] = next(given)
            elif node.op == "output":
                return fx.node.map_arg(node.args[0], self.output)
            else:
                try:
                    self.values[node] = self.value(node)
                except Lacking as error:
                    self.lacking.setdefault(node, f"{_name(node)} ({error})" if str(error) else _name(node))
                    self.values[node] = self.assumed(node)
        return ()

    def read_mapped(self, region: list[fx.Node]) -> None:
        """Read the nodes of a `vmap`, or note that it is lacking."""
        lowering, results = self.lowering, results_of(region)
        lowering.location, lowering.origin = location_of(region[0]), "vmap"
        try:
            if self.autocast is not None:
                raise Lacking("it is within autocast")
            recording = unmapped(region, self.argument, lowering.context.sandbox)
            lowering.replay(recording)
            self.values.update(zip(results, recording.returned, strict=True))
        except Lacking as error:
            self.lacking[region[0]] = f"vmap ({str(error) or 'gradkiln lacks an op within it'})"
            self.values.update({node: self.assumed(node) for node in results})

    def output(self, node: fx.Node) -> Any:
        """Return the value of a node that the graph returns, and note it if that cannot be had."""
        value = self.values[node]
        if type(value) is _Unread:
            self.lacking.setdefault(node, f"{_name(node)} ({value.reason})")
            return None
        if not all(follows(leaf, self.lowering.known) for leaf in leaves([value])):
            self.lacking.setdefault(node, f"{_name(node)} (it is a number that no input gives)")
        return value

    def value(self, node: fx.Node) -> Any:
        """Read one node, or raise `Lacking`."""
        target, lowering = node.target, self.lowering
        if node.op == "get_attr":
            return self.attribute(functools.reduce(getattr, target.split("."), self.module))
        if target is operator.getitem:
            whole = self.values[node.args[0]]
            return whole[node.args[1]] if type(whole) is list else self.assumed(node)
        is_op = isinstance(target, torch._ops.OpOverload)
        is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
        if is_op and is_number and target.namespace in ("aten", "prim") and not schema_of(target).reads_data:
            return self.declared(node)
        if not is_op and (is_number or target in _ARITHMETIC):
            return self.number(node)
        lowering.location, lowering.origin = location_of(node), _name(node)
        if isinstance(target, torch._ops.HigherOrderOperator) and target.name() in _CALLERS:
            return self.inlined(node)
        if isinstance(target, torch._ops.HigherOrderOperator) and target.name() in CONTROL_FLOW:
            return self.control_flow(node)
        if not is_op:
            raise Lacking
        if target.namespace == "profiler":
            return None
        return self.call(node)

    def assumed(self, node: fx.Node) -> Any:
        """Return a result of a lacking op as if it were there, so that reading goes on and finds all that lacks."""
        value = self.declared(node)
        self.lowering.define(list(leaves([value])))
        return value

    def attribute(self, attribute: Any) -> Any:
        """Return a constant tensor's value, or a subgraph as it is."""
        if not isinstance(attribute, torch.Tensor):
            return attribute
        try:
            value = self.converter.plain(attribute)
            self.lowering.location, self.lowering.origin = None, ""
            self.lowering.constant(value, array_of(attribute))
        except Lacking as error:
            return _Unread(str(error))
        return value

    def number(self, node: fx.Node) -> Any:
        """Return the formula of a node that computes on numbers."""
        declared, function = self.declared(node), _ARITHMETIC.get(node.target)
        # PyTorch's own formula is simplified. It may reorder floats, and may take what is to be checked for granted.
        is_integer = type(node.meta.get("val")) in (torch.SymInt, int) and type(declared) is not _Unread
        if function and not (is_integer and follows(declared, self.lowering.known)):
            return Formula(function, tuple(leaves(self.argument(node.args))))
        return declared

    def call(self, node: fx.Node) -> Any:
        """Lower an overload's node, and return its results."""
        args, kwargs = self.argument(node.args), {name: self.argument(arg) for name, arg in node.kwargs.items()}
        if "val" not in node.meta and node.target._schema.returns and node.users:
            raise Lacking("PyTorch has not inferred its result")
        returned = self.plain(node.meta.get("val"))
        if is_transform(node.target) or any(type(leaf) is Pair for leaf in leaves((*args, *kwargs.values(), returned))):
            if FUNCTION in node.meta:
                raise Lacking("a custom Function takes or gives complex numbers")
            lower_complex(self.lowering, Call(node.target, args, kwargs, returned))
            return returned
        if FUNCTION in node.meta:
            self.lowering.origin = str(node.meta[FUNCTION])
            self.lowering.lower_function(node.meta[FUNCTION], args[0], args[1], returned)
            return returned
        call = Call(node.target, args, kwargs, returned)
        replaced = self.replaced(node, call)
        if self.autocast is None:
            self.lowering.lower(call)
        else:
            self.lowering.lower_in_autocast(call, self.autocast)
        self.values.update(replaced)
        return returned

    def replaced(self, node: fx.Node, call: Call) -> dict[fx.Node, Value]:
        """Return the new values of the tensors that an op such as `squeeze_`, `detach_` or an `out=` one redefines."""
        schema, replaced = schema_of(node.target), {}
        given = schema.named(node.args, node.kwargs)
        for parameter, result in zip(schema.written, call.results, strict=False):
            target = given.get(parameter.name)
            is_redefined = torch.Tag.inplace_view in node.target.tags or parameter.is_keyword
            if is_redefined and schema.may_share and isinstance(target, fx.Node):
                old = self.values[target]
                if old in self.inputs and (old.shape, old.strides) != (result.shape, result.strides):
                    raise Lacking("it changes the shape or the strides of an input")
                replaced[target] = result
        return replaced

    def inlined(self, node: fx.Node) -> Any:
        """Read the body of a higher-order op in its place, in the mode that the op sets."""
        name, args = node.target.name(), node.args
        body = next(self.values[arg] for arg in args if isinstance(arg, fx.Node))
        operands = args[1] if name in ("hints_wrapper", "strict_mode") else args[_CALLERS[name] :]
        autocast = self.autocast
        if name == "wrap_with_autocast" and args[0] == "cpu":
            autocast = (args[1] or torch.bfloat16) if args[2] else None
        inner = _Reader(body, self.lowering, autocast)
        inputs = [self.values[x] if isinstance(x, fx.Node) else self.argument(x) for x in operands]
        with self.lowering.grad_mode(args[0] if name == "wrap_with_set_grad_enabled" else None):
            returned = inner.run(inputs)
        if inner.lacking:
            self.lacking[node] = ", ".join(dict.fromkeys(inner.lacking.values()))
        return _as_lists(returned)

    def control_flow(self, node: fx.Node) -> Any:
        """Add the node of a branch or a loop. Its lists of operands, end to end, are the inputs of each body."""
        lowering, args = self.lowering, self.argument(node.args)
        operands = [operand for arg in args if type(arg) is list for operand in arg]
        returned = self.plain(node.meta.get("val"))
        if node.kwargs or any(type(leaf) is Pair for leaf in leaves([operands, returned])):
            raise Lacking("it has options" if node.kwargs else "it takes or gives complex numbers")
        numbers = [x for leaf in leaves([returned]) for x in (leaf.shape if type(leaf) is Value else [leaf])]
        if lowering.context.for_dynamo and not all(follows(number, lowering.known) for number in numbers):
            raise Lacking("a size or a number comes from its data")
        args = [self.body(arg, operands) if isinstance(arg, fx.GraphModule) else arg for arg in args]
        lowering.emit(node.target.name(), args, {}, returned, True)
        return returned

    def body(self, module: fx.GraphModule, operands: Sequence[Any]) -> Graph:
        """Return the plain graph of a body, and note which of its operands it writes."""
        inner = _Reader(module, self.lowering.nested(), self.autocast)
        inputs = [inner.declared(node) for node in module.graph.find_nodes(op="placeholder")]
        inner.lowering.define_inputs(inputs)
        outputs = list(leaves([_as_lists(inner.run(inputs))]))
        if inner.lacking:
            raise Lacking(f"gradkiln lacks {', '.join(dict.fromkeys(inner.lacking.values()))} within it")
        sharing, pairs = inner.lowering.sharing, zip(inputs, operands, strict=True)
        self.lowering.sharing.note_writes([x for own, x in pairs if type(own) is Value and sharing.is_written(own)])
        return sharing.graph(inputs, inner.lowering.nodes, outputs, ())


class _Outermost(_Reader):
    """Reads the graph itself, into which and out of which a complex tensor passes as the real one in its memory."""

    def input(self, node: fx.Node, *, may_be_complex: bool) -> tuple[Any, Any]:
        """Return what the plain graph takes for a placeholder, and what that stands for."""
        value = self.declared(node)
        if type(value) is not Pair:
            return value if isinstance(value, Value | Formula | Symbol | int | float) else None, value
        if not may_be_complex:
            return None, _Unread("it takes a complex argument or parameter")
        return interleaved(value), value

    def output(self, node: fx.Node) -> Any:
        value = super().output(node)
        if type(value) is not Pair:
            return value
        if not self.lowering.context.for_dynamo or node.meta["val"].is_conj():
            self.lacking.setdefault(node, f"{_name(node)} (it gives a complex result)")
            return None
        real = interleaved(value)
        lower_complex(self.lowering, Call(torch.ops.aten.view_as_real.default, [value], {}, real))
        return real


def _as_lists(returned: Any) -> Any:
    return [_as_lists(item) for item in returned] if isinstance(returned, list | tuple) else returned


def read(
    module: fx.GraphModule,
    *,
    for_dynamo: bool = False,
    names: Mapping[str, str] | None = None,
    constants: Container[str] = (),
) -> Reading:
    """Return the plain graph, with one input for each placeholder. Errors call those by their `names`.

    A graph `for_dynamo` is compiled and never differentiated. So an op whose sizes come from data is lacking, and what
    an expansion assumes of sizes is for Dynamo to guard. In any other graph, each evaluation checks that.

    A complex input or output is its `view_as_real`. Only a graph `for_dynamo` may have those, but for the placeholders
    that are named as `constants`.
    """
    lowering = Lowering(Context(for_dynamo=for_dynamo), differentiable=not for_dynamo)
    reader = _Outermost(module, lowering)
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    found = [reader.input(node, may_be_complex=for_dynamo or node.name in constants) for node in placeholders]
    inputs, values = [input for input, _ in found], [value for _, value in found]
    lowering.define_inputs(inputs)
    for input, value in found:
        if type(value) is Pair:
            lower_complex(lowering, Call(torch.ops.aten.view_as_complex.default, [input], {}, value))
    returned = _as_lists(reader.run(values))
    outputs = returned if isinstance(returned, list) else [returned]
    labels = [(names or {}).get(node.name, node.name) for node in placeholders]
    return Reading(lowering.sharing.graph(inputs, lowering.nodes, outputs, labels), reader.lacking)
