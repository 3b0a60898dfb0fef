"""The names and expressions of the Python function that is generated for one trace.

No text of the user's becomes code: their objects and their names alike are passed as constants.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from gradkiln._capture.guarding import sources
from gradkiln._capture.guarding.checks import recall
from gradkiln._capture.guarding.sources import Source
from gradkiln._capture.guarding.watching.holders import item, member
from gradkiln._capture.guarding.watching.objects import MEMBERS, MISSING

# The attributes that are spelled out, because Python or gradkiln has named them.
_KNOWN_NAMES = {
    name: name
    for names in (*map(dir, (*MEMBERS, type, types.CellType)), ("_impl", "grad", "grad_enabled", "inference", "device"))
    for name in names
}


def tuple_of(expressions: Iterable[str]) -> str:
    """Return the expression of a tuple."""
    return f"({''.join(f'{expression}, ' for expression in expressions)})"


class Script:
    """Names the constants and variables that the guards and the replay share, and compiles functions over them."""

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {"__name__": __name__}
        self._constants: dict[int, str] = {}
        self._keys: dict[tuple[Hashable, ...], tuple[Hashable, ...]] = {}
        self._variables: dict[Source, str] = {}
        self._count = 0

    def constant(self, obj: object) -> str:
        """Return an expression for this very object."""
        if obj is None or type(obj) is bool:
            return repr(obj)
        if id(obj) not in self._constants:
            name = f"k{len(self._constants)}"
            self._constants[id(obj)] = name
            self._globals[name] = obj
        return self._constants[id(obj)]

    def keys(self, keys: tuple[Hashable, ...]) -> str:
        """Return an expression for a tuple that equals `keys`. The layers of a model mostly have the same."""
        return self.constant(self._keys.setdefault(keys, keys))

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        """Return an expression that calls `function`."""
        return f"{self.constant(function)}({', '.join(arguments)})"

    def new_variable(self) -> str:
        """Return an unused name."""
        self._count += 1
        return f"v{self._count}"

    def variable(self, source: Source) -> str:
        """Return the name under which the guards leave what `source` leads to."""
        if isinstance(source, sources.Root | sources.Constant):
            return self.reading(source)
        if source not in self._variables:
            self._variables[source] = self.new_variable()
        return self._variables[source]

    def expression(self, source: Source) -> str:
        """Return the variable of a source if it has one, and otherwise an expression that reads it."""
        return self._variables.get(source) or self.reading(source)

    def reading(self, source: Source) -> str:
        """Return an expression that reads a source. An empty place gives `MISSING` or raises."""
        expression = self.expression
        match source:
            case sources.Constant(obj):
                return self.constant(obj)
            case sources.Item(base, key, is_plain=True):
                return f"{expression(base)}[{expression(key)}]"
            case sources.Item(base, key, in_mapping=True):
                return self.call(dict.get, expression(base), expression(key), self.constant(MISSING))
            case sources.Item(base, key):
                return self.call(item, expression(base), expression(key))
            case sources.Attribute(base, name, is_plain=True) if name in _KNOWN_NAMES:
                return f"{expression(base)}.{_KNOWN_NAMES[name]}"
            case sources.Attribute(base, name, is_plain):
                return self.call(getattr if is_plain else member, expression(base), self.constant(name))
            case sources.Element() | sources.Address():
                # Only the guard that is about them reads these.
                return self.variable(source)
            case sources.Call(function, operands):
                return self.call(function, *map(expression, operands))
            case sources.Tuple(elements):
                return tuple_of(map(expression, elements))
            case sources.Before(address, nbytes):
                return f"{expression(address)} - {nbytes}"
            case sources.CachedCall(function, args, kwargs, grad_enabled):
                entries = ", ".join(f"{self.constant(name)}: {expression(value)}" for name, value in kwargs)
                return self.call(recall, expression(function), expression(args), f"{{{entries}}}", str(grad_enabled))
            case sources.Root(name):
                return name
        raise TypeError(f"no code reads a {type(source).__name__}")

    def compile(self, lines: Sequence[str], **names: object) -> Callable[..., Any]:
        """Return the function `call` that some lines define. `names` are further globals."""
        scope: dict[str, Any] = self._globals | names
        exec(compile("\n".join(lines), "<compiled call>", "exec"), scope)
        # Left among its own globals, it would be freed only by the cycle collector.
        function: Callable[..., Any] = scope.pop("call")
        return function
