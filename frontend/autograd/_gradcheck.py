"""Checks gradients against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln._ops.creation import tensor
from gradkiln._tensor import Tensor
from gradkiln.autograd._gradients import grad
from gradkiln.ir.types import F64, Array


class GradcheckError(RuntimeError):
    """A gradient disagrees with finite differences."""


def _floats(result: Any) -> list[Tensor]:
    outputs = result if isinstance(result, Sequence) else [result]
    return [output for output in outputs if isinstance(output, Tensor) and output.is_floating_point()]


def _numerical(evaluate: Callable[[], list[Tensor]], input: Tensor, outputs: list[Tensor], eps: float) -> list[Array]:
    """Return each output's Jacobian, with a row for each element of `input`."""
    jacobians = [np.zeros((input.numel(), output.numel())) for output in outputs]
    data = input.detach()
    for row, index in enumerate(np.ndindex(*input.shape)):
        original = data[index].item()
        try:
            for step in (eps, -eps):
                data[index] = original + step
                for jacobian, output in zip(jacobians, evaluate(), strict=True):
                    jacobian[row] += output.numpy(force=True).ravel().astype(np.float64) / (2 * step)
        finally:
            data[index] = original
    return jacobians


def _analytical(output: Tensor, input: Tensor) -> Array:
    jacobian = np.zeros((input.numel(), output.numel()))
    for column in range(output.numel() if output.requires_grad else 0):
        seed = tensor((np.arange(output.numel()) == column).reshape(output.shape), dtype=output.dtype)
        jacobian[:, column] = grad(output, input, seed, retain_graph=True, materialize_grads=True)[0].numpy().ravel()
    return jacobian


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Compare the Jacobians of `func`, for the `inputs` that require grad, with central differences."""
    arguments = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    tracked = {place: arg for place, arg in enumerate(arguments) if isinstance(arg, Tensor) and arg.requires_grad}
    if not tracked:
        raise ValueError("gradcheck expects at least one input tensor to require grad")
    if any(input.dtype is not F64 for input in tracked.values()):
        warnings.warn("an input of gradcheck is not float64, so the check is likely to fail", stacklevel=2)
    outputs = _floats(func(*arguments))
    # Outputs that were marked as not differentiable are left out, unless all of them lack a gradient.
    checked = [place for place, output in enumerate(outputs) if output.requires_grad] or range(len(outputs))
    for place, input in tracked.items():
        numerical = _numerical(lambda: _floats(func(*arguments)), input, outputs, eps)
        for number in checked:
            analytical = _analytical(outputs[number], input)
            if not np.allclose(analytical, numerical[number], rtol, atol):
                if not raise_exception:
                    return False
                raise GradcheckError(
                    f"Jacobian mismatch for output {number} with respect to input {place}\n"
                    f"numerical:\n{numerical[number]}\nanalytical:\n{analytical}"
                )
    return True
