"""One time step of each recurrence, and the layers that take a single step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradkiln._core.tensors import element_type
from gradkiln._ops.autocast import is_autocast
from gradkiln._ops.creation import empty, zeros
from gradkiln._tensor import Tensor
from gradkiln.ir.types import DType, Shape
from gradkiln.nn import functional, init
from gradkiln.nn._modules.configured import Configured
from gradkiln.nn.functional._precision import widened
from gradkiln.nn.parameter import Parameter

# The hidden state, and for an LSTM the cell state after it.
State: TypeAlias = Sequence[Tensor]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x_reset, x_update, x_new = from_input.chunk(3, -1)
    h_reset, h_update, h_new = from_hidden.chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (new + (x_update + h_update).sigmoid() * (state[0] - new),)


class Recurrence(NamedTuple):
    """How many gates a recurrence has, and how it makes the next state from the two products with its weights."""

    gates: int
    step: Callable[[Tensor, Tensor, State], State]


RECURRENCES = {
    "RNN_TANH": Recurrence(1, lambda x, h, state: ((x + h).tanh(),)),
    "RNN_RELU": Recurrence(1, lambda x, h, state: ((x + h).relu(),)),
    "GRU": Recurrence(3, _gru_step),
    "LSTM": Recurrence(4, _lstm_step),
}


def elman_mode(nonlinearity: str, error: type[Exception]) -> str:
    """Return the name of the plain recurrence with that activation."""
    if nonlinearity not in ("tanh", "relu"):
        raise error(f"nonlinearity must be 'tanh' or 'relu', but got {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


class Recurrent(Configured):
    """What cells share with the layers that run over a whole sequence."""

    def __init__(self, mode: str, input_size: int, hidden_size: int) -> None:
        super().__init__()
        if mode not in RECURRENCES:
            raise ValueError(f"mode must be one of {', '.join(RECURRENCES)}, but got {mode!r}")
        self.mode = mode
        self.input_size = input_size
        self.hidden_size = hidden_size

    def reset_parameters(self) -> None:
        """Draw every parameter uniformly within `1 / sqrt(hidden_size)`."""
        bound = self.hidden_size**-0.5 if self.hidden_size else 0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _check_input(self, input: Tensor, batched_rank: int, weight: Tensor) -> None:
        name = type(self).__name__
        if input.ndim not in (batched_rank - 1, batched_rank):
            raise ValueError(f"{name} expects {batched_rank - 1} or {batched_rank} dimensions, not {input.ndim}")
        if input.shape[-1] != self.input_size:
            raise RuntimeError(f"{name} expects {self.input_size} features, but got shape {list(input.shape)}")
        if element_type(input) is not weight.dtype and not is_autocast(input):
            error = ValueError if batched_rank == 3 else RuntimeError
            raise error(f"{name} has {weight.dtype.name} weights, but the input is {input.dtype.name}")

    def _initial_state(self, hx: Any, input: Tensor, leading: Shape, hidden_size: int) -> State:
        """Return the user's state after a check, or zeros, in the precision of the arithmetic."""
        shapes = [(*leading, hidden_size)]
        if self.mode == "LSTM":
            shapes.append((*leading, self.hidden_size))
        if hx is None:
            hx = [zeros(shape, dtype=input.dtype, device=input.device) for shape in shapes]
        state = list(hx) if isinstance(hx, Sequence) else [hx]
        found = [(input.dtype if is_autocast(part) else element_type(part), part.shape) for part in state]
        if found != [(input.dtype, shape) for shape in shapes]:
            expected = " and ".join(f"{input.dtype.name}{list(shape)}" for shape in shapes)
            given = " and ".join(f"{part.dtype.name}{list(part.shape)}" for part in state)
            raise RuntimeError(f"{type(self).__name__} expects a hidden state of {expected}, but got {given}")
        return state if is_autocast(input) else [widened(part) for part in state]

    def _weights(self, suffix: str = "") -> list[Any]:
        """Return the weight and bias for the input and then for the hidden state, and the projection."""
        names = ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_hr")
        weights = [getattr(self, name + suffix, None) for name in names]
        return [None if weight is None else widened(weight) for weight in weights]

    def _result_dtype(self, input: Tensor) -> DType | None:
        """Return the dtype of the results, or None if autocast leaves that to the arithmetic."""
        return None if is_autocast(input) else input.dtype

    @staticmethod
    def _final_state(state: State, dtype: DType | None) -> Any:
        parts = tuple(part.to(dtype or part.dtype) for part in state)
        return parts if len(parts) > 1 else parts[0]


class _Cell(Recurrent):
    def __init__(
        self, mode: str, input_size: int, hidden_size: int, bias: bool, device: Any, dtype: DType | None
    ) -> None:
        super().__init__(mode, input_size, hidden_size)
        self.bias = bias
        rows = RECURRENCES[mode].gates * hidden_size
        self.weight_ih = Parameter(empty(rows, input_size, dtype=dtype, device=device))
        self.weight_hh = Parameter(empty(rows, hidden_size, dtype=dtype, device=device))
        for name in ("bias_ih", "bias_hh"):
            self.register_parameter(name, Parameter(empty(rows, dtype=dtype, device=device)) if bias else None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """Return the state after `hx`, which is zeros by default, for `(batch, input_size)` or one sample."""
        self._check_input(input, 2, self.weight_ih)
        state = self._initial_state(hx, input, input.shape[:-1], self.hidden_size)
        w_ih, b_ih, w_hh, b_hh, _ = self._weights()
        products = functional.linear(widened(input), w_ih, b_ih), functional.linear(state[0], w_hh, b_hh)
        return self._final_state(RECURRENCES[self.mode].step(*products, state), self._result_dtype(input))


class RNNCell(_Cell):
    """One step of a plain recurrence, with `nonlinearity` "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(elman_mode(nonlinearity, RuntimeError), input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity


class GRUCell(_Cell):
    """One step of a gated recurrent unit."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: DType | None = None
    ) -> None:
        super().__init__("GRU", input_size, hidden_size, bias, device, dtype)


class LSTMCell(_Cell):
    """One step of a long short-term memory, whose state is the pair `(hidden, cell)`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: DType | None = None
    ) -> None:
        super().__init__("LSTM", input_size, hidden_size, bias, device, dtype)
