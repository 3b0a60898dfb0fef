"""Flags that tune PyTorch's libraries. They can be set, and change nothing here."""

from types import SimpleNamespace

from gradkiln.backends import cudnn

__all__ = ["cuda", "cudnn", "mps"]

cuda = SimpleNamespace(matmul=SimpleNamespace(allow_tf32=False))
mps = SimpleNamespace(is_available=lambda: False)


def set_float32_matmul_precision(precision: str) -> None:
    """Accept leave to use less precision, and make no use of it."""


def get_float32_matmul_precision() -> str:
    """Return the precision of float32 products, which is always "highest"."""
    return "highest"
