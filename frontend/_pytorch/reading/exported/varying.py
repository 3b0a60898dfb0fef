"""Imports a module for an artifact, which has one mode, and holds the ranges of its sizes against the model itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import Dim, ShapesCollection, dynamic_shapes

from gradkiln._core.dims import Dim as OwnDim
from gradkiln._core.dims import DimHint
from gradkiln._core.pytree import tree_map
from gradkiln._ops.exchange import to_pytorch
from gradkiln._pytorch.exported.module import ImportedModule
from gradkiln._pytorch.reading.exported.modules import convert_module
from gradkiln._tensor import Tensor


def _limits(dim: OwnDim | DimHint) -> Any:
    """A named Dim would have PyTorch refuse a model that narrows an end which the user has left open."""
    return Dim.AUTO(min=dim.min, max=dim.max)


def import_varying(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], axes: Mapping[int, Mapping[int, OwnDim | DimHint]]
) -> ImportedModule:
    """Import a module in its present mode. `axes` has those that vary, by the `id` of a tensor or an int."""
    shapes = ShapesCollection()

    def example(leaf: Any) -> Any:
        if id(leaf) not in axes:
            return leaf
        if isinstance(leaf, Tensor):
            theirs = to_pytorch(leaf)
            shapes[theirs] = {axis: _limits(dim) for axis, dim in axes[id(leaf)].items()}
        else:
            theirs = dynamic_shapes._IntWrapper(int(leaf))
            shapes[theirs] = _limits(axes[id(leaf)][0])
        return theirs

    args, kwargs = tree_map(example, (tuple(args), kwargs))
    return convert_module(module, args, kwargs, shapes, has_one_mode=True)
