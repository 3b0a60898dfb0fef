"""Writes the checks under which a call would do just what the trace did."""

from __future__ import annotations

import contextlib
import functools
import keyword
import operator
import reprlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.guarding.checks import Unchanged, items_at, recall
from gradkiln._capture.guarding.source import Source, sequence
from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._capture.guarding.watching.holders import (
    Contents,
    Holder,
    Place,
    generator_state,
    item,
    member,
    same_data,
)
from gradkiln._capture.guarding.watching.objects import (
    MISSING,
    is_constant,
    is_same,
    is_transparent,
    is_value,
    same_value,
    same_values,
)
from gradkiln._capture.guarding.watching.refs import Ref, Spelling
from gradkiln._capture.guarding.watching.state import LONG_RUN, Recall
from gradkiln._capture.recording.history import depends_on, hooks_of
from gradkiln._capture.recording.scalars import SymbolicScalar, can_be_symbolic
from gradkiln._capture.recording.trace import Shadow
from gradkiln._core.settings import Settings
from gradkiln.ir.graph import Location

# More places than this in one container are checked by loops, instead of by a line each.
_MANY = 64
# More objects than this in one container must be the very same ones, so that a loop can check them too.
_BULK = 1000
# These are made anew where they are used, and only their contents matter.
_MADE_ON_USE = (slice, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)


class Bound(NamedTuple):
    """The variables that hold, before the program runs, a tensor from outside, its inside and its address."""

    tensor: str
    impl: str
    address: str


def _stays_open(value: Any) -> bool:
    return all(map(can_be_symbolic, value)) if type(value) is tuple else can_be_symbolic(value)


