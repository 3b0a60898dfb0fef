"""Writes the Python function that checks and runs one trace. Straight-line code keeps each call cheap."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from gradkiln.ir.graph import Location


class Miss(NamedTuple):
    """Why a call cannot use a trace, a line that reads what has changed, and how many guards held before."""

    reason: str
    line: Location | None = None
    passed: int = -1


class Source:
    """A function of `function`, `args` and `kwargs`: guards, any of which may fail, and then a body.

    No text of the user's becomes code: objects and names alike are passed as constants.
    """

    def __init__(self) -> None:
        self._scope: dict[str, Any] = {"__name__": __name__}
        self._constants: dict[int, str] = {}
        self._keys: dict[tuple[Hashable, ...], tuple[Hashable, ...]] = {}
        self._guards: list[tuple[str, Miss]] = []
        # A line that reads what the next guards are about.
        self.line: Location | None = None
        self._count = 0
        # Whether the next guards are about what the trace has seen for itself, and what it saw in their variables.
        self.is_seen = False
        self._seen: set[int] = set()
        self._objects: dict[str, object] = {}

    def constant(self, obj: object) -> str:
        """Return an expression for this very object."""
        if obj is None or isinstance(obj, bool):
            return repr(obj)
        if id(obj) not in self._constants:
            self._constants[id(obj)] = name = f"k{len(self._constants)}"
            self._scope[name] = obj
        return self._constants[id(obj)]

    def keys(self, keys: Iterable[Hashable]) -> str:
        """Return an expression for a tuple of constants that are used as keys. Every layer has the same."""
        found = tuple(keys)
        return self.constant(self._keys.setdefault(found, found))

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        """Return an expression that calls `function`."""
        return f"{self.constant(function)}({', '.join(arguments)})"

    def variable(self) -> str:
        """Return an unused name."""
        self._count += 1
        return f"v{self._count}"

    def attempt(self, statement: str, reason: str) -> None:
        """Add a guard that fails if `statement` raises."""
        if self.is_seen:
            self._seen.add(len(self._guards))
        self._guards.append((statement, Miss(reason, self.line, len(self._guards))))

    def require(self, condition: str, reason: str) -> None:
        """Add a guard that fails unless `condition` holds."""
        self.attempt(f"if not ({condition}): raise LookupError", reason)

    def fetch(self, expression: str, reason: str) -> str:
        """Add a guard that evaluates `expression`, and return a name for its value."""
        name = self.variable()
        self.attempt(f"{name} = {expression}", reason)
        return name

    def saw(self, name: str, obj: object) -> None:
        """Note what a variable held in the traced call."""
        self._objects[name] = obj

    def build(self, body: list[str], *, as_traced: bool = False, **names: object) -> Callable[..., Any]:
        """Return the function, which gives a `Miss` if a guard fails. `names` are further globals for the body.

        With `as_traced` it serves the traced call alone, and takes Python's state to be as the trace saw it.
        """
        head = ["def call(function, args, kwargs):", "    try:", "        pass"]
        guards = [guard for number, guard in enumerate(self._guards) if not (as_traced and number in self._seen)]
        names |= self._objects if as_traced else {}
        misses = {len(head) + 1 + line: miss for line, (_, miss) in enumerate(guards)}
        lines = [
            *head,
            *(f"        {statement}" for statement, _ in guards),
            "    except Exception as error:",
            "        return misses[error.__traceback__.tb_lineno]",
            *(f"    {statement}" for statement in body),
        ]
        scope: dict[str, Any] = self._scope | names | {"misses": misses}
        exec(compile("\n".join(lines), "<compiled call>", "exec"), scope)
        function: Callable[..., Any] = scope.pop("call")
        return function


def sequence(expressions: list[str]) -> str:
    """Return the expression of a tuple."""
    return f"({''.join(f'{expression}, ' for expression in expressions)})"
