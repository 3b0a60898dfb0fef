"""Optimizer settings and state as a trace needs them: numbers stay run-time inputs, and state predates the call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from gradkiln._core.modes import modes
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import wrap


class Settings(dict[str, Any]):
    """A parameter group. A trace depends on the values that Python reads from it, but not on those from `live`."""

    __slots__ = ()

    def _note(self, *keys: str) -> None:
        if modes.trace is not None:
            modes.trace.depend_on_settings(self, keys or tuple(super().keys()), exactly=True)

    def live(self, key: str, index: int | None = None) -> Any:
        """Return a number, or an element of a pair. In a trace it is a tensor that each call fills anew."""
        value = modes.trace and modes.trace.hyperparameter(self, key, index)
        if value:
            return wrap(Operand(value, value.type))
        return self[key] if index is None else self[key][index]

    def is_on(self, key: str) -> bool:
        """Whether a number is other than zero. A trace depends on that, and not on the number."""
        value = super().__getitem__(key)
        if modes.trace is not None:
            modes.trace.depend_on_settings(self, [key], exactly=False)
        return bool(value)

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._note()
        super().__setitem__(key, value)

    def __iter__(self) -> Iterator[str]:
        # Overriding this also makes dict(settings) and **settings go through __getitem__.
        return super().__iter__()


def _noting(name: str) -> Callable[..., Any]:
    def method(self: Settings, *args: Any, **kwargs: Any) -> Any:
        self._note()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in (
    "get",
    "items",
    "values",
    "copy",
    "update",
    "setdefault",
    "pop",
    "popitem",
    "__or__",
    "__ior__",
    "__eq__",
):
    setattr(Settings, _name, _noting(_name))


def ensure_state(mapping: MutableMapping[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    """Return an entry of an optimizer's state, creating it first if it is missing, so that one trace serves."""
    if not mapping.get(key):
        if modes.trace is None:
            mapping[key] = make()
        else:
            modes.trace.install(mapping, key, make)
    return mapping[key]
