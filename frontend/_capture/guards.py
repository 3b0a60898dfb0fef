"""Writes the checks under which a call would do just what the trace did."""

from __future__ import annotations

import reprlib
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.holders import (
    MISSING,
    Data,
    Fields,
    Items,
    is_transparent,
    is_value,
    member,
    same_data,
    same_value,
    same_values,
)
from gradkiln._capture.numbers import LiveNumber, is_open
from gradkiln._capture.source import Source, sequence
from gradkiln._capture.trace import Shadow, Trace, depends_on, hooks_of
from gradkiln._capture.watcher import Ref, field_path, is_users, item_path
from gradkiln._core.settings import Settings
from gradkiln.ir.graph import Location
from gradkiln.nn._modules.module import Module

# Longer runs of plain values are compared by a loop instead of a line each.
_UNROLLED = 8
# These are often made anew where they are used, and only their contents matter.
_WITHOUT_IDENTITY = (tuple, frozenset, slice, types.MethodType, types.BuiltinMethodType)
_MODULE_TABLES = frozenset(name for name in vars(Module()) if name.startswith("_"))


class Bound(NamedTuple):
    """The variables that hold, before the program runs, a tensor from outside, its inside and its address."""

    tensor: str
    impl: str
    address: str


def _stays_open(value: Any) -> bool:
    return all(map(is_open, value)) if type(value) is tuple else is_open(value)


