"""Differentiation beyond `Tensor.backward`."""

from gradkiln.autograd._function import Function
from gradkiln.autograd._gradcheck import GradcheckError, gradcheck
from gradkiln.autograd._gradients import backward, grad
from gradkiln.autograd._variable import Variable

__all__ = ["Function", "GradcheckError", "Variable", "backward", "grad", "gradcheck"]
