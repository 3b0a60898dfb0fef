"""Gives a function the symbolic sizes that an export would, for a dump."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gradkiln._capture.recording.dynamism import Part
from gradkiln._capture.recording.sizes import Origin
from gradkiln._capture.recording.trace import Trace
from gradkiln._core.modes import modes
from gradkiln._core.tensors import shape_of
from gradkiln._tensor import Tensor
from gradkiln.aot._tracing import EntrySpec
from gradkiln.ir.sizes import is_symbolic


def with_symbols(function: Callable[..., Any], spec: EntrySpec) -> Callable[..., Any]:
    """Return a function whose arguments, which must be the examples of `spec`, have its sizes that vary."""

    @functools.wraps(function, updated=())
    def declaring(*args: Any, **kwargs: Any) -> Any:
        assert isinstance(modes.trace, Trace)
        sizes = modes.trace.sizes
        for (_, example), shape in zip(spec.inputs, spec.varying.declare(sizes.scope), strict=True):
            if isinstance(example, Tensor) and is_symbolic(shape):
                sizes.expect(example, shape)
                # Guards want a place at which to find each symbol. No call follows a dump, so any will do.
                sizes.origins |= {name: Origin(name, example, Part.SHAPE) for name in spec.varying.roots}
                shape_of(example)
        return function(*args, **kwargs)

    return declaring
