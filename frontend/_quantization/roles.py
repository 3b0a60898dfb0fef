"""Finds how each weight of a module is read, which decides along which axis its groups run, and how many bits it keeps.

Any answer gives a right model. The true one puts each group along the sum of a product, as the fast kernels need.
An imported model has a graph that tells. Python code does not, so there PyTorch's conventions are taken.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from gradkiln._pytorch.exported.module import ImportedModule
from gradkiln._pytorch.exported.program import Program
from gradkiln._pytorch.graph import Node, Value
from gradkiln._tensor import Tensor
from gradkiln.nn._modules.linear import Embedding
from gradkiln.nn._modules.module import Module
from gradkiln.nn._modules.normalization import LayerNorm, RMSNorm
from gradkiln.onnx._graph import Body
from gradkiln.onnx._graph import Node as OnnxNode
from gradkiln.onnx._model import Model

_Key = TypeVar("_Key", bound=Hashable)


class Role(enum.Enum):
    """How a weight is read."""

    # A product sums over its last axis, as in `x @ w.T`.
    ROWS = enum.auto()
    # A product sums over the axis before that, as in `x @ w`.
    COLUMNS = enum.auto()
    # Its rows are looked up.
    TABLE = enum.auto()
    # Its elements are used one by one, as those of a bias, a gain or a mask are, so no sum evens out their errors.
    ELEMENTS = enum.auto()
    # These are no uses, but make another name for it: with its last two axes swapped, or as they are.
    SWAPPED = enum.auto()
    SAME = enum.auto()


_OPPOSITE = {Role.ROWS: Role.COLUMNS, Role.COLUMNS: Role.ROWS}
# The role of each operand, by the name of the op.
_PRODUCT, _ADDED_PRODUCT = (Role.ROWS, Role.COLUMNS), (None, Role.ROWS, Role.COLUMNS)
_ELEMENTWISE = (Role.ELEMENTS, Role.ELEMENTS)
_ATEN: dict[str, tuple[Role | None, ...]] = {
    **dict.fromkeys(("mm", "bmm", "matmul", "_grouped_mm", "transformers.grouped_mm_fallback"), _PRODUCT),
    **dict.fromkeys(("addmm", "baddbmm"), _ADDED_PRODUCT),
    **dict.fromkeys(("t", "mT", "numpy_T"), (Role.SWAPPED,)),
    **dict.fromkeys(
        ("alias", "detach", "expand", "slice", "unsqueeze", "to", "_to_copy", "gradkiln.same"), (Role.SAME,)
    ),
    **dict.fromkeys(("add", "sub", "mul", "div", "exp"), _ELEMENTWISE),
    **dict.fromkeys(("layer_norm", "native_layer_norm", "rms_norm"), (None, None, *_ELEMENTWISE)),
    "linear": (None, Role.ROWS),
    "embedding": (Role.TABLE,),
    "where": (None, *_ELEMENTWISE),
    "scaled_dot_product_attention": (None, None, None, Role.ELEMENTS),
}
_ONNX: dict[str, tuple[Role | None, ...]] = {
    **dict.fromkeys(("Cast", "Expand", "Identity", "Slice", "Unsqueeze"), (Role.SAME,)),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Exp"), _ELEMENTWISE),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (None, Role.ROWS, Role.ROWS, Role.ELEMENTS)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "RotaryEmbedding", "Where"), (None, *_ELEMENTWISE)),
    "MatMul": _PRODUCT,
    "Gather": (Role.TABLE,),
    "Attention": (None, None, None, Role.ELEMENTS),
}


def _followed(weights: dict[_Key, Tensor], reads: Iterable[tuple[_Key, Role | None, _Key]]) -> dict[int, set[Role]]:
    """Return the roles by the `id` of weights, given each operand of a graph with its role and its node's result."""
    names = {key: (id(weight), False) for key, weight in weights.items()}
    roles: dict[int, set[Role]] = {}
    for operand, role, result in reads:
        if role and operand in names:
            weight, is_swapped = names[operand]
            if role in (Role.SWAPPED, Role.SAME):
                names[result] = weight, is_swapped != (role is Role.SWAPPED)
            else:
                roles.setdefault(weight, set()).add(_OPPOSITE.get(role, role) if is_swapped else role)
    return roles


