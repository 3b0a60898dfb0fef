"""Modules and layers, with PyTorch's names, parameters and initialisation."""

from gradkiln.nn import functional, init, utils
from gradkiln.nn._modules.containers import ModuleDict, ModuleList, Sequential
from gradkiln.nn._modules.linear import Embedding, Linear
from gradkiln.nn._modules.module import Module
from gradkiln.nn._modules.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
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
    "BatchNorm1d",
    "BatchNorm2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MSELoss",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
    "init",
    "utils",
]
