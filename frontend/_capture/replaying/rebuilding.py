"""Writes the statements that give each call its own copy of the tensors and containers that the traced call made."""

from __future__ import annotations

import copy
import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

from gradkiln._capture.guarding.finding import CallGuards
from gradkiln._capture.guarding.script import Script, tuple_of
from gradkiln._capture.guarding.watching.holders import (
    Items,
    attributes_of,
    base_of,
    member,
    put_member,
    refill,
    slots_of,
)
from gradkiln._capture.guarding.watching.objects import (
    BUFFERS,
    MISSING,
    is_builtin,
    is_constant,
    is_transparent,
    is_value,
)
from gradkiln._capture.recording.memory import TracedStorage, Window
from gradkiln._capture.recording.scalars.from_data import comes_from_data
from gradkiln._capture.recording.scalars.scalar import holds_scalar
from gradkiln._capture.recording.trace import Shadow
from gradkiln._core.impl import CUT_OFF, LEAF, PLAIN, TensorImpl, ViewBase, compact, escaped_error
from gradkiln._core.modes import CompileError
from gradkiln._core.tape import tape_node
from gradkiln._core.tensors import grad_of
from gradkiln._ops.history import RemovableHandle
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Node, Value
from gradkiln.ir.layout import Layout, compose, memory_order
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import is_from_data, size_of, symbols_of
from gradkiln.ir.types import I64, TensorType

_COUNT = TensorType(I64, ())
_REBUILDABLE = (
    object,
    tuple,
    frozenset,
    list,
    dict,
    OrderedDict,
    defaultdict,
    set,
    deque,
    types.SimpleNamespace,
    types.CellType,
)
_NATIVE_ATTRIBUTES = {types.CellType: ("cell_contents",), defaultdict: ("default_factory",)}


def _place_in_base(place: Layout, parent_layout: Layout, parent_place: Layout) -> Layout:
    """Return where, in the base of a view, a part of it lies."""
    composed = compose(place, parent_place.permuted(memory_order(compact(parent_layout))))
    if composed is None:
        raise CompileError("a result is a view of a view that no strides place in its base; return a clone()")
    return composed


def _built_in_base(obj: object) -> Any:
    return next(base for base in type(obj).__mro__ if is_builtin(base))