class Guards:
    """Walks the watched objects from their roots, and gives each a variable."""

    def __init__(self, trace: Trace, source: Source, changes_objects: bool) -> None:
        self.trace = trace
        self._changes_objects = changes_objects
        self.watcher = trace.watcher
        self.source = source
        self.variables: dict[int, str] = {}
        self.bound: dict[Shadow, Bound] = {}
        self._distinct: list[str] = []
        self._waiting: deque[tuple[Ref, str, Location | None]] = deque()

    def _has_identity(self, ref: Ref) -> bool:
        """Whether the call could tell if this object were also another that it reaches."""
        # Most of a model's objects are the tables inside its modules, which only a write could tell apart.
        is_table = ref.via in _MODULE_TABLES and ref.path.endswith(ref.via) and ref.via not in self.watcher.attributes
        return not isinstance(ref.obj, _WITHOUT_IDENTITY) and (self._changes_objects or not is_table)

    def _match(self, expression: str, obj: Any, path: str) -> None:
        """Require that `expression` gives an object that can stand for `obj`."""
        source = self.source
        if is_value(obj):
            known = source.constant(obj)
            alike = "" if obj is None or isinstance(obj, bool) else f" or {source.call(same_value, expression, known)}"
            source.require(f"{expression} is {known}{alike}", f"{path} is no longer {reprlib.repr(obj)}")
        elif id(obj) in self.variables and not (isinstance(obj, _WITHOUT_IDENTITY) and is_transparent(obj)):
            first = self.watcher.refs[id(obj)].path
            source.require(f"{expression} is {self.variables[id(obj)]}", f"{path} is no longer the same as {first}")
        elif not is_transparent(obj):
            self.variables[id(obj)] = known = source.constant(obj)
            if expression != known:
                source.require(f"{expression} is {known}", f"{path} is another object")
            self._waiting.append((self.watcher.refs[id(obj)], known, source.line))
        else:
            name = expression if expression.isidentifier() else source.fetch(expression, f"{path} is gone")
            self.variables.setdefault(id(obj), name)
            source.require(
                f"type({name}) is {source.constant(type(obj))}", f"{path} is no longer a {type(obj).__name__}"
            )
            if self._has_identity(self.watcher.refs[id(obj)]):
                self._distinct.append(name)
            self._waiting.append((self.watcher.refs[id(obj)], name, source.line))

    def _match_all(self, expression: str, objs: Sequence[Any], path: str, describe: Callable[[int], str]) -> None:
        """Require that iterating `expression` gives objects that can stand for `objs`."""
        source, reason = self.source, f"the contents of {path} have changed"
        if all(type(obj) is str for obj in objs):
            source.require(f"tuple({expression}) == {source.constant(tuple(objs))}", reason)
        elif len(objs) > _UNROLLED and all(map(is_value, objs)):
            source.require(source.call(same_values, expression, source.constant(objs)), reason)
        else:
            names = [source.variable() for _ in objs]
            source.attempt(f"{sequence(names)} = {expression}", f"the length of {path} is no longer {len(objs)}")
            for index, (name, obj) in enumerate(zip(names, objs, strict=True)):
                self._match(name, obj, describe(index))

    def _settings(self, items: Items, name: str, path: str) -> None:
        """Check all but the numbers, which `_numbers` checks as far as they were looked at."""
        source, count = self.source, len(items.before) // 2
        for key, value in zip(items.before[:count], items.before[count:], strict=True):
            if not _stays_open(value):
                self._match(source.call(dict.__getitem__, name, source.constant(key)), value, f"{path}[{key!r}]")

    def _numbers(self) -> None:
        source = self.source
        for function, operands, result, subject in self.trace.numbers.steps.values():
            arguments = (self.variables.get(id(operand)) or source.constant(operand) for operand in operands)
            name = source.fetch(source.call(function, *arguments), f"arithmetic on {subject} now fails")
            if type(result) is LiveNumber:
                self.variables[id(result)] = name
                source.require(f"type({name}) is {source.constant(type(result.value))}", f"{subject} has another type")
            else:
                source.require(
                    source.call(same_value, name, source.constant(result)),
                    f"Python code depends on {subject}, which has changed",
                )

    def _items(self, items: Items, name: str, path: str) -> None:
        source, before = self.source, items.before
        plain, base = type(items.obj) is items.base, self.source.constant(items.base)
        if not before:
            source.require(f"not {name}" if plain else f"not {base}.__len__({name})", f"{path} is no longer empty")
            return
        count = len(before) // 2 if items.is_mapping else len(before)
        elements = name if plain else f"{base}.__iter__({name})"
        self._match_all(elements, before[:count], path, lambda i: item_path(path, items, i))
        if isinstance(items.obj, Settings):
            self._settings(items, name, path)
        elif items.is_mapping:
            values = f"{name}.values()" if plain else f"{base}.values({name})"
            self._match_all(values, before[count:], path, lambda i: item_path(path, items, count + i))

    def _fields(self, fields: Fields, name: str, path: str) -> None:
        source, watcher = self.source, self.watcher
        entries = name if fields.route == Fields.GLOBALS else f"{name}.__dict__"
        for key in fields.watched:
            known = source.constant(key)
            if fields.route != Fields.MEMBERS:
                expression = f"{entries}[{known}]"
            else:
                expression = (
                    f"{name}.{key}" if fields.always and key.isidentifier() else source.call(member, name, known)
                )
            outer, source.line = source.line, watcher.line_for(fields, key, path) or source.line
            self._match(expression, fields.before[key], field_path(path, fields, key))
            source.line = outer
        reason = f"{path} has a new attribute"
        if fields.route == Fields.MEMBERS:
            for key in (key for key in fields.members if key not in fields.before):
                source.require(
                    f"{source.call(member, name, source.constant(key))} is {source.constant(MISSING)}", reason
                )
        elif fields.route == Fields.GLOBALS:
            if absent := watcher.scopes[id(fields.obj)][1] - fields.before.keys():
                source.require(
                    f"{entries}.keys().isdisjoint({source.constant(absent)})", "a global name is now defined"
                )
        elif not is_users(fields.obj) or (
            isinstance(fields.obj, types.FunctionType) and not is_transparent(fields.obj)
        ):
            return
        elif not fields.before:
            source.require(f"not {entries}", reason)
        elif watcher.reflects:
            source.require(f"len({entries}) == {len(fields.before)}", reason)
        else:
            absent = (watcher.attributes | watcher.methods) - fields.before.keys()
            source.require(f"{entries}.keys().isdisjoint({source.constant(absent)})", reason)

    def _tensor(self, shadow: Shadow, name: str, path: str) -> None:
        source, real = self.source, shadow.tensor._impl
        signature, address = source.variable(), source.variable()
        reason = f"{path} is no longer {real.type} with strides {real.layout.strides}, or a view has replaced a base"
        reason += ", or it has moved to another device" * bool(self.trace.on_device)
        impl = source.fetch(f"{name}._impl", reason)
        source.attempt(f"{signature}, {address} = {impl}.binding or {impl}.bind()", reason)
        known = source.constant((real.binding or real.bind())[0])
        source.require(f"{signature} is {known} or {signature} == {known}", reason)
        source.require(
            f"{impl}.family.role is {source.constant(real.family.role)}", f"{path}.requires_grad or is_leaf has changed"
        )
        self.bound[shadow] = Bound(name, impl, address)
        if shadow.reads_grad:
            self._match(f"{impl}.grad", real.grad, f"{path}.grad")
        if shadow.hooks:
            self._match_all(
                source.call(hooks_of, name), shadow.hooks, f"the hooks of {path}", lambda i: f"a hook of {path}"
            )
        elif shadow.hooks is not None:
            quickly = f"not {impl}.leaf.hooks or " if real.is_leaf and real.family.edge else ""
            source.require(f"{quickly}not {source.call(hooks_of, name)}", f"{path} has a new hook")

    def _drain(self) -> None:
        source = self.source
        while self._waiting:
            ref, name, source.line = self._waiting.popleft()
            obj, path = ref.obj, ref.path
            if isinstance(obj, types.FunctionType) and is_transparent(obj):
                code, scope = source.constant(obj.__code__), source.constant(obj.__globals__)
                source.require(
                    f"{name}.__code__ is {code} and {name}.__globals__ is {scope}", f"{path} is another function"
                )
            if isinstance(obj, types.BuiltinMethodType) and is_transparent(obj):
                source.require(f"{name}.__name__ == {source.constant(obj.__name__)}", f"{path} is another method")
            if id(obj) in self.trace.shadows:
                self._tensor(self.trace.shadows[id(obj)], name, path)
            for holder in ref.holders:
                if isinstance(holder, Fields):
                    self._fields(holder, name, path)
                elif isinstance(holder, Items):
                    self._items(holder, name, path)
                elif isinstance(holder, Data):
                    reason = f"the array {path} has changed; pass a tensor instead"
                    source.require(source.call(same_data, name, source.constant(holder.before)), reason)
        source.line = None

    def write(self, function: Any, args: Sequence[tuple[Any, str]], kwargs: dict[str, Any]) -> None:
        """Check the arguments, which miss most often, and then everything else."""
        source = self.source
        self._match_all("args", [arg for arg, _ in args], "the arguments", lambda i: args[i][1])
        self._match_all("kwargs", list(kwargs), "the keyword arguments", str)
        for key, value in kwargs.items():
            self._match(f"kwargs[{source.constant(key)}]", value, key)
        self._drain()
        self._match("function", function, "the function")
        for fields, _ in self.watcher.scopes.values():
            self._fields(fields, source.constant(fields.obj), "")
        self._drain()
        for ref in self.watcher.pinned:
            if id(ref.obj) not in self.variables or is_transparent(ref.obj):
                self._match(source.constant(ref.obj), ref.obj, ref.path)
                self._drain()
        self._numbers()
        for tensor, others in self.trace.unrelated:
            names = self.variables[id(tensor)], sequence([self.variables[id(other)] for other in others])
            source.require(
                f"not {source.call(depends_on, *names)}", f"the history of {self.trace.path(tensor)} has changed"
            )
        if len(self._distinct) > 1:
            distinct = f"len(set(map(id, {sequence(self._distinct)}))) == {len(self._distinct)}"
            source.require(distinct, "one object is now reached in two places that held different ones")
