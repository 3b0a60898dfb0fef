"""Backward passes from several outputs, into `.grad` or into return values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradkiln._core.engine import run_backward
from gradkiln._core.frames import at_users_line
from gradkiln._core.tensors import clone_of
from gradkiln._ops import history
from gradkiln._ops.creation import zeros_like
from gradkiln._tensor import Tensor


def _listed(tensors: Any, count: int = 0) -> list[Any]:
    if tensors is None:
        return [None] * count
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


@at_users_line
def backward(
    tensors: Tensor | Iterable[Tensor],
    grad_tensors: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of the leaves, or of `inputs`."""
    outputs = _listed(tensors)
    history.accumulate_gradients(outputs, _listed(grad_tensors, len(outputs)), retain_graph, create_graph, inputs)


@at_users_line
def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Return the gradients of `outputs` for `inputs`, and leave `.grad` alone.

    An input that no gradient reaches is an error; it gets None with `allow_unused`, or zeros with `materialize_grads`.
    """
    if not only_inputs:
        raise NotImplementedError("only_inputs=False is not supported; use backward()")
    roots, wanted = _listed(outputs), _listed(inputs)
    seeds = _listed(grad_outputs, len(roots))
    grads = run_backward(roots, seeds, wanted, retain_graph, create_graph, accumulate=False)
    if None in grads and not (allow_unused or materialize_grads):
        raise RuntimeError(
            f"input {grads.index(None)} was not used in the graph; pass allow_unused=True if that is meant"
        )
    results: list[Tensor | None] = []
    for value, input in zip(grads, wanted, strict=True):
        if value is not None:
            results.append(clone_of(value.moved(str(input.device))))
        else:
            results.append(zeros_like(input, requires_grad=create_graph) if materialize_grads else None)
    return tuple(results)