class Rebuilder:
    """The body of a generated function while it is written, and the variables of the objects that it has rebuilt.

    The body runs in phases, each a list of statements:

    1. `preparing` reads what is needed of the tensors from outside, before anything changes them.
    2. The program runs, and gives `results`: one storage for each of `outputs`.
    3. `building` makes the new objects. It ends with `joint`, the tape node that has one output for each of `edges`.
    4. `linking` gives tensors their history.
    5. `effects` repeats the call's changes to Python objects.
    """

    def __init__(self, guards: CallGuards, script: Script) -> None:
        self.guards = guards
        self.trace = guards.trace
        self.script = script
        self.preparing: list[str] = []
        self.building: list[str] = []
        self.linking: list[str] = []
        self.effects: list[str] = []
        self.outputs: list[Value] = []
        # The edges of the trace's tape that outlive the call, each with its number among the outputs of `joint`.
        self.edges: dict[tuple[Node | None, int], tuple[int, Value]] = {}
        # By `id`, the variables of the objects that the call made and that outlive it. Holding each keeps its `id`.
        self.made: dict[int, tuple[str, object]] = {}
        self._with_history = True
        self._windows = {shadow.window: shadow for shadow in self.trace.shadows.values()}
        self._view_bases = {shadow.view_base: shadow for shadow in self.trace.shadows.values()}

    def real_impl(self, shadow: Shadow) -> str:
        """Return the variable in which the guards leave the `TensorImpl` of a tensor from outside."""
        return self.script.variable(self.guards.tensors[shadow].impl)

    def assign(self, statements: list[str], expression: str) -> str:
        """Evaluate `expression` among `statements`, and return a name for its value."""
        name = self.script.new_variable()
        statements.append(f"{name} = {expression}")
        return name

    def sized(self, value: Any) -> str:
        """Return an expression for a size, or for nested tuples such as a layout, as it is in each call.

        If that comes from data, it is known from `building` on.
        """
        for symbol in sorted(symbols_of(self.trace.scalars.settled(value)), key=str):
            if symbol.from_data and (source := self.guards.sizes.add_from_data(symbol)):
                (count,) = self.trace.emit(OPS["full_symbolic"], (), {"type": _COUNT, "value": size_of(symbol)})
                self.building.insert(0, f"{self.script.variable(source)} = {self.output(count)}.array.item()")
        return self.script.expression(self.guards.sizes.source(value))

    def output(self, value: Value) -> str:
        """Make `value` a result of the program, and return an expression for its storage."""
        self.outputs.append(value)
        return f"results[{len(self.outputs) - 1}]"

    def edge(self, edge: Value) -> str:
        """Return an expression for the real edge that stands for one of the trace's tape."""
        index, _ = self.edges.setdefault((edge.node, edge.index), (len(self.edges), edge))
        return f"joint.edge({index})"

    def _remember(self, obj: object, expression: str) -> str:
        self.made[id(obj)] = self.assign(self.building, expression), obj
        return self.made[id(obj)][0]

    def memory(self, storage: TracedStorage | Window, layout: Layout) -> tuple[str, str]:
        """Return expressions for the real storage and layout that a traced view stands for."""
        if storage.possible_views:
            storage.possible_views.note_outliving(storage)
        known = self.sized(layout)
        if isinstance(storage, Window):
            impl = self.real_impl(self._windows[storage])
            placed = self.assign(
                self.building, f"{known}.shifted({self.assign(self.preparing, f'{impl}.layout.offset')})"
            )
            return self.assign(self.preparing, f"{impl}.storage"), placed
        if id(storage) not in self.made:
            self.made[id(storage)] = self.output(storage.value), storage
        return self.made[id(storage)][0], known

    def _begin(self, view_base: ViewBase, name: str) -> None:
        """Give a rebuilt view base its history."""
        script = self.script
        if view_base.edge is None:
            return
        if view_base.version or view_base.origin is None:
            self.linking.append(f"{name}.resume({self.edge(view_base.edge)})")
            return
        node = tape_node(view_base.origin)
        owner = self.trace.owner(node) if view_base.role == LEAF else None
        if owner is None:
            self.linking.append(f"{name}.begin({self.edge(view_base.origin)}, {script.constant(view_base.role)})")
            return
        leaf = self.express(owner)
        self.linking.append(f"{name}.begin({leaf}._impl.leaf_edge({leaf}), {script.constant(LEAF)})")
        if any(node.hooks.values()):
            self.linking.append(f"{leaf}._impl.leaf.hooks = {self.express(node.hooks)}")

    def view_base(self, impl: TensorImpl) -> tuple[str, str]:
        """Return expressions for a traced tensor's real view base, and its place in that."""
        script, view_base = self.script, impl.view_base
        place = self.sized(impl.place)
        if shadow := self._view_bases.get(view_base):
            parent = self.real_impl(shadow)
            # With symbolic sizes, a later call may bring a view in the place of a base.
            if shadow.tensor._impl.is_view or shadow.is_symbolic:
                layouts = self.assign(self.preparing, f"{parent}.layout, {parent}.place")
                place = self.assign(
                    self.building if is_from_data(impl.place) else self.preparing,
                    script.call(_place_in_base, place, f"*{layouts}"),
                )
            return self.assign(self.preparing, f"{parent}.view_base"), place
        if id(view_base) not in self.made:
            role = script.constant(CUT_OFF if view_base.role == CUT_OFF else PLAIN)
            name = self._remember(view_base, script.call(ViewBase, self.sized(view_base.layout), role))
            self._begin(view_base, name)
        return self.made[id(view_base)][0], place

    def _tensor(self, tensor: Tensor, name: str) -> None:
        """Give the rebuilt tensor in the variable `name` its memory, its history and its `.grad`."""
        script, impl = self.script, tensor._impl
        if impl.trace is not self.trace:
            raise escaped_error()
        memory = self.memory(impl.storage, impl.layout)
        if not self._with_history:
            self.building.append(f"{name}._impl = {script.call(TensorImpl.new_base, *memory, 'None')}")
            return
        view_base = self.view_base(impl)
        self.building.append(
            f"{name}._impl = {script.call(TensorImpl, *memory, *view_base, str(impl.is_view), 'None')}"
        )
        # A view has an edge of its own, and hooks may hang on that.
        if (impl.is_view or impl.view_base.version) and (edge := impl.edge()):
            self.effects.append(f"{name}._impl.set_edge({self.edge(edge)})")
        if impl.grad is not None:
            self.effects.append(f"{name}._impl.grad = {self.express(grad_of(impl))}")

    def _object(self, obj: Any) -> str:
        """Rebuild an object of a plain class without running its constructor, and return its variable."""
        script = self.script
        cls, base = script.constant(type(obj)), _built_in_base(obj)
        if isinstance(obj, tuple | frozenset):
            items = tuple_of([self.express(item) for item in Items.of(obj).values])
            name = self._remember(obj, items if type(obj) is tuple else script.call(base.__new__, cls, items))
        else:
            name = self._remember(obj, script.call(base.__new__, cls))
        if isinstance(obj, Tensor):
            self._tensor(obj, name)
        if base is deque:
            self.building.append(script.call(deque.__init__, name, "()", str(obj.maxlen)))
        if base_of(obj) and not isinstance(obj, tuple | frozenset):
            self.building.append(script.call(refill, name, "()", *self.items(Items.of(obj))))
        for key in (*slots_of(type(obj)), *_NATIVE_ATTRIBUTES.get(base, ())):
            if key != "_impl" and (value := member(obj, key)) is not MISSING:
                self.building.append(script.call(put_member, name, script.constant(key), self.express(value)))
        attributes = attributes_of(obj)
        if id(attributes) in self.guards.sources or attributes is obj:
            self.building.append(script.call(put_member, name, '"__dict__"', self.express(attributes)))
        elif attributes:
            self.building.append(script.call(refill, f"{name}.__dict__", "()", *self.items(Items.of(attributes))))
        return name

    def items(self, items: Items) -> list[str]:
        """Return expressions for the tuples of a container's keys and values."""
        return [tuple_of([self.express(item) for item in part]) for part in items]

    def _callable(self, obj: Any) -> str:
        """Return an expression for a method, a partial or a closure over this call's objects."""
        script, express = self.script, self.express
        if isinstance(obj, types.MethodType):
            return script.call(types.MethodType, express(obj.__func__), express(obj.__self__))
        if isinstance(obj, types.BuiltinMethodType):
            return script.call(getattr, express(obj.__self__), script.constant(obj.__name__))
        if isinstance(obj, functools.partial):
            return script.call(type(obj), express(obj.func), f"*{express(obj.args)}", f"**{express(obj.keywords)}")
        fixed = map(script.constant, (obj.__code__, obj.__globals__, obj.__name__))
        name = self._remember(
            obj, script.call(types.FunctionType, *fixed, express(obj.__defaults__), express(obj.__closure__))
        )
        self.building.append(
            f"{name}.__kwdefaults__, {name}.__dict__ = {express(obj.__kwdefaults__)}, {express(vars(obj))}"
        )
        return name

    def express(self, obj: Any) -> str:
        """Return an expression for the object that stands, in this call, for one that the trace saw or made."""
        script = self.script
        if type(obj) is frozenset or (type(obj) in (str, tuple) and is_constant(obj)):
            self.guards.require_value(obj)
        if id(obj) in self.guards.sources:
            return script.variable(self.guards.sources[id(obj)])
        if id(obj) in self.made:
            return self.made[id(obj)][0]
        if (size := self.trace.scalars.size_of(obj)) is not None:
            return self.sized(size)
        if comes_from_data(obj):
            self.trace.refuse("a float that follows from a size from data cannot leave the function; return a tensor")
        if isinstance(obj, BUFFERS):
            return self._remember(obj, script.call(copy.copy, script.constant(copy.copy(obj))))
        if obj is MISSING or is_value(obj) or (isinstance(obj, Tensor) and obj._impl.trace is None):
            return script.constant(obj)
        if not is_transparent(obj) and not isinstance(obj, Iterator | RemovableHandle):
            if self.trace.scalars.can_be_avoided and holds_scalar(obj, self.trace.state.refs):
                self.trace.refuse(f"a {type(obj).__name__} that leaves the function cannot hold a number that varies")
            return script.constant(obj)
        if isinstance(obj, slice):
            return script.call(slice, *map(self.express, (obj.start, obj.stop, obj.step)))
        if isinstance(obj, types.FunctionType | types.MethodType | types.BuiltinMethodType | functools.partial):
            return self._callable(obj)
        if not is_transparent(obj) or _built_in_base(obj) not in _REBUILDABLE:
            self.trace.refuse(
                f"a {type(obj).__name__} made inside the compiled function cannot leave it; make it outside"
            )
        return self._object(obj)

    def express_without_history(self, obj: Any) -> str:
        """Return an expression for an object that only backward will use. Tensors new in it get only their data."""
        self._with_history = False
        expression = self.express(obj)
        self._with_history = True
        return expression
