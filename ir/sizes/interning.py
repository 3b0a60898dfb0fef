"""Makes equal values one object, so that comparing and hashing them runs no Python code, and remembers results."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])
_instances: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def remembered(function: _F) -> _F:
    """Cache a pure function. The layers of a model ask for the same few sums and products again and again."""
    return cast(_F, functools.lru_cache(maxsize=1 << 13, typed=True)(function))


class _Interning(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instance = super().__call__(*args, **kwargs)
        key = cls, instance.key()
        with _lock:
            return _instances.setdefault(key, instance)


class Interned(metaclass=_Interning):
    """An immutable value. Making, copying or unpickling one gives the living instance with the same `key`, if any."""

    def key(self) -> tuple[Hashable, ...]:
        """Return the arguments that make this value. By default they are the fields of a dataclass."""
        return tuple(map(self.__getattribute__, self.__match_args__))  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.key()


def _after_fork() -> None:
    """The thread that held the lock may not exist in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
