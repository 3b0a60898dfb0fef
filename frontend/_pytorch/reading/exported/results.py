"""Puts a model's result in a form that export knows, where it holds objects such as a cache of transformers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from gradkiln._pytorch.reading.plain import SYMBOLIC

_LEAVES = (torch.Tensor, *SYMBOLIC, int, float, str, type(None))


class Attributes(dict[str, Any]):
    """The public attributes of an object. Being registered, it is imported as a record."""


pytree.register_pytree_node(
    Attributes,
    lambda members: (list(members.values()), list(members)),
    lambda values, names: Attributes(zip(names, values, strict=True)),
)


def _is_known(tree: Any) -> bool:
    return all(isinstance(leaf, _LEAVES) for leaf in pytree.tree_leaves(tree))


def _opened(leaf: Any, outer: tuple[int, ...]) -> Any:
    """Return an object's items, or else those of its attributes that export can return, or else the object."""
    if isinstance(leaf, (*_LEAVES, bytes, torch.nn.Module)) or callable(leaf) or id(leaf) in outer:
        return leaf
    outer = (*outer, id(leaf))
    if isinstance(leaf, Iterable):
        # A cache with recurrent layers looks for keys and values in them.
        with contextlib.suppress(AttributeError):
            return exportable(tuple(leaf), outer)
    public = {name: exportable(x, outer) for name, x in getattr(leaf, "__dict__", {}).items() if name[0] != "_"}
    members = Attributes({name: x for name, x in public.items() if _is_known(x)})
    return members if members else leaf


def exportable(result: Any, outer: tuple[int, ...] = ()) -> Any:
    """Return a result with a tuple or a record for each unknown object. It lies within those whose ids are `outer`."""
    return result if _is_known(result) else pytree.tree_map(lambda leaf: _opened(leaf, outer), result)
