"""Runs a call, keeps the stack of its watched frames, and dispatches their instructions.

A frame is watched, or not watched, or runs *aside*. Code that is not watched is part of the call, and is taken to read
all of its arguments. Code that runs aside, such as an import, is no part of it: it runs eagerly, and nothing is noted.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np

from gradkiln._capture.guarding.watching.activation import Activation, Depth
from gradkiln._capture.guarding.watching.arrays import Arrays
from gradkiln._capture.guarding.watching.bytecode import END
from gradkiln._capture.guarding.watching.calls import Calls
from gradkiln._capture.guarding.watching.changes import Change, undo
from gradkiln._capture.guarding.watching.events import Interest, listen
from gradkiln._capture.guarding.watching.garbage import around_collections
from gradkiln._capture.guarding.watching.handing import DRAWN, NOT_ADVANCED
from gradkiln._capture.guarding.watching.instructions import Instructions
from gradkiln._capture.guarding.watching.numbers import Numbers
from gradkiln._capture.guarding.watching.objects import NUMBERS, is_a, is_hashed_by_value, is_transparent
from gradkiln._capture.guarding.watching.plain import PlainNumbers
from gradkiln._capture.guarding.watching.stack import NULL, Slots, arguments_of
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.guarding.watching.trust import Author, author_of
from gradkiln._capture.recording.scalars import SymbolicScalars
from gradkiln._core.modes import modes, switched
from gradkiln._core.modules import ModuleBase
from gradkiln.runtime import claims, signals

_THREAD_STARTS = ("Thread.start", "ThreadPoolExecutor.submit")
_UNWATCHED = (Author.OPS, Author.PURE, Author.IMPURE, Author.BOOKKEEPING)
_ON_VALUES = frozenset({"binary", "compare", "format", "inspect", "truth", "identical"})
_LOST = "a debugger or a profiler has kept part of the call from being followed"


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The outermost watched frame, so that the call itself is an instruction like any other."""
    return function(*args, **kwargs)


def aside(function: Callable[[], Any]) -> Any:
    """Call a function eagerly in the middle of a trace. `trust.py` lists this frame as one that runs aside."""
    return function()


