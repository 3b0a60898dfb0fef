"""Recurrences over whole sequences, which become loops as those of `gradkiln.nn` do."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from gradkiln._ops.creation import empty
from gradkiln._pytorch.operators.nn.gradients import pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.types import U8
from gradkiln.nn._modules.sweeps import run_layers, sweep
from gradkiln.nn.functional._precision import widened

# oneDNN's number for the only recurrence that PyTorch gives it.
_ONEDNN_LSTM = 2


def _weights(parameters: Sequence[Tensor], has_biases: bool) -> list[Tensor | None]:
    """Put the parameters of one direction of one layer in the order of `sweep`."""
    w_ih, w_hh, *rest = map(widened, parameters)
    b_ih, b_hh = rest[:2] if has_biases else (None, None)
    # A projection is the odd one at the end.
    return [w_ih, b_ih, w_hh, b_hh, rest[-1] if len(rest) % 2 else None]


def _recurrence(
    mode: str,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    directions = 2 if bidirectional else 1
    count = len(parameters) // (num_layers * directions)
    sweeps = [_weights(parameters[start : start + count], has_biases) for start in range(0, len(parameters), count)]
    layers = [sweeps[start : start + directions] for start in range(0, len(sweeps), directions)]
    initial = [widened(part) for part in ([hx] if isinstance(hx, Tensor) else hx)]
    sequence = widened(input.transpose(0, 1) if batch_first else input)
    output, final = run_layers(mode, sequence, initial, layers, dropout if train else 0.0)
    return [part.to(input.dtype) for part in (output.transpose(0, 1) if batch_first else output, *final)]


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    translates(f"{_name}.input")(functools.partial(_recurrence, _name.upper()))


def _lstm_layer(reverse: bool, has_biases: bool, input: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Without biases, the third and the fourth parameter are only placeholders."""
    *parameters, hidden, cell = tensors
    state = [widened(part).reshape(part.shape[-2:]) for part in (hidden, cell)]
    weights = _weights(parameters if has_biases else parameters[:2], has_biases)
    output, final = sweep("LSTM", widened(input), state, weights, reverse)
    return [output.to(input.dtype), *(part.reshape(hidden.shape).to(hidden.dtype) for part in final)]


@translates("mkldnn_rnn_layer", accepts=lambda *args: args[9] == _ONEDNN_LSTM and not args[8] and not args[14])
def _onednn_layer(*args: Any) -> list[Tensor]:
    tensors, (reverse, _, _, _, _, has_biases, *_) = args[:7], args[7:]
    return [*_lstm_layer(reverse, has_biases, *tensors), empty(0, dtype=U8)]


@translates(
    "mkldnn_rnn_layer_backward", accepts=lambda *args: args[14] == _ONEDNN_LSTM and not args[20] and not args[21]
)
def _onednn_layer_backward(*args: Any) -> list[Tensor]:
    """The graph has no room for the gates, so the forward pass runs again."""
    tensors, results, given, (reverse, _, _, _, has_biases, *_) = args[:7], args[7:10], args[10:13], args[13:]
    grads = [result.new_zeros(result.shape) if g is None else g for g, result in zip(given, results, strict=True)]
    forward = functools.partial(_lstm_layer, reverse, has_biases)
    found = pulled_back(forward, list(map(widened, grads)), *map(widened, tensors))
    return [*found[:4], found[3], *found[5:]]
