"""What each kind of instruction reads and writes. It is called with the operands, before the instruction runs."""

from __future__ import annotations

import types
from typing import Any

from gradkiln._capture.guarding.watching.activation import Activation, Depth
from gradkiln._capture.guarding.watching.arrays import Arrays
from gradkiln._capture.guarding.watching.bytecode import OPERATORS
from gradkiln._capture.guarding.watching.calls import Calls
from gradkiln._capture.guarding.watching.holders import Items, base_of
from gradkiln._capture.guarding.watching.numbers import Numbers
from gradkiln._capture.guarding.watching.objects import MAPPINGS, MISSING, VALUE_TYPES, inherited, is_a
from gradkiln._capture.guarding.watching.plain import PlainNumbers, lacks
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.stack import NULL
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.recording.scalars import SymbolicScalar
from gradkiln._capture.recording.scalars.stand_ins import stand_in_for, with_stand_ins
from gradkiln._core.tensors import TensorBase
from gradkiln._core.viewability import note_identity
from gradkiln._ops.arguments import Size

_GET = dict.get
_LOGGING = ("debug", "info", "warning", "error", "exception", "critical", "log")
# These do nothing with a list or a dict but iterate it. They are found by `id`, which runs no code.
_ITERATING = frozenset(map(id, (zip, enumerate, dict.items, dict.values)))


def _substitute(activation: Activation, operands: list[Any], others: list[Any] | None) -> None:
    """Give an instruction any `others` for its first operands. No other frame, and so no other thread, can tell."""
    if others is None:
        return
    assert activation.instruction is not None
    # Python puts an empty slot before or after a function.
    positions = [position for position, operand in enumerate(operands) if operand is not NULL]
    for position, other in zip(positions, others, strict=False):
        if other is not operands[position]:
            activation.slots.replace(activation.instruction.start + position, other)
            operands[position] = other


def _is_made_of_numbers(obj: Any) -> bool:
    return all(map(_is_made_of_numbers, obj)) if type(obj) in (tuple, Size) else type(obj) in (int, SymbolicScalar)


def _writes_output(function: Any) -> bool:
    function = function.__func__ if type(function) is types.MethodType else function
    is_logging = type(function) is types.FunctionType and function.__module__ == "logging"
    return function is print or (is_logging and function.__name__ in _LOGGING)


