"""Whose code a frame runs: to find the user's line for an op, and to show errors at that line."""

from __future__ import annotations

import enum
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, TracebackType
from typing import Any, TypeVar, cast

from gradkiln.ir.graph import Location
from gradkiln.ir.op import IRError

_F = TypeVar("_F", bound=Callable[..., Any])
_DEPENDENCIES = frozenset({"numpy", "scipy", "networkx", "llvmlite", "numba", "numba_cuda", "cuda"})
# What the API raises on purpose. Any other error in its frames is a fault of its own, and keeps them.
_MISTAKES = (RuntimeError, ValueError, TypeError, IndexError, FloatingPointError, MemoryError)


class Origin(enum.Enum):
    """Who wrote a module."""

    USER = enum.auto()
    GRADKILN = enum.auto()
    LIBRARY = enum.auto()


@functools.cache
def origin(module: str | None) -> Origin:
    """Classify a module by its name. The command line is a client of the public API, like any user's program."""
    package = str(module).partition(".")[0]
    if package == "gradkiln":
        return Origin.USER if str(module).startswith("gradkiln.cli.") else Origin.GRADKILN
    if package in _DEPENDENCIES or package.startswith("namedtuple_"):
        return Origin.LIBRARY
    standard = sysconfig.get_path("stdlib")
    file = getattr(sys.modules.get(package), "__file__", None) or standard
    return Origin.LIBRARY if package in sys.stdlib_module_names and file.startswith(standard) else Origin.USER


def frame_origin(frame: FrameType) -> Origin:
    """Classify the code that a frame runs."""
    return origin(frame.f_globals.get("__name__"))


def user_location(within: CodeType | None = None) -> Location | None:
    """Return the innermost running line of the user's code, looking no further out than a call of `within`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not within:
        # Spelled out, since in a trace every call of a Python function is an event.
        if origin(frame.f_globals.get("__name__")) is Origin.USER:
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def positional_names(function: Callable[..., Any]) -> list[str]:
    """Return what a function calls its positional arguments, as far as it says."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def shorten_traceback(error: Exception) -> bool:
    """Drop gradkiln's frames from an error that is being handled. Return whether it arose in gradkiln, on purpose."""
    kept, entry, caller = list[TracebackType](), error.__traceback__, Origin.USER
    while entry is not None:
        # A library's frames belong to whoever called it.
        caller = caller if (author := frame_origin(entry.tb_frame)) is Origin.LIBRARY else author
        if caller is Origin.USER:
            kept.append(entry)
        entry = entry.tb_next
    is_mistake = isinstance(error, _MISTAKES) and not isinstance(error, IRError)
    if (is_mistake or caller is Origin.USER) and os.environ.get("GRADKILN_TRACEBACK") != "full":
        for frame in reversed(kept):
            entry = TracebackType(entry, frame.tb_frame, frame.tb_lasti, frame.tb_lineno)
        error.__traceback__ = entry
    return is_mistake and caller is not Origin.USER


def at_users_line(function: _F) -> _F:
    """Let the errors of a function show none of gradkiln's frames."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            shorten_traceback(error)
            raise

    return cast("_F", wrapper)


class Locator:
    """Tells where each op comes from, for a trace or for `find_nans`. `name_of` names a module that has no parent."""

    def __init__(self, name_of: Callable[[Any], str], within: CodeType | None = None) -> None:
        self._name_of, self._within = name_of, within
        self._paths: dict[int, tuple[str, object]] = {}
        self.module = ""
        # While an imported graph runs, where its node came from. That module's path is within `module`.
        self.source: Location | None = None
        # And the name of that node's op.
        self.source_op = ""
        # While a VJP runs, where its forward op came from, and the code that runs the pass.
        self.rule: Location | None = None
        self.backward: CodeType | None = None

    def path_of(self, module: Any) -> str:
        """Return the dotted path of a module."""
        # A compiled module shares its attributes with the original.
        waiting = [] if id(vars(module)) in self._paths else [(self._name_of(module), module)]
        for path, member in waiting:
            if member is not None and id(own := vars(member)) not in self._paths:
                self._paths[id(own)] = path, member
                for table in (own.get("_parameters", {}), own.get("_modules", {})):
                    waiting += [(f"{path}.{name}", inner) for name, inner in table.items()]
        return self._paths[id(vars(module))][0]

    @contextmanager
    def updating(self, parameter: object) -> Iterator[None]:
        """Give an optimizer's work on a parameter a path of its own."""
        path = self._paths.get(id(vars(parameter)), ("",))[0]
        outer, self.module = self.module, ".".join(["optimizer", *path.split(".")[1:]])
        try:
            yield
        finally:
            self.module = outer

    def locate(self) -> Location | None:
        """Return where the op that is being made comes from."""
        if self.rule:
            # A hook or a custom Function is the user's own code within the backward pass.
            own = user_location(self.backward)
            return self.rule.in_users_backward(own) if own else self.rule
        if source := self.source:
            where = source if source.file else user_location(self._within) or source
            return Location(where.file, where.line, ".".join(filter(None, (self.module, source.module))))
        line = user_location(self._within)
        return Location(*(line or ("", 0))[:2], self.module) if self.module else line
