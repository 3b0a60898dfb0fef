"""A model's parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable

from gradkiln._core.pytorch import kind_of
from gradkiln._ops.rearranging import cat
from gradkiln._tensor import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """Return the elements of all parameters in one vector, through which gradients reach them."""
    return cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Make the parameters views of consecutive pieces of `vec`."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"expected a Tensor, but got {kind_of(vec)}")
    parameters = list(parameters)
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, piece in zip(parameters, vec.detach()[: sum(sizes)].split(sizes), strict=True):
        parameter.data = piece.view_as(parameter)
