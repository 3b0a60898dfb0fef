"""Switching the recording of history on and off, for the current thread."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from gradkiln._core.modes import modes

_F = TypeVar("_F", bound=Callable[..., Any])


def is_grad_enabled() -> bool:
    """Whether ops record history for `backward()`."""
    return modes.grad_enabled


def _resuming(generator: Generator[Any, Any, Any], mode: bool) -> Generator[Any, Any, Any]:
    """Run a generator's own code, but not its consumer's, in a mode."""
    resume: Callable[[], Any] = generator.__next__
    while True:
        try:
            with GradMode(mode):
                item = resume()
        except StopIteration as stop:
            return stop.value
        try:
            resume = functools.partial(generator.send, (yield item))
        except BaseException as error:
            resume = functools.partial(generator.throw, error)


class GradMode:
    """A context manager and decorator that sets the mode, and restores it afterwards."""

    def __init__(self, mode: bool) -> None:
        self._mode = mode
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(modes.grad_enabled)
        modes.grad_enabled = self._mode

    def __exit__(self, *exception: object) -> None:
        modes.grad_enabled = self._outer.pop()

    def __call__(self, function: _F) -> _F:
        """Return `function`, running in this mode."""
        mode, yields = self._mode, inspect.isgeneratorfunction(function)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with GradMode(mode):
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
        modes.grad_enabled = self._mode

    def __call__(self, function: _F) -> _F:
        """Return `function`, running in this mode."""
        self.__exit__()
        return super().__call__(function)
