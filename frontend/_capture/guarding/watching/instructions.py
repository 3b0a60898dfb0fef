"""What each kind of instruction reads and writes. It is called with the operands, before the instruction runs."""

from __future__ import annotations

import types
from typing import Any

from gradkiln._capture.guarding.watching.activation import Activation, Depth
from gradkiln._capture.guarding.watching.bytecode import OPERATORS
from gradkiln._capture.guarding.watching.calls import Calls
from gradkiln._capture.guarding.watching.holders import Items, base_of
from gradkiln._capture.guarding.watching.objects import MAPPINGS, MISSING, VALUE_TYPES, inherited, is_a
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.stack import NULL
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.recording.scalars import stand_in_for, with_stand_ins


def _substitute(activation: Activation, operands: list[Any], others: list[Any]) -> None:
    """Give an instruction `others` for its first operands. No other frame, and so no other thread, can tell."""
    assert activation.instruction is not None
    # Python puts an empty slot before or after a function.
    positions = (position for position, operand in enumerate(operands) if operand is not NULL)
    for position, other in zip(positions, others, strict=False):
        activation.slots.replace(activation.instruction.start + position, other)


class Instructions:
    """One method for each action of `bytecode.Instruction`."""

    def __init__(self, state: State, calls: Calls) -> None:
        self._state = state
        self._calls = calls
        self._handing = calls.foreign.handing
        self._writes = calls.writes
        self._attributes = calls.attributes

    def load_global(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Read a variable of the module, or else a built-in name, which only the user is taken to replace."""
        state, frame = self._state, activation.frame
        if scope := state.scope(frame.f_globals):
            if activation.is_users or name in scope.obj:
                state.read(scope, scope.contents, name)
            if activation.is_users and name not in scope.obj and (builtins := state.scope(frame.f_builtins)):
                state.read(builtins, builtins.contents, name)

    def store_global(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Set or, without an operand, delete a variable of the module."""
        self._store(self._state.scope(activation.frame.f_globals), operands, name)

    def _store(self, scope: Ref | None, operands: list[Any], name: str) -> None:
        if scope:
            self._handing.store(operands[0] if operands else None)
            self._writes.place(scope, scope.contents, name, removes=not operands)

    def load_name(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Read a variable in the body of a class or in `eval`."""
        namespace = operands[0] if operands else activation.frame.f_locals
        self._calls.special("__getitem__", [namespace, name])
        if not (base_of(namespace) and dict.__contains__(namespace, name)):
            self.load_global(activation, [], name)

    def store_name(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Set or delete a variable in the body of a class or in `exec`."""
        self._store(self._state.refs.get(id(activation.frame.f_locals)), operands, name)

    def load_cell(self, activation: Activation, operands: list[Any], slot: int) -> None:
        """Read a variable that a closure shares."""
        if ref := self._state.refs.get(id(activation.slots.between(slot, slot + 1)[0])):
            self._state.read_member(ref, "cell_contents")

    def store_cell(self, activation: Activation, operands: list[Any], slot: int) -> None:
        """Set or delete a variable that a closure shares."""
        if ref := self._state.refs.get(id(activation.slots.between(slot, slot + 1)[0])):
            self._handing.store(operands[0] if operands else None)
            self._writes.member(ref, "cell_contents", removes=not operands)

    def load_attribute(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Read `obj.name`."""
        self._attributes.read(operands[0], name)

    def load_super_attribute(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Read `super().name`."""
        self._attributes.read_after(operands[0], operands[1], name)

    def store_attribute(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Set or delete `obj.name`. A `__setattr__` in Python does its own writing."""
        obj, value = operands[-1], operands[0] if operands[1:] else MISSING
        setter = inherited(type(obj).__mro__, "__delattr__" if value is MISSING else "__setattr__")
        if type(setter) is not types.FunctionType:
            self._attributes.write(obj, name, value)

    def load_item(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Read `obj[key]` or `obj[start:stop]`."""
        self._calls.special("__getitem__", [operands[0], slice(*operands[1:]) if operands[2:] else operands[1]])

    def store_item(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Set `obj[key]` or `obj[start:stop]`."""
        value, obj, *key = operands
        self._calls.special("__setitem__", [obj, slice(*key) if key[1:] else key[0], value])

    def delete_item(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Delete `obj[key]`."""
        self._calls.special("__delitem__", operands)

    def contains(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Test `element in container`, which without a method of its own compares each element."""
        element, container = operands
        if inherited(type(container).__mro__, "__contains__") is MISSING:
            self.inspect(activation, operands, None)
        else:
            self._calls.special("__contains__", [container, element])

    def binary(self, activation: Activation, operands: list[Any], symbol: str) -> None:
        """Apply an operator, perhaps in place."""
        left, right = operands
        if type(left) in VALUE_TYPES and type(right) in VALUE_TYPES:
            self.inspect(activation, operands, None)
            return
        name = OPERATORS[symbol.removesuffix("=")]
        is_in_place = symbol.endswith("=") and inherited(type(left).__mro__, f"__i{name}__") is not MISSING
        self._calls.special(f"__i{name}__" if is_in_place else f"__{name}__", [left, right])
        if type(right) is not type(left):
            self._calls.special(f"__r{name}__", [right, left])

    def identical(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Test `a is b`."""
        for operand in operands:
            if ref := self._state.refs.get(id(operand)):
                ref.is_compared = True
            elif type(operand) is str:
                self._handing.hand(operand, Depth.CONTENTS)

    def truth(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Test an object as a condition."""
        if type(operands[0]) is not bool:
            self._calls.special("__bool__", operands)

    def length(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Take the length of the subject of a `match`."""
        self._calls.special("__len__", operands)

    def iterate(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Start a loop, or unpack."""
        self._calls.special("__iter__", operands)
        self.advance(activation, operands, None)

    def advance(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Take an iterator's next item. One that is native may pass a generator's items to a native function."""
        iterator = operands[0]
        if id(iterator) in self._state.refs:
            self._calls.special("__next__", [iterator])
        activation.depth = Depth.NOTHING if type(iterator) is types.GeneratorType else self._calls.foreign.lent

    def merge(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Take all the entries of a mapping."""
        self._handing.hand(operands[0], Depth.ELEMENTS)

    def make_entries(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Put keys and values, which alternate, in a new dict."""
        self.inspect(activation, [key for key in operands[::2] if type(key) is not int], None)

    def inspect(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Compare, hash or format objects."""
        for operand in operands:
            self._handing.hand(operand, Depth.CONTENTS)
        activation.depth = Depth.CONTENTS

    def unknown(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Do anything."""
        for operand in operands:
            self._handing.hand(operand, Depth.EVERYTHING)

    def match_class(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Read the attributes that a class pattern names."""
        subject, cls, names = operands
        positional = self._state.look_up(cls, "__match_args__") if is_a(cls, type) else MISSING
        self._handing.hand(positional, Depth.CONTENTS)
        for name in (*names, *(positional if type(positional) is tuple else ())):
            self._attributes.read(subject, name)

    def make_function(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Make a function."""
        self._state.afterwards(self._state.made)

    def import_module(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Import a module."""
        self._state.afterwards(self._calls.imported)

    def call(self, activation: Activation, operands: list[Any], keywords: tuple[str, ...] | None) -> None:
        """Call with arguments on the stack. The last have `keywords`, which may lie on top."""
        names = operands.pop() if keywords is None else keywords
        function, *args = (operand for operand in operands if operand is not NULL)
        if type(function) is not types.FunctionType:
            count = len(args) - len(names)
            self._calls.call(function, args[:count], dict(zip(names, args[count:], strict=True)))
            if call := with_stand_ins(function, args):
                _substitute(activation, operands, call)
        elif function.__code__.co_name == "<genexpr>":
            # From Python 3.15 a generator expression starts its loop itself, before its frame has any events.
            self.iterate(activation, args, None)

    def call_unpacking(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Call with `*args` and perhaps `**kwargs`."""
        function, args, *rest = (operand for operand in operands if operand is not NULL)
        kwargs = dict(rest[0]) if rest and base_of(rest[0]) in MAPPINGS else {}
        self.iterate(activation, [args], None)
        if base_of(args) in (list, tuple):
            self._calls.call(function, list(Items.of(args).values), kwargs)
        elif type(function) is not types.FunctionType:
            self._calls.foreign.call_with_unknown(function, [args, *kwargs.values()])
        if type(args) in (list, tuple):
            if call := with_stand_ins(function, args):
                _substitute(activation, operands, [call[0], tuple(call[1:])])
        elif stand_in := stand_in_for(function):
            _substitute(activation, operands, [stand_in])
