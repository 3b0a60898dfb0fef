"""An optimizer's numbers and state as a trace needs them: numbers stay run-time inputs, and state predates the call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from gradkiln._core.modes import modes


class Settings(dict[str, Any]):
    """A parameter group, or a parameter's state. In a trace its numbers are read as symbolic scalars."""

    __slots__ = ()

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value if modes.trace is None else modes.trace.root.scalars.setting(self, key, value)

    def get(self, key: str, default: Any = None) -> Any:
        """Return an entry, or `default`."""
        return self[key] if key in self else default  # noqa: SIM401

    def __setitem__(self, key: str, value: Any) -> None:
        if modes.trace is not None and super().get(key) is value:
            # Storing what is already there leaves no mark, so it is right only while that is there.
            modes.trace.root.scalars.pin(self[key])
        super().__setitem__(key, value)

    def __iter__(self) -> Iterator[str]:
        # Overriding this also makes dict(settings) and **settings go through __getitem__.
        return super().__iter__()


def _pinning(name: str) -> Callable[..., Any]:
    def method(self: Settings, *args: Any, **kwargs: Any) -> Any:
        for key in self if modes.trace else ():
            modes.trace.root.scalars.pin(self[key])  # type: ignore[union-attr]
        return getattr(dict, name)(self, *args, **kwargs)

    return method


# These see or replace the numbers as they are.
for _name in ("items", "values", "copy", "update", "setdefault", "pop", "popitem", "__or__", "__ior__", "__eq__"):
    setattr(Settings, _name, _pinning(_name))


def repeatable(function: Callable[..., float], *operands: Any) -> float:
    """Call a pure function of numbers and constants. A trace takes it as one step, and so fixes none of the numbers."""
    number: float = modes.trace.root.scalars.apply(function, *operands) if modes.trace else function(*operands)
    return number


def ensure_state(mapping: MutableMapping[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    """Return an entry of an optimizer's state, creating it first if it is missing, so that one trace serves."""
    if modes.trace is not None:
        modes.trace.root.install(mapping, key, make)
    if not mapping.get(key):
        mapping[key] = make()
    return mapping[key]
