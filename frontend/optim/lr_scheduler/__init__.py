"""Schedules of the learning rate. Call their `step()` outside the compiled function."""

from gradkiln.optim.lr_scheduler._base import LRScheduler
from gradkiln.optim.lr_scheduler._combined import ChainedScheduler, SequentialLR
from gradkiln.optim.lr_scheduler._cycles import CosineAnnealingLR, CosineAnnealingWarmRestarts, OneCycleLR
from gradkiln.optim.lr_scheduler._factors import (
    ConstantLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from gradkiln.optim.lr_scheduler._plateau import ReduceLROnPlateau

# The name by which many programs still subclass it.
_LRScheduler = LRScheduler

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
