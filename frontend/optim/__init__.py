"""Optimizers. Their numeric settings are run-time inputs of a compiled step, so a schedule causes no retrace."""

from gradkiln.optim import lr_scheduler
from gradkiln.optim._adam import Adam, AdamW
from gradkiln.optim._adaptive import Adadelta, Adagrad, RMSprop
from gradkiln.optim._optimizer import Optimizer
from gradkiln.optim._sgd import SGD

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
