"""Whether a symbolic layout is contiguous, or can be viewed in another shape, where that depends on its sizes.

Each function makes the facts from which eager mode's answer follows, so that a "yes" is provable from then on.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable

from gradkiln._core.modes import modes
from gradkiln._core.tensors import TensorBase, fix_symbols, impl_of
from gradkiln.ir.layout import Layout, is_contiguous, reshape
from gradkiln.ir.sizes import Dim, deciding, holds, is_symbolic, refined
from gradkiln.ir.types import Shape

_ADVICE = "that decides whether the elements are contiguous, so clone() them with memory_format=contiguous_format"


def _moving_axes(layout: Layout) -> list[tuple[Dim, Dim]]:
    """Return the size and the stride of each axis that has several elements, and none if the layout is empty."""
    if any(holds(size == 0) for size in layout.shape):
        return []
    return [(size, stride) for size, stride in zip(layout.shape, layout.strides, strict=True) if size > 1]


@deciding(_ADVICE)
def decide_contiguous(layout: Layout) -> bool:
    """Whether the elements follow each other without gaps."""
    if is_contiguous(layout) or not is_symbolic(layout):
        return is_contiguous(refined(layout))
    extent: Dim = 1
    for size, stride in reversed(_moving_axes(layout)):
        if not holds(stride == extent):
            return False
        extent *= size
    if not is_contiguous(refined(layout)):
        fix_symbols(layout)
    return True


@deciding(_ADVICE)
def decide_viewable(layout: Layout, shape: Shape) -> bool:
    """Whether strides can give the elements another shape: whether no new axis spans a jump between two old ones."""
    if reshape(layout, shape) is not None or not is_symbolic((layout, shape)):
        return reshape(refined(layout), refined(shape)) is not None
    axes = _moving_axes(layout)
    new_ends = list(itertools.accumulate(shape, operator.mul))
    for count, ((_, outer), (size, inner)) in enumerate(itertools.pairwise(axes), 1):
        old_end = math.prod(size for size, _ in axes[:count])
        if not holds(outer == size * inner) and not any(holds(old_end == end) for end in new_ends):
            return False
    if reshape(refined(layout), refined(shape)) is None:
        fix_symbols((layout, shape))
    return True


def may_put_off(tensor: TensorBase, shape: Shape = ()) -> bool:
    """Whether an op that views a tensor if it can, and could not prove that it can, should copy and ask later."""
    impl = impl_of(tensor)
    return bool(modes.trace and is_symbolic((impl.layout, shape)) and not modes.trace.root.sizes.decides_views)


def put_off(source: TensorBase, copy: TensorBase, question: Callable[[], bool], *, itself: bool = False) -> None:
    """Note that `copy` should have been a view of `source`, or that `itself`, if the question says so.

    It is asked if that matters.
    """
    assert modes.trace is not None
    modes.trace.root.note_possible_view(impl_of(source).storage, impl_of(copy).storage, question)
    if itself:
        impl_of(copy).storage.possible_views.twins += impl_of(source), impl_of(copy)


def note_identity(tensor: TensorBase) -> None:
    """Note that an op concerns a tensor as an object, and would concern any other name for it too."""
    if modes.trace and (views := impl_of(tensor).storage.possible_views):
        views.note_identity(impl_of(tensor))
