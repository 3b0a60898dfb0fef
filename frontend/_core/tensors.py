"""The four things that every op does to tensors: read one, make one, view one, and write to one."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from gradkiln._backend.devices import backend_of, on_host
from gradkiln._core.data_sizes import size_from
from gradkiln._core.decoded import RoundingWeight
from gradkiln._core.impl import CUT_OFF, LEAF, UNREAD, TensorImpl, Undecided, compact, escaped_error
from gradkiln._core.modes import GradUse, modes, open_body, refuse_nan_search
from gradkiln._core.pytorch import kind_of
from gradkiln._core.recorder import Operand, converted
from gradkiln._core.tape import link, tape_node
from gradkiln.ir.graph import Value
from gradkiln.ir.layout import Layout, dense, may_repeat, memory_order
from gradkiln.ir.sizes import Dim, at_hints, expect, holds, refined, size_of, symbols_of
from gradkiln.ir.types import F32, I64, Array, DType, Shape, TensorType
from gradkiln.runtime.storage import CPU

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


class TensorBase:
    """The part of `Tensor` that ops need. `Tensor` itself is assembled from the ops, and so comes after them."""

    __slots__ = ("__dict__", "__weakref__", "_impl")
    _impl: TensorImpl
    _concrete: ClassVar[type[Tensor]]


def new_tensor(impl: TensorImpl, cls: type[Tensor] | None = None) -> Tensor:
    """Return a tensor object for `impl`."""
    tensor = object.__new__(cls or TensorBase._concrete)
    tensor._impl = impl
    return tensor


def impl_of(tensor: TensorBase) -> TensorImpl:
    """Return the inside of a tensor or, while tracing, its stand-in."""
    try:
        impl = tensor._impl
    except AttributeError:
        raise TypeError(f"expected a Tensor, but got {kind_of(tensor)}") from None
    trace = modes.trace
    if impl.trace is trace:
        return impl
    if trace is None:
        raise escaped_error()
    inside: TensorImpl = trace.root.inside(tensor)
    return inside


def shape_of(tensor: TensorBase) -> Shape:
    """Return the tensor's sizes as the IR has them. `Tensor.shape` gives them as users do."""
    return impl_of(tensor).layout.shape


def element_type(tensor: TensorBase) -> DType:
    """Return the tensor's dtype. Unlike the attribute, which other libraries' tensors have too, this refuses those."""
    dtype: DType = impl_of(tensor).storage.dtype
    return dtype


def for_user(impl: TensorImpl, sizes: Shape) -> Shape:
    """Return some sizes of a tensor as numbers that a user's code can be given."""
    return sizes if impl.trace is None else impl.trace.scalars.for_user(sizes)


def as_dim(number: Any) -> Dim:
    """Return an integer argument as a size of the IR. Unlike `operator.index`, this keeps a symbolic one symbolic.

    In a trace a tensor gives a size from data, which cannot be negative.
    """
    if type(number) is not int and modes.trace and (size := modes.trace.root.scalars.size_of(number)) is not None:
        return size
    if modes.trace and isinstance(number, TensorBase):
        return size_from(index_of(number))
    return operator.index(number)


def index_of(tensor: TensorBase) -> Operand:
    """Return a tensor that stands for an integer as an `i64[]`."""
    x = read(tensor)
    if x.dtype.is_floating_point or not expect(x.type.numel == 1):
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return x.cast(I64).reshape(())


def fix_symbols(value: object) -> None:
    """Have each symbol in a size, or in nested tuples, keep its traced value."""
    for symbol in sorted(symbols_of(value), key=str):
        operator.index(size_of(symbol))


def read(tensor: TensorBase) -> Operand:
    """Return the tensor's present value."""
    impl = impl_of(tensor)
    type, decoded, edge = impl.type, impl.storage.decoded, impl.edge() if modes.grad_enabled else None
    if not type.dtype.is_narrow:
        data = impl.storage.read(impl.layout)
    elif decoded and decoded.unrounded:
        data = decoded.unrounded.read(impl.layout)
    else:
        data = converted(impl.storage.read(impl.layout), type, F32)
    operand = (
        RoundingWeight(data, type, edge, decoded.group) if decoded and decoded.group else Operand(data, type, edge)
    )
    operand.needs_cpu = bool(type.shape) and impl.storage.device == CPU
    return operand


def array_of(tensor: TensorBase, what: str, instead: str) -> Array:
    """Return the tensor's elements, in their own memory if on the CPU. A trace is told what to write `instead`."""
    if modes.trace is not None:
        modes.trace.refuse(f"{what} needs a tensor's data, which is not known while compiling; {instead}")
    impl = impl_of(tensor)
    return on_host(impl.storage.read(impl.layout))


