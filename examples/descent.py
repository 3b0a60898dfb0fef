"""One step of gradient descent, small enough to follow through the compiler: see docs/walkthrough.md."""

import gradkiln as gk

w = gk.zeros(8, 16, requires_grad=True)


def step(x):
    """Lower a loss that depends on the first row of a product."""
    loss = (x @ w)[0].exp().sum()
    (grad,) = gk.autograd.grad(loss, w)
    w.data -= 0.1 * grad
    return loss
