"""Names the values of a traced graph after the user's tensors, for dumps and messages."""

from __future__ import annotations

from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._core.modules import ModuleBase, named_tensors
from gradkiln._tensor import Tensor


def name_values(trace: WatchedTrace) -> None:
    """Call tensors by the names that they were given, or their paths in a module, or else where they were found."""
    names: dict[int, str] = {}
    for ref in trace.state.refs.values():
        if isinstance(ref.obj, ModuleBase):
            for name, tensor in named_tensors(ref.obj):
                names.setdefault(id(tensor), name)

    def name_of(tensor: Tensor) -> str | None:
        ref = trace.state.refs.get(id(tensor))
        name = vars(tensor).get("name") or names.get(id(tensor)) or (ref and ref.path)
        return str(name) if name else None

    for shadow in trace.shadows.values():
        if shadow.reads_grad and shadow.tensor._impl.grad is not None:
            names[id(shadow.tensor._impl.grad)] = f"{name_of(shadow.tensor)}@GRAD"
    for shadow in trace.shadows.values():
        if shadow.window.initial:
            shadow.window.initial.name = name_of(shadow.tensor)
    for tensor, value in trace.gradients:
        if value.node and (owner := name_of(tensor)):
            value.name = f"{owner}@GRAD"
