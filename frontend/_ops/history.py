"""A tensor's gradient and history, as its methods expose them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

from gradkiln._core.engine import OUTER_HISTORY, run_backward, watched_edge
from gradkiln._core.frames import at_users_line
from gradkiln._core.impl import DERIVED, LEAF
from gradkiln._core.modes import modes
from gradkiln._core.pytorch import kind_of
from gradkiln._core.tape import tape_node
from gradkiln._core.tensors import TensorBase, impl_of, put_grad
from gradkiln._core.viewability import note_identity
from gradkiln.ir.layout import same_type

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


class RemovableHandle:
    """Removes a hook, when asked to or at the end of a `with` block."""

    def __init__(self, hooks: dict[Any, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self._key = hooks, object()
        hooks[self._key] = hook

    def remove(self) -> None:
        """Stop calling the hook."""
        self._hooks.pop(self._key, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def accumulate_gradients(
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Any,
) -> None:
    """Add the gradients of `outputs` to the `.grad` of the leaves, or of a tensor or several as `inputs`."""
    chosen = None
    if inputs is not None:
        chosen = [inputs] if isinstance(inputs, TensorBase) else list(inputs)
    for tensor in chosen or ():
        retain_grad(cast("Tensor", tensor))
    run_backward(outputs, grads, chosen, retain_graph, create_graph, accumulate=True)


@at_users_line
def backward(
    input: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Add the gradient of this tensor to the `.grad` of the leaves, or of `inputs`."""
    accumulate_gradients([input], [gradient], retain_graph, create_graph, inputs)


def clear_grads(params: Iterable[Tensor], set_to_none: bool) -> None:
    """Forget each gradient, or fill it with zeros."""
    for param in params:
        if set_to_none:
            param.grad = None  # without looking first, so that a trace does not depend on the old gradient
        elif param.grad is not None:
            if param.grad.requires_grad:
                impl_of(param.grad).restart(param.grad, False)
            param.grad.zero_()


def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    """Make this leaf collect gradients, or stop it."""
    impl = impl_of(input)
    if not impl.is_leaf and not requires_grad:
        raise RuntimeError("requires_grad can only be changed on leaf tensors; use detach()")
    if requires_grad and not impl.type.dtype.is_floating_point:
        raise RuntimeError(f"only floating-point tensors can require gradients, not {impl.type.dtype.name}")
    if bool(requires_grad) != (impl.view_base.edge is not None):
        if impl.storage.decoded:
            impl.storage.decoded.refuse("train")
        note_identity(input)
        impl.restart(input, requires_grad)
    return input


def set_grad(input: Tensor, grad: Tensor | None) -> None:
    """Store that very tensor as the gradient."""
    impl = impl_of(input)
    if grad is not None:
        if not isinstance(grad, TensorBase):
            raise TypeError(f"the grad of a {impl.type} tensor must be a Tensor or None, not {kind_of(grad)}")
        if grad is input:
            raise RuntimeError("a tensor cannot be assigned as its own grad")
        if not same_type(impl_of(grad).type, impl.type):
            raise RuntimeError(f"cannot assign a grad of type {impl_of(grad).type} to a tensor of type {impl.type}")
        if grad.is_cuda != input.is_cuda:
            raise RuntimeError(f"cannot assign a grad on {grad.device} to a tensor on {input.device}")
    put_grad(impl, grad)


def set_data(input: Tensor, data: Tensor) -> None:
    """Make the tensor a view of other memory, and keep its identity, gradient and history."""
    note_identity(input)
    impl, new = impl_of(input), impl_of(data)
    if impl.storage.decoded:
        impl.storage.decoded.refuse("set the data of")
    edge = impl.edge()
    role = LEAF if impl.is_leaf else DERIVED
    if edge is not None and not (
        same_type(new.type, impl.type) if role == DERIVED else new.type.dtype.is_floating_point
    ):
        raise RuntimeError(f"cannot set the data of a {impl.type} tensor that requires grad to one of type {new.type}")
    # Freeing the old storage may let another thread run, so that comes last.
    impl.layout, impl.storage = new.layout, new.storage
    impl.restart(input, edge is not None and role == LEAF)
    if edge is not None and role == DERIVED:
        impl.view_base.begin(edge)


def retain_grad(input: Tensor) -> None:
    """Make an intermediate result collect its gradient in `.grad`, as leaves do."""
    edge = watched_edge(input, "retain_grad()")
    if not impl_of(input).is_leaf:
        if modes.trace and tape_node(edge).op is OUTER_HISTORY:
            modes.trace.refuse(
                "retain_grad() is called on a tensor from outside the compiled function; call it outside"
            )
        if edge.index not in tape_node(edge).receivers:
            impl_of(input).require_own("call retain_grad() on")
            tape_node(edge).receivers[edge.index] = reference = weakref.ref(input)
            impl_of(input).view_base.retainers += (reference,)


def register_hook(input: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with this tensor's whole gradient in each backward pass. What it returns replaces the gradient."""
    edge = watched_edge(input, "register_hook()")
    if modes.trace and input._impl.trace is None and not impl_of(input).view_base.version:
        modes.trace.refuse("a hook is registered on a tensor from outside the compiled function; register it outside")
    impl_of(input).require_own("register a hook on")
    return RemovableHandle(tape_node(edge).hooks.setdefault(edge.index, {}), hook)
