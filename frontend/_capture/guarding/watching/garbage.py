"""Tells a thread when the cycle collector runs in it, since finalisers would otherwise pass for part of its call.

The collector itself goes on as usual, in this thread and in all others.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable
from typing import Any

Surrounding = Callable[[], contextlib.AbstractContextManager[Any]]


class _Thread(threading.local):
    surrounding: Surrounding | None = None
    entered: contextlib.AbstractContextManager[Any] | None = None


_thread = _Thread()


def _on_start(phases: object, info: object) -> None:
    if _thread.surrounding and not _thread.entered:
        _thread.entered = _thread.surrounding()
        _thread.entered.__enter__()
        # It comes last, so that the other callbacks are surrounded too. The collector goes through the list by index,
        # and skips one whenever another thread removes its `_CALLBACK`, so there is one for each of those.
        gc.callbacks.extend([_on_stop] * gc.callbacks.count(_CALLBACK))


def _on_stop(phase: str, info: object) -> None:
    if phase == "stop":
        while _on_stop in gc.callbacks:
            gc.callbacks.remove(_on_stop)
        entered, _thread.entered = _thread.entered, None
        if entered:
            entered.__exit__(None, None, None)


class _Phases:
    """The collector sets `start` and `stop`.

    Setting `stop` runs no Python code. If it did, a Ctrl-C that came during any thread's collection would be raised in
    that code, and the collector would swallow it.
    """

    start = property(fset=_on_start)


_CALLBACK = functools.partial(setattr, _Phases())


class around_collections:
    """A context within which each collection that this thread makes runs in a context that `surrounding` gives."""

    def __init__(self, surrounding: Surrounding) -> None:
        self._surrounding = surrounding

    def __enter__(self) -> None:
        gc.callbacks.insert(0, _CALLBACK)
        self._outer, _thread.surrounding = _thread.surrounding, self._surrounding

    def __exit__(self, *exception: object) -> None:
        _thread.surrounding = self._outer
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(_CALLBACK)