class _Collecting:
    """The context of a garbage collection within a call. Finalisers work on real tensors, and nothing is watched."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._eagerly = switched(trace=None, locator=None)
        # The collector would swallow what a signal handler raises.
        self._postponed = signals.postponed()

    def __enter__(self) -> None:
        self._watcher.is_collecting = True
        self._postponed.__enter__()
        self._eagerly.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._eagerly.__exit__()
        self._postponed.__exit__()
        self._watcher.is_collecting, self._watcher.has_collected = False, True


class Watcher:
    """Runs one call, and notes in `state` what it reads and writes. It is the `Listener` of `events.py`.

    `progress` returns a number that grows with each op on tensors. It tells code that only prints from code that
    computes. `scalars` says which numbers vary.
    """

    def __init__(self, scalars: SymbolicScalars, progress: Callable[[], int] = int) -> None:
        self.state = State(_call.__code__)
        self._progress = progress
        self._calls = Calls(self.state)
        self.handing = self._calls.foreign.handing
        self._numbers = Numbers(self.state, scalars)
        self._plain = PlainNumbers(self.state, scalars, self._numbers.originals)
        self._arrays = Arrays(self.state, scalars)
        self._instructions = Instructions(self.state, self._calls, self._numbers, self._plain, self._arrays)
        self._stdout = sys.stdout
        # Each code object is kept with its author, so that its `id` stays its own.
        self._authors: dict[int, tuple[Author, CodeType]] = {}
        self.quiet: set[int] = set()
        self._top: Activation | None = None
        self.frame: FrameType | None = None
        # The frame that runs outside the call, and the trace that waits for it.
        self._aside: tuple[FrameType, Any] | None = None
        self.is_collecting = self.has_collected = False

    def apart_from_garbage(self) -> around_collections:
        """Return a context within which what the cycle collector runs is no part of the call."""
        return around_collections(lambda: _Collecting(self))

    def start_from(self, function: object, named: Sequence[tuple[Any, str]], kwargs: dict[str, Any]) -> None:
        """Note what is called, and with what. Each positional argument comes with its name."""
        for argument, name in (*named, *((value, key) for key, value in kwargs.items())):
            self.state.reach(argument, name, is_state=False)
        name = "model" if isinstance(function, ModuleBase) else getattr(function, "__name__", "the function")
        self.state.reach(function, name)

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make the call. The caller defers signals, so that none can keep it from calling `undo`."""
        args = [self._numbers.for_tuple(arg) for arg in args]
        kwargs = {name: self._numbers.for_tuple(arg) for name, arg in kwargs.items()}

        def interruptibly() -> Any:
            # A signal handler works on real tensors.
            with signals.allowed(lambda: switched(trace=None, locator=None), lambda: not self.state.writes):
                return _call(function, args, kwargs)

        result = listen(self, interruptibly)
        if self.state.refusal:
            raise self.state.refusal
        if self._top:
            self.state.refuse(f"{_LOST}; start it outside")
        self._numbers.finish()
        self._plain.finish()
        self._arrays.finish()
        self.handing.store(result)
        return result

    def only_writes_output(self) -> bool:
        """Whether the instruction that is under way is one like `print`."""
        activation = self._top
        # A call that has redirected the output may read it.
        if activation is None or not activation.is_muted or sys.stdout is not self._stdout:
            return False
        # A text that is returned is output only within other output, as a formatter's is.
        while activation:
            if activation.is_muted and activation.instruction and activation.instruction.following != "RETURN_VALUE":
                return True
            activation = activation.caller
        return False

    def undo(self) -> list[Change]:
        """Restore what the call has written, and return what it had left there."""
        self.state.activation = self._top = self.frame = None
        self.handing.finish()
        self._calls.writes.finish()
        return undo(self.state, self.handing)

    def _author(self, frame: FrameType) -> Author:
        """Classify a frame. Refuse those that start a thread or draw on the system's entropy."""
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        author = author_of(code, module)
        is_muted = self._top is not None and self._top.is_muted
        if author is Author.OUTPUT:
            # It takes locks unseen, and may run the user's code while it holds them. See `State.reach`.
            claims.become_writer()
        if author in (Author.OUTPUT, Author.LIBRARY) and code.co_qualname in _THREAD_STARTS:
            if not is_muted:
                self.state.refuse("work on another thread cannot be compiled; start it outside")
        elif module == "random" and code.co_qualname.startswith(("SystemRandom.", "Random.seed")):
            if not is_muted and (code.co_name != "seed" or arguments_of(frame)[1] is None):
                self.state.doubt(f"the system's entropy {DRAWN}", is_fatal=True)
        else:
            self._authors[id(code)] = author, code
            if author in _UNWATCHED or module.startswith("namedtuple_"):
                self.quiet.add(id(code))
        if module.startswith("scipy.") and code.co_name in ("rvs", "check_random_state"):
            self.handing.may_draw(self.state.pin(np.random.mtrand._rand, "np.random"))
        return author

    def on_start(self, frame: FrameType) -> Interest:
        """Decide whether a frame that starts is watched, is not, or runs aside."""
        state, top = self.state, self._top
        if self._aside or self.is_collecting:
            return Interest.NOTHING
        if top is None:
            return self._push(frame, Author.LAYER) if frame.f_code is _call.__code__ else Interest.NOTHING
        known = self._authors.get(id(frame.f_code))
        author = known[0] if known else self._author(frame)
        state.activation = top
        # Whether watched code has started it, and not some code in between.
        is_direct = frame.f_back is top.frame
        if author is Author.ASIDE or (is_direct and state.cached and id(Slots(frame).function()) in state.cached):
            self._aside, modes.trace = (frame, modes.trace), None
            return Interest.RETURN
        if ref := state.generators.get(id(frame)):
            state.doubt(f"{ref.path} {NOT_ADVANCED}", is_fatal=True)
        if author in _UNWATCHED:
            if is_direct and author is not Author.BOOKKEEPING and not top.is_muted:
                self._hand_over(frame, author, top)
            return Interest.NOTHING
        top.is_muted |= author is Author.OUTPUT and is_direct and top.drops(None) and not top.is_library
        return self._push(frame, author) if self._is_watched(frame, author, top) else Interest.NOTHING

    def _is_watched(self, frame: FrameType, author: Author, caller: Activation) -> bool:
        if author in (Author.USER, Author.LAYER):
            return True
        if caller.is_muted:
            return False
        if author is Author.PACKAGE or frame.f_back is caller.frame:
            return True
        # For code that is not watched, a library reads only what that was handed, or its own objects' attributes.
        return any(id(argument) in self.state.refs for argument in arguments_of(frame)[:1])

    def _hand_over(self, frame: FrameType, author: Author, caller: Activation) -> None:
        """Note the arguments of a frame that is not watched as read, since it may look into them unseen."""
        depth = Depth.CONTENTS if author is Author.OPS else Depth.EVERYTHING
        name, arguments = frame.f_code.co_name, arguments_of(frame)
        if author is Author.IMPURE:
            self.handing.doubt_result(f"{frame.f_globals['__name__']}.{name}() gives a result that cannot be checked")
        for argument in arguments:
            self.handing.lend(argument)
            self.handing.hand(argument, depth)
        if author is not Author.OPS:
            self._calls.foreign.may_write_operands(name, arguments)
        caller.depth = max(caller.depth, depth)

    def _push(self, frame: FrameType, author: Author) -> Interest:
        """Start to watch a frame."""
        state, caller = self.state, self._top
        activation = state.activation = self._top = Activation(frame, author, caller)
        self.frame = frame
        enters_library = activation.is_installed and caller and not caller.is_installed
        # What a library reads into an object that the call has made may be used later.
        if enters_library and not any(map(self._is_new_and_mutable, arguments_of(frame)[:1])):
            activation.earlier_writes = state.writes
        self._enter(activation.slots.function(), activation)
        return Interest.INSTRUCTIONS

    def _is_new_and_mutable(self, obj: object) -> bool:
        return obj is not None and not is_hashed_by_value(type(obj)) and id(obj) not in self.state.refs

    def _enter(self, function: types.FunctionType, activation: Activation) -> None:
        """Note a function's closure and default arguments, which reach its frame by no instruction."""
        state, is_users = self.state, is_transparent(function)
        if state.is_made(function) or not (is_users or function.__closure__):
            return
        ref = state.refs.get(id(function)) or state.pin(function, function.__qualname__)
        if ref is None or ref.is_entered:
            return
        ref.is_entered = True
        # A function that is checked by its identity needs no way to its cells.
        note = state.reach if is_users else state.pin
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            note(cell, name, is_private=activation.is_library)
        for name in ("__closure__", "__defaults__", "__kwdefaults__") if is_users else ():
            if holder := state.refs.get(id(state.read_member(ref, name))):
                state.read_all(holder)

    def on_instruction(self, frame: FrameType, offset: int) -> None:
        """Note what an instruction of a watched frame is about to do."""
        activation = self._top
        if activation is None or activation.frame is not frame:
            return
        if activation.instruction:
            self._finish(activation, has_failed=False)
        if self.has_collected:
            self.has_collected = False
            signals.deliver_if_due()
        if instruction := activation.instructions.get(offset):
            self._expect(activation, offset)
            self.state.activation = activation
            activation.instruction, activation.expected = instruction, instruction.next
            activation.doubts, activation.progress = len(self.state.doubts), self._progress()
            operands = activation.slots.between(instruction.start, instruction.end)
            if not (instruction.action in _ON_VALUES and self._are_numbers(operands)):
                getattr(self._instructions, instruction.action)(activation, operands, instruction.argument)

    def _are_numbers(self, operands: list[Any]) -> bool:
        return NUMBERS.issuperset(map(type, operands)) and not self.handing.identified

    def _expect(self, activation: Activation, offset: int) -> None:
        """Check that control can have come to `offset`. If not, events were lost, and with them perhaps reads."""
        if activation.expected is not None and offset not in activation.expected:
            self.state.lapse = _LOST

    def on_exception(self, frame: FrameType, error: BaseException) -> None:
        """End an instruction that has raised."""
        if self._top and self._top.frame is frame:
            self._plain.note_error(error)
            self._top.expected = None
            self._finish(self._top, has_failed=True)

    def _finish(self, activation: Activation, *, has_failed: bool) -> None:
        """End the instruction that was under way, and give its result to the actions that waited for that."""
        if activation.after:
            top = activation.instruction.result if activation.instruction and not has_failed else 0
            result = activation.slots.between(top - 1, top)[0] if top else NULL
            self.state.activation = activation
            while activation.after:
                activation.after.pop(0)(result)
        if activation.is_muted and activation.progress == self._progress():
            # The user's own formatters and handlers, too, have only written output.
            del self.state.doubts[activation.doubts :]
        activation.instruction, activation.depth, activation.is_muted = None, Depth.NOTHING, False

    def on_return(self, frame: FrameType, result: Any) -> None:
        """Pop a watched frame. If it is a callback, such as the key of `sorted`, its result is handed over."""
        state, activation = self.state, self._top
        if self._aside and frame is self._aside[0]:
            modes.trace, self._aside = self._aside[1], None
            if is_a(result, types.ModuleType):
                self._calls.imported(result)
        if activation is None or activation.frame is not frame:
            return
        self._expect(activation, END)
        self._finish(activation, has_failed=True)
        caller = state.activation = self._top = activation.caller
        self.frame = caller.frame if caller else None
        if caller is None:
            return
        self.handing.hand(result, caller.depth)
        # A library that gives nothing, changes nothing and computes nothing has only written output.
        is_output = activation.earlier_writes == state.writes and caller.drops(result)
        if (is_output or activation.author is Author.OUTPUT) and caller.progress == self._progress():
            del state.doubts[caller.doubts :]
