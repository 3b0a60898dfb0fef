"""The ways in: `compile`, and `capture_call` for tools that want a trace and do not run it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from gradkiln._capture.function import CompiledFunction
from gradkiln._capture.modules import compile_module, compiled_functions
from gradkiln._capture.recording.dynamism import Dynamism
from gradkiln._core.modules import ModuleBase
from gradkiln._core.pytorch import refuse_pytorch
from gradkiln.runtime import claims
from gradkiln.runtime.distributed.world import alone

if TYPE_CHECKING:
    from gradkiln._capture.capture import Capture

_F = TypeVar("_F", bound=Callable[..., Any])

# Pickles of compiled modules may name it so.
_compile_module = compile_module


def capture_call(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None, around: Callable[[Any], Any] | None = None
) -> Capture:
    """Trace a call of a function, a method or a module, compiled or not, without running it. `around` decorates it."""
    refuse_pytorch(target, "the function")
    if isinstance(target, ModuleBase):
        functions = compiled_functions(target) or compiled_functions(compile_module(target, False))
        target, args = functions[0], (target, *args)
    elif isinstance(getattr(target, "__func__", None), CompiledFunction):
        target, args = target.__func__, (target.__self__, *args)
    original = target if isinstance(target, CompiledFunction) else CompiledFunction(target)
    function = original.__wrapped__
    compiled = CompiledFunction(around(function) if around else function, original._freeze)
    # The trace is the one that the function would now make, and leaves no mark on it.
    dynamism = original._dynamism.copy()

    def attempt(own: Dynamism | None, _: str) -> Capture:
        return claims.claiming(lambda: compiled._capture(args, kwargs or {}, own), as_writer=True)

    with alone():
        return dynamism.with_fallback(attempt)


@overload
def compile(model: _F, *, freeze: bool = False, dynamic: bool | None = None, **hints: Any) -> _F: ...
@overload
def compile(
    model: None = None, *, freeze: bool = False, dynamic: bool | None = None, **hints: Any
) -> Callable[[_F], _F]: ...
def compile(model: Any = None, *, freeze: bool = False, dynamic: bool | None = None, **hints: Any) -> Any:
    """Compile a function or a module, so that each call is one native call. Also a decorator.

    The forward pass, `backward()`, `.grad` and optimizer steps are all captured. A compiled module shares its
    parameters and attributes with the original. `freeze=True` promises that the state which the function does not
    write stays fixed, so that it may be treated as constant.

    By default a size, or a number among the arguments, becomes symbolic once it has changed, so that one program serves
    all its values. `dynamic=True` makes those of the arguments symbolic from the start, and `False` never does.
    PyTorch's hints `mode` and `fullgraph` are ignored.
    """
    if unknown := hints.keys() - {"mode", "fullgraph"}:
        raise TypeError(f"compile has no option {', '.join(sorted(unknown))}")
    dynamic = None if dynamic is None else bool(dynamic)
    if model is None:
        return functools.partial(compile, freeze=freeze, dynamic=dynamic)
    if isinstance(model, ModuleBase):
        return compile_module(model, freeze, dynamic)
    refuse_pytorch(model, "what gradkiln.compile is given")
    if not callable(model):
        raise TypeError(f"compile takes a function or a Module, but got {type(model).__name__}")
    return CompiledFunction(cast("Callable[..., Any]", model), freeze, dynamic)
