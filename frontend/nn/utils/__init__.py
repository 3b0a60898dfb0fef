"""Helpers for gradients, parameters and batches of sequences."""

from gradkiln.nn.utils import rnn
from gradkiln.nn.utils._clipping import clip_grad_norm_, clip_grad_value_
from gradkiln.nn.utils._reparametrizing import spectral_norm, weight_norm
from gradkiln.nn.utils._vectors import parameters_to_vector, vector_to_parameters

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "rnn",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]
