"""Keeps the backward pass of a custom `autograd.Function`, of which export records only the forward one.

The results go through an op that copies them, and whose node is told which Function they come from.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointFunction

from gradkiln._pytorch.reading.derivatives import FUNCTION

_CONSTANTS = (type(None), int, float, str, torch.dtype, torch.device)

_LIBRARY = torch.library.Library("gradkiln", "FRAGMENT")
_LIBRARY.define("function_results(Tensor[] inputs, Tensor[] results, int number) -> Tensor[]")
_LIBRARY.impl("function_results", lambda _, results, __: [x.clone() for x in results], "CompositeImplicitAutograd")
_RESULTS = torch.ops.gradkiln.function_results.default


def _floats(returned: Any) -> list[Any]:
    results = returned if isinstance(returned, tuple) else [returned]
    return [x for x in results if isinstance(x, torch.Tensor) and x.is_floating_point()]


def _run(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)


def _traced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Apply a Function within an export, which does not see autograd switch history back on afterwards.

    So a `no_grad` within the Function would seem to last until the end of the model.
    """
    fake_mode = torch._guards.detect_fake_mode()
    # In PyTorch 2.9, the cache of fake results fails on a saved result whose sizes vary.
    with mock.patch.object(fake_mode, "cache_enabled", False) if fake_mode else contextlib.nullcontext():
        returned = function(*args, **kwargs)
    torch.set_grad_enabled(torch.is_grad_enabled())
    return returned


def _marked_as_lost(returned: Any, inputs: Sequence[Any]) -> Any:
    """`lost_gradient` knows this view, and refuses the gradients of all that has been read by now."""
    for input in inputs:
        input.view_as(input)
    return returned


class Application(NamedTuple):
    """A Function with its `arguments`, of which each tensor is left open as `...`."""

    cls: Any
    arguments: tuple[Any, ...]

    def forward(self, *tensors: Any) -> Any:
        """Export notes only the frames of this name, and this one tells that the backward pass is not lost."""
        given = iter(tensors)
        return _run(self.cls, *[next(given) if x is ... else x for x in self.arguments])

    def __call__(self, *tensors: Any) -> list[Any]:
        """Return the results that may have gradients."""
        return _floats(self.forward(*tensors))

    def __str__(self) -> str:
        return f"the autograd.Function {self.cls.__name__}"


def _can_run_later(cls: Any, args: Sequence[Any]) -> bool:
    """Whether a Function reaches the model's tensors only as its arguments."""
    methods = (inspect.unwrap(method) for method in (cls.forward, cls.setup_context, cls.backward))
    others = tree_leaves([x for x in args if not isinstance(x, torch.Tensor)])
    return (
        not cls.__module__.startswith("torch.")
        and not any(getattr(method, "__closure__", None) for method in methods)
        and all(isinstance(x, _CONSTANTS) for x in others)
    )


class Functions:
    """The Functions that a model applies while it is exported."""

    def __init__(self) -> None:
        self._applications: list[Application] = []
        self._thread = threading.get_ident()

    def _apply(self, cls: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return _run(cls, *args, **kwargs)
        if cls is CheckpointFunction:
            # It would run without history, and its backward pass only makes up for that.
            function, _, *operands = args
            return function(*operands)
        inputs = [x for x in args if isinstance(x, torch.Tensor)]
        # A checkpoint that is not reentrant may have a Function too, which only saves its inputs.
        if not (inputs and torch.is_grad_enabled()) or cls.__module__ == CheckpointFunction.__module__:
            return _traced(_run, cls, *args, **kwargs)
        if kwargs or torch.is_autocast_enabled("cpu") or not _can_run_later(cls, args):
            return _marked_as_lost(_traced(_run, cls, *args, **kwargs), inputs)
        return self._kept(Application(cls, tuple(... if isinstance(x, torch.Tensor) else x for x in args)), inputs)

    def _kept(self, application: Application, inputs: list[Any]) -> Any:
        versions = [x._version for x in inputs]
        returned = _traced(application.forward, *inputs)
        results = _floats(returned)
        # PyTorch refuses a write to a Function's view that has history, so a copy can stand for that.
        is_view = any(not x.requires_grad and torch._C._is_alias_of(x, y) for x in results for y in inputs)
        if is_view or versions != [x._version for x in inputs]:
            return _marked_as_lost(returned, inputs)
        if not results:
            return returned
        self._applications.append(application)
        copies = iter(_RESULTS(inputs, results, len(self._applications) - 1))
        if not isinstance(returned, tuple):
            return next(copies)
        return tuple(next(copies) if any(x is result for result in results) else x for x in returned)

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Note each Function. No mode sees one, and every `apply` passes through this base class.

        Other threads' Functions run as usual, but only one thread at a time may be in here.
        """
        apply = classmethod(lambda *args, **kwargs: self._apply(*args, **kwargs))
        with mock.patch.object(_SingleLevelFunction, "apply", apply):
            yield

    def attach(self, module: fx.GraphModule) -> None:
        """Tell the nodes of the exported graph their Functions."""
        for graph in (part.graph for part in module.modules() if isinstance(part, fx.GraphModule)):
            for node in graph.find_nodes(op="call_function", target=_RESULTS):
                node.meta[FUNCTION] = self._applications[node.args[2]]
