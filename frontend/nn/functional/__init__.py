"""The operations of neural networks as functions."""

from gradkiln._ops.pointwise import sigmoid, tanh
from gradkiln._ops.rearranging import pad
from gradkiln._ops.reductions import log_softmax, softmax
from gradkiln.nn.functional._activations import dropout, gelu, leaky_relu, leaky_relu_, relu, relu_, silu
from gradkiln.nn.functional._convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from gradkiln.nn.functional._linear import embedding, linear, scaled_dot_product_attention
from gradkiln.nn.functional._losses import cross_entropy, mse_loss
from gradkiln.nn.functional._normalization import batch_norm, layer_norm
from gradkiln.nn.functional._pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from gradkiln.nn.functional._resampling import interpolate

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "leaky_relu_",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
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
