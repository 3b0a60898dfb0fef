"""Lets one thread trace while others trace or make compiled calls. A thread waits only for what it shares.

A trace reads the user's objects, writes to some, and undoes the writes at its end. This is two-phase locking of those
places: the trace claims each before it touches it, and keeps its claims until it ends. A *place* is one attribute,
entry or `.grad`, and a *footprint* is a read set and a write set of them (`footprints.py`). Compiled calls that change
state run one at a time, and the one that runs has the *turn* (`locks.py`).

- A call that changes state announces its footprint after its guards and before its work. If that conflicts with a
  trace's claims, the call gives up its turn, waits for the trace, and starts over. It also starts over if a trace has
  undone its writes in the meantime, since the guards may have seen those.
- A trace that comes to a place which the running call has announced waits for that call.
- Only one trace at a time may write: it is the `writer`. Before a write it waits for the traces that have read the
  place, until they end or park. A trace parks when it has to wait for the writer. It has then written nothing, and will
  wake to find all as it was, so there is no deadlock and no trace has to be aborted.
- The writer may make a real call, which is not undone. A parked trace that has read what this changes is *overtaken*,
  and is made again.

Each side first publishes what it will touch and then looks at the other's, so the usual case needs no lock but the GIL.
A trace becomes the writer before it takes the turn, or any lock of the user's or a library's.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gradkiln.runtime import locks, signals
from gradkiln.runtime.footprints import Footprint, Place, Region

_T = TypeVar("_T")

# Ctrl-C can keep a thread from telling the others that it is done, so those that wait also look for themselves.
_POLL_SECONDS = 0.1


class _Call:
    """A call that has the turn while some thread has claims. Its `footprint` is empty until its guards have held."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.footprint = Footprint()
        self.is_refused = False
        self.writers_ended = board.writers_ended


class _Claims:
    """What one thread has claimed."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.footprint = Footprint()
        self.is_parked = False
        # How many real calls the writer has made, while this thread was parked, that changed what it had read.
        self.times_overtaken = 0


class _Board:
    """What all threads see. The tuples are replaced and never changed, under `lock`."""

    def __init__(self) -> None:
        self.holders: tuple[_Claims, ...] = ()
        self.writer: _Claims | None = None
        self.call: _Call | None = None
        # The threads that compile, each with a key for what it compiles.
        self.compiling: tuple[tuple[int, Hashable], ...] = ()
        # How many turns have been taken while some thread was compiling, and how many writers have ended.
        self.turns = 0
        self.writers_ended = 0
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)


class _Thread(threading.local):
    claims: _Claims | None = None
    turns = 0


board = _Board()
_thread = _Thread()


def _wait_until(is_clear: Callable[[], bool]) -> None:
    with board.lock:
        # A signal handler that waits within a call must not keep a trace waiting for that call.
        interrupted = board.call if locks.has_turn() else None
        try:
            if interrupted:
                board.call = None
            board.changed.notify_all()
            while not is_clear():
                board.changed.wait(_POLL_SECONDS)
        finally:
            if interrupted:
                board.call = interrupted


def _wait_for_writer() -> None:
    """Wait until no other thread is the writer. Meanwhile this thread's claims keep no writer waiting."""
    own = _thread.claims or _Claims()
    with board.lock:
        try:
            own.is_parked = True
            _wait_until(lambda: board.writer in (None, own))
        finally:
            own.is_parked = False


def _wait_for_call(is_in_the_way: Callable[[Footprint], bool]) -> None:
    call = board.call
    if call and call.thread != threading.get_ident() and is_in_the_way(call.footprint):
        _wait_until(lambda: board.call is not call)


# Traces.


def claiming(work: Callable[[], _T], *, as_writer: bool = False) -> _T:
    """Do some tracing, and keep what it claims until it ends. Within other such work it adds to that one's claims.

    It is no generator-based context, since Ctrl-C can keep such a one from ending.
    """
    outer = _thread.claims
    with signals.deferred():
        own = _thread.claims = outer or _Claims()
        try:
            if not outer:
                with board.lock:
                    board.holders = (*board.holders, own)
            with signals.allowed():
                if not outer:
                    # A call that began while there were no claims has announced nothing, so it must end first.
                    locks.turn()
                if as_writer:
                    become_writer()
                return work()
        finally:
            if not outer:
                _release(own)


def _release(own: _Claims) -> None:
    _thread.claims = None
    with board.lock:
        if board.writer is own:
            # Counted first, so that whoever misses the claims sees the count.
            board.writers_ended += 1
            board.writer = None
        board.holders = tuple(claims for claims in board.holders if claims is not own)
        board.changed.notify_all()


def become_writer() -> None:
    """Make this thread the writer for as long as it has claims. It will not park from then on."""
    own = _thread.claims
    if own and board.writer is not own:
        with board.lock:
            _wait_for_writer()
            board.writer = own


