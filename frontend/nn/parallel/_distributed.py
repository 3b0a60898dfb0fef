"""Data parallelism: each rank has the whole model and its own batch, and gradients are averaged."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from gradkiln._core.grad_mode import no_grad
from gradkiln._core.impl import LEAF_OP
from gradkiln._core.modes import Finished, modes
from gradkiln._core.pytree import tree_map
from gradkiln._core.recorder import Operand
from gradkiln._core.tape import tape_node
from gradkiln._core.tensors import impl_of
from gradkiln._ops.creation import zeros_like
from gradkiln._ops.views import without_repeats
from gradkiln._tensor import Tensor
from gradkiln.distributed._collectives import barrier, exchanged
from gradkiln.distributed._group import joined, refuse_tracing
from gradkiln.nn._modules.module import Module
from gradkiln.nn._modules.quantized import other_buffers, stored
from gradkiln.nn.parallel._buckets import in_buckets

_DEFAULT_BUCKET_MIB = 25
_MUST_AGREE = ("broadcast_buffers", "find_unused_parameters", "bucket_bytes_cap")
_next_number = itertools.count().__next__


def _described(module: Module) -> list[str]:
    parameters = (("parameter" if p.requires_grad else "frozen parameter", n, p) for n, p in module.named_parameters())
    tensors = (*parameters, *(("buffer", name, buffer) for name, buffer in module.named_buffers()))
    return [f"the {kind} {name} of {x.dtype.name}{list(x.shape)}" for kind, name, x in tensors]


def _check_alike(own: list[str]) -> None:
    first, *others = joined().gather(own, "makes a DistributedDataParallel")
    for rank, other in enumerate(others, 1):
        for expected, found in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if expected != found:
                raise RuntimeError(f"the ranks' models differ: rank 0 has {expected}, where rank {rank} has {found}")


def _with_history(module: Module, result: Any) -> Any:
    """Copy a parameter that a call returns as it is, since a `backward()` must pass through the call's history."""
    edge = impl_of(result).edge() if isinstance(result, Tensor) else None
    if edge is None or tape_node(edge).op is not LEAF_OP:
        return result
    is_own = any((own := impl_of(p).edge()) and own.node is edge.node for p in module.parameters())
    return result.clone() if is_own else result


def _some_of(names: Sequence[str], count: int) -> str:
    shown = ", ".join(names[:count])
    return f"{shown} and {len(names) - count} more" if len(names) > count else shown


class DistributedDataParallel(Module):
    """Calls `module`. Each `backward()` through such a call ends by averaging the gradients over the ranks.

    Every rank starts from the weights of rank 0. With `broadcast_buffers`, they also take its buffers whenever they
    average. A parameter that gets no gradient is an error, unless `find_unused_parameters` or `static_graph`. The
    devices, `dim`, `check_reduction` and `gradient_as_bucket_view` are hints, and are ignored.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: object = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        joined(process_group)
        refuse_tracing("DistributedDataParallel()")
        self.module = module
        self.broadcast_buffers = bool(broadcast_buffers)
        self.find_unused_parameters = bool(find_unused_parameters or static_graph)
        self.bucket_bytes_cap = int((_DEFAULT_BUCKET_MIB if bucket_cap_mb is None else bucket_cap_mb) * 2**20)
        self.require_backward_grad_sync = True
        self._number = _next_number()
        options = [f"{name}={vars(self)[name]}" for name in _MUST_AGREE]
        _check_alike([*options, f"init_sync={bool(init_sync)}", *_described(module)])
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise RuntimeError(
                "DistributedDataParallel is not needed for a module with no parameter that requires grad"
            )
        if init_sync:
            self._take_from_first([*module.parameters(), *(module.buffers() if broadcast_buffers else stored(module))])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module on this rank's batch. Nothing is sent."""
        outer = modes.after_backward
        if self.require_backward_grad_sync:
            modes.after_backward += ((self._number, self._synchronize),)
        try:
            result = self.module(*inputs, **kwargs)
            return tree_map(functools.partial(_with_history, self.module), result) if modes.grad_enabled else result
        finally:
            modes.after_backward = outer

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let the gradients of calls made meanwhile accumulate on each rank, until a later call averages them."""
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    @no_grad()
    def _take_from_first(self, tensors: Sequence[Tensor]) -> None:
        tensors = list(map(without_repeats, tensors))
        sent = in_buckets(tensors, self.bucket_bytes_cap, lambda bucket, _: exchanged("broadcast", bucket, root=0))
        for number, result in sent:
            tensors[number].copy_(result)

    def _label(self, named: Sequence[tuple[str, Tensor]]) -> str:
        """Tell some of the parameters from any others, in a few words."""
        names = [name for name, _ in named]
        checksum = zlib.crc32(" ".join(names).encode())
        return f"{_some_of(names, 1)} of wrapper {self._number} ({checksum:x})"

    def _used(self, named: Sequence[tuple[str, Tensor]]) -> Sequence[bool]:
        """Return which parameters have a gradient on some rank. The others keep None, so that optimizers skip them."""
        own = tuple(parameter.grad is not None for _, parameter in named)
        if self.find_unused_parameters:
            ask = functools.partial(joined().on_any_rank, own, f"looks for the unused among {self._label(named)}")
            return modes.trace.root.ask(ask, "the ranks use other parameters") if modes.trace else ask()
        if unused := [name for (name, _), is_used in zip(named, own, strict=True) if not is_used]:
            names = _some_of(unused[::-1], 5)
            raise RuntimeError(f"{names} got no gradient on rank {joined().rank}; pass find_unused_parameters=True")
        return own

    @no_grad()
    def _synchronize(self, backward: Finished) -> None:
        # Backward reaches the last layers first.
        named = [(n, p) for n, p in self.module.named_parameters() if p.requires_grad][::-1]
        if not (named := [(name, p) for name, p in named if backward.inputs is None or id(p) in backward.inputs]):
            return
        if not (named := list(itertools.compress(named, self._used(named)))):
            barrier()  # which ends the question

        def summed(bucket: Operand, members: list[int]) -> Operand:
            return exchanged("all_reduce", bucket, combine="sum", label=self._label([named[n] for n in members]))

        grads = [zeros_like(parameter) if parameter.grad is None else parameter.grad for _, parameter in named]
        for number, mean in in_buckets(grads, self.bucket_bytes_cap, summed, 1 / joined().size):
            parameter = named[number][1]
            if parameter.grad is None or id(parameter) in backward.renewed:
                grads[number].data = mean
                parameter.grad = grads[number]
            else:
                # The user may hold other views of an older `.grad`.
                grads[number].copy_(mean)
        if self.broadcast_buffers:
            self._take_from_first(other_buffers(self.module))
