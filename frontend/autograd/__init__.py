"""Differentiation beyond `Tensor.backward`."""

from gradkiln.autograd._anomaly import detect_anomaly, set_detect_anomaly
from gradkiln.autograd._function import Function
from gradkiln.autograd._gradcheck import GradcheckError, gradcheck
from gradkiln.autograd._gradients import backward, grad
from gradkiln.autograd._variable import Variable

__all__ = [
    "Function",
    "GradcheckError",
    "Variable",
    "backward",
    "detect_anomaly",
    "grad",
    "gradcheck",
    "set_detect_anomaly",
]
