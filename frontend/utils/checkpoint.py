"""Trades work for memory in a compiled step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from gradkiln._core.modes import modes

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """Call `function`. Compiled code keeps only its inputs, and computes the rest again for the backward pass.

    It is the traced ops that are repeated, so random draws are the same and state is written once. Eager mode keeps
    everything. The options that are named here have no effect.
    """
    if modes.trace is None:
        return function(*args, **kwargs)
    with modes.trace.root.checkpoints.recording():
        return function(*args, **kwargs)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Apply `functions` in turn, in `segments` parts of which all but the last are checkpointed."""
    layers = list(functions)
    size = len(layers) // segments

    def run(part: list[Callable[[Any], Any]], value: Any) -> Any:
        for layer in part:
            value = layer(value)
        return value

    for start in range(0, size * (segments - 1), max(size, 1)):
        input = checkpoint(run, layers[start : start + size], input, **kwargs)
    return run(layers[size * (segments - 1) :], input)
