"""Weights that are computed from other parameters before each call."""

from __future__ import annotations

from typing import Any, TypeVar

from gradkiln._core.grad_mode import no_grad
from gradkiln._ops.random import randn
from gradkiln._tensor import Tensor
from gradkiln.nn._modules.module import Module
from gradkiln.nn.functional import normalize
from gradkiln.nn.parameter import Parameter

_M = TypeVar("_M", bound=Module)


def _length(weight: Tensor, dim: int | None) -> Tensor:
    """Return the norm over every dimension but `dim`."""
    if dim is None or dim == -1:
        return weight.norm()
    others = [axis for axis in range(weight.ndim) if axis != dim % weight.ndim]
    return weight.norm(2, others, keepdim=True) if others else weight.abs()


class _WeightNorm:
    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, dim

    def __call__(self, module: Module, inputs: Any) -> None:
        length, direction = getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v")
        setattr(module, self.name, direction * (length / _length(direction, self.dim)))


def weight_norm(module: _M, name: str = "weight", dim: int | None = 0) -> _M:
    """Replace a parameter by its length, `name_g`, and its direction, `name_v`."""
    weight = module.get_parameter(name).detach()
    hook = _WeightNorm(name, dim)
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(_length(weight, dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    module.register_forward_pre_hook(hook)
    hook(module, ())
    return module


class _SpectralNorm:
    def __init__(self, name: str, iterations: int, eps: float, dim: int) -> None:
        self.name = name
        self.iterations = iterations
        self.eps = eps
        self.dim = dim

    def matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).reshape(weight.shape[self.dim], -1)

    def __call__(self, module: Module, inputs: Any) -> None:
        weight, u, v = (getattr(module, f"{self.name}_{part}") for part in ("orig", "u", "v"))
        matrix = self.matrix(weight)
        # Unlike `@`, these products keep their precision within autocast.
        with no_grad():
            for _ in range(self.iterations if module.training else 0):
                v.copy_(normalize(matrix.T.mv(u), dim=0, eps=self.eps))
                u.copy_(normalize(matrix.mv(v), dim=0, eps=self.eps))
        setattr(module, self.name, weight / u.dot(matrix.mv(v)))


def spectral_norm(
    module: _M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> _M:
    """Divide a parameter, kept as `name_orig`, by its largest singular value, which each training call refines."""
    if n_power_iterations < 1:
        raise ValueError(f"n_power_iterations must be positive, but is {n_power_iterations}")
    weight = module.get_parameter(name)
    if dim is None:
        dim = 1 if getattr(module, "transposed", False) else 0
    hook = _SpectralNorm(name, n_power_iterations, eps, dim)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    setattr(module, name, weight.detach())
    for part, size in zip("uv", hook.matrix(weight).shape, strict=True):
        vector = randn(size, dtype=weight.dtype, device=weight.device)
        module.register_buffer(f"{name}_{part}", normalize(vector, dim=0, eps=eps))
    module.register_forward_pre_hook(hook)
    return module
