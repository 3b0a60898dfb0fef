"""Differentiation beyond `Tensor.backward`."""

from gradkiln.autograd._function import Function
from gradkiln.autograd._gradcheck import GradcheckError, gradcheck
from gradkiln.autograd._gradients import backward, grad

__all__ = ["Function", "GradcheckError", "backward", "grad", "gradcheck"]
