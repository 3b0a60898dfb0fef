"""Finds the guards of a call, by walking from its roots through all that the watcher saw it read."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.guarding import guards, tensor_guards
from gradkiln._capture.guarding.guards import Guard
from gradkiln._capture.guarding.miss import Roots
from gradkiln._capture.guarding.reads import Reads, guards_in_bulk
from gradkiln._capture.guarding.sizes import SizeGuards
from gradkiln._capture.guarding.sources import (
    ARGS,
    FUNCTION,
    KWARGS,
    Address,
    Attribute,
    CachedCall,
    Call,
    Constant,
    Element,
    Item,
    Root,
    Signature,
    Source,
    Tuple,
)
from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._capture.guarding.watching.objects import is_constant, is_transparent, is_value
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.state import LONG_RUN, Recall
from gradkiln._capture.recording.history import hooks_of
from gradkiln._capture.recording.scalars import Step, SymbolicScalar
from gradkiln._capture.recording.trace import Shadow
from gradkiln._core.impl import PLAIN
from gradkiln._core.modes import modes
from gradkiln._core.modules import named_arguments
from gradkiln._core.settings import Settings
from gradkiln.ir.graph import Location

# More objects than this in one container must be the very same ones in each call, so that loops can check them.
_BULK = 1000
# These are made anew where they are used, and only their contents matter.
_MADE_ON_USE = (slice, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_MODES = {
    "grad_enabled": "the grad mode",
    "inference": "the inference mode",
    "device": "the default device",
    "autocast": "autocast",
}


class TensorSources(NamedTuple):
    """The ways to a tensor from outside, to its `TensorImpl` and to its address."""

    tensor: Source
    impl: Source
    address: Address


class CallGuards:
    """The guards of one traced call, and the sources of the objects that they read. It is not kept with the trace."""

    def __init__(self, trace: WatchedTrace) -> None:
        self.trace = trace
        # The guards on what the watcher saw, and after them those on what is computed from that, such as addresses.
        self.on_state: list[Guard] = []
        self.derived: list[Guard] = []
        # Between the two, those that take symbolic scalars from containers. Sizes may be among them.
        self.on_numbers: list[Guard] = []
        # By the `id` of each object from outside, and of each symbolic scalar.
        self.sources: dict[int, Source] = {}
        self.tensors: dict[Shadow, TensorSources] = {}
        # Where the sources that `on_state` reads led in the traced call.
        self.seen: dict[Source, object] = {}
        # The sources and paths of each string that was only passed around, and so far has only its type checked.
        self.unread_strings: dict[int, list[tuple[Source, str]]] = {}
        self.sizes = SizeGuards(trace.sizes, trace.scalars.settled)

    def source_of(self, obj: object) -> Source:
        """Return the way to what stands for an object in each call. One that no guard reads stands for itself."""
        if id(obj) not in self.sources and (size := self.trace.scalars.size_of(obj)) is not None:
            return self.sizes.source(size)
        return self.sources.get(id(obj)) or Constant(obj)

    def require_value(self, value: object) -> None:
        """Guard a constant that the call hands out. It may have passed it on unread, or have had it as a literal."""
        passed = self.unread_strings.pop(id(value), [])
        if id(value) in self.sources:
            passed.append((self.sources[id(value)], self.trace.state.refs[id(value)].path))
        self.on_state += [guards.HasValue(source, path, None, value) for source, path in passed]

    def all(self) -> list[Guard]:
        """Return the guards in the order in which they are checked."""
        return self.on_state + self.on_numbers + self.derived

    def given_seen(self) -> list[Guard]:
        """Return those that remain if Python's state is taken to be what was `seen`. Memory must still fit."""
        on_tensors = [
            guard for guard in self.on_state if isinstance(guard, tensor_guards.HasSignature | tensor_guards.HasRole)
        ]
        return on_tensors + self.on_numbers + self.derived


def _is_needed(ref: Ref) -> bool:
    """Whether the call depends on an object, even if no guarded way leads to it."""
    if ref.is_compared or ref.data:
        return True
    return any(holder.places for holder in ref.holders()) or bool(ref.contents and ref.contents.is_touched)


