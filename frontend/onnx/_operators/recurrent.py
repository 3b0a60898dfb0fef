"""Recurrent layers, as loops over the sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from gradkiln._ops.creation import arange
from gradkiln._ops.indexing import require
from gradkiln._ops.pointwise import relu, sigmoid, tanh, where
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.types import I64
from gradkiln.nn import functional as F
from gradkiln.nn._modules.sweeps import recur
from gradkiln.onnx._operators.record import Translations

_Direction = Literal["forward", "reverse", "bidirectional"]
_Activations = list[Literal["Sigmoid", "Tanh", "Relu"]] | None
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"Sigmoid": sigmoid, "Tanh": tanh, "Relu": relu}


class _Side(NamedTuple):
    """One direction of a layer: its number, its recurrent weights, and its activations."""

    number: int
    weight: Tensor
    bias: Tensor
    functions: Sequence[Callable[[Tensor], Tensor]]


# From the input's share of the gates, and the states, to the next states.
_Cell = Callable[[_Side, Tensor, Sequence[Tensor]], Sequence[Tensor]]


def _check_lengths(lengths: Tensor, steps: int, batch: int) -> None:
    if lengths.shape != (batch,):
        raise RuntimeError(f"sequence_lens of shape {list(lengths.shape)} does not fit a batch of {batch}")
    # A number in the message would fix the length.
    require((lengths >= 0) & (lengths <= steps), "sequence_lens must lie between 0 and the input's number of steps")


def _recurrence(
    cell: _Cell,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    activations: Sequence[str],
    direction: str,
    layout: int,
) -> tuple[Tensor, ...]:
    """Return the first state at each step, and each state at the end.

    A sequence's outputs past its length are 0. So are the final states of an empty one, as in ONNX Runtime.
    """
    x, w, r, biases, lengths = inputs
    # Layout 1 has the batch first.
    if layout:
        x = x.transpose(0, 1)
        initial = [s if s is None else s.transpose(0, 1) for s in initial]
    count = 2 if direction == "bidirectional" else 1
    if w.size(0) != count:
        raise RuntimeError(f"weights of shape {list(w.shape)} do not fit the direction {direction}")
    running, has_steps = None, x.new_full((), x.size(0), dtype=I64) > 0
    if lengths is not None:
        _check_lengths(lengths, x.size(0), x.size(1))
        running, has_steps = arange(x.size(0), device=x.device)[:, None] < lengths, (lengths > 0)[:, None]
    biases = w.new_zeros(count, 2 * w.size(1)) if biases is None else biases
    each = len(activations) // count
    sequences, finals = [], []
    for number in range(count):
        functions = [_FUNCTIONS[name] for name in activations[number * each :][:each]]
        input_bias, recurrent_bias = biases[number].chunk(2)
        side = _Side(number, r[number], recurrent_bias, functions)
        gates = F.linear(x, w[number], input_bias)
        states = [x.new_zeros(x.size(1), r.size(2)) if s is None else s[number] for s in initial]
        outputs, final = recur(partial(cell, side), gates, states, number == 1 or direction == "reverse", running)
        sequences.append(outputs)
        finals.append([where(has_steps, state, 0) for state in final])
    y = stack(sequences, 1)
    return y.movedim(2, 0) if layout else y, *(stack(states, layout) for states in zip(*finals, strict=True))


def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activations: _Activations = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    def cell(side: _Side, gates: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [side.functions[0](gates + F.linear(states[0], side.weight, side.bias))]

    return _recurrence(cell, (x, w, r, biases, lengths), [hidden], activations or ["Tanh"] * len(w), direction, layout)


def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activations: _Activations = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    def cell(side: _Side, gates: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (h,) = states
        gate, activate = side.functions
        cut = 2 * r.size(2)
        update, reset = gate(gates[:, :cut] + F.linear(h, side.weight[:cut], side.bias[:cut])).chunk(2, 1)
        recurrent = F.linear(h if linear_before_reset else reset * h, side.weight[cut:], side.bias[cut:])
        candidate = activate(gates[:, cut:] + (reset * recurrent if linear_before_reset else recurrent))
        return [(1 - update) * candidate + update * h]

    names = activations or ["Sigmoid", "Tanh"] * len(w)
    return _recurrence(cell, (x, w, r, biases, lengths), [hidden], names, direction, layout)


def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: _Activations = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    def cell(side: _Side, gates: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        h, c = states
        gate, activate, squash = side.functions

        def gated(signal: Tensor, place: int, memory: Tensor) -> Tensor:
            return gate(signal if peepholes is None else signal + peepholes[side.number].chunk(3)[place] * memory)

        input_gate, output_gate, forget_gate, candidate = (gates + F.linear(h, side.weight, side.bias)).chunk(4, 1)
        c = gated(forget_gate, 2, c) * c + gated(input_gate, 0, c) * activate(candidate)
        return [gated(output_gate, 1, c) * squash(c), c]

    names = activations or ["Sigmoid", "Tanh", "Tanh"] * len(w)
    return _recurrence(cell, (x, w, r, biases, lengths), [hidden, memory], names, direction, layout)


TRANSLATIONS: Translations = {"GRU": _gru, "LSTM": _lstm, "RNN": _rnn}
