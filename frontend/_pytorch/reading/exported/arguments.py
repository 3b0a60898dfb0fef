"""Reads how a program's arguments and results are nested, and which sizes it serves."""

from __future__ import annotations

import ast
import collections
import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradkiln._pytorch.exported.signature import Condition, Input, Root, Signature
from gradkiln._pytorch.exported.trees import Branch, Tree, leaf_paths
from gradkiln._pytorch.formulas import symbols_in, value_of
from gradkiln._pytorch.graph import Formula, Number, Symbol

_CONSTANTS = (type(None), bool, int, float, str)
# How Python spells the functions of `formulas.py`.
_OPERATORS = {
    ast.Add: "Add", ast.Mult: "Mul", ast.Pow: "Pow", ast.FloorDiv: "FloorDiv", ast.Mod: "Mod", ast.Div: "FloatTrueDiv",
    ast.Eq: "Equality", ast.NotEq: "Unequality", ast.Lt: "StrictLessThan", ast.LtE: "LessThan",
    ast.Gt: "StrictGreaterThan", ast.GtE: "GreaterThan", ast.And: "And", ast.Or: "Or", ast.Not: "Not",
    ast.Sub: "Sub", ast.USub: "Neg", ast.BitAnd: "And", ast.BitOr: "Or",
}  # fmt: skip
_CALLS = {
    "max": "Max", "min": "Min", "sym_max": "Max", "sym_min": "Min", "abs": "Abs", "floor": "FloorToInt",
    "ceil": "CeilToInt", "trunc": "TruncToInt", "round": "RoundToInt", "float": "ToFloat", "sym_float": "ToFloat",
    "_sym_sqrt": "OpaqueUnaryFn_sqrt",
}  # fmt: skip


def _field_names(spec: Any, count: int) -> tuple[Any, ...] | None:
    """Find the names of a registered class's members in what it has told PyTorch, which has no fixed form."""
    context = spec.context
    for names in (context, *(context if isinstance(context, list | tuple) else ())):
        if isinstance(names, list | tuple) and len(names) == count and all(type(name) is str for name in names):
            return tuple(names)
    return None


def read_tree(spec: Any, places: Iterator[int]) -> Tree:
    """Return the tree of a `TreeSpec`. Its leaves take the next of `places`."""
    if spec.is_leaf():
        return next(places)
    items = tuple(read_tree(child, places) for child in _children(spec))
    cls = spec.context if spec.type is collections.namedtuple else spec.type
    positions = tuple(range(len(items)))
    if cls is torch.Size:
        return Branch("size", positions, items)
    if issubclass(cls, tuple) and len(fields := getattr(cls, "__match_args__", ())) == len(items) > 0:
        return Branch("named tuple", fields, items, cls.__name__)
    if cls is collections.defaultdict:
        return Branch("dict", tuple(spec.context[1]), items)
    if issubclass(cls, dict) and cls.__module__.startswith(("builtins", "collections", "torch.fx")):
        return Branch("dict", tuple(spec.context), items)
    if names := _field_names(spec, len(items)):
        declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        return Branch("record", names, items, cls.__name__, tuple(f.name for f in declared if f.name not in names))
    return Branch("list" if issubclass(cls, list | collections.deque) else "tuple", positions, items)


def _children(spec: Any) -> Sequence[Any]:
    """PyTorch 2.9 has only the attribute, which later versions deprecate."""
    children: Sequence[Any] = spec.children() if hasattr(spec, "children") else spec.children_specs
    return children


def _roots(inputs: Sequence[Input], ranges: Mapping[Any, Any]) -> Iterator[Root]:
    """Find for each symbol a size that gives it away. That is the symbol itself if possible."""
    ends = {Symbol(str(key)): bounds for key, bounds in ranges.items()}
    sizes = [pair for leaf in inputs for pair in leaf.sizes()]
    found: set[Symbol] = set()
    for name, size in sorted(sizes, key=lambda pair: isinstance(pair[1], Formula)):
        if len(symbols := symbols_in(size)) == 1 and symbols.isdisjoint(found):
            (symbol,) = symbols
            constant, at_one, at_many = (value_of(size, {symbol: value}) for value in (0, 1, 1000))
            if (factor := at_one - constant) > 0 and at_many == 1000 * factor + constant:
                found.add(symbol)
                lowest, highest = (ends[symbol].lower, ends[symbol].upper) if symbol in ends else (0, None)
                # Export reasons as if no size were 0 or 1, but PyTorch runs the program at those sizes too.
                # Where there is a module to ask, `small_sizes.py` takes back those at which that is wrong.
                lowest = int(lowest) if lowest > 2 else 0
                yield Root(symbol, name, factor, constant, lowest, _finite(highest))
    for name, size in sizes:
        if not symbols_in(size) <= found:
            raise NotImplementedError(
                f"{name} was exported as a formula that cannot be solved; give it a Dim of its own"
            )


