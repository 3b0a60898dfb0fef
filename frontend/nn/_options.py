"""Refuses the options of PyTorch's that only hold their place in a signature."""

from __future__ import annotations


def refuse_options(advice: str, **options: object) -> None:
    """Raise for the first option that is not None."""
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"{name}={value!r} is not supported; {advice}")


def refuse_legacy_reduction(size_average: bool | None, reduce: bool | None) -> None:
    """Raise if a loss is given either forerunner of `reduction`."""
    refuse_options("use reduction= instead", size_average=size_average, reduce=reduce)


def refuse_embedding_options(max_norm: float | None, scale_grad_by_freq: bool, sparse: bool) -> None:
    """Raise if an embedding is to be more than a look-up with a dense gradient."""
    refuse_options(
        "an embedding is a plain look-up with a dense gradient",
        max_norm=max_norm,
        scale_grad_by_freq=scale_grad_by_freq or None,
        sparse=sparse or None,
    )
