"""`compile`, and the cache of traces behind a compiled function."""

from __future__ import annotations

import functools
import os
import types
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast, overload

from gradkiln._backend.compiling import device_for
from gradkiln._capture.compiled import CompiledGraph, announce
from gradkiln._capture.guarding.miss import Miss
from gradkiln._core.frames import shorten_traceback
from gradkiln._core.modes import CompileError, modes
from gradkiln._core.modules import ModuleBase
from gradkiln.runtime import collector, signals
from gradkiln.runtime.distributed.world import alone
from gradkiln.runtime.locks import state_lock

if TYPE_CHECKING:
    from gradkiln._capture.capture import Capture
    from gradkiln._capture.guarding.watching.state import Doubt

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

MAX_TRACES = 64
MISSES_BEFORE_WARNING = 8
# How often a call is traced while other threads keep writing what it writes.
_ATTEMPTS = 3
_NO_TRACE = Miss("")
_OFF = ("", "0", "false", "no", "off")


class _Process:
    traces = 0
    runs = 0


process = _Process()


def tracing_alone(work: Callable[[], _T]) -> _T:
    """Keep other traces out, and pause the cycle collector, whose finalisers would pass for part of the call.

    It is no generator-based context, since Ctrl-C can keep such a one from ending.
    """
    with state_lock, signals.deferred(), collector.paused(), signals.allowed():
        return work()


class RetraceWarning(UserWarning):
    """A compiled function keeps being traced and compiled anew."""


class UncheckedWarning(UserWarning):
    """A compiled function depends on something that its later calls cannot check, and so may give stale results."""


def warn_of(doubts: Iterable[Doubt], given: set[Doubt]) -> None:
    """Warn, at the user's line, of each doubt that is not yet among those `given`."""
    for doubt in doubts:
        # One call of a library may give rise to many.
        if doubt not in given and (doubt.is_direct or all(doubt.line != other.line for other in given)):
            file, line = doubt.line[:2] if doubt.line else ("<compiled call>", 0)
            advice = "Later calls will use what the trace saw; do that outside, and pass the result"
            warnings.warn_explicit(f"{doubt.line}: {doubt.problem}. {advice}", UncheckedWarning, file, line)
            given.add(doubt)


class _Plan(NamedTuple):
    call: Callable[..., Any]
    changes_state: bool
    compiled: CompiledGraph
    # Which of the function's traces it is, and what had changed.
    number: int
    cause: str
    frozen: list[weakref.ref[Any]]


def _forget(reference: weakref.ref[CompiledFunction], number: int, _: object) -> None:
    if function := reference():
        function._plans = tuple(plan for plan in function._plans if plan.number != number)


class CompiledFunction:
    """A function that is traced once for each kind of call, and then runs as native code."""

    __slots__ = (
        "__dict__", "__weakref__", "_doubts", "_freeze", "_lapsed", "_misses", "_plans", "_reasons", "_traces",
        "_warned",
    )  # fmt: skip
    _may_run_eagerly = True
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], freeze: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__setstate__(({}, freeze))

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        # A copy has other tensors, and makes its own traces.
        return vars(self), self._freeze

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        vars(self).update(state[0])
        self._freeze = state[1]
        # The most recently used first. It is replaced and never changed, so that other threads can go through it.
        self._plans: tuple[_Plan, ...] = ()
        self._misses = self._traces = 0
        self._warned = False
        self._reasons: deque[str] = deque(maxlen=MAX_TRACES)
        self._doubts: set[Doubt] = set()
        # Why the latest trace was not kept, if it was not.
        self._lapsed = _NO_TRACE

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the first trace whose guards hold, or make one."""
        try:
            if modes.trace is not None or (modes.eager and self._may_run_eagerly):
                return self.__wrapped__(*args, **kwargs)
            result = self._run(args, kwargs)
            if type(result) is not Miss:
                return result
            if os.environ.get("GRADKILN_EAGER", "").strip().lower() not in _OFF and self._may_run_eagerly:
                return self.__wrapped__(*args, **kwargs)
            return tracing_alone(functools.partial(self._trace_and_run, args, kwargs))
        except Exception as error:
            shorten_traceback(error)
            raise

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plans, nearest = self._plans, _NO_TRACE
        for plan in plans:
            if plan.changes_state:
                with state_lock:
                    result = plan.call(self.__wrapped__, args, kwargs)
            else:
                result = plan.call(self.__wrapped__, args, kwargs)
            if type(result) is not Miss:
                process.runs += 1
                self._misses = 0
                if nearest is not _NO_TRACE and plans is self._plans:
                    self._plans = (plan, *(other for other in plans if other is not plan))
                return result
            # Arguments are checked first, so the trace that got furthest tells what else has changed.
            nearest = result if result.passed > nearest.passed else nearest
        return nearest

    def _trace_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Another thread may have made the trace meanwhile.
        result = self._run(args, kwargs)
        for _ in range(_ATTEMPTS):
            if type(result) is Miss:
                result = self._try(self._lapsed if self._lapsed.reason else result, args, kwargs)
        if type(result) is Miss:
            raise CompileError(f"the call's surroundings changed while it was compiled: {result.reason}")
        return result

    def _try(self, miss: Miss, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace, compile and run a call. Only if it has run does the state stay that the trace has created."""
        if miss.reason:
            self._note_miss(miss.reason)
        cause = miss.cause((self.__wrapped__, args, kwargs))
        capture, result = None, _NO_TRACE
        with signals.deferred():
            try:
                with signals.allowed():
                    capture = self._capture(args, kwargs)
                    warn_of(capture.trace.state.doubts, self._doubts)
                    plan = self._compile(capture, cause)
                result = self._run_first(plan, capture)
            finally:
                if capture and type(result) is Miss:
                    capture.abandon()
        return result

    def _compile(self, capture: Capture, cause: str) -> _Plan:
        graph, placement = capture.graph, capture.trace.placement
        announce(getattr(self, "__qualname__", "function"), capture.forward_graph(), graph, device_for(placement))
        compiled = CompiledGraph(graph, placement, capture.trace.memory.lines_that_write())
        self._traces += 1
        # A trace holds the memory of what it froze, and is of no use once any of that is gone.
        forget = functools.partial(_forget, weakref.ref(self), self._traces)
        frozen = [weakref.ref(tensor, forget) for tensor in capture.frozen]
        return _Plan(capture.link(compiled.run), capture.changes_state, compiled, self._traces, cause, frozen)

    def _run_first(self, plan: _Plan, capture: Capture) -> Any:
        """Make the traced call. A trace whose reads do not hold even now may have seen a mixture, and is not kept."""
        result = Miss(lapse) if (lapse := capture.trace.state.lapse) else None
        if result is None:
            self._plans, self._lapsed = (plan, *self._plans[: MAX_TRACES - 1]), _NO_TRACE
            result = plan.call(*capture.call)
        if type(result) is Miss:
            self._plans = tuple(other for other in self._plans if other is not plan)
            self._lapsed = result.detached(capture.call)
            result = capture.run_as_traced(plan.compiled.run)
        process.runs += type(result) is not Miss
        return result

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Capture:
        """Trace a call without running it."""
        process.traces += 1
        # Imported here so that `import gradkiln` loads no tracer.
        from gradkiln._capture.capture import Capture

        return Capture(self.__wrapped__, args, kwargs, self._freeze, _Backward)

    def _note_miss(self, reason: str) -> None:
        self._reasons.append(reason)
        self._misses += 1
        if not self._warned and (self._misses >= MISSES_BEFORE_WARNING or len(self._plans) == MAX_TRACES):
            self._warned = True
            name = getattr(self, "__qualname__", "a function")
            advice = "Keep values that change in tensors, and pad inputs to a few contiguous shapes"
            warnings.warn(
                f"{name} keeps being compiled anew, because {reason}. {advice}.", RetraceWarning, stacklevel=6
            )


