"""What a call gets in place of a result when a guard fails.

1. The generated function (`writing.py`) has one guard on each line. A guard that fails raises.
2. Its handler returns the `Miss` that belongs to that line. Nothing is formatted, since the next trace may fit.
3. If none fits, `cache.py` picks the miss that got furthest, and `first_call.py` asks for its `reason` and `cause`.
   Both are written by the guard's record, which for the cause reads its source again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

# What a call starts from: the function, its positional arguments and its keyword arguments.
Roots = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]


class Failed(Protocol):
    """What a miss needs of a guard. The guards themselves are loaded only with the tracer."""

    def reason(self) -> str:
        """Say what has changed."""

    def cause(self, roots: Roots) -> str:
        """Say that, with the line that read it and what a call finds there now."""


class Miss(NamedTuple):
    """Why a call cannot use a trace: the guard that failed, or else a text. `passed` grows with each that held."""

    why: Failed | str
    passed: int = -1

    @property
    def reason(self) -> str:
        """What has changed, such as "scale is no longer 2.0"."""
        return self.why if isinstance(self.why, str) else self.why.reason()

    def cause(self, roots: Roots) -> str:
        """Return the reason in full, such as "scale is no longer 2.0 (see model.py:7); it is now 3.0"."""
        return self.why if isinstance(self.why, str) else self.why.cause(roots)

    def in_words(self, roots: Roots) -> Miss:
        """Return a miss that says the same of this call for good, and keeps no object alive."""
        return Miss(_Said(self.reason, self.cause(roots)), self.passed)


class _Said(NamedTuple):
    briefly: str
    in_full: str

    def reason(self) -> str:
        return self.briefly

    def cause(self, roots: Roots) -> str:
        return self.in_full
