"""Compiled modules: instances of a subclass whose `__call__` and `forward` are compiled functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gradkiln._capture.function import CompiledFunction
from gradkiln._core.modules import ModuleBase


def compile_module(module: ModuleBase, freeze: bool, dynamic: bool | None = None) -> ModuleBase:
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
        "__call__": CompiledFunction(_looked_up(base, "__call__"), freeze, dynamic),
        "forward": CompiledFunction(_looked_up(base, "forward"), freeze, dynamic),
        "__reduce_ex__": lambda self, protocol: (compile_module, (plain(self), freeze, dynamic)),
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