def _swaps_last_two(order: Iterable[int]) -> tuple[Role | None]:
    axes = list(order)
    return (Role.SWAPPED if len(axes) > 1 and axes[-1] % len(axes) == len(axes) - 2 else None,)


def _aten_roles(node: Node) -> tuple[Role | None, ...]:
    name = node.op if node.op in _ATEN else node.op.partition(".")[0]
    if name == "transpose":
        rank = max(node.args[0].ndim, 1)
        return (Role.SWAPPED if {axis % rank for axis in node.args[1:]} == {rank - 2, rank - 1} else None,)
    return _swaps_last_two(node.args[1]) if name == "permute" else _ATEN.get(name, ())


def _of_imported(module: ImportedModule) -> dict[int, set[Role]]:
    program = module._model.program_for(module._model.first_mode)
    assert isinstance(program, Program)
    parts, weights = module._parts(), dict[object, Tensor]()
    for value, ((slot, *_), _) in zip(program.graph.inputs, program.weights, strict=False):
        if (weight := parts[slot.part]._parameters.get(slot.name)) is not None:
            weights[value] = weight
    reads = (
        (operand, role, node.results[0])
        for node in program.graph.nodes
        for operand, role in zip(node.args, _aten_roles(node), strict=False)
        if type(operand) is Value and node.results
    )
    return _followed(weights, reads)


def _onnx_roles(node: OnnxNode) -> tuple[Role | None, ...]:
    if node.op == "Gemm":
        flags = node.attributes.get("transA"), node.attributes.get("transB")
        return tuple(_OPPOSITE[role] if flag else role for role, flag in zip(_PRODUCT, flags, strict=True))
    return _swaps_last_two(node.attributes.get("perm") or (1, 0)) if node.op == "Transpose" else _ONNX.get(node.op, ())


def _onnx_reads(body: Body) -> Iterator[tuple[str, Role | None, str]]:
    for node in body.nodes:
        yield from ((name, role, node.outputs[0]) for name, role in zip(node.inputs, _onnx_roles(node), strict=False))
        for branch in node.branches:
            yield from _onnx_reads(branch)


def _of_onnx(model: Model) -> dict[int, set[Role]]:
    held = dict(model.named_parameters(remove_duplicate=False))
    weights = {name: held[weight.path] for name, weight in model._graph.weights.items() if weight.path in held}
    return _followed(dict[str, Tensor](weights), _onnx_reads(model._graph.body))


def _has_bias_for_columns(layer: Module) -> bool:
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    if weight is None or bias is None or weight.ndim != 2:
        return False
    return tuple(bias.shape) == tuple(weight.shape[1:]) != tuple(weight.shape[:1])


def _is_mask(name: str, parameter: Tensor) -> bool:
    """Whether a parameter is named as a mask, or holds both 0 and one other number, such as 1 or minus infinity."""
    if name == "weight" or parameter.ndim < 2 or not parameter.is_floating_point():
        return False
    if name.lower().rstrip("s").endswith("mask"):
        return True
    numbers = parameter.numpy(force=True)
    others = numbers[numbers != 0]
    return 0 < others.size < numbers.size and bool((others == others[0]).all())


def roles_in(root: Module) -> dict[int, set[Role]]:
    """Return the roles that are known, by the `id` of weights."""
    # A bias shows which axis has the outputs. Where a weight is square, other layers of its class may show it.
    by_columns = {type(module) for module in root.modules() if _has_bias_for_columns(module)}
    roles: dict[int, set[Role]] = {}
    from_graphs: dict[int, set[Role]] = {}
    for module in root.modules():
        is_norm = isinstance(module, LayerNorm | RMSNorm)
        for name, parameter in module._parameters.items():
            if parameter is not None and (name == "bias" or is_norm or _is_mask(name, parameter)):
                roles.setdefault(id(parameter), set()).add(Role.ELEMENTS)
        if isinstance(module, ImportedModule | Model):
            from_graphs |= _of_onnx(module) if isinstance(module, Model) else _of_imported(module)
        elif (weight := module._parameters.get("weight")) is not None:
            if isinstance(module, Embedding):
                roles.setdefault(id(weight), set()).add(Role.TABLE)
            elif type(module) in by_columns:
                roles.setdefault(id(weight), set()).add(Role.COLUMNS)
    return roles | from_graphs