def _finite(end: Any) -> int | None:
    return int(end) if end is not None and end.is_Integer else None


class _Conditions:
    """Reads a program's guards, which it keeps as Python expressions in `L`, the dict of its arguments."""

    def __init__(self, arguments: Mapping[str, Tree], inputs: Sequence[Input]) -> None:
        self._arguments, self._inputs = arguments, inputs

    def _leaf(self, node: ast.expr) -> Any:
        keys: list[Any] = []
        while isinstance(node, ast.Subscript | ast.Attribute):
            keys.insert(0, node.attr if isinstance(node, ast.Attribute) else ast.literal_eval(node.slice))
            node = node.value
        name = keys.pop(0)
        tree: Tree
        if name in self._arguments:
            tree = self._arguments[name]
        elif name == "flat_args":
            tree = keys.pop(0)
        else:
            # An item of `*args` or of `**kwargs` is an argument of its own.
            key = keys.pop(0)
            tree = self._arguments[f"{name}_{key}" if isinstance(key, int) else key]
        for key in keys:
            if isinstance(tree, int):
                raise LookupError(key)
            tree = tree.items[tree.keys.index(key) if key in tree.keys else key]
        if not isinstance(tree, int):
            raise LookupError(name)
        return self._inputs[tree].declared

    def _number(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Subscript(ast.Call(ast.Attribute(leaf, "size")), axis):
                return self._leaf(leaf).shape[ast.literal_eval(axis)]
            case ast.Subscript() | ast.Attribute():
                return self._leaf(node)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self._formula(_OPERATORS[type(operator)], [left, right])
            case ast.UnaryOp(operator, operand):
                return self._formula(_OPERATORS[type(operator)], [operand])
            case ast.IfExp(condition, chosen, other):
                return self._formula("Where", [condition, chosen, other])
            case ast.BoolOp(operator, operands):
                return self._formula(_OPERATORS[type(operator)], operands)
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                return self._formula(_CALLS[name], operands)
        raise LookupError(node)

    def _formula(self, function: str, operands: Sequence[ast.expr]) -> Number:
        return Formula(function, tuple(map(self._number, operands)))

    def read(self, code: str) -> Condition:
        expression = ast.parse(code, mode="eval").body
        text = re.sub(r"L\['(\w+)'\]", r"\1", ast.unparse(expression)).replace(".size()", ".shape")
        try:
            return Condition(self._number(expression), text)
        except (LookupError, TypeError, ValueError):
            raise NotImplementedError(f"the program holds only if {text}, which gradkiln cannot check") from None


def read_signature(program: Any, declared: Sequence[Any], forward: inspect.Signature | None) -> Signature:
    """Return the signature of a program whose leaves are `declared`. `forward` is the model's own, if it is known."""
    args, kwargs = _children(program.call_spec.in_spec)
    count = len(_children(args))
    known = program.module_call_graph[0].signature.forward_arg_names
    names = [*(known or [f"args_{place}" for place in range(count)])[:count], *kwargs.context]
    places = itertools.count()
    trees = [read_tree(spec, places) for spec in (*_children(args), *_children(kwargs))]
    arguments = dict(zip(names, trees, strict=True))
    paths = [path for name, tree in arguments.items() for path in leaf_paths(tree, name)]
    inputs = tuple(itertools.starmap(Input, zip(paths, declared, strict=True)))
    parameters = forward.parameters.values() if forward else []
    own = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    conditions = map(_Conditions(arguments, inputs).read, program._guards_code)
    return Signature(
        arguments,
        positional=(*names[:count], *own[count:]),
        defaults={p.name: p.default for p in parameters if type(p.default) in _CONSTANTS},
        inputs=inputs,
        roots=tuple(_roots(inputs, program.range_constraints)),
        conditions=tuple(dict.fromkeys(conditions)),
    )
