"""Recurrences over whole sequences. A trace unrolls them, so each length compiles on its own."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from gradkiln._core.modes import modes
from gradkiln._ops.autocast import is_autocast
from gradkiln._ops.creation import empty
from gradkiln._ops.rearranging import cat, stack
from gradkiln._tensor import Tensor
from gradkiln.ir.types import DType, Shape
from gradkiln.nn import functional
from gradkiln.nn._modules.cells import RECURRENCES, Recurrent, State, elman_mode
from gradkiln.nn.functional._dropout import check_probability
from gradkiln.nn.functional._precision import widened
from gradkiln.nn.parameter import Parameter


def sweep(mode: str, sequence: Tensor, state: State, weights: Sequence[Any], reverse: bool) -> tuple[Tensor, State]:
    """Run one direction of one layer, and return its outputs and last state."""
    w_ih, b_ih, w_hh, b_hh, w_hr = weights
    order = -1 if reverse else 1
    outputs = []
    # The inputs do not depend on the state, so one tall product serves every step.
    for from_input in functional.linear(sequence, w_ih, b_ih).unbind()[::order]:
        state = RECURRENCES[mode].step(from_input, functional.linear(state[0], w_hh, b_hh), state)
        if w_hr is not None:
            state = functional.linear(state[0], w_hr), *state[1:]
        outputs.append(state[0])
    return stack(outputs[::order]), state


def run_layers(
    mode: str, x: Tensor, initial: State, layers: Sequence[Sequence[Any]], dropout: float
) -> tuple[Tensor, State]:
    """Run layers, each given as the weights of its directions. Return the last one's outputs, and all final states."""
    starts = zip(*(part.unbind() for part in initial), strict=True)
    ends: list[State] = []
    for number, directions in enumerate(layers):
        x = functional.dropout(x, dropout, number > 0)
        sweeps = [sweep(mode, x, next(starts), weights, place == 1) for place, weights in enumerate(directions)]
        outputs, states = zip(*sweeps, strict=True)
        x = cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        ends += states
    return x, [stack(parts) for parts in zip(*ends, strict=True)]


class RNNBase(Recurrent):
    """Layers of one recurrence, in one direction or both, with `dropout` between them."""

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size)
        check_probability(dropout)
        if min(input_size, hidden_size, num_layers) <= 0:
            raise ValueError(f"sizes and num_layers must be positive, not {input_size}, {hidden_size} and {num_layers}")
        if not 0 <= proj_size < hidden_size or (proj_size and mode != "LSTM"):
            raise ValueError(f"proj_size is for an LSTM and must be below hidden_size, but got {proj_size}")
        if dropout and num_layers == 1:
            warnings.warn(f"dropout={dropout} acts between layers, so it does nothing with one", stacklevel=3)
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        self.proj_size = proj_size
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                for name, shape in self._shapes(layer).items():
                    self.register_parameter(name + suffix, Parameter(empty(shape, dtype=dtype, device=device)))
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        """Return what ends the names of a layer's parameters, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _shapes(self, layer: int) -> dict[str, Shape]:
        rows = RECURRENCES[self.mode].gates * self.hidden_size
        width = self.proj_size or self.hidden_size
        features = width * len(self._suffixes(layer)) if layer else self.input_size
        shapes: dict[str, Shape] = {"weight_ih": (rows, features), "weight_hh": (rows, width)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = (width, self.hidden_size)
        return shapes

    def flatten_parameters(self) -> None:
        """Do nothing: no kernel needs the weights to be adjacent in memory."""

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        """Return the last layer's output at each step, and the final state of every layer and direction.

        `input` is `(length, batch, features)`, `(batch, length, features)` if `batch_first`, or `(length, features)`.
        """
        self._check_input(input, 3, self.weight_ih_l0)
        swapped = self.batch_first and input.ndim == 3
        x = widened(input.transpose(0, 1) if swapped else input)
        if not len(x):
            raise RuntimeError(f"{type(self).__name__} needs at least one step, but got shape {list(input.shape)}")
        leading = (self.num_layers * len(self._suffixes(0)), *x.shape[1:-1])
        initial = self._initial_state(hx, input, leading, self.proj_size or self.hidden_size)
        layers = [list(map(self._weights, self._suffixes(layer))) for layer in range(self.num_layers)]
        x, final = run_layers(self.mode, x, initial, layers, self.dropout if self.training else 0.0)
        # PyTorch takes a plain LSTM as one op, all of whose results have the dtype of autocast.
        is_whole = self.mode == "LSTM" and not self.proj_size and is_autocast(input)
        dtype = modes.autocast.dtype if is_whole else self._result_dtype(input)
        output = x.to(dtype or x.dtype)
        return output.transpose(0, 1) if swapped else output, self._final_state(final, dtype)


class RNN(RNNBase):
    """A plain recurrence, with `nonlinearity` "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        mode = elman_mode(nonlinearity, ValueError)
        super().__init__(
            mode, input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    """Gated recurrent units."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            "GRU", input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )


class LSTM(RNNBase):
    """Long short-term memory, whose state is the pair `(hidden, cell)`. `proj_size` narrows the hidden state."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        super().__init__("LSTM", *sizes, bias, batch_first, dropout, bidirectional, proj_size, device, dtype)
