"""ATen's backward ops from gradkiln's own derivatives, so that each gradient has one formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._core.engine import run_backward
from gradkiln._core.grad_mode import GradMode
from gradkiln._core.modes import modes
from gradkiln._core.recorder import Operand
from gradkiln._core.tape import link
from gradkiln._core.tensors import clone_of, impl_of, read, wrap
from gradkiln._ops.creation import zeros_like
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Value
from gradkiln.ir.op import Backward
from gradkiln.ir.ops import OPS


def _with_own_history(tensor: Tensor) -> Tensor:
    """Return the same elements, with an edge that only what is computed from the result leads to."""
    x = read(tensor)
    edge = link("copy", x.edge or Value(x.type), x.type, why="")
    return wrap(Operand(x.data, x.type, edge), impl_of(tensor).layout)


def pulled_back(forward: Callable[..., Any], grad: Tensor | Sequence[Tensor], *inputs: Tensor) -> list[Tensor]:
    """Return the gradients of `inputs`, from those of the results of `forward(*inputs)`.

    The forward pass is recorded again, but what its VJPs do not read is dead code.
    """
    grads = [grad] if isinstance(grad, Tensor) else grad
    is_differentiated = modes.grad_enabled and any(tensor.requires_grad for tensor in (*grads, *inputs))
    with GradMode(True, inference=False):
        sources = list(map(_with_own_history, inputs))
        results = [forward(*sources)] if isinstance(grad, Tensor) else forward(*sources)
        found = run_backward(results, grads, sources, None, is_differentiated, accumulate=False)
    return [
        zeros_like(input) if gradient is None else clone_of(gradient, impl_of(input).layout)
        for gradient, input in zip(found, inputs, strict=True)
    ]


def backward_of(forward: Callable[..., Any]) -> Callable[..., Tensor]:
    """Return the backward op that takes a gradient and then the arguments of `forward`, for the first of those."""

    def backward(grad: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return pulled_back(lambda x: forward(x, *args, **kwargs), grad, input)[0]

    return backward


def gradient_from_results(op: str, grad: Operand, *results: Operand, **attrs: Any) -> Operand:
    """Apply the VJP of an IR op of one operand, which reads only the results. `grad` is that of the first."""
    vjp = OPS[op].vjp
    assert vjp is not None
    grads = [grad, *(None for _ in results[1:])]
    (gradient,) = vjp.rule(Backward(grads, [None], results, [grad.type], [True], attrs))
    assert isinstance(gradient, Operand)
    return gradient