class Guards:
    """Walks what the call has read from its roots, and gives each object a variable."""

    def __init__(self, trace: WatchedTrace, source: Source) -> None:
        self.trace = trace
        self.source = source
        self.variables: dict[int, str] = {}
        self.bound: dict[Shadow, Bound] = {}
        self._refs = trace.state.refs
        self._written_types = {type(ref.obj) for ref in self._refs.values() if ref.is_written}
        self._distinct: list[str] = []
        self._waiting: list[tuple[Ref, str, Location | None]] = []
        # What waits for some objects to get their variables: they are its keys or its arguments.
        self._blocked: list[tuple[Sequence[Any], Callable[[], None]]] = []
        self._unchanged = Unchanged()
        # The variables and paths of each string that is passed around, and is checked only by its type.
        self._strings: dict[int, list[tuple[str, str]]] = {}

    @contextlib.contextmanager
    def _section(self, *, is_seen: bool) -> Iterator[None]:
        outer, self.source.is_seen = self.source.is_seen, is_seen
        yield
        self.source.is_seen = outer

    def _needs_identity(self, ref: Ref) -> bool:
        """Whether the call could tell if this object were also another that it reaches."""
        is_told = ref.is_compared or id(ref.obj) in self.trace.shadows or type(ref.obj) in self._written_types
        return is_told and not isinstance(ref.obj, (tuple, frozenset, *_MADE_ON_USE))

    def _fetch(self, expression: str, obj: object, path: str) -> str:
        name = expression if expression.isidentifier() else self.source.fetch(expression, f"{path} is gone")
        self.source.saw(name, obj)
        return name

    def _is_value(self, expression: str, value: Any) -> str:
        known = self.source.constant(value)
        if value is None or type(value) is bool:
            return f"{expression} is {known}"
        return f"{expression} is {known} or {self.source.call(same_value, expression, known)}"

    def _match_value(self, expression: str, value: Any, path: str) -> None:
        self.source.require(self._is_value(expression, value), f"{path} is no longer {reprlib.repr(value)}")

    def check_value(self, value: object) -> None:
        """Check a constant that the call hands out. It may have passed it on unread, or have had it as a literal."""
        passed = self._strings.pop(id(value), [])
        if id(value) in self.variables:
            passed.append((self.variables[id(value)], self._refs[id(value)].path))
        with self._section(is_seen=True):
            for name, path in passed:
                self._match_value(name, value, path)

    def _match(self, expression: str, obj: Any, path: str) -> None:
        """Require that `expression` gives an object that can stand for `obj`."""
        source, ref = self.source, self._refs.get(id(obj))
        if type(obj) is str and not self.trace.state.strings.get(id(obj), True):
            name = self._fetch(expression, obj, path)
            source.require(f"type({name}) is str", f"{path} is no longer a str")
            self._strings.setdefault(id(obj), []).append((name, path))
        elif is_value(obj) or (ref is None and is_constant(obj)):
            self._match_value(expression, obj, path)
        elif ref is None:
            source.require(f"{expression} is {source.constant(obj)}", f"{path} is another object")
        elif id(obj) in self.variables and not (isinstance(obj, _MADE_ON_USE) and is_transparent(obj)):
            first = self.variables[id(obj)]
            same = source.call(is_same, expression, first) if type(obj) is tuple else f"{expression} is {first}"
            source.require(same, f"{path} is no longer the same as {ref.path}")
        else:
            self._match_object(expression, ref, path)

    def _match_object(self, expression: str, ref: Ref, path: str) -> None:
        source, obj = self.source, ref.obj
        if ref.is_pinned or not is_transparent(obj):
            name = source.constant(obj)
            if expression != name:
                source.require(f"{expression} is {name}", f"{path} is another object")
        else:
            name = self._fetch(expression, obj, path)
            if not (type(obj) is dict and expression.endswith(".__dict__")):
                kind = source.constant(type(obj))
                source.require(f"type({name}) is {kind}", f"{path} is no longer a {type(obj).__name__}")
        if id(obj) not in self.variables:
            self.variables[id(obj)] = name
            if self._needs_identity(ref):
                self._distinct.append(name)
        self._waiting.append((ref, name, source.line))

    def _plain_data(self, objs: Sequence[Any]) -> list[Ref] | None:
        """Return all that the call has read within some objects, unless there is a tensor or a table of settings."""
        found: dict[int, Ref] = {}
        waiting = list(objs)
        for obj in waiting:
            ref = self._refs.get(id(obj))
            if ref is None or id(obj) in found or id(obj) in self._unchanged.ids:
                continue
            if id(obj) in self.trace.shadows or isinstance(obj, Settings):
                return None
            if id(obj) in self.variables and self.variables[id(obj)] != self.source.constant(obj):
                return None
            found[id(obj)] = ref
            waiting += ref.read_objects()
        return list(found.values())

    def _match_all(self, expression: str, objs: Sequence[Any], path: str, describe: Callable[[int], str]) -> None:
        """Require that iterating `expression` gives objects that can stand for `objs`."""
        source, reason = self.source, f"the contents of {path} have changed"
        if all(type(obj) is str and self.trace.state.strings.get(id(obj), True) for obj in objs):
            source.require(f"tuple({expression}) == {source.keys(objs)}", reason)
        elif len(objs) > LONG_RUN and all(id(obj) not in self._refs and is_constant(obj) for obj in objs):
            source.require(source.call(same_values, expression, source.constant(objs)), reason)
        elif len(objs) > _BULK and (refs := self._plain_data(objs)) is not None:
            unchanged = self._unchanged.part(objs, refs)
            self.variables |= {id(ref.obj): source.constant(ref.obj) for ref in refs}
            source.require(source.call(unchanged, expression), reason)
        else:
            names = [source.variable() for _ in objs]
            source.attempt(f"{sequence(names)} = {expression}", f"the length of {path} is no longer {len(objs)}")
            for index, (name, obj) in enumerate(zip(names, objs, strict=True)):
                self._match(name, obj, describe(index))

    def _operand(self, obj: Any) -> str:
        """Return an expression for a key or an argument, once the objects in it have their variables."""
        if type(obj) is tuple and id(obj) not in self.variables and not is_constant(obj):
            return sequence([self._operand(element) for element in obj])
        return self.variables.get(id(obj)) or self.source.constant(obj)

    def _is_ready(self, obj: Any) -> bool:
        if id(obj) in self._refs:
            return id(obj) in self.variables
        return type(obj) is not tuple or all(map(self._is_ready, obj))

    def _place_expression(self, holder: Holder, name: str, place: Place) -> str:
        source, key, is_filled = self.source, place.key, place.is_read and place.before is not MISSING
        if isinstance(holder, Contents):
            if is_filled and type(holder.obj) is holder.base:
                return f"{name}[{self._operand(key)}]"
            if holder.is_mapping:
                return source.call(dict.get, name, self._operand(key), source.constant(MISSING))
            return source.call(item, name, self._operand(key))
        is_plain = is_filled and type(type(holder.obj).__getattribute__) is types.WrapperDescriptorType
        if is_plain and key.isascii() and key.isidentifier() and not keyword.iskeyword(key):
            return f"{name}.{key}"
        return source.call(member, name, source.constant(key))

    def _place(self, ref: Ref, holder: Holder, name: str, place: Place) -> None:
        source, path = self.source, ref.path_of(holder, place.key)
        expression, missing = self._place_expression(holder, name, place), source.constant(MISSING)
        outer, source.line = source.line, place.line or source.line
        if place.before is MISSING:
            source.require(f"{expression} is {missing}", f"{path} now exists")
        elif place.is_read and not (isinstance(ref.obj, Settings) and _stays_open(place.before)):
            self._match(expression, place.before, path)
        else:
            source.require(f"{expression} is not {missing}", f"{path} is gone")
        source.line = outer

    def _places(self, ref: Ref, holder: Holder, name: str, places: list[Place]) -> None:
        source = self.source
        for place in (place for place in places if not is_constant(place.key)):
            self._blocked.append(([place.key], functools.partial(self._place, ref, holder, name, place)))
        places = [place for place in places if is_constant(place.key)]
        if isinstance(holder, Contents):
            absent = [place.key for place in places if place.before is MISSING] if holder.is_mapping else []
            if absent:
                keys = f"{name}.keys()" if type(ref.obj) is dict else source.call(dict.keys, name)
                is_empty = ref.spelling is Spelling.ATTRIBUTES and not ref.obj and type(ref.obj) is dict
                test = f"{keys}.isdisjoint({source.keys(absent)})"
                if len(absent) == 1 and type(ref.obj) is dict:
                    test = f"{source.constant(absent[0])} not in {name}"
                names = " or ".join(ref.path_of(holder, key) for key in absent[:3])
                reason = f"{names} now exists" if len(absent) <= 3 else f"{ref.path} has a new entry that is looked for"
                source.require(f"not {name} or {test}" if is_empty else test, reason)
                places = [place for place in places if place.before is not MISSING]
            read = [place for place in places if place.is_read and place.before is not MISSING]
            if len(read) > _MANY and ref.spelling is Spelling.ITEMS and not isinstance(ref.obj, Settings):
                items = source.call(items_at, name, source.constant([place.key for place in read]))
                self._match_all(items, [p.before for p in read], ref.path, lambda i: ref.path_of(holder, read[i].key))
                places = [place for place in places if not place.is_read or place.before is MISSING]
        for place in places:
            self._place(ref, holder, name, place)

    def _contents(self, ref: Ref, contents: Contents, name: str) -> None:
        source, path, base = self.source, ref.path, self.source.constant(contents.base)
        places = [place for place in contents.places.values() if place.is_read or place.is_probed]
        is_plain = type(ref.obj) is contents.base
        length = f"len({name})" if is_plain else f"{base}.__len__({name})"
        outer, source.line = source.line, contents.line or source.line
        if contents.reads_keys or contents.reads_values:
            keys, values = contents.noted()
            elements = name if is_plain else f"{base}.__iter__({name})"
            if not values:
                source.require(f"not {length}", f"{path} is no longer empty")
            elif not contents.is_mapping:
                self._match_all(elements, values, path, lambda i: f"{path}[{i}]")
            else:
                self._match_all(elements, keys, path, lambda i: f"a key of {path}")
            if contents.reads_values and contents.is_mapping and isinstance(ref.obj, Settings):
                places = [contents.place(key) for key in keys]
                for place, value in zip(places, values, strict=True):
                    place.before, place.is_read = value, True
            elif contents.reads_values:
                places = []
                if keys:
                    elements = f"{name}.values()" if is_plain else f"{base}.values({name})"
                    self._match_all(elements, values, path, lambda i: ref.path_of(contents, keys[i]))
        elif contents.reads_length:
            what = "the number of attributes" if ref.spelling is Spelling.ATTRIBUTES else "the length"
            source.require(f"{length} == {contents.length}", f"{what} of {path} is no longer {contents.length}")
        elif contents.reads_truth and contents.length:
            source.require(name if is_plain else length, f"{path} is now empty")
        elif contents.reads_truth:
            source.require(f"not {name if is_plain else length}", f"{path} is no longer empty")
        source.line = outer
        self._places(ref, contents, name, places)

    def _numbers(self) -> None:
        source = self.source
        for function, operands, result, subject in self.trace.scalars.steps.values():
            arguments = (self.variables.get(id(operand)) or source.constant(operand) for operand in operands)
            name = source.fetch(source.call(function, *arguments), f"arithmetic on {subject} now fails")
            if type(result) is SymbolicScalar:
                self.variables[id(result)] = name
                source.require(f"type({name}) is {source.constant(type(result.value))}", f"{subject} has another type")
            else:
                source.require(self._is_value(name, result), f"Python code depends on {subject}, which has changed")

    def _tensor(self, shadow: Shadow, name: str, path: str) -> None:
        source, real = self.source, shadow.tensor._impl
        signature, address = "signature", source.variable()
        reason = f"{path} is no longer {real.type} with strides {real.layout.strides}, or a view has replaced a base"
        reason += ", or it has moved to another device" if self.trace.placement else ""
        with self._section(is_seen=False):
            impl = source.fetch(f"{name}._impl", reason)
            source.attempt(f"{signature}, {address} = {impl}.binding or {impl}.bind()", reason)
            known = source.constant((real.binding or real.bind())[0])
            source.require(f"{signature} is {known} or {signature} == {known}", reason)
            role = source.constant(real.view_base.role)
            source.require(f"{impl}.view_base.role is {role}", f"{path}.requires_grad or is_leaf has changed")
        self.bound[shadow] = Bound(name, impl, address)
        if shadow.reads_grad:
            self._match(f"{impl}.grad", real.grad, f"{path}.grad")
        if shadow.hooks:
            self._match_all(
                source.call(hooks_of, name), shadow.hooks, f"the hooks of {path}", lambda i: f"a hook of {path}"
            )
        elif shadow.hooks is not None:
            quickly = f"not {impl}.leaf.hooks or " if real.is_leaf and real.view_base.edge else ""
            source.require(f"{quickly}not {source.call(hooks_of, name)}", f"{path} has a new hook")

    def _object(self, ref: Ref, name: str) -> None:
        source, path = self.source, ref.path
        if id(ref.obj) in self.trace.shadows:
            self._tensor(self.trace.shadows[id(ref.obj)], name, path)
        if ref.members:
            self._places(ref, ref.members, name, [p for p in ref.members.places.values() if p.is_read or p.is_probed])
        if ref.contents:
            self._contents(ref, ref.contents, name)
        if ref.data:
            reason = f"the array {path} has changed; pass a tensor instead"
            source.require(source.call(same_data, name, source.constant(ref.data.before)), reason)
        if ref.randomness and ref.randomness.is_read:
            state = source.call(generator_state, name)
            source.require(f"{state} == {source.constant(ref.randomness.before)}", f"{path} has been drawn from")

    def _recall(self, call: Recall) -> None:
        source = self.source
        keywords = ", ".join(f"{source.constant(key)}: {self._operand(value)}" for key, value in call.kwargs.items())
        arguments = self._operand(call.function), self._operand(call.args), f"{{{keywords}}}", str(call.grad_enabled)
        source.line = call.line
        self._match(self._fetch(source.call(recall, *arguments), call.result, call.path), call.result, call.path)

    def _drain(self) -> None:
        """Check all that can be reached from the objects that have variables."""
        while self._waiting:
            # Depth first, so that a call comes to each object while its parent is in the cache.
            stack: list[tuple[Ref, str, Location | None]] = []
            while self._waiting or stack:
                stack += reversed(self._waiting)
                self._waiting.clear()
                ref, name, self.source.line = stack.pop()
                self._object(ref, name)
            blocked, self._blocked = self._blocked, []
            for operands, write in blocked:
                if all(map(self._is_ready, operands)):
                    write()
                else:
                    self._blocked.append((operands, write))
        self.source.line = None

    def _pin(self, ref: Ref) -> None:
        ref.is_pinned = True
        self._match(self.source.constant(ref.obj), ref.obj, ref.path)

    def _python_state(self, function: Any, args: Sequence[tuple[Any, str]], kwargs: dict[str, Any]) -> None:
        """Check the arguments, which miss most often, and then everything else."""
        source = self.source
        self._match_all("args", [arg for arg, _ in args], "the arguments", lambda i: args[i][1])
        self._match_all("kwargs", list(kwargs), "the keyword arguments", str)
        for key, value in kwargs.items():
            self._match(f"kwargs[{source.constant(key)}]", value, key)
        self._drain()
        for call in self.trace.state.recalls:
            operands = [call.function, *call.args, *call.kwargs.values()]
            self._blocked.append((operands, functools.partial(self._recall, call)))
        self._match("function", function, "the function")
        self._drain()
        for is_root in (operator.attrgetter("is_pinned"), lambda ref: isinstance(ref.obj, type), self._is_used):
            for ref in list(self._refs.values()):
                if id(ref.obj) not in self.variables and is_root(ref):
                    self._pin(ref)
                    self._drain()

    def _is_used(self, ref: Ref) -> bool:
        """Whether an object to which no checked way leads is needed all the same."""
        if id(ref.obj) in self.trace.shadows or ref.is_compared or ref.data:
            return True
        return any(holder.places for holder in ref.holders()) or bool(ref.contents and ref.contents.is_touched)

    def write(self, function: Any, args: Sequence[tuple[Any, str]], kwargs: dict[str, Any]) -> None:
        """Write the guards of a call."""
        source = self.source
        with self._section(is_seen=True):
            self._python_state(function, args, kwargs)
            reason = "one object is now reached in two places that held different ones"
            if len(self._distinct) > 1:
                source.require(f"len(set(map(id, {sequence(self._distinct)}))) == {len(self._distinct)}", reason)
            if others := [name for name in self._distinct if self._unchanged.ids and name.startswith("v")]:
                source.require(
                    f"{source.constant(self._unchanged.ids)}.isdisjoint(map(id, {sequence(others)}))", reason
                )
        self._numbers()
        for tensor, outside in self.trace.unrelated:
            names = self.variables[id(tensor)], sequence([self.variables[id(other)] for other in outside])
            source.require(
                f"not {source.call(depends_on, *names)}", f"the history of {self.trace.path(tensor)} has changed"
            )
