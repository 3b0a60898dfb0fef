"""Writes the code that, around a run of the program, does again what the trace did in Python.

It rebuilds the tensors and containers that the call returned or left behind, and repeats its changes.
"""

from __future__ import annotations

import copy
import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

from gradkiln._capture.guarding.guards import Guards
from gradkiln._capture.guarding.source import sequence
from gradkiln._capture.guarding.watching.changes import Appending, Binding, Change, Overwriting
from gradkiln._capture.guarding.watching.holders import (
    Contents,
    Items,
    attributes_of,
    base_of,
    member,
    put_data,
    put_item,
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
from gradkiln._capture.recording.trace import Shadow
from gradkiln._core.impl import CUT_OFF, DERIVED, LEAF, PLAIN, UNREAD, TensorImpl, ViewBase, compact, escaped_error
from gradkiln._core.modes import CompileError
from gradkiln._core.recorder import tape_node, view_edge
from gradkiln._core.tensors import record_write
from gradkiln._ops.history import RemovableHandle
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Node, Value
from gradkiln.ir.layout import Layout, compose, memory_order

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


def _place_in_base(place: Layout, parent: TensorImpl) -> Layout:
    """Return where, in the base of the view `parent`, a part of it lies."""
    composed = compose(place, parent.place.permuted(memory_order(compact(parent.layout))))
    if composed is None:
        raise CompileError("a result is a view of a view that no strides place in its base; return a clone()")
    return composed


def _built_in_base(obj: object) -> Any:
    return next(base for base in type(obj).__mro__ if is_builtin(base))


class Replay:
    """The statements of a call, in the order in which they run.

    The program runs after `preparing`, and gives `results`. `building` ends with `joint`, the node that continues
    history, which has one of `edges` behind each of its outputs.
    """

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.trace = guards.trace
        self.source = guards.source
        self.preparing: list[str] = []
        self.building: list[str] = []
        self.linking: list[str] = []
        self.effects: list[str] = []
        self.outputs: list[Value] = []
        self.edges: dict[tuple[Node | None, int], tuple[int, Value]] = {}
        # The variables of the objects that the call made, and that outlive it.
        self.made: dict[int, tuple[str, object]] = {}
        self._with_history = True
        self._windows = {shadow.window: shadow for shadow in self.trace.shadows.values()}
        self._view_bases = {shadow.view_base: shadow for shadow in self.trace.shadows.values()}

    def assign(self, statements: list[str], expression: str) -> str:
        """Evaluate `expression` among `statements`, and return a name for its value."""
        name = self.source.variable()
        statements.append(f"{name} = {expression}")
        return name

    def output(self, value: Value) -> str:
        """Make `value` a result of the program, and return an expression for its storage."""
        self.outputs.append(value)
        return f"results[{len(self.outputs) - 1}]"

    def _edge(self, edge: Value) -> str:
        index, _ = self.edges.setdefault((edge.node, edge.index), (len(self.edges), edge))
        return f"joint.edge({index})"

    def _remember(self, obj: object, expression: str) -> str:
        self.made[id(obj)] = self.assign(self.building, expression), obj
        return self.made[id(obj)][0]

    def memory(self, storage: TracedStorage | Window, layout: Layout) -> tuple[str, str]:
        """Return expressions for the real storage and layout that a traced view stands for."""
        known = self.source.constant(layout)
        if isinstance(storage, Window):
            impl = self.guards.bound[self._windows[storage]].impl
            placed = self.assign(self.preparing, f"{known}.shifted({impl}.layout.offset)")
            return self.assign(self.preparing, f"{impl}.storage"), placed
        if id(storage) not in self.made:
            self.made[id(storage)] = self.output(storage.value), storage
        return self.made[id(storage)][0], known

    def _begin(self, view_base: ViewBase, name: str) -> None:
        """Give a rebuilt view base its history."""
        source = self.source
        if view_base.edge is None:
            return
        if view_base.version or view_base.origin is None:
            self.linking.append(f"{name}.resume({self._edge(view_base.edge)})")
            return
        node = tape_node(view_base.origin)
        owner = self.trace.owner(node) if view_base.role == LEAF else None
        if owner is None:
            self.linking.append(f"{name}.begin({self._edge(view_base.origin)}, {source.constant(view_base.role)})")
            return
        leaf = self.express(owner)
        self.linking.append(f"{name}.begin({leaf}._impl.leaf_edge({leaf}), {source.constant(LEAF)})")
        if any(node.hooks.values()):
            self.linking.append(f"{leaf}._impl.leaf.hooks = {self.express(node.hooks)}")

    def _view_base(self, impl: TensorImpl) -> tuple[str, str]:
        """Return expressions for a traced tensor's real view base, and its place in that."""
        source, view_base, place = self.source, impl.view_base, self.source.constant(impl.place)
        if shadow := self._view_bases.get(view_base):
            parent = self.guards.bound[shadow].impl
            if shadow.tensor._impl.is_view:
                place = self.assign(self.preparing, source.call(_place_in_base, place, parent))
            return self.assign(self.preparing, f"{parent}.view_base"), place
        if id(view_base) not in self.made:
            role = source.constant(CUT_OFF if view_base.role == CUT_OFF else PLAIN)
            self._begin(
                view_base, self._remember(view_base, source.call(ViewBase, source.constant(view_base.layout), role))
            )
        return self.made[id(view_base)][0], place

    def _tensor(self, tensor: Tensor, name: str) -> None:
        source, impl = self.source, tensor._impl
        if impl.trace is not self.trace:
            raise escaped_error()
        memory = self.memory(impl.storage, impl.layout)
        if not self._with_history:
            self.building.append(f"{name}._impl = {source.call(TensorImpl.new_base, *memory, 'None')}")
            return
        view_base = self._view_base(impl)
        self.building.append(
            f"{name}._impl = {source.call(TensorImpl, *memory, *view_base, str(impl.is_view), 'None')}"
        )
        # A view has an edge of its own, and hooks may hang on that.
        if (impl.is_view or impl.view_base.version) and (edge := impl.edge()):
            self.effects.append(f"{name}._impl.set_edge({self._edge(edge)})")
        if impl.grad is not None:
            self.effects.append(f"{name}._impl.grad = {self.express(impl.grad)}")

    def _object(self, obj: Any) -> str:
        source, cls, base = self.source, self.source.constant(type(obj)), _built_in_base(obj)
        if isinstance(obj, tuple | frozenset):
            items = sequence([self.express(item) for item in Items.of(obj).values])
            name = self._remember(obj, items if type(obj) is tuple else source.call(base.__new__, cls, items))
        else:
            name = self._remember(obj, source.call(base.__new__, cls))
        if isinstance(obj, Tensor):
            self._tensor(obj, name)
        if base is deque:
            self.building.append(source.call(deque.__init__, name, "()", str(obj.maxlen)))
        if base_of(obj) and not isinstance(obj, tuple | frozenset):
            self.building.append(source.call(refill, name, "()", *self._items(Items.of(obj))))
        for key in (*slots_of(type(obj)), *_NATIVE_ATTRIBUTES.get(base, ())):
            if key != "_impl" and (value := member(obj, key)) is not MISSING:
                self.building.append(source.call(put_member, name, source.constant(key), self.express(value)))
        attributes = attributes_of(obj)
        if id(attributes) in self.guards.variables or attributes is obj:
            self.building.append(source.call(put_member, name, '"__dict__"', self.express(attributes)))
        elif attributes:
            self.building.append(source.call(refill, f"{name}.__dict__", "()", *self._items(Items.of(attributes))))
        return name

    def _items(self, items: Items) -> list[str]:
        return [sequence([self.express(item) for item in part]) for part in items]

    def _callable(self, obj: Any) -> str:
        source, express = self.source, self.express
        if isinstance(obj, types.MethodType):
            return source.call(types.MethodType, express(obj.__func__), express(obj.__self__))
        if isinstance(obj, types.BuiltinMethodType):
            return source.call(getattr, express(obj.__self__), source.constant(obj.__name__))
        if isinstance(obj, functools.partial):
            return source.call(type(obj), express(obj.func), f"*{express(obj.args)}", f"**{express(obj.keywords)}")
        fixed = map(source.constant, (obj.__code__, obj.__globals__, obj.__name__))
        name = self._remember(
            obj, source.call(types.FunctionType, *fixed, express(obj.__defaults__), express(obj.__closure__))
        )
        self.building.append(
            f"{name}.__kwdefaults__, {name}.__dict__ = {express(obj.__kwdefaults__)}, {express(vars(obj))}"
        )
        return name

    def express(self, obj: Any) -> str:
        """Return an expression for the object that stands, in this call, for one that the trace saw or made."""
        source = self.source
        if type(obj) in (str, tuple, frozenset) and (type(obj) is frozenset or is_constant(obj)):
            self.guards.check_value(obj)
        if id(obj) in self.guards.variables:
            return self.guards.variables[id(obj)]
        if id(obj) in self.made:
            return self.made[id(obj)][0]
        if isinstance(obj, BUFFERS):
            return self._remember(obj, source.call(copy.copy, source.constant(copy.copy(obj))))
        if obj is MISSING or is_value(obj) or (isinstance(obj, Tensor) and obj._impl.trace is None):
            return source.constant(obj)
        if not is_transparent(obj) and not isinstance(obj, Iterator | RemovableHandle):
            return source.constant(obj)
        if isinstance(obj, slice):
            return source.call(slice, *map(self.express, (obj.start, obj.stop, obj.step)))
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

    def change(self, change: Change) -> None:
        """Repeat a change to a Python object."""
        source, target = self.source, self.express(change.ref.obj)
        if isinstance(change, Binding):
            holder, key, value = change.holder, self.express(change.key), self.express(change.after)
            if not isinstance(holder, Contents) or holder.owner:
                target = source.constant(holder.owner) if isinstance(holder, Contents) else target
                self.effects.append(source.call(put_member, target, key, value))
                return
            if change.moves:
                self.effects.append(source.call(put_item, target, key, source.constant(MISSING)))
            self.effects.append(source.call(put_item, target, key, value))
        elif isinstance(change, Appending):
            elements = sequence([self.express(element) for element in change.after])
            self.effects.append(source.call(base_of(change.ref.obj).extend, target, elements))
        elif isinstance(change, Overwriting):
            self.effects.append(source.call(put_data, target, source.constant(change.after)))
        else:
            old = sequence([self.express(member) for member in change.before.members])
            self.effects.append(source.call(refill, target, old, *self._items(change.after)))

    def _record_write(self, shadow: Shadow) -> None:
        source, view_base, (tensor, impl, _) = self.source, shadow.view_base, self.guards.bound[shadow]
        others = {other: bound for other, bound in self.guards.bound.items() if other is not shadow}
        path = self.trace.path(shadow.tensor)
        view_bases = sequence([f"{bound.impl}.view_base" for bound in others.values()])
        source.require(f"{impl}.view_base not in {view_bases}", f"another view of {path} is now used too")
        assert view_base.edge is not None
        edge = shadow.impl.edge() if shadow.impl.view_base is view_base and not shadow.has_moved else None
        self.linking.append(
            source.call(record_write, tensor, self._edge(edge or view_edge(view_base.edge, view_base.layout)))
        )

    def tensor_changes(self, shadow: Shadow) -> bool:
        """Repeat what the trace did to a tensor from outside, apart from its elements. Return whether it changed."""
        inside, (tensor, impl, _) = shadow.impl, self.guards.bound[shadow]
        if shadow.window.is_written:
            self.preparing.append(f"{impl}.storage.before_write()")
        if shadow.view_base.version:
            self._record_write(shadow)
        restarted = inside.view_base is not shadow.view_base
        if inside.storage is not shadow.window or shadow.has_moved:
            memory = ", ".join(self.memory(inside.storage, inside.layout))
            self.linking.append(f"{impl}.storage, {impl}.layout = {memory}")
        if restarted:
            self.linking.append(f"{impl}.restart({tensor}, {inside.view_base.role == LEAF})")
            if inside.view_base.role == DERIVED and (edge := inside.edge()):
                self.linking.append(f"{impl}.view_base.begin({self._edge(edge)})")
        elif shadow.has_moved:
            self.linking.append(f"{impl}.move({impl}.layout, {self._view_base(inside)[1]})")
            if edge := inside.edge():
                self.effects.append(f"{impl}.set_edge({self._edge(edge)})")
        regraded = inside.grad is not UNREAD and not (shadow.reads_grad and inside.grad is shadow.tensor._impl.grad)
        if regraded:
            self.effects.append(f"{impl}.grad = {self.express(inside.grad)}")
        return shadow.window.is_written or restarted or shadow.has_moved or regraded
