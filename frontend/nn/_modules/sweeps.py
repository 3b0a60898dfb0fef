"""Runs recurrences along sequences. Each sweep is a `scan`, so a trace holds one step whatever the length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._capture.control.entry import scan
from gradkiln._core.modes import modes
from gradkiln._core.tensors import shape_of
from gradkiln._ops.arguments import promote_types
from gradkiln._ops.pointwise import where
from gradkiln._ops.rearranging import cat, stack
from gradkiln._tensor import Tensor
from gradkiln.nn import functional
from gradkiln.nn._modules.cells import RECURRENCES, State


def _step_by_step(
    trip: Callable[[State, Sequence[Tensor]], tuple[State, Tensor]], state: State, sliced: list[Tensor], reverse: bool
) -> tuple[State, Tensor]:
    order, outputs = -1 if reverse else 1, []
    for rows in list(zip(*(x.unbind() for x in sliced), strict=True))[::order]:
        state, output = trip(state, rows)
        outputs.append(output)
    return state, stack(outputs[::order])


def recur(
    step: Callable[[Tensor, State], State], inputs: Tensor, state: State, reverse: bool, running: Tensor | None
) -> tuple[Tensor, State]:
    """Apply `step` to each of `inputs`. Return the first part of every state, and the last state.

    Where the mask `running`, of steps and samples, is false, the state stays as it is and the output is 0.
    """
    # Under autocast a step may change the state's dtypes, but a loop must keep them. The first part follows from all.
    dtypes = [promote_types(part.dtype, inputs.dtype) for part in state]
    dtypes[0] = functools.reduce(promote_types, dtypes)

    def carried(state: State) -> State:
        return [part.to(dtype) for part, dtype in zip(state, dtypes, strict=True)]

    def trip(old: State, rows: Sequence[Tensor]) -> tuple[State, Tensor]:
        new = step(rows[0], old)
        output = new[0]
        if running is not None:
            output = where(rows[1], output, 0)
            new = [where(rows[1], *pair) for pair in zip(new, old, strict=True)]
        return carried(new), output

    sliced, steps = [inputs] if running is None else [inputs, running[..., None]], shape_of(inputs)[0]
    # Eagerly, `scan` would copy all that each step takes and gives. Its empty result needs a trace.
    is_plain = steps == 1 or (steps != 0 and modes.trace is None)
    final, outputs = (_step_by_step if is_plain else scan)(trip, carried(state), sliced, reverse=reverse)
    return outputs, [final[0].to(outputs.dtype), *final[1:]]


def sweep(
    mode: str, sequence: Tensor, state: State, weights: Sequence[Any], reverse: bool, running: Tensor | None = None
) -> tuple[Tensor, State]:
    """Run one direction of one layer, and return its outputs and last state."""
    w_ih, b_ih, w_hh, b_hh, w_hr = weights

    def step(from_input: Tensor, state: State) -> State:
        state = RECURRENCES[mode].step(from_input, functional.linear(state[0], w_hh, b_hh), state)
        return state if w_hr is None else (functional.linear(state[0], w_hr), *state[1:])

    # The inputs do not depend on the state, so one tall product serves every step.
    return recur(step, functional.linear(sequence, w_ih, b_ih), state, reverse, running)


def run_layers(
    mode: str, x: Tensor, initial: State, layers: Sequence[Sequence[Any]], dropout: float, running: Tensor | None = None
) -> tuple[Tensor, State]:
    """Run layers, each given as the weights of its directions. Return the last one's outputs, and all final states."""
    starts = zip(*(part.unbind() for part in initial), strict=True)
    ends: list[State] = []
    for number, directions in enumerate(layers):
        x = functional.dropout(x, dropout, number > 0)
        sweeps = [sweep(mode, x, next(starts), each, place == 1, running) for place, each in enumerate(directions)]
        outputs, states = zip(*sweeps, strict=True)
        x = cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        ends += states
    return x, [stack(parts) for parts in zip(*ends, strict=True)]
