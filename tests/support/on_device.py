"""Runs code that was written for the CPU on the CUDA device."""

from comparing import tensors_in

import gradkiln as gk


def fetched(value):
    """Return a nested result on the CPU."""
    if isinstance(value, dict):
        return {key: fetched(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [fetched(item) for item in value]
    return value.detach().cpu() if isinstance(value, gk.Tensor) else value


def from_device(value):
    """Return a nested result on the CPU, once it is known that all of it was on the device."""
    assert all(tensor.is_cuda for tensor in tensors_in(value))
    return fetched(value)


def with_gradients(function, *tensors):
    """Return the results, and the gradients of a weighted sum of them."""
    results, leaves = tensors_in(function(*tensors)), [tensor for tensor in tensors if tensor.requires_grad]
    terms = [(r * gk.arange(r.numel(), device=r.device).cos().view(r.shape)).sum() for r in results if r.requires_grad]
    return results, gk.autograd.grad(sum(terms), leaves, materialize_grads=True) if terms else []