class _Backward(CompiledFunction):
    """The backward pass of a compiled call, which exists only as a trace."""

    __slots__ = ()
    _may_run_eagerly = False


def _compile_module(module: ModuleBase, freeze: bool) -> ModuleBase:
    """Return a module of a subclass that shares every attribute, and whose calls are compiled."""
    base = vars(type(module)).get("_uncompiled", type(module))

    def plain(self: ModuleBase) -> ModuleBase:
        twin: ModuleBase = object.__new__(base)
        object.__setattr__(twin, "__dict__", vars(self))
        return twin

    entries = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__call__": CompiledFunction(_looked_up(base, "__call__"), freeze),
        "forward": CompiledFunction(_looked_up(base, "forward"), freeze),
        "__reduce_ex__": lambda self, protocol: (_compile_module, (plain(self), freeze)),
        "_uncompiled": base,
    }
    compiled: ModuleBase = object.__new__(type(base)(base.__name__, (base,), entries))
    object.__setattr__(compiled, "__dict__", vars(module))
    return compiled


def _looked_up(cls: type[ModuleBase], name: str) -> Callable[..., Any]:
    """Return a function that calls whatever method the class has at the time."""

    @functools.wraps(cls.forward, updated=())
    def method(self: ModuleBase, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(cls, name)(self, *args, **kwargs)

    return method


def compiled_functions(target: object) -> list[CompiledFunction]:
    """Return what is compiled in a function, a method or a module; for a module, its call comes first."""
    found = vars(type(target)).values() if isinstance(target, ModuleBase) else [getattr(target, "__func__", target)]
    return [function for function in found if isinstance(function, CompiledFunction)]


def capture_call(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None, around: Callable[[Any], Any] | None = None
) -> Capture:
    """Trace a call of a function, a method or a module, compiled or not, without running it. `around` decorates it."""
    if isinstance(target, ModuleBase):
        target, args = (
            (compiled_functions(target) or compiled_functions(_compile_module(target, False)))[0],
            (target, *args),
        )
    elif isinstance(getattr(target, "__func__", None), CompiledFunction):
        target, args = target.__func__, (target.__self__, *args)
    function, freeze = (target.__wrapped__, target._freeze) if isinstance(target, CompiledFunction) else (target, False)
    compiled = CompiledFunction(around(function) if around else function, freeze)
    with alone():
        return tracing_alone(lambda: compiled._capture(args, kwargs or {}))


@overload
def compile(model: _F, *, freeze: bool = False, **hints: Any) -> _F: ...
@overload
def compile(model: None = None, *, freeze: bool = False, **hints: Any) -> Callable[[_F], _F]: ...
def compile(model: Any = None, *, freeze: bool = False, **hints: Any) -> Any:
    """Compile a function or a module, so that each call is one native call. Also a decorator.

    The forward pass, `backward()`, `.grad` and optimizer steps are all captured. A compiled module shares its
    parameters and attributes with the original. `freeze=True` promises that the state which the function does not
    write stays fixed, so that it may be treated as constant. PyTorch's hints `mode`, `dynamic` and `fullgraph` are
    ignored.
    """
    if unknown := hints.keys() - {"mode", "dynamic", "fullgraph"}:
        raise TypeError(f"compile has no option {', '.join(sorted(unknown))}")
    if model is None:
        return functools.partial(compile, freeze=freeze)
    if isinstance(model, ModuleBase):
        return _compile_module(model, freeze)
    if not callable(model):
        raise TypeError(f"compile takes a function or a Module, but got {type(model).__name__}")
    return CompiledFunction(cast("Callable[..., Any]", model), freeze)
