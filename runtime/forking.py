"""What `fork` waits for.

A child has only the thread that forked. Whatever another thread was in the middle of would stay so for ever: half a
step, a trace's changes to Python objects, an import, or a call into LLVM. The rest of a compile is simply left behind.
"""

from __future__ import annotations

import _imp
import contextlib
import functools
import gc

# Handlers run in reverse order, and a trace may log. So ours must be registered after that of `logging`.
import logging  # noqa: F401
import os
import sys
import threading
import time
import traceback

from gradkiln.runtime import claims, locks
from gradkiln.runtime.claims import board

_RETRY_SECONDS = 0.002


class _Forking(threading.local):
    held: contextlib.ExitStack


_forking = _Forking()


def _others_can_be_left() -> bool:
    """Whether no other thread has changes to undo, or is importing a module for a compile."""
    own = threading.get_ident()
    writer = board.writer
    if writer and writer.thread != own:
        return False
    threads = {holder.thread for holder in board.holders} | {thread for thread, _ in board.compiling}
    stacks = [traceback.walk_stack(top) for thread, top in sys._current_frames().items() if thread in threads - {own}]
    return not any(frame.f_code.co_name == "_find_and_load" for stack in stacks for frame, _ in stack)


def _stop_others(held: contextlib.ExitStack) -> bool:
    """Take the locks that keep other threads where they can be left. Return False if one is not at such a point."""
    held.enter_context(locks.turn())
    # llvmlite takes this lock for every call. To wait for it here would hold up the calls that wait for their turn.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        if not library._lock._lock.acquire(blocking=False):
            return False
        held.callback(library._lock._lock.release)
    held.enter_context(board.lock)
    _imp.acquire_lock()
    held.callback(_imp.release_lock)
    return _others_can_be_left()


def _before_fork() -> None:
    # If this thread is tracing, the writer may be waiting for it.
    claims.become_writer()
    _forking.held = held = contextlib.ExitStack()
    while not (_others_can_be_left() and _stop_others(held)):
        held.close()
        time.sleep(_RETRY_SECONDS)


def _after_fork_in_parent() -> None:
    _forking.held.close()


def _unlock_cached_properties() -> None:
    """Renew the lock that a `cached_property` has on Python 3.11, which another thread's compile may have held."""
    for obj in gc.get_referrers(functools.cached_property):
        if type(obj) is functools.cached_property:
            vars(obj)["lock"] = threading.RLock()


def _after_fork_in_child() -> None:
    if sys.version_info < (3, 12) and board.compiling:
        _unlock_cached_properties()
    claims.forget_other_threads()
    locks.reset_line()
    _forking.held.close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
