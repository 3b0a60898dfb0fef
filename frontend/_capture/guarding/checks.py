"""The guards that are loops or calls, instead of generated lines."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gradkiln._capture.guarding.watching.holders import item
from gradkiln._capture.guarding.watching.objects import is_same
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._core.modes import switched


def items_at(container: Any, keys: Sequence[Any]) -> Iterator[Any]:
    """Yield what a container has under some keys."""
    return (item(container, key) for key in keys)


def recall(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], grad_enabled: bool) -> Any:
    """Call a cached function as the trace did."""
    with switched(grad_enabled=grad_enabled):
        return function(*args, **kwargs)


class Unchanged:
    """Long runs of plain data, which must be the very objects that were traced. `ids` are those of all within them."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def part(self, objs: Sequence[Any], refs: Sequence[Ref]) -> Callable[[Iterable[Any]], bool]:
        """Return a test of whether an iterable gives `objs`, with all that was read of `refs` as it was."""
        self.ids.update(id(ref.obj) for ref in refs)
        types = [(ref.obj, type(ref.obj)) for ref in refs if ref.members]
        holders = [holder for ref in refs for holder in (*ref.holders(), ref.data, ref.randomness) if holder]

        def holds(found: Iterable[Any]) -> bool:
            if not all(is_same(now, before) for now, before in zip(found, objs, strict=True)):
                return False
            return all(type(obj) is cls for obj, cls in types) and all(holder.holds() for holder in holders)

        return holds
