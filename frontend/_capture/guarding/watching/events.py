"""Tells a listener of one thread's calls, instructions and returns, and leaves debuggers and coverage tools working.

Python 3.11 has only `sys.settrace`, which must be shared with them. From 3.12 on, one thread's trace function can
switch off another's events, so `sys.monitoring` is used.
"""

from __future__ import annotations

import contextlib
import enum
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

from gradkiln._core.modes import CompileError


class Interest(enum.IntEnum):
    """What a listener wants to hear of a frame."""

    NOTHING = 0
    RETURN = 1
    INSTRUCTIONS = 2


class Listener(Protocol):
    """Hears of a thread's events. It may also hear of frames that it has no interest in.

    Most frames are gradkiln's own. To save time, the start of code whose `id` is in `quiet` is not reported, unless
    `frame` has called it.
    """

    quiet: set[int]
    frame: FrameType | None

    def on_start(self, frame: FrameType) -> Interest:
        """A frame starts, or a generator resumes."""

    def on_instruction(self, frame: FrameType, offset: int) -> None:
        """An instruction is about to run."""

    def on_exception(self, frame: FrameType, error: BaseException) -> None:
        """The present instruction has raised."""

    def on_return(self, frame: FrameType, result: Any) -> None:
        """A frame returns, yields, or is left by an exception."""


