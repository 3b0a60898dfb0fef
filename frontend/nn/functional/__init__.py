"""The operations of neural networks as functions."""

from gradkiln._ops.pointwise import sigmoid, tanh
from gradkiln._ops.rearranging import pad
from gradkiln._ops.reductions import log_softmax, softmax
from gradkiln.nn.functional._activations import dropout, gelu, leaky_relu, leaky_relu_, relu, relu_, silu
from gradkiln.nn.functional._linear import embedding, linear, scaled_dot_product_attention
from gradkiln.nn.functional._losses import cross_entropy, mse_loss
from gradkiln.nn.functional._normalization import batch_norm, layer_norm

__all__ = [
    "batch_norm",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "leaky_relu_",
    "linear",
    "log_softmax",
    "mse_loss",
    "pad",
    "relu",
    "relu_",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]
