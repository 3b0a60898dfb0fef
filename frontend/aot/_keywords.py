"""Examples that are given by name. An entry point takes its arguments by position, in the order of those names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class ByKeyword:
    """Calls `function` with its own arguments under `names`, and with the `fixed` ones."""

    def __init__(self, function: Callable[..., Any], names: tuple[str, ...], fixed: dict[str, Any]) -> None:
        self.function, self.names, self.fixed = function, names, fixed
        self.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in names])

    def __call__(self, *args: Any) -> Any:
        function, _, kwargs = plain_call(self, args)
        return function(**kwargs)


def plain_call(function: Any, args: Sequence[Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Return the user's own function for a call of an entry point, and its positional and keyword arguments."""
    if isinstance(function, ByKeyword):
        return function.function, (), {**dict(zip(function.names, args, strict=True)), **function.fixed}
    return function, tuple(args), {}


def by_position(
    function: Callable[..., Any], examples: Mapping[Any, Any], shapes: Any
) -> tuple[ByKeyword, tuple[Any, ...], Any]:
    """Return the function, its examples and their `dynamic_shapes`, without the options that cannot vary."""
    if odd := [key for key in examples if not (isinstance(key, str) and key.isidentifier())]:
        raise TypeError(
            f"examples in a dict are passed by keyword, which {odd[0]!r} cannot be; put the dict in a tuple"
        )
    if isinstance(shapes, tuple | list) and len(shapes) == len(examples):
        shapes = dict(zip(examples, shapes, strict=True))
    specs = shapes if isinstance(shapes, Mapping) else {}
    fixed = {
        name: value
        for name, value in examples.items()
        if type(value) in (type(None), bool, int, float, str) and specs.get(name) is None
    }
    names = tuple(name for name in examples if name not in fixed)
    if specs:
        shapes = {name: spec for name, spec in specs.items() if name not in fixed}
    return ByKeyword(function, names, fixed), tuple(examples[name] for name in names), shapes