class _Tracing:
    """A trace function that passes events on to the one that it has replaced, the `debugger`."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._debugger: Any = sys.gettrace()
        # The debugger's own function for each frame of interest, and whether that frame's instructions are wanted.
        self._frames: dict[FrameType, tuple[Any, bool]] = {}
        self._profiler: Any = None
        self._is_guarded = False

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        listener = self._listener
        if id(frame.f_code) in listener.quiet and frame.f_back is not listener.frame and not self._debugger:
            return None
        try:
            interest = listener.on_start(frame)
        except BaseException:
            self._guard()
            raise
        theirs = self._debugger and self._forward(self._debugger, frame, event, argument)
        if frame.f_code.co_name == "set_trace":
            self._guard()
        if interest is Interest.NOTHING:
            return theirs
        self._frames[frame] = theirs, interest is Interest.INSTRUCTIONS
        frame.f_trace_lines, frame.f_trace_opcodes = theirs is not None, interest is Interest.INSTRUCTIONS
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if event == "opcode":
                self._listener.on_instruction(frame, frame.f_lasti)
                return
            if event == "exception":
                self._listener.on_exception(frame, argument[1])
            if theirs := self._frames.get(frame, (None,))[0]:
                self._forward(theirs, frame, event, argument)
            if event == "return":
                frame.f_trace = self._frames.pop(frame, (None,))[0]
                frame.f_trace_lines, frame.f_trace_opcodes = True, False
                self._listener.on_return(frame, argument)
        except BaseException:
            self._guard()
            raise

    def _forward(self, debugger: Any, frame: FrameType, event: str, argument: Any) -> Any:
        """Call the debugger, which may install or remove itself."""
        sys.settrace(self._debugger)
        try:
            return debugger(frame, event, argument)
        finally:
            self._take_back()

    def _take_back(self) -> None:
        self._debugger = sys.gettrace()
        sys.settrace(self._on_call)
        for frame, (theirs, has_instructions) in self._frames.items():
            if frame.f_trace != self._on_event:
                self._frames[frame] = (theirs := frame.f_trace), has_instructions
            frame.f_trace, frame.f_trace_lines = self._on_event, theirs is not None
            frame.f_trace_opcodes = has_instructions

    def _on_profile(self, frame: FrameType, event: str, argument: Any) -> None:
        if sys.gettrace() != self._on_call:
            self._take_back()

    def _guard(self) -> None:
        """Prepare to lose the trace function: `breakpoint()` replaces it, and Python removes one that raises.

        A profile function puts it back at the next call or return.
        """
        if not self._is_guarded:
            self._is_guarded, self._profiler = True, sys.getprofile()
            sys.setprofile(self._on_profile)

    def run(self, call: Callable[[], Any]) -> Any:
        sys.settrace(self._on_call)
        try:
            return call()
        finally:
            if self._is_guarded:
                # cProfile is not a Python function, and installs itself.
                sys.setprofile(self._profiler if callable(self._profiler) else None)
                if self._profiler is not None and not callable(self._profiler):
                    self._profiler.enable()
            if sys.gettrace() == self._on_call:
                sys.settrace(self._debugger)
            for frame, (theirs, _) in self._frames.items():
                frame.f_trace = theirs


class _Monitoring:
    """One tool of `sys.monitoring`, for all the threads that listen. It exists only while one does."""

    def __init__(self) -> None:
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._lock = threading.RLock()
        self._listeners: dict[int, Listener] = {}
        self._tool = -1
        self._codes: dict[int, tuple[CodeType, Interest]] = {}

    def debuggers_events(self, replace: int | None = None) -> int:
        """Return the events that a debugger asks for, as `pdb` does from Python 3.14, and perhaps `replace` them."""
        monitoring = self._monitoring
        if monitoring is None or monitoring.get_tool(monitoring.DEBUGGER_ID) is None:
            return 0
        events: int = monitoring.get_events(monitoring.DEBUGGER_ID)
        if replace is not None:
            monitoring.set_events(monitoring.DEBUGGER_ID, replace)
        return events

    def _free_tool(self) -> int:
        # The others are set aside for debuggers, coverage, profilers and optimizers.
        tool = next((tool for tool in (4, 3, 5, 2, 1, 0) if self._monitoring.get_tool(tool) is None), None)
        if tool is None:
            raise CompileError("every tool of sys.monitoring is in use, and tracing needs one")
        self._monitoring.use_tool_id(tool, "gradkiln")
        return tool

    def _follow(self, code: CodeType, interest: Interest) -> None:
        monitoring, events = self._monitoring, self._monitoring.events
        wanted = events.PY_RETURN | events.PY_YIELD
        if interest is Interest.INSTRUCTIONS:
            # CPython forgets who wants a code object's instructions when it first gets a second tool, as it would from
            # `breakpoint()`. So it gets one beforehand.
            with contextlib.suppress(CompileError):
                second = self._free_tool()
                monitoring.set_local_events(second, code, events.PY_START)
                monitoring.set_local_events(second, code, 0)
                monitoring.free_tool_id(second)
            wanted |= events.INSTRUCTION
        monitoring.set_local_events(self._tool, code, wanted)
        self._codes[id(code)] = code, interest

    def _interest_in(self, code: CodeType) -> Interest:
        return self._codes.get(id(code), (code, Interest.NOTHING))[1]

    def _on_start(self, code: CodeType, offset: int, *_: object) -> None:
        if listener := self._listeners.get(threading.get_ident()):
            frame = sys._getframe(1)
            if id(code) in listener.quiet and frame.f_back is not listener.frame:
                return
            interest = listener.on_start(frame)
            if interest > self._interest_in(code):
                # To do it again while another thread runs the code would cost that thread its events.
                with self._lock:
                    if interest > self._interest_in(code):
                        self._follow(code, interest)

    def _on_instruction(self, code: CodeType, offset: int) -> None:
        if listener := self._listeners.get(threading.get_ident()):
            listener.on_instruction(sys._getframe(1), offset)

    def _on_raise(self, code: CodeType, offset: int, exception: BaseException) -> None:
        if listener := self._listeners.get(threading.get_ident()):
            listener.on_exception(sys._getframe(1), exception)

    def _on_return(self, code: CodeType, offset: int, result: Any) -> None:
        if listener := self._listeners.get(threading.get_ident()):
            listener.on_return(sys._getframe(1), result)

    def _start(self) -> None:
        monitoring, events, self._tool = self._monitoring, self._monitoring.events, self._free_tool()
        callbacks = {
            self._on_start: (events.PY_START, events.PY_RESUME, events.PY_THROW),
            self._on_instruction: (events.INSTRUCTION,),
            self._on_raise: (events.RAISE,),
            self._on_return: (events.PY_RETURN, events.PY_YIELD, events.PY_UNWIND),
        }
        for callback, kinds in callbacks.items():
            for kind in kinds:
                monitoring.register_callback(self._tool, kind, callback)
        monitoring.set_events(self._tool, sum(callbacks[self._on_start]) | events.RAISE | events.PY_UNWIND)

    def _stop(self) -> None:
        self._monitoring.set_events(self._tool, 0)
        while self._codes:
            self._monitoring.set_local_events(self._tool, self._codes.popitem()[1][0], 0)
        tool, self._tool = self._tool, -1
        self._monitoring.free_tool_id(tool)

    def forget_other_threads(self) -> None:
        """Stop listening for the threads that a child of `fork` does not have. New ones may get their numbers."""
        self._lock = threading.RLock()
        self._listeners = {thread: own for thread, own in self._listeners.items() if thread == threading.get_ident()}
        if self._tool >= 0 and not self._listeners:
            self._stop()

    @contextlib.contextmanager
    def _listening(self, listener: Listener) -> Iterator[None]:
        thread = threading.get_ident()
        with self._lock:
            if not self._listeners:
                self._start()
            outer, self._listeners[thread] = self._listeners.get(thread), listener
        try:
            yield
        finally:
            with self._lock:
                if outer:
                    self._listeners[thread] = outer
                else:
                    del self._listeners[thread]
                if not self._listeners:
                    self._stop()

    def run(self, listener: Listener, call: Callable[[], Any]) -> Any:
        with self._listening(listener):
            return call()


_monitoring = _Monitoring()
os.register_at_fork(after_in_child=_monitoring.forget_other_threads)


def _is_at_prompt() -> bool:
    """Whether this runs within a trace function, as what is typed to a debugger does. That has no events."""
    outer, events = sys.gettrace(), list[Any]()
    if outer is None and not _monitoring.debuggers_events():
        return False
    sys.settrace(lambda *event: events.append(event))
    (lambda: None)()
    sys.settrace(outer)
    return not events


def listen(listener: Listener, call: Callable[[], Any]) -> Any:
    """Make a call, and tell the listener what it does."""

    def run() -> Any:
        return _Tracing(listener).run(call) if sys.version_info < (3, 12) else _monitoring.run(listener, call)

    if not _is_at_prompt():
        return sys.call_tracing(run, ())
    # The debugger would otherwise stop within the call.
    debugger, events = sys.gettrace(), _monitoring.debuggers_events(replace=0)
    sys.settrace(None)
    try:
        return sys.call_tracing(run, ())
    finally:
        sys.settrace(debugger)
        _monitoring.debuggers_events(replace=events)