class _Walk(Reads):
    """Gives each object a source where it is first reached, and guards what was read within it from there.

    Another object can stand for it if it has the same type and passes those guards, unless its identity matters.
    """

    def __init__(self, result: CallGuards) -> None:
        super().__init__()
        self.found = result.on_state
        self._result = result
        self._trace = result.trace
        self._refs = result.trace.state.refs
        self._sources = result.sources
        self._written_types = {type(ref.obj) for ref in self._refs.values() if ref.is_written}
        # The objects that must not turn out to be one, and the `id` of each within bulk data.
        self._distinct: list[Source] = []
        self._in_bulk: set[int] = set()
        # The objects that have sources, but no guards yet on what is within them.
        self._unvisited: list[tuple[Ref, Source, Location | None]] = []
        # What waits for some objects to get their sources: they are its keys or its arguments.
        self._blocked: list[tuple[Sequence[Any], Callable[[], None]]] = []

    def run(self, roots: Roots) -> None:
        """Guard the arguments, which miss most often, then the function, then all that is reached in other ways."""
        function, args, kwargs = roots
        names = [name for _, name in named_arguments(function, args)]
        self.match_all(ARGS, args, "the arguments", names.__getitem__)
        self.match_all(KWARGS, list(kwargs), "the keyword arguments", str)
        for name, value in kwargs.items():
            self.match(Item(KWARGS, Constant(name)), value, name)
        self._visit_all()
        for call in self._trace.state.recalls:
            operands = [call.function, *call.args, *call.kwargs.values()]
            self.once_reached(operands, functools.partial(self._recall, call))
        self.match(FUNCTION, function, "the function")
        self._visit_all()
        self._pin(lambda ref: ref.is_pinned)
        self._pin(lambda ref: isinstance(ref.obj, type))
        self._pin(lambda ref: id(ref.obj) in self._trace.shadows or _is_needed(ref))
        self._require_distinct()

    # What may stand for an object.

    def match(self, source: Source, obj: Any, path: str) -> None:
        ref = self._refs.get(id(obj))
        if type(obj) is SymbolicScalar and obj.scalars is self._trace.scalars:
            self._read_once(source, obj.value, path)
            self.found.append(guards.HasType(source, path, self.line, type(obj.value)))
            self._sources[id(obj)] = source
            self._result.sizes.add_number(obj, source)
        elif type(obj) is str and not self._is_read_string(obj):
            self._read_once(source, obj, path)
            self.found.append(guards.HasType(source, path, self.line, str))
            self._result.unread_strings.setdefault(id(obj), []).append((source, path))
        elif is_value(obj) or ref is None:
            super().match(source, obj, path)
        elif id(obj) in self._sources and not (isinstance(obj, _MADE_ON_USE) and is_transparent(obj)):
            first = self._sources[id(obj)]
            self.found.append(guards.IsAlias(source, path, self.line, first, ref.path, type(obj) is tuple))
        elif ref.is_pinned or not is_transparent(obj):
            self.found.append(guards.IsObject(source, path, self.line, obj))
            self._reach(ref, Constant(obj))
        else:
            self._read_once(source, obj, path)
            # Python sees to it that a `__dict__` is a dict.
            is_table = isinstance(source, Attribute) and source.name == "__dict__" and source.is_plain
            if not (is_table and type(obj) is dict):
                self.found.append(guards.HasType(source, path, self.line, type(obj)))
            self._reach(ref, source)

    def match_all(self, source: Source, objs: Sequence[Any], path: str, path_at: Callable[[int], str]) -> None:
        if all(map(self._is_read_string, objs)):
            self.found.append(guards.HasStrings(source, path, self.line, tuple(objs)))
        elif len(objs) > LONG_RUN and all(id(obj) not in self._refs and is_constant(obj) for obj in objs):
            self.found.append(guards.HasContents(source, path, self.line, objs))
        elif len(objs) > _BULK and (refs := self._plain_data(objs)) is not None:
            self._in_bulk.update(id(ref.obj) for ref in refs)
            self._sources.update((id(ref.obj), Constant(ref.obj)) for ref in refs)
            self.found.append(guards.HasContents(source, path, self.line, objs))
            self.found.append(guards.InBulk(source, path, self.line, guards_in_bulk(refs)))
        else:
            elements = tuple(Element(source, index) for index in range(len(objs)))
            self.found.append(guards.HasElements(source, path, self.line, elements))
            for element, obj in zip(elements, objs, strict=True):
                self.match(element, obj, path_at(element.index))

    def operand(self, obj: Any) -> Source:
        if type(obj) is tuple and id(obj) not in self._sources and not is_constant(obj):
            return Tuple(tuple(map(self.operand, obj)))
        return self._result.source_of(obj)

    def once_reached(self, objs: Sequence[Any], action: Callable[[], None]) -> None:
        self._blocked.append((objs, action))

    def _is_read_string(self, obj: object) -> bool:
        return type(obj) is str and self._trace.state.strings.get(id(obj), True)

    def _read_once(self, source: Source, obj: object, path: str) -> None:
        """Have each call keep what `source` leads to, which in the traced call was `obj`."""
        if isinstance(source, Root) or source in self._result.seen:
            return
        if not isinstance(source, Element):
            self.found.append(guards.IsReadable(source, path, self.line))
        self._result.seen[source] = obj

    def _plain_data(self, objs: Sequence[Any]) -> list[Ref] | None:
        """Return the notes of some objects and of all within them, or None if they cannot be guarded in bulk."""
        found: dict[int, Ref] = {}
        waiting = list(objs)
        for obj in waiting:
            ref = self._refs.get(id(obj))
            if ref is None or id(obj) in found or id(obj) in self._in_bulk:
                continue
            may_vary = not isinstance(self._result.source_of(obj), Constant)
            if may_vary or id(obj) in self._trace.shadows or isinstance(obj, Settings):
                return None
            found[id(obj)] = ref
            waiting += ref.read_objects()
        return list(found.values())

    # The order of the walk.

    def _reach(self, ref: Ref, source: Source) -> None:
        if id(ref.obj) not in self._sources:
            self._sources[id(ref.obj)] = source
            if self._must_be_distinct(ref):
                self._distinct.append(source)
        self._unvisited.append((ref, source, self.line))

    def _is_reached(self, obj: Any) -> bool:
        if id(obj) in self._refs:
            return id(obj) in self._sources
        return type(obj) is not tuple or all(map(self._is_reached, obj))

    def _visit_all(self) -> None:
        """Guard all that can be reached from the objects that have sources."""
        while self._unvisited:
            # Depth first, so that a call comes to each object while its parent is in the processor's cache.
            stack: list[tuple[Ref, Source, Location | None]] = []
            while self._unvisited or stack:
                stack += reversed(self._unvisited)
                self._unvisited.clear()
                ref, source, self.line = stack.pop()
                if shadow := self._trace.shadows.get(id(ref.obj)):
                    self._tensor(shadow, source, ref.path)
                self.within(ref, source)
            blocked, self._blocked = self._blocked, []
            for operands, action in blocked:
                if all(map(self._is_reached, operands)):
                    action()
                else:
                    self._blocked.append((operands, action))
        self.line = None

    def _pin(self, is_chosen: Callable[[Ref], bool]) -> None:
        """Start from some of the objects to which no way has led so far, as constants."""
        for ref in list(self._refs.values()):
            if id(ref.obj) not in self._sources and is_chosen(ref):
                ref.is_pinned = True
                self._reach(ref, Constant(ref.obj))
                self._visit_all()

    # Particular guards.

    def _tensor(self, shadow: Shadow, source: Source, path: str) -> None:
        real = shadow.tensor._impl
        impl = Attribute(source, "_impl")
        address = Address(impl, Attribute(impl, "storage"))
        self._result.tensors[shadow] = TensorSources(source, impl, address)
        signature, *_ = real.binding or real.bind()
        uses_device = bool(self._trace.placement)
        fields = impl, path, self.line, signature, address, real.layout.strides, uses_device
        if shadow.is_symbolic:
            found = Signature(impl)
            self.found.append(tensor_guards.HasVaryingSignature(*fields, found, real.view_base.role != PLAIN))
            self._result.sizes.add_tensor(shadow.tensor, found, path, shadow.layout)
        else:
            self.found.append(tensor_guards.HasSignature(*fields))
        self.found.append(tensor_guards.HasRole(impl, path, self.line, real.view_base.role))
        if shadow.reads_grad:
            self.match(Attribute(impl, "grad"), real.grad, f"{path}.grad")
        if shadow.hooks:
            hooks = Call(hooks_of, (source,))
            self.match_all(hooks, shadow.hooks, f"the hooks of {path}", lambda index: f"a hook of {path}")
        elif shadow.hooks is not None:
            leaf = impl if real.is_leaf and real.view_base.edge else None
            self.found.append(tensor_guards.HasNoHooks(source, path, self.line, leaf))

    def _recall(self, call: Recall) -> None:
        kwargs = tuple((name, self.operand(value)) for name, value in call.kwargs.items())
        source = CachedCall(
            self.operand(call.function), self.operand(call.args), kwargs, call.grad_enabled, call.autocast
        )
        self.line = call.line
        self._read_once(source, call.result, call.path)
        self.match(source, call.result, call.path)

    def _must_be_distinct(self, ref: Ref) -> bool:
        """Whether the call could tell if this object were also another that it reaches."""
        could_tell = ref.is_compared or id(ref.obj) in self._trace.shadows or type(ref.obj) in self._written_types
        return could_tell and not isinstance(ref.obj, (tuple, frozenset, *_MADE_ON_USE))

    def _require_distinct(self) -> None:
        if len(self._distinct) > 1:
            self.found.append(guards.AreDistinct(Tuple(tuple(self._distinct)), "", None))
        varying = tuple(source for source in self._distinct if not isinstance(source, Constant))
        if varying and self._in_bulk:
            self.found.append(guards.AreNoneOf(Tuple(varying), "", None, self._in_bulk))


