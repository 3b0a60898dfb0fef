"""Functions that every rank calls together. Those on tensors write in place, and leave no history."""

from __future__ import annotations

import enum
import operator
from typing import Any

from gradkiln._core.frames import at_users_line
from gradkiln._core.grad_mode import no_grad
from gradkiln._core.recorder import Operand, create
from gradkiln._core.tensors import read, write
from gradkiln._tensor import Tensor
from gradkiln.distributed._group import joined, refuse_tracing
from gradkiln.ir.layout import same_shape, same_type
from gradkiln.ir.types import BOOL, U8, TensorType
from gradkiln.runtime.storage import CPU


class ReduceOp(enum.Enum):
    """How `all_reduce` combines elements."""

    SUM = "sum"
    AVG = "avg"
    PRODUCT = "prod"
    MIN = "min"
    MAX = "max"


class Work:
    """What `async_op=True` returns. The collective has already been done."""

    def wait(self, timeout: object = None) -> bool:
        """Return True."""
        return True

    def is_completed(self) -> bool:
        """Return True."""
        return True


def exchanged(op: str, x: Operand, group: object = None, **attrs: Any) -> Operand:
    """Apply a collective op of the IR."""
    if x.device != CPU:
        raise NotImplementedError(f"{op} takes tensors on the CPU; CUDA tensors cannot be sent")
    attrs["ranks"] = joined(group).size
    if all(x.shape):
        return x.apply(op, **attrs)
    # The ranks still meet, in case another has elements.
    barrier(group)
    return x.broadcast((attrs["ranks"], *x.shape)) if op == "all_gather" else x


def _source_rank(src: int, group: object) -> int:
    if not 0 <= operator.index(src) < joined(group).size:
        raise ValueError(f"there is no rank {src} in a world of {joined(group).size}")
    return operator.index(src)


@at_users_line
@no_grad()
def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: object = None, async_op: bool = False
) -> Work | None:
    """Replace a tensor, on every rank, by the sum or another combination of all of them."""
    if not isinstance(op, ReduceOp):
        raise TypeError(f"op must be a ReduceOp, but got {op!r}")
    x = read(tensor)
    combine = "sum" if op is ReduceOp.AVG else op.value
    if op is ReduceOp.AVG and not x.dtype.is_floating_point:
        raise RuntimeError(f"ReduceOp.AVG needs floating-point elements, but got {x.dtype.name}")
    if x.dtype is BOOL:
        combine = {"sum": "max", "prod": "min"}.get(combine, combine)
    result = exchanged("all_reduce", x, group, combine=combine)
    write(tensor, result / joined(group).size if op is ReduceOp.AVG else result)
    return Work() if async_op else None


@at_users_line
@no_grad()
def broadcast(tensor: Tensor, src: int, group: object = None, async_op: bool = False) -> Work | None:
    """Replace a tensor, on every rank, by that of the rank `src`."""
    write(tensor, exchanged("broadcast", read(tensor), group, root=_source_rank(src, group)))
    return Work() if async_op else None


@at_users_line
@no_grad()
def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: object = None, async_op: bool = False) -> Work | None:
    """Write each rank's `tensor` to its place in `tensor_list`, on every rank."""
    x, ranks = read(tensor), joined(group).size
    if not isinstance(tensor_list, list):
        raise TypeError(f"all_gather fills a list of tensors, but got {type(tensor_list).__name__}")
    found = [read(target).type for target in tensor_list]
    if len(found) != ranks or not all(same_type(type, x.type) for type in found):
        raise RuntimeError(f"all_gather needs a list of {ranks} of {x.type}, but got [{', '.join(map(str, found))}]")
    whole = exchanged("all_gather", x, group)
    for rank, target in enumerate(tensor_list):
        write(target, whole.narrow(0, rank, 1).reshape(x.shape))
    return Work() if async_op else None


@at_users_line
@no_grad()
def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: object = None, async_op: bool = False
) -> Work | None:
    """Write the tensors of all ranks to one, stacked or joined along dimension 0."""
    x = read(input_tensor)
    target = read(output_tensor).type
    ranks = joined(group).size
    stacked = (ranks, *x.shape)
    concatenated = (ranks * x.shape[0], *x.shape[1:]) if x.shape else stacked
    if target.dtype is not x.dtype or not any(same_shape(target.shape, shape) for shape in (stacked, concatenated)):
        raise RuntimeError(f"an output of type {target} does not fit {ranks} inputs of type {x.type}")
    write(output_tensor, exchanged("all_gather", x, group).reshape(target.shape))
    return Work() if async_op else None


@at_users_line
def barrier(group: object = None, async_op: bool = False, device_ids: object = None) -> Work | None:
    """Wait until every rank has come here."""
    exchanged("barrier", create("full", TensorType(U8, ()), value=0), group)
    return Work() if async_op else None


@at_users_line
def all_gather_object(object_list: list[Any], obj: Any, group: object = None) -> None:
    """Put each rank's object, which is pickled, at its place in `object_list`."""
    refuse_tracing("all_gather_object()")
    world = joined(group)
    if len(object_list) != world.size:
        raise ValueError(f"all_gather_object needs a list of {world.size}, but got one of {len(object_list)}")
    object_list[:] = world.gather(obj, "calls all_gather_object")


@at_users_line
def broadcast_object_list(object_list: list[Any], src: int = 0, group: object = None) -> None:
    """Replace the objects in a list by those of the rank `src`, which are pickled."""
    refuse_tracing("broadcast_object_list()")
    world, root = joined(group), _source_rank(src, group)
    what = f"calls broadcast_object_list with {len(object_list)} objects from rank {root}"
    sent = world.gather(object_list if world.rank == root else None, what)[root]
    if world.rank != root:
        object_list[:] = sent
