"""A compiled function: what each call goes through."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradkiln._capture.cache import TraceCache, counters
from gradkiln._capture.control.unrolling import unrolling_if_needed
from gradkiln._capture.first_call import FirstCall, argument_types
from gradkiln._capture.guarding.miss import Miss
from gradkiln._capture.recording.dynamism import Dynamism, NumbersFirst
from gradkiln._core.frames import shorten_traceback
from gradkiln._core.modes import modes
from gradkiln.runtime import claims, forking  # noqa: F401 (it registers what `fork` waits for)

if TYPE_CHECKING:
    from gradkiln._capture.capture import Capture

_OFF = ("", "0", "false", "no", "off")


def is_eager_by_environment() -> bool:
    """Whether `GRADKILN_EAGER` asks that nothing be compiled."""
    return os.environ.get("GRADKILN_EAGER", "").strip().lower() not in _OFF


class CompiledFunction:
    """A function that is traced once for each kind of call, and then runs as native code."""

    __slots__ = ("__dict__", "__weakref__", "_cache", "_dynamism", "_freeze")
    _may_run_eagerly = True
    _new_dynamism = Dynamism
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], freeze: bool = False, dynamic: bool | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__setstate__(({}, freeze, dynamic))

    def __getstate__(self) -> tuple[Any, ...]:
        # A copy has other tensors, and makes its own traces.
        return vars(self), self._freeze, self._dynamism.dynamic

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(state[0])
        self._freeze: bool = state[1]
        # The pickles of 0.1.0 have no `dynamic`.
        self._dynamism = self._new_dynamism(state[2] if len(state) > 2 else None)
        self._cache = TraceCache()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the first trace whose guards hold, or make one."""
        try:
            if modes.trace is not None or (modes.eager and self._may_run_eagerly):
                return self.__wrapped__(*args, **kwargs)
            result = self._cache.run(self.__wrapped__, args, kwargs)
            if type(result) is not Miss:
                return result
            if is_eager_by_environment() and self._may_run_eagerly:
                return self.__wrapped__(*args, **kwargs)
            return self._call_first(args, kwargs)
        except Exception as error:
            shorten_traceback(error)
            raise

    def _call_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, roots = getattr(self, "__qualname__", "function"), (self.__wrapped__, args, kwargs)
        call = FirstCall(self._cache, name, roots, self._dynamism, functools.partial(self._capture, args, kwargs))
        # First calls with the same shapes take turns, so that the later ones can use the trace of the earliest.
        return claims.compiling((id(self), argument_types(args, kwargs)), call.run)

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any], dynamism: Dynamism | None) -> Capture:
        """Trace a call without running it. Without `dynamism`, every size is fixed."""
        counters.traces += 1
        # Imported here so that `import gradkiln` loads no tracer.
        from gradkiln._capture.capture import Capture

        return unrolling_if_needed(lambda: Capture((self.__wrapped__, args, kwargs), self._freeze, _Backward, dynamism))


class _Backward(CompiledFunction):
    """The backward pass of a compiled call, which exists only as a trace."""

    __slots__ = ()
    _may_run_eagerly = False
    # Its seeds and residuals get their shapes from the forward trace, whose symbols it is given as numbers.
    _new_dynamism = NumbersFirst
