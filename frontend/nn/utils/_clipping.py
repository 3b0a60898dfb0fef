"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Iterable

from gradkiln._core.grad_mode import no_grad
from gradkiln._ops.creation import tensor
from gradkiln._ops.indexing import require
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters) if p.grad is not None]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place so that their joint norm is at most `max_norm`. Return the norm before that."""
    grads = _gradients(parameters)
    if not grads:
        return tensor(0.0)
    total = stack([grad.norm(float(norm_type)) for grad in grads]).norm(float(norm_type))
    if error_if_nonfinite:
        require(total.isfinite(), "the total norm of the gradients is not finite, so they cannot be clipped")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(factor)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Limit each element of the gradients, in place, to the range from `-clip_value` to `clip_value`."""
    for grad in _gradients(parameters):
        grad.clamp_(-clip_value, clip_value)