class Instructions:
    """One method for each action of `bytecode.Instruction`."""

    def __init__(self, state: State, calls: Calls, numbers: Numbers, plain: PlainNumbers, arrays: Arrays) -> None:
        self._plain = plain
        self._arrays = arrays
        self._numbers = numbers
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
        ref = self._state.refs.get(id(activation.slots.between(slot, slot + 1)[0]))
        if ref and not self._numbers.load_cell(ref):
            self._state.read_member(ref, "cell_contents")

    def store_cell(self, activation: Activation, operands: list[Any], slot: int) -> None:
        """Set or delete a variable that a closure shares."""
        if ref := self._state.refs.get(id(activation.slots.between(slot, slot + 1)[0])):
            self._handing.store(operands[0] if operands else None)
            self._writes.member(ref, "cell_contents", removes=not operands)

    def load_attribute(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Read `obj.name`."""
        if lacks(operands[0], name):
            _substitute(activation, operands, [operands[0].value])
        if not (activation.gives_one_result and self._numbers.load_attribute(operands[0], name)):
            self._attributes.read(operands[0], name)

    def load_super_attribute(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Read `super().name`."""
        self._attributes.read_after(operands[0], operands[1], name)

    def store_attribute(self, activation: Activation, operands: list[Any], name: str) -> None:
        """Set or delete `obj.name`. A `__setattr__` in Python does its own writing."""
        if operands[1:]:
            _substitute(activation, operands, self._plain.for_storing(*operands))
        obj, value = operands[-1], operands[0] if operands[1:] else MISSING
        setter = inherited(type(obj).__mro__, "__delattr__" if value is MISSING else "__setattr__")
        if type(setter) is not types.FunctionType:
            self._attributes.write(obj, name, value)

    def load_item(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Read `obj[key]` or `obj[start:stop]`."""
        if not operands[2:]:
            _substitute(activation, operands, self._arrays.in_subscript(*operands))
        obj, key = operands[0], slice(*operands[1:]) if operands[2:] else operands[1]
        if not self._numbers.load_item(obj, key):
            self._calls.special("__getitem__", [obj, key])

    def store_item(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Set `obj[key]` or `obj[start:stop]`."""
        if not operands[3:] and (others := self._arrays.in_subscript(*operands[1:])):
            _substitute(activation, operands, [operands[0], *others])
        _substitute(activation, operands, self._plain.for_storing(*operands[:2]))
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
        _substitute(activation, operands, self._arrays.in_operator(*operands, is_in_place=symbol.endswith("=")))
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
        _substitute(activation, operands, self._plain.for_identity(*operands))
        if all(is_a(operand, TensorBase) for operand in operands):
            for operand in operands:
                if operand._impl.trace:
                    note_identity(operand)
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
        if type(operands[0]) is list:
            operands = self._iterated(activation, operands, operands)
        self._start(activation, operands)

    def _iterated(self, activation: Activation, operands: list[Any], given: list[Any]) -> list[Any]:
        """Have an instruction that only iterates the operands that are `given` find symbolic scalars in them."""
        others = [self._numbers.for_iteration(operand) for operand in given]
        _substitute(activation, operands, others)
        return others

    def _start(self, activation: Activation, operands: list[Any]) -> None:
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
        self._handing.hand(self._iterated(activation, operands, operands[:1])[0], Depth.ELEMENTS)

    def make_entries(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Put keys and values, which alternate, in a new dict."""
        self.inspect(activation, [key for key in operands[::2] if type(key) is not int], None)

    def inspect(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Compare, hash or format objects."""
        for operand in operands:
            self._handing.hand(operand, Depth.CONTENTS)
        activation.depth = Depth.CONTENTS

    def compare(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Compare two objects."""
        _substitute(activation, operands, self._arrays.in_operator(*operands))
        self.inspect(activation, operands, None)

    def format(self, activation: Activation, operands: list[Any], taker: int | None) -> None:
        """Format an object. Numbers in a text that is only printed or logged are output too, and so are not fixed."""
        self.inspect(activation, operands, None)
        if taker is not None and _is_made_of_numbers(operands[0]):
            function = next(slot for slot in activation.slots.between(taker, taker + 2) if slot is not NULL)
            activation.is_muted = _writes_output(function)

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

    def _with_numbers(self, function: Any, args: list[Any]) -> list[Any] | None:
        """Return a function and its arguments, changed for the sake of symbolic scalars. None means no need."""
        if call := with_stand_ins(function, args):
            return call
        plain = self._plain.for_callee(function, args)
        return None if plain is None else [function, *plain]

    def call(self, activation: Activation, operands: list[Any], keywords: tuple[str, ...] | None) -> None:
        """Call with arguments on the stack. The last have `keywords`, which may lie on top."""
        names = operands.pop() if keywords is None else keywords
        function, *args = (operand for operand in operands if operand is not NULL)
        if len(args) > len(names) and (conversion := self._arrays.in_call(function, args[0])):
            _substitute(activation, operands, conversion)
            return
        if function is _GET and len(args) > 1 and self._numbers.load_item(*args[:2]):
            return
        if id(function) in _ITERATING:
            function, *args = self._iterated(activation, operands, [function, *args])
        if call := self._with_numbers(function, args):
            _substitute(activation, operands, call)
        if type(function) is not types.FunctionType:
            count = len(args) - len(names)
            self._calls.call(function, args[:count], dict(zip(names, args[count:], strict=True)))
        elif function.__code__.co_name == "<genexpr>":
            # From Python 3.15 a generator expression starts its loop itself, before its frame has any events.
            self._start(activation, args)

    def call_unpacking(self, activation: Activation, operands: list[Any], argument: object) -> None:
        """Call with `*args` and perhaps `**kwargs`."""
        function, args, *rest = (operand for operand in operands if operand is not NULL)
        if type(args) is list:
            function, args = self._iterated(activation, operands, [function, args])
        kwargs = dict(rest[0]) if rest and base_of(rest[0]) in MAPPINGS else {}
        self._start(activation, [args])
        if base_of(args) in (list, tuple):
            values = list(Items.of(args).values)
            self._calls.call(function, values, kwargs)
            is_plain = type(args) in (list, tuple, Size)
            if is_plain and (call := self._with_numbers(function, [*values, *rest])):
                _substitute(activation, operands, [call[0], tuple(call[1 : 1 + len(values)])])
        elif type(function) is not types.FunctionType:
            self._calls.foreign.call_with_unknown(function, [args, *kwargs.values()])
            if stand_in := stand_in_for(function):
                _substitute(activation, operands, [stand_in])