def _guards_on_steps(result: CallGuards, steps: Iterable[Step]) -> Iterator[Guard]:
    """Repeat the arithmetic on symbolic scalars, and guard what Python code has learnt from it."""
    for function, operands, outcome, subject, where in steps:
        source = Call(function, tuple(map(result.source_of, operands)))
        yield guards.IsComputable(source, subject, None)
        if type(outcome) is SymbolicScalar:
            result.sources[id(outcome)] = source
            result.sizes.add_number(outcome, source)
            yield guards.HasScalarType(source, subject, None, type(outcome.value))
        else:
            yield guards.HasScalarValue(source, subject, where, outcome)


def find_guards(trace: WatchedTrace, roots: Roots) -> CallGuards:
    """Return the guards on all that a traced call has read. Those on addresses have to wait for the finished graph."""
    result = CallGuards(trace)
    for name, path in _MODES.items():
        result.on_state.append(guards.HasMode(Attribute(Constant(modes), name), path, None, getattr(modes, name)))
    _Walk(result).run(roots)
    steps = trace.scalars.steps.values()
    result.on_numbers += _guards_on_steps(result, (step for step in steps if step.reads_state))
    result.sizes.find_symbols()
    result.derived += _guards_on_steps(result, (step for step in steps if not step.reads_state))
    for tensor, outside in trace.unrelated:
        others = Tuple(tuple(result.sources[id(other)] for other in outside))
        result.derived.append(tensor_guards.IsUnrelated(result.sources[id(tensor)], trace.path(tensor), None, others))
    return result


def guard_answers(result: CallGuards) -> None:
    """Ask the trace's questions again. These must be the last guards."""
    for number, (question, answer, meaning) in enumerate(result.trace.questions):
        result.derived.append(guards.HasAnswer(Call(question, (Constant(number),)), "", None, answer, meaning))
