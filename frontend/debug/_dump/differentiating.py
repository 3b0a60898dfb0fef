"""Gives a forward function its backward pass, for a dump."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._core.grad_mode import enable_grad
from gradkiln._core.modes import CompileError, modes, switched
from gradkiln._core.tensors import impl_of
from gradkiln._ops.creation import zeros
from gradkiln._tensor import Tensor
from gradkiln.aot._trees import flatten, with_tensors
from gradkiln.autograd import backward
from gradkiln.ir.sizes import at_hints


def _tensors_in(obj: Any, path: str) -> list[tuple[str, Tensor]]:
    found: list[tuple[str, Any]] = []
    flatten(obj, path, found)
    return found


def _seed(path: str, output: Tensor) -> Tensor:
    """Return the gradient of an output. It is made outside the trace, so that it becomes an input of the graph."""
    trace, (dtype, shape) = modes.trace, impl_of(output).type
    assert trace is not None
    with switched(trace=None):
        seed = zeros(at_hints(shape), dtype=dtype)
        seed.name = f"{path}@GRAD"
    trace.root.sizes.expect(seed, shape)
    return seed


def with_backward(function: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    """Return a function that also sends gradients from the results to the parameters and the float `examples`."""
    tensors = [tensor for _, tensor in _tensors_in(list(examples), "args")]
    for example in tensors:
        example.requires_grad_(example.is_floating_point())

    @functools.wraps(function, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        with enable_grad():
            # The function may write to its arguments, which it could not if they were the leaves.
            copies = iter([example.clone() for example in tensors])
            args, kwargs = with_tensors((args, kwargs), copies)
            outputs = _tensors_in(function(*args, **kwargs), "output")
        if getattr(modes.trace, "forward", None) is not None:
            raise CompileError("the function has a backward pass of its own; leave out --backward")
        tracked = [(path, output) for path, output in outputs if output.requires_grad]
        if not tracked:
            raise CompileError("--backward needs a result that depends on a parameter or on a float input")
        backward([output for _, output in tracked], [_seed(*pair) for pair in tracked])
        return [output.detach() for _, output in outputs]

    return both
