"""The module that an ONNX model becomes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln._ops.creation import from_numpy, tensor
from gradkiln._tensor import Tensor
from gradkiln.ir.types import BOOL, Array, DType
from gradkiln.nn._modules import quantized
from gradkiln.nn._modules.module import Module
from gradkiln.nn.parameter import Parameter
from gradkiln.onnx._graph import Graph, Input


def _convertible_kinds(dtype: DType) -> str:
    """Return NumPy's codes for the kinds of number that an input of this type accepts."""
    if dtype.is_floating_point:
        return "biuf"
    return "b" if dtype is BOOL else "biu"


def _checked(declared: Input, value: Any) -> Tensor | Array:
    if not isinstance(value, Tensor | np.ndarray):
        # Python's numbers have no width, so they take the declared one.
        given, wanted = np.asarray(value), declared.dtype
        fits = given.dtype.kind in _convertible_kinds(wanted)
        value = np.array(given.tolist(), wanted.numpy) if fits or not given.size else given
    dtype, shape = value.dtype.name, list(value.shape)
    sizes = shape if declared.shape is None else declared.shape
    fits = len(sizes) == len(shape) and all(a == b for a, b in zip(sizes, shape, strict=True) if isinstance(a, int))
    if dtype != declared.dtype.name or not fits:
        error = ValueError if dtype == declared.dtype.name else TypeError
        raise error(f"expected the input {declared.name!r} to be {declared}, but got {dtype}{shape}")
    checked: Tensor | Array = value if isinstance(value, Tensor) else value.astype(declared.dtype.numpy, copy=False)
    return checked


def _argument(declared: Input, value: Any, decides: bool) -> Any:
    """Return an input as the graph takes it. Only one that `decides` a shape stays an array."""
    if value is None:
        return None
    if declared.is_sequence:
        if not isinstance(value, list | tuple):
            raise TypeError(f"expected the input {declared.name!r} to be {declared}, but got {type(value).__name__}")
        return [_argument(declared._replace(is_sequence=False), element, False) for element in value]
    checked = _checked(declared, value)
    return checked if isinstance(checked, Tensor) or decides else tensor(checked)


class Model(Module):
    """What `load` returns. Its weights have their names in the file, with a submodule for each dot."""

    def __init__(self, graph: Graph, arrays: Mapping[str, Array]) -> None:
        super().__init__()
        self._graph = graph
        for name, weight in graph.weights.items():
            *parents, last = weight.path.split(".")
            # The tables are filled directly, since a name in the file may also be that of a method.
            owner: Module = self
            for parent in parents:
                owner = owner._modules.setdefault(parent, Module())
            data = from_numpy(np.require(arrays[name], requirements=("C", "A", "W")))
            if weight.is_trained:
                owner._parameters[last] = Parameter(data)
            else:
                owner._buffers[last] = data
        self.eval()

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the inputs, in order."""
        return tuple(declared.name for declared in self._graph.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs, in order."""
        return self._graph.body.outputs

    def _argument_names(self) -> Sequence[str]:
        return self.input_names

    def extra_repr(self) -> str:
        """Show the inputs and the outputs."""
        inputs = ", ".join(f"{declared.name}: {declared}" for declared in self._graph.inputs)
        return f"({inputs}) -> {', '.join(self.output_names)}"

    def _inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = self.input_names
        given = dict(zip(names, args, strict=False))
        problems = [f"{len(args)} were given by position"] if len(args) > len(names) else []
        problems += [f"{name!r} was given twice" for name in kwargs if name in given]
        problems += [f"{name!r} is none of them" for name in kwargs if name not in names]
        given |= kwargs
        required = (declared.name for declared in self._graph.inputs if not declared.is_optional)
        problems += [f"{name!r} is missing" for name in required if given.get(name) is None]
        if problems:
            raise TypeError(f"the model's inputs are ({', '.join(names)}), but {' and '.join(problems)}")
        return {x.name: _argument(x, given.get(x.name), x.name in self._graph.deciding) for x in self._graph.inputs}

    def _weights(self) -> dict[str, Tensor]:
        held: dict[str, Any] = dict(self.named_parameters(remove_duplicate=False))
        held.update(self.named_buffers(remove_duplicate=False))
        for path, owner in self.named_modules(remove_duplicate=False):
            for name in quantized.encodings_of(owner):
                held[f"{path}.{name}" if path else name] = quantized.decoded(owner, name)
        for weight in self._graph.weights.values():
            if weight.path not in held or held[weight.path].dtype is not weight.dtype:
                raise RuntimeError(f"the ONNX graph needs its weight {weight.path!r}, as {weight.dtype.name}")
        return {name: held[weight.path] for name, weight in self._graph.weights.items()}

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take the inputs by position or by name, and return the output, or a tuple of several."""
        # Imported here so that `import gradkiln` loads no operator.
        from gradkiln.onnx._evaluation import evaluate

        outputs = evaluate(self._graph, {**self._weights(), **self._inputs(args, kwargs)})
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
