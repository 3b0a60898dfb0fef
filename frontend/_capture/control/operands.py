"""As in PyTorch, each operand of `cond` gets a gradient, of zeros if the branch that runs does not use it.

So whether its `.grad` is None does not depend on the predicate, which compiled code could not follow.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln._core.modes import modes
from gradkiln._core.pytree import tree_map
from gradkiln._core.recorder import Operand
from gradkiln._core.tape import TapeNode
from gradkiln._core.tensors import impl_of
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Value
from gradkiln.ir.op import VJP, Backward, opaque_op


def _with_zeros(step: Backward) -> list[Operand | None]:
    some, count = next(filter(None, step.grads)), len(step.grads)
    pairs = zip(step.types[count:], step.needed[count:], strict=True)
    return [*step.grads, *(some.create("absent", type) if is_needed else None for type, is_needed in pairs)]


_DEPENDING = opaque_op("cond", VJP(_with_zeros))


def edges_in(operands: Any) -> list[Value]:
    """Return the history of the tensors in some containers."""
    edges: list[Value] = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and (edge := impl_of(leaf).edge()):
            edges.append(edge)
        return leaf

    if modes.grad_enabled:
        tree_map(note, operands)
    return edges


def depend_on(results: Sequence[Tensor], edges: Sequence[Value]) -> None:
    """Have a gradient of any of some new tensors send zeros along the `edges` too."""
    impls = [impl for impl in map(impl_of, results) if impl.type.dtype.is_floating_point] if edges else []
    if impls:
        own = [impl.edge() or Value(impl.type) for impl in impls]
        node = TapeNode(_DEPENDING, [*own, *edges], {}, [impl.type for impl in impls])
        for index, impl in enumerate(impls):
            impl.view_base.begin(node.edge(index))
