"""The lock under which calls that change state take turns."""

from __future__ import annotations

import threading
from typing import Any

_state_lock: Any = threading.RLock()
# Python's locks are not fair: a thread that calls in a loop would take the lock again before a waiting one has woken.
# So whoever waits for it holds this.
_next_in_line = threading.RLock()


def has_turn() -> bool:
    """Whether this thread holds the lock, as it does if a signal handler or a finaliser runs within a call."""
    return bool(_state_lock._is_owned())


def turn() -> Any:
    """Wait in line until the call that has the turn has ended, and return the lock.

    It is no context of its own, since Ctrl-C could come between taking the lock and the end of an `__enter__`.
    """
    if not _state_lock._is_owned():
        with _next_in_line, _state_lock:
            pass
    return _state_lock


def reset_line() -> None:
    """Forget the threads that wait, which a child of `fork` does not have."""
    global _next_in_line
    _next_in_line = threading.RLock()
