"""Pauses the cycle collector, in any number of threads at once, while work makes many objects and no garbage.

A step with many results makes thousands of tensors before it drops the old ones, and a compile as many nodes. Either
would set off collections that find nothing.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading


class _Process:
    # For each pause, the thread that makes it.
    pausing: list[int] = []  # noqa: RUF012
    was_enabled = False
    lock = threading.RLock()


def _resume() -> None:
    if not _Process.pausing and _Process.was_enabled:
        _Process.was_enabled = False
        gc.enable()


class paused:
    """A context in which no garbage is collected."""

    __slots__ = ()

    def __enter__(self) -> None:
        with _Process.lock:
            _Process.pausing.append(threading.get_ident())
            _Process.was_enabled |= gc.isenabled()
            gc.disable()

    def __exit__(self, *exception: object) -> None:
        with _Process.lock:
            _Process.pausing.remove(threading.get_ident())
            _resume()


def paused_if_alone() -> contextlib.AbstractContextManager[None]:
    """Return a pause for long work, unless there is another thread, whose garbage would pile up meanwhile."""
    return paused() if threading.active_count() == 1 else contextlib.nullcontext()


def _after_fork() -> None:
    _Process.lock = threading.RLock()
    _Process.pausing = [thread for thread in _Process.pausing if thread == threading.get_ident()]
    _resume()


os.register_at_fork(after_in_child=_after_fork)
