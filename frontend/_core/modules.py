"""What tracing must know of a module. `nn.Module` derives from it, and so `nn` can lie above the compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradkiln._core.frames import positional_names


class ModuleBase:
    """A tree with a `forward` method, whose attributes include the tables `_parameters`, `_buffers` and `_modules`."""

    __slots__ = ()
    forward: Callable[..., Any]

    def _argument_names(self) -> Sequence[str]:
        return positional_names(self.forward)


def named_arguments(function: Callable[..., Any], args: Sequence[Any]) -> list[tuple[Any, str]]:
    """Pair the positional arguments of a function or a module with the names of their parameters."""
    names = function._argument_names() if isinstance(function, ModuleBase) else positional_names(function)
    return [(arg, names[place] if place < len(names) else f"args[{place}]") for place, arg in enumerate(args)]


def named_tensors(root: ModuleBase) -> Iterator[tuple[str, Any]]:
    """Yield the parameters and buffers within a module with their paths, without running any method of the user's."""
    seen: set[int] = set()
    stack = [("", root)]
    while stack:
        prefix, module = stack.pop()
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        tables = vars(module)
        for name, tensor in (*tables.get("_parameters", {}).items(), *tables.get("_buffers", {}).items()):
            if tensor is not None:
                yield prefix + name, tensor
        stack += reversed([(f"{prefix}{name}.", child) for name, child in tables.get("_modules", {}).items()])
