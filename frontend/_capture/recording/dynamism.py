"""Chooses which sizes and numbers of a call its trace takes as symbols."""

from __future__ import annotations

import enum
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from gradkiln._core.frames import Origin, frame_origin
from gradkiln.ir.graph import Location

# A function whose symbolic traces have failed this often gets static ones from then on.
_MOST_FAILURES = 3
# Paths can be made of data, such as the keys of a dict, so only so many are remembered.
_MOST_PATHS = 10_000
_VARIES: Any = object()
_T = TypeVar("_T")


class Part(enum.Enum):
    """What may vary at a path."""

    NUMBER = enum.auto()
    SHAPE = enum.auto()
    STRIDES = enum.auto()


class SizeReport(NamedTuple):
    """What a trace takes as symbols. `facts` narrow them, each with its line. `failure` says why it has none."""

    symbols: tuple[str, ...] = ()
    facts: tuple[tuple[str, Location | None], ...] = ()
    failure: str = ""


def _describe_failure(error: Exception) -> str:
    """Say what a trace with symbols has raised, and at which of the user's lines."""
    frames = [frame for frame in traceback.walk_tb(error.__traceback__) if frame_origin(frame[0]) is Origin.USER]
    where = f" at {Location(frames[-1][0].f_code.co_filename, frames[-1][1])}" if frames else ""
    return f"{type(error).__name__}{where}: {error}"


class Dynamism:
    """What the traces of one function have seen. `dynamic` is the option of `compile`."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        # How many symbols its traces have been given, and how many traces have failed for having some.
        self.symbols = 0
        self._failures = 0
        self.decides_views = False
        self._last_failure = ""
        self._seen: dict[tuple[str, Part, int], tuple[Any, ...]] = {}

    def copy(self) -> Dynamism:
        """Return one that knows the same, and goes its own way."""
        twin = type(self)(self.dynamic)
        twin._seen = dict(self._seen)
        return twin

    def with_fallback(self, attempt: Callable[[Dynamism | None, str], _T]) -> _T:
        """Make an attempt with symbols and, if it fails, one without, which is told why.

        So whatever runs at fixed sizes also runs once they vary, and the error of a bad call speaks of plain numbers.
        """
        if self._failures >= _MOST_FAILURES:
            return attempt(None, self._last_failure)
        symbols, decided_views = self.symbols, self.decides_views
        try:
            return attempt(self, "")
        except Exception as error:
            if self.symbols == symbols:
                raise
            failure = _describe_failure(error)
        if self.decides_views != decided_views:
            return self.with_fallback(attempt)
        result = attempt(None, failure)
        self._failures, self._last_failure = self._failures + 1, failure
        return result

    def varying(self, path: str, part: Part, values: Sequence[Any], *, is_argument: bool) -> list[bool]:
        """Note the numbers that a call has at a place, and return which of them are to be symbols."""
        if self.dynamic is False or (self.dynamic and is_argument):
            return [self.dynamic] * len(values)
        key = path, part, len(values)
        pairs = zip(self._seen.get(key, values), values, strict=True)
        merged = tuple(old if old == new else _VARIES for old, new in pairs)
        if key in self._seen or len(self._seen) < _MOST_PATHS:
            self._seen[key] = merged
        return [value is _VARIES for value in merged]


class NumbersFirst(Dynamism):
    """Applies `dynamic=True` to numbers alone. A tensor's size must first change."""

    def varying(self, path: str, part: Part, values: Sequence[Any], *, is_argument: bool) -> list[bool]:
        """Return which numbers are to be symbols."""
        return super().varying(path, part, values, is_argument=is_argument and part is Part.NUMBER)