def read(obj: int, place: Place) -> None:
    """Claim a place that this thread's trace is about to read."""
    own = _thread.claims
    if own and own.footprint.reads.add(obj, place):
        writer = board.writer
        if writer and writer is not own and writer.footprint.writes.touches(obj, place):
            _wait_for_writer()
        if board.call:
            _wait_for_call(lambda footprint: footprint.writes.touches(obj, place))


def write(obj: int, place: Place) -> None:
    """Claim a place that this thread's trace is about to write. All of the object counts as read, for the undoing."""
    own = _thread.claims
    if own is None:
        return
    become_writer()
    read(obj, None)

    def is_being_read() -> bool:
        running = (other for other in board.holders if other is not own and not other.is_parked)
        return any(other.footprint.reads.touches(obj, place) for other in running)

    if own.footprint.writes.add(obj, place):
        _wait_for_call(lambda footprint: footprint.reads.touches(obj, place))
        if is_being_read():
            _wait_until(lambda: not is_being_read())


def times_overtaken() -> int:
    """Return a count that grows when another thread's call changes what this one has claimed."""
    return _thread.claims.times_overtaken if _thread.claims else 0


# Calls.


def _in_the_way(footprint: Footprint) -> list[_Claims]:
    return [other for other in board.holders if other is not _thread.claims and footprint.conflicts(other.footprint)]


def _may_go_on(footprint: Footprint) -> bool:
    """Whether a call need wait for no trace. The writer cannot wait for those that are parked, which wait for it."""
    is_writer = _thread.claims is not None
    return all(is_writer and other.is_parked for other in _in_the_way(footprint))


def admit(footprint: Footprint) -> bool:
    """Announce what the call that has the turn will touch, and return whether it may go on."""
    call = board.call
    if call is None or call.thread != threading.get_ident():
        return True
    call.footprint = footprint
    call.is_refused = not _may_go_on(footprint) or board.writers_ended != call.writers_ended
    if _thread.claims and not call.is_refused:
        for other in _in_the_way(footprint):
            other.times_overtaken += 1
    return not call.is_refused


def _count_turn() -> None:
    board.turns += 1
    _thread.turns += 1


def _try_turn(function: Callable[..., _T], args: tuple[Any, ...]) -> tuple[_Call, _T]:
    """Call a function in its turn, where traces can see it. Its guards call `admit`."""
    with locks.turn():
        _count_turn()
        call, outer = _Call(), board.call
        try:
            board.call = call
            return call, function(*args)
        finally:
            board.call = outer


def in_turn(function: Callable[..., _T], *args: Any) -> _T:
    """Call a function that changes state, in its turn. If `admit` refuses it, wait for the traces and try again."""
    if not board.holders:
        with locks.turn():
            if not (board.holders or board.call):
                if board.compiling:
                    _count_turn()
                return function(*args)
    become_writer()
    attempt = functools.partial(_try_turn, function, args)
    while True:
        try:
            # A signal handler within the turn might wait for the writer, while that waits for the turn.
            call, result = attempt() if _thread.claims else signals.holding_back(attempt)
        finally:
            with board.lock:
                board.changed.notify_all()
        if not call.is_refused:
            return result
        _wait_until(functools.partial(_may_go_on, call.footprint))


def turns_of_others() -> int:
    """Return a count that grows when another thread takes a turn while this one traces or compiles."""
    return board.turns - _thread.turns


def wait_for_undoing(reads: Region) -> None:
    """Wait until another thread's trace has undone what it has written to these places, if anything."""
    writer = board.writer
    if writer and writer is not _thread.claims and reads.overlaps(writer.footprint.writes):
        _wait_for_writer()


# Compiling.


def compiling(key: Hashable, work: Callable[[], _T]) -> _T:
    """Do some work once no other thread does any under the same key, so that it can use what that one has made.

    Within a trace or a call it does not wait, since the other thread may be waiting for that.
    """
    entry = threading.get_ident(), key
    may_wait = not (_thread.claims or locks.has_turn())

    def is_taken() -> bool:
        return any(thread != entry[0] and other == key for thread, other in board.compiling)

    with signals.deferred():
        try:
            with signals.allowed():
                with board.lock:
                    _wait_until(lambda: not (may_wait and is_taken()))
                    board.compiling = (*board.compiling, entry)
                return work()
        finally:
            with board.lock:
                board.compiling = tuple(other for other in board.compiling if other is not entry)
                board.changed.notify_all()


def forget_other_threads() -> None:
    """Drop what belongs to the threads that a child of `fork` does not have."""
    thread = threading.get_ident()
    board.holders = tuple(claims for claims in board.holders if claims.thread == thread)
    board.compiling = tuple(entry for entry in board.compiling if entry[0] == thread)
