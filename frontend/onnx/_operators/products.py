"""Matrix products."""

from __future__ import annotations

from gradkiln._ops.einsum import einsum
from gradkiln._ops.products import matmul
from gradkiln._tensor import Tensor
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._operators.record import Translations


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Translate `Gemm`."""

    def scaled(x: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return x
        return (x if x.is_floating_point() else x.double()) * factor

    result = scaled(widened(a.mT if transA and a.ndim > 1 else a) @ widened(b.mT if transB else b), alpha)
    if c is not None and beta:
        result = result + scaled(widened(c), beta).expand(result.shape)
    return result.to(a.dtype)


TRANSLATIONS: Translations = {
    "Einsum": lambda *xs, equation: einsum(equation, *xs).to(xs[0].dtype),
    "Gemm": gemm,
    "MatMul": matmul,
}
