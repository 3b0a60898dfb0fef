"""Tells which initializers are weights, which of those are trained, and what the module calls them."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Mapping

import numpy as np

from gradkiln.ir.types import MAX_RANK, Array, dtype_of
from gradkiln.onnx._graph import Body, Use, Weight

_DEEPEST_PATH = 32
# No operator takes more than two numbers an axis to decide a shape.
_MOST_DECIDING = 2 * MAX_RANK
# Masks hide an element by adding this or less.
_HIDING = -1e4


def untied(body: Body, arrays: dict[str, Array]) -> Body:
    """Give a copy of its own to each `Identity` of an initializer.

    That is how PyTorch's TorchScript exporter stores weights that merely happen to be equal, such as fresh biases.
    """
    copies = {n.outputs[0]: arrays[n.inputs[0]] for n in body.nodes if n.op == "Identity" and n.inputs[0] in arrays}
    arrays.update({name: array.copy() for name, array in copies.items()})
    return body._replace(
        nodes=[node for node in body.nodes if not (node.op == "Identity" and node.outputs[0] in copies)]
    )


def _is_fixed(name: str, array: Array) -> bool:
    """Whether an initializer is an attention mask, or a number that PyTorch's default exporter has made a vector."""
    with np.errstate(invalid="ignore"):
        low, high = float(array.min()), float(array.max())
    is_made_up = re.fullmatch(r"val_\d+", name) and low == high and (array.ndim == 1 or array.size == 1)
    is_mask = not math.isfinite(high - low) or (low <= _HIDING and high <= 0)
    return bool(is_made_up) or is_mask


def _free_path(name: str, taken: Container[str]) -> str:
    *parents, last = name.split(".", _DEEPEST_PATH)
    # Every module assigns to `training`.
    parts = [*parents, last.replace(".", "_")]
    path = ".".join(f"{part}_" if part in ("", "training") else part for part in parts)
    while path in taken:
        path += "_"
    return path


def always_weights(arrays: Mapping[str, Array]) -> list[str]:
    """Return the initializers that are weights even if they decide a shape."""
    return [name for name, x in arrays.items() if dtype_of(x.dtype).is_floating_point and x.size > _MOST_DECIDING]


def weights_of(body: Body, arrays: Mapping[str, Array], deciding: Container[str]) -> dict[str, Weight]:
    """Return the weights. The other initializers are constants: integers, lone numbers, and what decides a shape."""
    trained = {name for name, use in body.reads() if use in (Use.TENSOR, Use.VALUE)}
    weights: dict[str, Weight] = {}
    paths: set[str] = set()
    for name, array in arrays.items():
        dtype = dtype_of(array.dtype)
        is_constant = array.size <= (_MOST_DECIDING if name in deciding else 0)
        if dtype.is_floating_point and array.ndim and not is_constant:
            path = _free_path(name, paths)
            paths.add(path)
            weights[name] = Weight(path, dtype, name in trained and not _is_fixed(name, array))
    return weights
