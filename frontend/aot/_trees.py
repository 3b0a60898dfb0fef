"""Arguments and results as a structure, which an artifact stores, around tensors, which it does not."""

from __future__ import annotations

import collections
import functools
import json
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradkiln._core.pytorch import refuse_pytorch
from gradkiln._core.pytree import children, is_container, tree_map
from gradkiln._tensor import Tensor
from gradkiln.ir.printer import printable
from gradkiln.runtime.artifact.manifest import Tree
from gradkiln.runtime.artifact.validation import MAX_DEPTH

_PLAIN = (type(None), bool, int, float, str)


def _is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor | np.ndarray | np.generic)


def _members(obj: Any) -> tuple[Tree, dict[Any, Any]] | None:
    """Return the tree of a container without its items, and those by their key. A dataclass counts as a dict."""
    if not is_container(obj):
        return None
    members = children(obj)
    if isinstance(obj, tuple) and (fields := getattr(obj, "_fields", ())):
        tree = Tree("tuple", keys=tuple(map(json.dumps, fields)), text=type(obj).__name__)
        return tree, dict(zip(fields, members.values(), strict=True))
    if isinstance(obj, tuple | list):
        return Tree("tuple" if isinstance(obj, tuple) else "list"), members
    if all(type(key) in _PLAIN for key in members):
        return Tree("dict", keys=tuple(map(json.dumps, members))), members
    return None


def flatten(
    obj: Any, path: str, tensors: list[tuple[str, Any]], varies: Callable[[Any], bool] = lambda _: False, depth: int = 1
) -> Tree:
    """Return the structure of `obj`. Add to `tensors`, with its path, each tensor, array and number that `varies`."""
    if varies(obj) or _is_tensor(obj):
        tensors.append((printable(path), obj))
        return Tree("number" if varies(obj) else "tensor")
    if type(obj) in _PLAIN:
        return Tree("value", text=json.dumps(obj))
    if (members := _members(obj)) is None:
        refuse_pytorch(obj, path)
        raise TypeError(
            f"{path} is a {type(obj).__name__}, but an entry point takes and returns only tensors, numbers, strings, "
            "None, and tuples, lists, dicts and dataclasses of those"
        )
    if depth >= MAX_DEPTH:
        raise TypeError(f"{path} is nested over {MAX_DEPTH} deep")
    items = tuple(flatten(item, f"{path}.{key}", tensors, varies, depth + 1) for key, item in members[1].items())
    return Tree(members[0].kind, items, members[0].keys, members[0].text)


def with_tensors(obj: Any, tensors: Iterator[Any]) -> Any:
    """Return a copy of what `flatten` accepts, of the same classes, with the next of `tensors` in each place of one."""
    return tree_map(lambda leaf: next(tensors) if _is_tensor(leaf) else leaf, obj, copies_all=True)


def collect(tree: Tree, obj: Any, path: str, tensors: list[Any]) -> None:
    """Add what `obj` has in the places of the tree's tensors. All else must be as it was at export."""
    if tree.kind in ("tensor", "number"):
        tensors.append(obj)
    elif tree.kind == "value":
        if type(obj) not in _PLAIN or json.dumps(obj) != tree.text:
            raise ValueError(f"{path} was fixed at export as {json.loads(tree.text)!r}, but is {reprlib.repr(obj)}")
    else:
        keys = [*map(json.loads, tree.keys)] if tree.kind == "dict" else range(len(tree.items))
        given, members = _members(obj) or (tree, None)
        if tree.kind == given.kind == "tuple" and tree.keys and given.keys not in ((), tree.keys):
            raise TypeError(f"expected {path} to have the fields {[*map(json.loads, tree.keys)]}")
        members = dict(enumerate(obj)) if members is not None and given.kind != "dict" else members
        if members is None or members.keys() != set(keys):
            expected = f"a dict with the keys {keys}" if tree.kind == "dict" else f"a {tree.kind} of {len(keys)} items"
            raise TypeError(f"expected {path} to be {expected}")
        for key, item in zip(keys, tree.items, strict=True):
            collect(item, members[key], f"{path}[{key!r}]", tensors)


@functools.cache
def _named_tuple(name: str, keys: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    cls = make("Result", map(json.loads, keys), rename=True)
    cls.__name__ = name
    return cls


def unflatten(tree: Tree, tensors: Iterator[Any]) -> Any:
    """Return the structure with the next of `tensors` in each place of one."""
    if tree.kind == "tensor":
        return next(tensors)
    if tree.kind == "number":
        return next(tensors).item()
    if tree.kind == "value":
        return json.loads(tree.text)
    items = [unflatten(item, tensors) for item in tree.items]
    if tree.kind == "dict":
        return dict(zip(map(json.loads, tree.keys), items, strict=True))
    if tree.kind == "list":
        return items
    return _named_tuple(tree.text, tree.keys)(*items) if tree.keys else tuple(items)
