"""Gives `torch.export` its own `Dim`s for gradkiln's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.export import Dim

from gradkiln._core.dims import Dim as OwnDim
from gradkiln._core.dims import DimHint


def pytorch_shapes(shapes: Any) -> Any:
    """Return `dynamic_shapes` with PyTorch's objects in the place of gradkiln's."""
    roots: dict[str, Any] = {}

    def convert(spec: Any) -> Any:
        if isinstance(spec, DimHint):
            hint = getattr(Dim, spec.kind)
            return hint if spec.min is None and spec.max is None else hint(min=spec.min, max=spec.max)
        if isinstance(spec, OwnDim):
            root = spec.root
            name = root.name if root.name.isidentifier() else f"dim_{root.name.encode().hex()}"
            dim = roots.setdefault(repr(root), Dim(name, min=root.min, max=root.max))
            scaled = dim if spec.factor == 1 else spec.factor * dim
            return scaled + spec.constant if spec.constant else scaled
        if isinstance(spec, Mapping):
            return {key: convert(item) for key, item in spec.items()}
        return type(spec)(map(convert, spec)) if type(spec) in (tuple, list) else spec

    return convert(shapes)
