"""Ops whose gradient the user writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln._core.grad_mode import no_grad
from gradkiln._core.modes import modes, open_body
from gradkiln._core.pytorch import kind_of
from gradkiln._core.recorder import Operand
from gradkiln._core.tape import TapeNode
from gradkiln._core.tensors import check_writable, clone_of, detached, impl_of, read, record_write
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Value
from gradkiln.ir.layout import broadcasts_to
from gradkiln.ir.op import VJP, Backward, opaque_op
from gradkiln.ir.types import TensorType


class FunctionCtx:
    """What `forward` hands to `backward`. Other attributes may be set freely."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: tuple[Any, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors, as they are when `forward` ends, for `saved_tensors`."""
        for tensor in tensors:
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(f"save_for_backward can only save tensors, but got {kind_of(tensor)}")
        self._saved = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """The tensors given to `save_for_backward`."""
        return self._saved

    def mark_dirty(self, *args: Tensor) -> None:
        """Declare inputs that `forward` changes in place, and returns."""
        self._dirty = args

    def mark_non_differentiable(self, *args: Tensor) -> None:
        """Declare outputs through which no gradient flows."""
        self._constant = args

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros (the default) or None for an output that received no gradient."""
        self._materialize = value


def _fitted(name: str, position: int, grad: Any, type: TensorType) -> Operand:
    """Return a gradient in its input's type, summed over any dimensions along which that was broadcast."""
    value = read(grad)
    added = len(value.shape) - len(type.shape)
    if not broadcasts_to(type.shape, value.shape):
        raise RuntimeError(f"{name}.backward returned {value.type} at index {position}, for an input of type {type}")
    axes = [axis for axis in range(len(value.shape)) if axis < added or type.shape[axis - added] == 1]
    return value.sum(axes).reshape(type.shape).cast(type.dtype)


def _as_tensor(value: Operand | None) -> Tensor | None:
    return None if value is None else clone_of(value)


def _is_of_a_body(obj: object) -> bool:
    """Whether this is a traced tensor whose memory a branch or a loop has made."""
    return isinstance(obj, Tensor) and impl_of(obj).storage.body is not None


def _set_attributes(ctx: FunctionCtx, names: Sequence[str], tensors: Sequence[Tensor | None] = ()) -> None:
    """Give some attributes the first `tensors`, or else None."""
    for place, name in enumerate(names):
        setattr(ctx, name, tensors[place] if tensors else None)


def _call_backward(step: Backward) -> list[Operand | None]:
    """The VJP of a custom function, which calls the user's `backward`."""
    name = step.attrs["name"]
    backward, ctx = step.attrs["callbacks"]
    # For each argument and each result of `forward`, whether it was a tensor.
    inputs, outputs = step.attrs["inputs"], step.attrs["outputs"]
    grads = iter(step.grads)
    arguments = [_as_tensor(next(grads)) if is_tensor else None for is_tensor in outputs]
    names, saved = step.attrs["attributes"], tuple(map(_as_tensor, step.results[len(step.grads) :]))
    ctx._saved = saved[len(names) :]
    _set_attributes(ctx, names, saved)
    try:
        returned = backward(ctx, *arguments)
    finally:
        ctx._saved = ()
        _set_attributes(ctx, names)
    results = returned if isinstance(returned, tuple) else (returned,)
    if len(results) < len(inputs) or any(extra is not None for extra in results[len(inputs) :]):
        raise RuntimeError(f"{name}.backward returned {len(results)} gradients for {len(inputs)} inputs")
    if any(result is not None and not is_tensor for result, is_tensor in zip(results, inputs, strict=False)):
        raise RuntimeError(f"{name}.backward returned a gradient for an input that is not a tensor")
    positions = [position for position, is_tensor in enumerate(inputs) if is_tensor]
    return [
        _fitted(name, position, results[position], type) if needed and results[position] is not None else None
        for position, type, needed in zip(positions, step.types, step.needed, strict=True)
    ]


def _among(tensor: Any, tensors: Sequence[Any]) -> bool:
    return any(tensor is other for other in tensors)


def _attach(output: Tensor, edge: Value, ctx: FunctionCtx, inputs: Sequence[Tensor]) -> Tensor:
    """Return the tensor that stands for `output`, with `edge` as its history."""
    if _among(output, ctx._constant) or not output.dtype.is_floating_point:
        return output.detach() if output.requires_grad else output
    if _among(output, ctx._dirty):
        check_writable(impl_of(output))
        record_write(output, edge)
        return output
    # An output that shared an input's memory could be written without the input's history knowing.
    shares = any(impl_of(output).storage is impl_of(input).storage for input in inputs)
    result = detached(output).clone() if shares else detached(output)
    impl_of(result).view_base.begin(edge)
    return result


class Function:
    """Subclass this with static methods `forward(ctx, *inputs)` and `backward(ctx, *grads)`, and call `apply`.

    With a static `setup_context(ctx, inputs, output)`, `forward` takes no `ctx`.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. No history is recorded meanwhile."""
        raise NotImplementedError("a custom Function must define forward")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """Return a gradient, or None, for each input."""
        raise NotImplementedError("a custom Function must define backward to be differentiated")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Run `forward`, and record `backward` as its gradient."""
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        edges = [impl_of(input).edge() if modes.grad_enabled else None for input in inputs]
        ctx = FunctionCtx(tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args))
        with no_grad():
            if setup_context := getattr(cls, "setup_context", None):
                returned = cls.forward(*args)
                setup_context(ctx, args, returned)
            else:
                returned = cls.forward(ctx, *args)
        if not any(edges):
            return returned
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        places = [place for place, output in enumerate(outputs) if isinstance(output, Tensor)]
        if not all(_among(dirty, inputs) and _among(dirty, outputs) for dirty in ctx._dirty):
            raise RuntimeError("a tensor given to mark_dirty must be both an input and an output")
        op = opaque_op(f"{cls.__name__}Backward", VJP(_call_backward, needs_every_gradient=ctx._materialize))
        # The backward pass of a branch or a loop is another graph, which only saved values reach.
        attributes = {name: x for name, x in vars(ctx).items() if _is_of_a_body(x)} if open_body() else {}
        ctx._saved = (*attributes.values(), *ctx._saved)
        _set_attributes(ctx, tuple(attributes))
        attrs = {
            "attributes": tuple(attributes),
            "name": cls.__name__,
            "callbacks": (cls.backward, ctx),
            "inputs": tuple(isinstance(arg, Tensor) for arg in args),
            "outputs": tuple(isinstance(output, Tensor) for output in outputs),
        }
        sources = [edge or Value(impl_of(input).type) for edge, input in zip(edges, inputs, strict=True)]
        node = TapeNode(op, sources, attrs, [impl_of(outputs[place]).type for place in places])
        # The index among the node's results of each output, in case `forward` has saved it.
        own: dict[int, int] = {}
        for index, place in enumerate(places):
            original = outputs[place]
            outputs[place] = _attach(original, node.edge(index), ctx, inputs)
            if outputs[place].requires_grad and (_among(original, ctx._dirty) or not _among(original, inputs)):
                own[id(original)] = index
        if ctx._saved:
            extra = [t if t is None else read(t).saved(own.get(id(t), impl_of(t).edge())) for t in ctx._saved]
            node.saved = [*[None] * (len(inputs) + len(places)), *extra]
        ctx._saved = ctx._dirty = ctx._constant = ()
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]
