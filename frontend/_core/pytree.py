"""Nested containers of tensors, which JAX and PyTorch call pytrees: taking one level apart, and putting it together.

optree does not serve. It knows a container by its exact class, so a subclass of dict or a dataclass that nobody has
registered is a leaf to it, and a trace cannot see what its native code reads.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any


def is_container(obj: object) -> bool:
    """Whether an object is a dict, a list, a tuple or a dataclass, or of a subclass of one."""
    return isinstance(obj, dict | list | tuple) or dataclasses.is_dataclass(type(obj))


def children(obj: Any) -> dict[Any, Any]:
    """Return what a mapping, a dataclass or a sequence holds, in its order, by key, field or position."""
    if isinstance(obj, Mapping):
        return {key: obj[key] for key in obj}
    if isinstance(obj, Sequence):
        return dict(enumerate(obj))
    names = (field.name for field in dataclasses.fields(obj))
    return {name: getattr(obj, name) for name in names if hasattr(obj, name)}


def _with_items(obj: tuple[Any, ...], items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Rebuild a tuple without its class's constructor. An attribute that names an item names the new one."""
    twin = tuple.__new__(type(obj), items)
    replacements = dict(zip(map(id, obj), items, strict=True))
    for name, value in getattr(obj, "__dict__", {}).items():
        vars(twin)[name] = replacements.get(id(value), value)
    return twin


def with_children(obj: Any, new: dict[Any, Any]) -> Any:
    """Return a copy of a container with other `children`. A mapping that cannot be changed becomes a dict."""
    if isinstance(obj, tuple):
        return _with_items(obj, tuple(new.values()))
    if isinstance(obj, Mapping) and not isinstance(obj, MutableMapping):
        return new
    twin = copy.copy(obj)
    for key, child in new.items():
        if isinstance(twin, MutableMapping | MutableSequence):
            twin[key] = child
        else:
            # This also serves a dataclass that is frozen.
            object.__setattr__(twin, key, child)
    return twin


def tree_map(function: Callable[[Any], Any], obj: Any, *, copies_all: bool = False) -> Any:
    """Apply a function to each leaf. A container in which nothing changes is kept as it is, unless `copies_all`."""

    def visit(obj: Any, ancestors: tuple[int, ...]) -> Any:
        if not is_container(obj):
            return function(obj)
        if id(obj) in ancestors:
            # A reference back, as to a parent, holds nothing new.
            return obj
        old = children(obj)
        new = {key: visit(child, (*ancestors, id(obj))) for key, child in old.items()}
        if copies_all or any(new[key] is not old[key] for key in old):
            return with_children(obj, new)
        return obj

    return visit(obj, ())
