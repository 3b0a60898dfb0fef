"""The layers that run a recurrence over whole sequences."""

from __future__ import annotations

import warnings
from typing import Any

from gradkiln._core.modes import modes
from gradkiln._core.pytree import tree_map
from gradkiln._ops.autocast import is_autocast
from gradkiln._ops.creation import empty
from gradkiln._tensor import Tensor
from gradkiln.ir.types import DType, Shape
from gradkiln.nn._modules.cells import RECURRENCES, Recurrent, State, elman_mode
from gradkiln.nn._modules.sweeps import run_layers
from gradkiln.nn._packing import Grid, PackedSequence
from gradkiln.nn.functional._dropout import check_probability
from gradkiln.nn.functional._precision import widened
from gradkiln.nn.parameter import Parameter


def _reordered(state: Any, order: Tensor | None) -> Any:
    """Reorder the samples of a state."""
    return state if order is None else tree_map(lambda part: part.index_select(1, order), state)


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

    def _run(self, x: Tensor, initial: State, running: Tensor | None = None) -> tuple[Tensor, Any]:
        layers = [list(map(self._weights, self._suffixes(layer))) for layer in range(self.num_layers)]
        y, final = run_layers(self.mode, widened(x), initial, layers, self.dropout if self.training else 0.0, running)
        # PyTorch takes a plain LSTM as one op, all of whose results have the dtype of autocast.
        is_whole = self.mode == "LSTM" and not self.proj_size and running is None and is_autocast(x)
        dtype = modes.autocast.dtype if is_whole else self._result_dtype(x)
        return y.to(dtype or y.dtype), self._final_state(final, dtype)

    def _start(self, hx: Any, x: Tensor) -> State:
        leading = (self.num_layers * len(self._suffixes(0)), *x.shape[1:-1])
        return self._initial_state(hx, x, leading, self.proj_size or self.hidden_size)

    def _run_packed(self, sequence: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        if sequence.data.ndim != 2:
            raise RuntimeError(f"{type(self).__name__} expects packed data of 2 dimensions, not {sequence.data.ndim}")
        self._check_input(sequence.data, 3, self.weight_ih_l0)
        grid = Grid(sequence)
        x = grid.padded()
        initial = _reordered(self._start(hx, x), sequence.sorted_indices)
        y, final = self._run(x, initial, grid.running)
        return grid.packed(y), _reordered(final, sequence.unsorted_indices)

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        """Return the last layer's output at each step, and the final state of every layer and direction.

        `input` is `(length, batch, features)`, `(batch, length, features)` if `batch_first`, or `(length, features)`.
        A `PackedSequence` gives a packed output, and each sequence's state at its own end.
        """
        if isinstance(input, PackedSequence):
            return self._run_packed(input, hx)
        self._check_input(input, 3, self.weight_ih_l0)
        swapped = self.batch_first and input.ndim == 3
        x = input.transpose(0, 1) if swapped else input
        if not x.size(0):
            raise RuntimeError(f"{type(self).__name__} needs at least one step, but got shape {list(input.shape)}")
        output, final = self._run(x, self._start(hx, x))
        return output.transpose(0, 1) if swapped else output, final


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
