"""The names and expressions of the Python function that is generated for one trace.

No text of the user's becomes code: their objects and their names alike are passed as constants.
"""

from __future__ import annotations

import copy
import re
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from gradkiln._capture.guarding import sources
from gradkiln._capture.guarding.checks import recall
from gradkiln._capture.guarding.sources import Source
from gradkiln._capture.guarding.watching.holders import item, member
from gradkiln._capture.guarding.watching.objects import MEMBERS, MISSING
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.sizes import SymInt, symbols_of

# The attributes that are spelled out, because Python or gradkiln has named them.
_KNOWN_NAMES = {
    name: name
    for names in (
        *map(dir, (*MEMBERS, type, types.CellType)),
        ("_impl", "layout", "grad", "grad_enabled", "inference", "device", "autocast"),
    )
    for name in names
}
# Constants that are used this often are passed as the defaults of parameters, up to so many.
_COMMON = 16
_MOST_PARAMETERS = 100
_SYMBOL = r"\b[su]\d\w*"


def tuple_of(expressions: Iterable[str]) -> str:
    """Return the expression of a tuple."""
    return f"({''.join(f'{expression}, ' for expression in expressions)})"


class Script:
    """Names the constants and variables that the guards and the replay share, and compiles functions over them."""

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {"__name__": __name__}
        self._constants: dict[int, str] = {}
        self._uses: Counter[str] = Counter()
        self._keys: dict[tuple[Hashable, ...], tuple[Hashable, ...]] = {}
        self._variables: dict[Source, str] = {}
        self._count = 0
        # The sources that will have variables, and the names that have been given back.
        self._declared: set[Source] = set()
        self._free: list[str] = []

    def copy(self) -> Script:
        """Return a script with the same names so far, which goes on apart from this one."""
        twin = Script()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def constant(self, obj: object) -> str:
        """Return an expression for this very object."""
        if obj is None or type(obj) is bool:
            return repr(obj)
        name = self._constants.get(id(obj))
        if name is None:
            name = f"k{len(self._constants)}"
            self._constants[id(obj)] = name
            self._globals[name] = obj
        self._uses[name] += 1
        return name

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
            self._variables[source] = self._free.pop() if self._free else self.new_variable()
        return self._variables[source]

    def has_variable(self, source: Source) -> bool:
        """Whether a variable has been asked for, and not released since."""
        return source in self._variables

    def declare(self, read_once: Iterable[Source]) -> None:
        """Note that guards will leave these sources in variables, so that no expression reads them again."""
        self._declared.update(read_once)

    def release(self, source: Source) -> None:
        """Let another source have the variable of this one."""
        self._free.append(self._variables.pop(source))

    def expression(self, source: Source) -> str:
        """Return the variable of a source that is declared, and otherwise an expression that reads it."""
        return self.variable(source) if source in self._declared else self.reading(source)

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
            case sources.Element() | sources.Address() | sources.Signature():
                # Only the guard that is about them reads these.
                return self.variable(source)
            case sources.Call(function, operands):
                return self.call(function, *map(expression, operands))
            case sources.Tuple(elements):
                return tuple_of(map(expression, elements))
            case sources.Sized(value, symbols):
                return self._sized(value, symbols)
            case sources.Within(packed, nbytes):
                # The basic size counts the zero that ends the contents.
                return f"id({self.variable(packed)}) + {bytes.__basicsize__ - 1 + nbytes}"
            case sources.Before(address, nbytes):
                return f"{expression(address)} - {nbytes}"
            case sources.CachedCall(function, args, kwargs, grad_enabled, autocast):
                entries = ", ".join(f"{self.constant(name)}: {expression(value)}" for name, value in kwargs)
                switches = self.constant({"grad_enabled": grad_enabled, "autocast": autocast})
                return self.call(recall, expression(function), expression(args), f"{{{entries}}}", switches)
            case sources.Root(name):
                return name
        raise TypeError(f"no code reads a {type(source).__name__}")

    def _sized(self, value: Any, symbols: Mapping[str, Source]) -> str:
        if type(value) is int:
            return str(value)
        if not symbols_of(value):
            return self.constant(value)
        if isinstance(value, SymInt):
            # The text of a size is Python, and gradkiln has named its symbols.
            return f"({re.sub(_SYMBOL, lambda name: self.variable(symbols[name[0]]), str(value))})"
        if isinstance(value, Layout) and value == dense(value.shape):
            return self.call(dense, self._sized(value.shape, symbols))
        items = tuple_of(self._sized(item, symbols) for item in value)
        return items if type(value) is tuple else self.call(tuple.__new__, self.constant(type(value)), items)

    def compile(self, body: Sequence[str], **names: object) -> Callable[..., Any]:
        """Return a function of a call's roots, whose `body` starts on line 2. `names` are further globals."""
        # The bytecode that loads a parameter is a sixth of that for a global. A large model's does not fit the cache.
        common = [name for name, uses in self._uses.most_common(_MOST_PARAMETERS) if uses >= _COMMON]
        defaults = ", ".join(f"{name}={name}" for name in ("type", "LookupError", *common))
        lines = [f"def call(function, args, kwargs, {defaults}):", *(f"    {statement}" for statement in body)]
        scope: dict[str, Any] = self._globals | names
        exec(compile("\n".join(lines), "<compiled call>", "exec"), scope)
        # Left among its own globals, it would be freed only by the cycle collector.
        function: Callable[..., Any] = scope.pop("call")
        return function
