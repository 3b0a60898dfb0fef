"""How arguments and results are nested."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from gradkiln._core.pytorch import kind_of
from gradkiln._core.pytree import children
from gradkiln._ops.arguments import Size
from gradkiln._pytorch.exported.containers import Record, named_tuple


@dataclasses.dataclass(frozen=True)
class Branch:
    """A container, whose `items` lie at `keys`. `name` is its class's, and `absent` has the fields that are None."""

    kind: Literal["tuple", "list", "dict", "size", "named tuple", "record"]
    keys: tuple[Any, ...]
    items: tuple[Tree, ...]
    name: str = ""
    absent: tuple[str, ...] = ()

    def path_to(self, key: Any, path: str) -> str:
        """Return how Python spells an item of the container at `path`."""
        return f"{path}.{key}" if self.kind in ("named tuple", "record") else f"{path}[{key!r}]"


# A leaf is its place among all the leaves.
Tree = int | Branch


def leaf_paths(tree: Tree, path: str) -> Iterator[str]:
    """Yield the path of each leaf."""
    if isinstance(tree, int):
        yield path
    else:
        for key, item in zip(tree.keys, tree.items, strict=True):
            yield from leaf_paths(item, tree.path_to(key, path))


def unflatten(tree: Tree, leaves: Sequence[Any]) -> Any:
    """Return the structure around some leaves."""
    if isinstance(tree, int):
        return leaves[tree]
    items = [unflatten(item, leaves) for item in tree.items]
    if tree.kind == "named tuple":
        return named_tuple(tree.name, tree.keys, items)
    if tree.kind in ("dict", "record"):
        members = dict(zip(tree.keys, items, strict=True))
        return members if tree.kind == "dict" else Record(members, tree.name, tree.absent)
    return {"tuple": tuple, "list": list, "size": Size}[tree.kind](items)


def _members(tree: Branch, obj: Any) -> Mapping[Any, Any] | None:
    """Return what an argument holds, by the keys that the branch should have."""
    if isinstance(obj, Mapping) or dataclasses.is_dataclass(obj):
        given = {key: x for key, x in children(obj).items() if x is not None or key not in tree.absent}
        return None if tree.kind in ("tuple", "list", "size") else given
    if tree.kind == "named tuple" and hasattr(obj, "_fields"):
        return dict(zip(obj._fields, obj, strict=True))
    if isinstance(obj, tuple | list):
        return dict(zip(tree.keys, obj, strict=True)) if tree.kind != "dict" and len(obj) == len(tree.keys) else None
    return None


def flatten(tree: Tree, obj: Any, path: str) -> Iterator[Any]:
    """Yield the leaves of an argument, which must be nested as `tree` is."""
    if isinstance(tree, int):
        yield obj
        return
    members = _members(tree, obj)
    if members is None or members.keys() != set(tree.keys):
        has_keys = tree.kind in ("dict", "record", "named tuple")
        expected = f"a dict with the keys {list(tree.keys)}" if has_keys else f"a sequence of {len(tree.keys)}"
        contents = f" of {len(obj)}" if isinstance(obj, tuple | list) else ""
        given = f"the keys {list(members)}" if members else kind_of(obj) + contents
        raise TypeError(f"expected {path} to be {expected}, as at export, but got {given}")
    for key, item in zip(tree.keys, tree.items, strict=True):
        yield from flatten(item, members[key], tree.path_to(key, path))
