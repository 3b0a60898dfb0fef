"""Keeps signal handlers, such as Ctrl-C's, out of work that must be done whole or not at all.

Python runs a handler between any two instructions of the main thread, and has no switch for that. So for a while each
handler is replaced by one that only takes note.
"""

from __future__ import annotations

# The functions of `signal` convert to and from enumerations, which takes longer than the system calls.
import _signal as _native  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

_sigaction = ctypes.PyDLL(None).sigaction
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGVTALRM", "SIGPROF", "SIGUSR1", "SIGUSR2", "SIGXCPU"
_SIGNALS = tuple(int(getattr(signal, name)) for name in _NAMES)
# Larger than `struct sigaction` is anywhere.
_Action = ctypes.c_char * 256

_T = TypeVar("_T")
Surrounding = Callable[[], contextlib.AbstractContextManager[Any]]


def _always() -> bool:
    return True


class _Rules(NamedTuple):
    is_deferring: bool
    surrounding: Surrounding = contextlib.nullcontext
    is_ready: Callable[[], bool] = _always


_DEFERRING = _Rules(is_deferring=True)


class _Main:
    """The state of the main thread.

    It is not kept in the class. Before Python 3.13, a finaliser that replacing a class's attribute sets off can still
    read the old value, which is being freed.
    """

    def __init__(self) -> None:
        self.rules = _Rules(is_deferring=False)
        self.is_holding_back = False
        self.pending: list[functools.partial[Any]] = []
        # The handlers that were last found, and what stands in for those that are functions.
        self.found: tuple[tuple[Any, ...], list[_Noting]] = (), []


_main = _Main()


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class _Noting:
    """Stands in for a handler. `action` is the system's, in which a native library may have put itself first."""

    __slots__ = ("action", "handler", "number")

    def __init__(self, number: int, handler: Callable[..., Any]) -> None:
        self.number, self.handler, self.action = number, handler, _Action()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _main.pending.append(functools.partial(self.handler, number, frame))
        deliver_if_due()


def _stand_ins() -> list[_Noting]:
    """Return a stand-in for each handler that is a function, and no stand-in itself."""
    handlers = tuple(map(_native.getsignal, _SIGNALS))
    known, stand_ins = _main.found
    if handlers != known:
        pairs = zip(_SIGNALS, handlers, strict=True)
        stand_ins = [_Noting(*pair) for pair in pairs if callable(pair[1]) and type(pair[1]) is not _Noting]
        _main.found = handlers, stand_ins
    return stand_ins


def deliver_if_due() -> None:
    """Run the handlers of the signals that have come, if the innermost context lets them."""
    # Within any call another signal may come, and have all the handlers run. So the list is looked at again.
    if _main.pending and not _main.rules.is_deferring and _is_main() and _main.pending:
        is_urgent = _main.pending[0].func is signal.default_int_handler or len(_main.pending) > 1
        if is_urgent or _main.rules.is_ready():
            _deliver()


def _deliver() -> None:
    if _main.pending and (not _main.is_holding_back or _main.pending[0].func is signal.default_int_handler):
        try:
            with _main.rules.surrounding():
                # Another signal may have had all the handlers run meanwhile.
                if _main.pending:
                    _main.pending.pop(0)()
        finally:
            _deliver()


class deferred:
    """A context at whose end the handlers run of the signals that came meanwhile."""

    __slots__ = ("_outer", "_replaced")

    def __enter__(self) -> None:
        self._replaced: list[_Noting] | None = None
        if not _is_main():
            return
        self._replaced, self._outer = [], _main.rules
        stand_ins = _stand_ins()
        try:
            for noting in stand_ins:
                _sigaction(noting.number, None, noting.action)
                self._replaced.append(noting)
                _native.signal(noting.number, noting)
        except ValueError:
            # An embedded interpreter has a main thread of its own, and gets no signals.
            self._replaced = None
            return
        except BaseException:
            self.__exit__()
            raise
        _main.rules = _DEFERRING

    def __exit__(self, *exception: object) -> None:
        if self._replaced is None:
            return
        try:
            for noting in self._replaced:
                if _native.getsignal(noting.number) is noting:
                    _native.signal(noting.number, noting.handler)
                    _sigaction(noting.number, noting.action, None)
        finally:
            _main.rules = self._outer
            if _main.pending and not self._outer.is_deferring:
                _deliver()


class allowed:
    """A context, even within `deferred`, in which handlers run at once, each in a context that `surrounding` gives.

    While `is_ready` says no, only Ctrl-C does, or a signal that comes while another waits. It is no generator, whose
    end an exception from a handler could put off until after that of `deferred`.
    """

    __slots__ = ("_outer", "_rules")

    def __init__(
        self, surrounding: Surrounding = contextlib.nullcontext, is_ready: Callable[[], bool] = _always
    ) -> None:
        self._rules = _Rules(False, surrounding, is_ready)

    def __enter__(self) -> None:
        self._outer = _main.rules if _is_main() else None
        if self._outer:
            _main.rules = self._rules
            try:
                _deliver()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *exception: object) -> None:
        if self._outer:
            _main.rules = self._outer


class postponed:
    """A context, within `deferred`, in which no handler runs, not even at its end. That is left to `deliver_if_due`."""

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        self._outer = _main.rules if _is_main() else None
        if self._outer:
            _main.rules = _DEFERRING

    def __exit__(self, *exception: object) -> None:
        if self._outer:
            _main.rules = self._outer


def holding_back(work: Callable[[], _T]) -> _T:
    """Do some work in which Ctrl-C may raise as usual, but no other handler runs, not even where they are `allowed`."""
    if not _is_main() or _main.is_holding_back:
        return work()
    is_deferring = _main.rules.is_deferring
    with deferred():
        try:
            _main.is_holding_back = True
            with contextlib.nullcontext() if is_deferring else allowed():
                return work()
        finally:
            _main.is_holding_back = False