def wrap(operand: Operand, like: Layout | None = None) -> Tensor:
    """Return a tensor with new storage, whose axes lie in memory in row-major order or as those of `like` do."""
    trace = modes.trace.root if modes.trace else None
    edge, type = operand.edge, operand.type
    layout, arranged = dense(type.shape), Operand(operand.data, type)
    if like is not None and like != layout:
        layout = compact(like)
        arranged = arranged.permute(memory_order(layout))
    data = arranged.stored()
    if trace is not None:
        storage = trace.storage(data)
    else:
        backend = backend_of(data)
        storage = backend.storage(backend.contiguous(data) if operand.fresh else backend.copy(data), type.dtype)
        if modes.nans:
            refuse_nan_search(backend.device)
            modes.nans.stored(data, storage.array)
    impl = TensorImpl.new_base(storage, layout, trace)
    if edge is not None:
        # Data that another tensor holds comes with that tensor's edge, which hooks must be able to tell apart.
        impl.view_base.begin(edge if operand.fresh else link("copy", edge, type, why=""))
    return new_tensor(impl)


def clone_of(operand: Operand, like: Layout | None = None) -> Tensor:
    """Wrap an operand that may be used again."""
    return wrap(Operand(operand.data, operand.type, operand.edge), like)


def detached(tensor: TensorBase, cls: type[Tensor] | None = None) -> Tensor:
    """Return a tensor that shares the memory, and has no history in common with it."""
    impl = impl_of(tensor)
    return new_tensor(TensorImpl.new_base(impl.storage, impl.layout, impl.trace), cls)


def view_of(
    tensor: TensorBase, transform: Callable[[Layout], Layout | None], edge: Value | None = None
) -> Tensor | None:
    """Return the view that `transform` makes of each of the tensor's layouts, or None if it cannot."""
    impl = impl_of(tensor)
    layout = transform(impl.layout)
    place = layout if impl.place is impl.layout else transform(impl.place)
    if layout is None or place is None:
        return None
    parent = impl.edge()
    if impl.view_base.role == CUT_OFF or (parent is not None and not modes.grad_enabled):
        return new_tensor(TensorImpl.new_base(impl.storage, layout, impl.trace, CUT_OFF))
    view = TensorImpl(impl.storage, layout, impl.view_base, place, True, impl.trace)
    if parent is not None:
        type = TensorType(parent.type.dtype, layout.shape)
        view.set_edge(edge or link("view", parent, type, layout=transform(dense(impl.layout.shape))))
    return new_tensor(view)


def check_writable(impl: TensorImpl) -> None:
    """Refuse a write with history where there is no history to extend."""
    if impl.view_base.role == LEAF:
        what = "a view of a leaf tensor" if impl.is_view else "a leaf tensor"
        raise RuntimeError(f"{what} that requires grad is being used in an in-place operation; use no_grad()")
    if impl.view_base.role == CUT_OFF:
        raise RuntimeError("a view that was created under no_grad() is being modified in place with grad mode enabled")


def record_write(tensor: TensorBase, edge: Value, *, from_old: bool = True) -> None:
    """Make `edge` the history of the tensor's elements, for all views of its base. Retained gradients follow."""
    impl = impl_of(tensor)
    members = [impl_of(member) for reference in impl.view_base.retainers if (member := reference()) is not None]
    retained = [(member, old) for member in members if member.view_base is impl.view_base and (old := member.edge())]
    if body := open_body():
        body.extend_history(impl.view_base)
    impl.view_base.write(impl.place, edge, from_old=from_old)
    for member, old in retained:
        if (new := member.edge()) and (receiver := tape_node(old).receivers.pop(old.index, None)):
            tape_node(new).receivers[new.index] = receiver


def _rule_out_repeats(layout: Layout) -> bool:
    """If no two elements share a place in the traced call, make the facts that keep it so, and return True."""
    if may_repeat(at_hints(layout)):
        return False
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if stride == 0:
            holds(size <= 1)
    if may_repeat(refined(layout)):
        fix_symbols(layout)
    return True


def write(tensor: TensorBase, value: Operand, *, from_old: bool = True) -> None:
    """Replace the tensor's elements by a value of its type, which is normally computed `from_old` ones."""
    impl = impl_of(tensor)
    view_base = impl.view_base
    if impl.storage.decoded:
        impl.storage.decoded.refuse("write to")
    if may_repeat(impl.layout) and not _rule_out_repeats(impl.layout):
        raise RuntimeError("cannot write to a tensor in which several elements share one memory location; clone() it")
    tracked = modes.grad_enabled and (value.edge is not None or view_base.edge is not None or view_base.role == CUT_OFF)
    if tracked:
        check_writable(impl)
    value = value.moved(impl.storage.device)
    data = value.stored()
    if modes.nans and not modes.trace:
        modes.nans.stored(data, impl.storage.read(impl.layout))
    impl.storage.write(impl.layout, data)
    if tracked:
        record_write(tensor, value.edge or Value(value.type), from_old=from_old)


def grad_of(impl: TensorImpl, *, to_add: bool = False) -> Any:
    """Return a tensor's `.grad`."""
    if (trace := impl.trace) is None:
        return impl.grad
    if impl.grad is UNREAD:
        impl.grad = trace.read_grad(impl, to_add=to_add)
    if type(impl.grad) is Undecided:
        trace.refuse(impl.grad.problem)
    if trace.body:
        trace.body.use_grad(impl, GradUse.ADD if to_add else GradUse.LOOK)
    return impl.grad


def put_grad(impl: TensorImpl, grad: Any) -> None:
    """Set a tensor's `.grad`."""
    if body := open_body():
        body.use_grad(impl, GradUse.SET)
    impl.grad = grad
