"""Modules and layers, with PyTorch's names, parameters and initialisation."""

from gradkiln.nn import functional, init, utils
from gradkiln.nn._modules.containers import ModuleDict, ModuleList, Sequential
from gradkiln.nn._modules.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from gradkiln.nn._modules.linear import Embedding, Linear
from gradkiln.nn._modules.module import Module
from gradkiln.nn._modules.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from gradkiln.nn._modules.resampling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
    ReflectionPad2d,
    Upsample,
    ZeroPad2d,
)
from gradkiln.nn._modules.stateless import (
    GELU,
    CrossEntropyLoss,
    Dropout,
    Flatten,
    Identity,
    LeakyReLU,
    MSELoss,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from gradkiln.nn.parameter import Parameter

__all__ = [
    "GELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "ReLU",
    "ReflectionPad2d",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Upsample",
    "ZeroPad2d",
    "functional",
    "init",
    "utils",
]
