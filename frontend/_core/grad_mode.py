"""Switching the recording of history on and off, for the current thread."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from gradkiln._core.modes import modes

__all__ = [
    "enable_grad",
    "inference_mode",
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "no_grad",
    "set_grad_enabled",
]

_F = TypeVar("_F", bound=Callable[..., Any])


def is_grad_enabled() -> bool:
    """Whether ops record history for `backward()`."""
    return modes.grad_enabled


def is_inference_mode_enabled() -> bool:
    """Whether this code runs within `inference_mode`."""
    return modes.inference


def _resuming(generator: Generator[Any, Any, Any], mode: Callable[[], GradMode]) -> Generator[Any, Any, Any]:
    """Run a generator's own code, but not its consumer's, in a mode."""
    resume: Callable[[], Any] = generator.__next__
    while True:
        try:
            with mode():
                item = resume()
        except StopIteration as stop:
            return stop.value
        try:
            resume = functools.partial(generator.send, (yield item))
        except BaseException as error:
            resume = functools.partial(generator.throw, error)


class GradMode:
    """A context manager and decorator that sets the mode, and restores it afterwards."""

    def __init__(self, mode: bool, inference: bool | None = None) -> None:
        self._mode = mode
        self._inference = inference
        self._outer: list[tuple[bool, bool]] = []

    def _switch(self) -> None:
        modes.inference = modes.inference if self._inference is None else self._inference
        modes.grad_enabled = self._mode and not modes.inference

    def __enter__(self) -> None:
        self._outer.append((modes.grad_enabled, modes.inference))
        self._switch()

    def __exit__(self, *exception: object) -> None:
        modes.grad_enabled, modes.inference = self._outer.pop()

    def __call__(self, function: _F) -> _F:
        """Return `function`, running in this mode."""
        mode, yields = functools.partial(GradMode, self._mode, self._inference), inspect.isgeneratorfunction(function)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with mode():
                result = function(*args, **kwargs)
            return _resuming(result, mode) if yields else result

        return cast("_F", wrapper)


class _FixedMode(GradMode):
    _MODE: bool

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        return super().__new__(cls) if function is None else GradMode(cls._MODE)(function)

    def __init__(self) -> None:
        super().__init__(self._MODE)


class no_grad(_FixedMode):
    """Record no history. A context manager, or a decorator with or without parentheses."""

    _MODE = False


class enable_grad(_FixedMode):
    """Record history, even within `no_grad`. A context manager, or a decorator with or without parentheses."""

    _MODE = True


class set_grad_enabled(GradMode):
    """Set the mode at once. As a context manager it restores the mode afterwards."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        self._switch()

    def __call__(self, function: _F) -> _F:
        """Return `function`, running in this mode."""
        self.__exit__()
        return super().__call__(function)


class inference_mode(GradMode):
    """Record no history, even within `enable_grad`. A context manager, or a decorator with or without parentheses."""

    def __new__(cls, mode: Any = True) -> Any:
        """Return the context manager or, given a function, the decorated function."""
        return cls()(mode) if callable(mode) else super().__new__(cls)

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode, bool(mode))
