"""An exported program without its weights, as plain data that never changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gradkiln._core.modes import modes, switched
from gradkiln._ops.autocast import warn_of_fixed_dtypes
from gradkiln._ops.creation import tensor
from gradkiln._pytorch.evaluation import evaluate
from gradkiln._pytorch.exported.signature import Signature
from gradkiln._pytorch.exported.trees import Tree, unflatten
from gradkiln._pytorch.graph import Graph, Value
from gradkiln._tensor import Tensor
from gradkiln.autograd._function import Function
from gradkiln.ir.types import Array
from gradkiln.runtime.storage import CPU


class Slot(NamedTuple):
    """An entry in a table of a module, such as `_parameters`. `part` is that module's place in the tree."""

    path: str
    part: int
    table: str
    name: str


class Weight(NamedTuple):
    """A parameter, a buffer or another tensor of the model that the graph reads. It has several slots if it is tied."""

    slots: tuple[Slot, ...]
    declared: Value


class LostGradient(NamedTuple):
    """A backward function that export has dropped, and the graph's inputs whose gradients may need it."""

    culprit: str
    inputs: tuple[int, ...]


class _WithoutGradient(Function):
    """The identity, with a backward pass that raises. The result has history even if only `source` has."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, culprit: str) -> Tensor:
        ctx.culprit = culprit
        return x

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError(
            f"the gradient would not be PyTorch's, since torch.export has dropped {ctx.culprit}. "
            'Freeze all that comes before it, or train the model with torch.compile(backend="gradkiln")'
        )


def _check(weight: Weight, given: Any) -> None:
    path, declared = weight.slots[0].path, weight.declared
    if not isinstance(given, Tensor) or given.dtype is not declared.dtype or given.shape != declared.shape:
        found = f"{given.dtype.name}{list(given.shape)}" if isinstance(given, Tensor) else "gone"
        raise RuntimeError(
            f"{path} was exported as {declared.dtype.name}{list(declared.shape)}, but is now {found}; "
            "change the PyTorch model, and import it again"
        )


@dataclass(frozen=True, eq=False)
class Program:
    """A graph, and what to do before and after it.

    Its inputs are the `weights`, the `literals` that the model's code spells out, and the leaves of the arguments.
    Its first outputs are copied to the inputs in `writes`, and the rest are the leaves of `result`.
    """

    graph: Graph
    signature: Signature
    weights: tuple[Weight, ...]
    literals: tuple[Array, ...]
    writes: tuple[int, ...]
    result: Tree
    lost: LostGradient | None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def run(self, weights: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the model's result. Tensors that the graph makes go to the device of those that it is given."""
        for weight, given in zip(self.weights, weights, strict=True):
            _check(weight, given)
        warn_of_fixed_dtypes("a model from from_torch()")
        leaves = self.signature.bind(args, kwargs)
        devices = {str(x.device) for x in (*weights, *leaves) if isinstance(x, Tensor)}
        with switched(device=min(devices - {CPU}, default=CPU)):
            inputs = [*weights, *map(tensor, self.literals), *leaves]
            lost = self.lost if modes.grad_enabled and self.lost else LostGradient("", ())
            source = next((inputs[place] for place in lost.inputs if inputs[place].requires_grad), None)
            outputs = evaluate(self.graph, inputs)
        self._write_back(inputs, outputs[: len(self.writes)])
        results = outputs[len(self.writes) :]
        if source is not None:
            results = [
                _WithoutGradient.apply(x, source, lost.culprit)
                if isinstance(x, Tensor) and x.is_floating_point()
                else x
                for x in results
            ]
        return unflatten(self.result, results)

    def _write_back(self, inputs: Sequence[Any], values: Sequence[Tensor]) -> None:
        """Make the writes of a functionalized graph. Only those to arguments are differentiated."""
        for place, value in zip(self.writes, values, strict=True):
            is_argument = place >= len(self.weights)
            with switched(grad_enabled=modes.grad_enabled and is_argument):
                inputs[place].copy_(value)
