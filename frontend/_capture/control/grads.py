"""What a branch or a loop leaves in the `.grad` of older tensors.

Adding to a gradient in place is a write like any other. But which object `.grad` is, or whether it is None, must be
known while tracing. Where that would depend on data it becomes `Undecided`, which is refused unless it is replaced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradkiln._capture.control.closing import Carried, running_trace
from gradkiln._capture.recording.body import Body
from gradkiln._core.frames import user_location
from gradkiln._core.impl import UNREAD, TensorImpl, Undecided
from gradkiln._core.modes import GradUse
from gradkiln._core.recorder import Operand, converted, create
from gradkiln._core.tensors import clone_of, grad_of, put_grad
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Value
from gradkiln.ir.types import F32

_ADVICE = "use zero_grad(set_to_none=False) on gradients that exist, or call zero_grad() after it"


def _undecided(impl: TensorImpl, what: str) -> Undecided:
    where = f" at {location}" if (location := user_location()) else ""
    name = running_trace().describe(impl)
    return Undecided(f"{what}{where} sets or clears the .grad of {name}, so data would decide what that is; {_ADVICE}")


def _as_grad(impl: TensorImpl, value: Value) -> Tensor:
    """Return a tensor of these elements that lies in memory as a gradient would."""
    data = converted(value, value.type, F32) if value.type.dtype.is_narrow else value
    return clone_of(Operand(data, value.type), impl.layout if impl.is_leaf else None)


def _zeros(impl: TensorImpl) -> Value:
    zeros: Value = create("full", impl.type, value=0.0).moved(impl.storage.device).stored()
    return zeros


def _present(impl: TensorImpl, use: GradUse) -> Any:
    """Return a `.grad` outside the bodies, and pass their use of it on to the body around them."""
    if type(impl.grad) is Undecided:
        return impl.grad
    return grad_of(impl, to_add=use is GradUse.ADD)


class BranchGrads:
    """The gradients that two branches change. Each branch gives its `outputs`, for those that both make anew."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        self.outputs: list[list[Value]] = [[] for _ in bodies]
        self._made: list[TensorImpl] = []
        self._decided: dict[TensorImpl, Any] = {}
        for impl in dict.fromkeys(impl for body in bodies for impl in body.grads):
            changes = [body.grads.get(impl) for body in bodies]
            use = max(change.use if change else GradUse.ADD for change in changes)
            before = UNREAD if use is GradUse.SET else _present(impl, use)
            values = [change.value for change in changes if change and change.value]
            one, other = (change.after if change else before for change in changes)
            if len(values) == len(bodies):
                self._made.append(impl)
                for outputs, value in zip(self.outputs, values, strict=True):
                    outputs.append(value)
            elif one is not other:
                self._decided[impl] = _undecided(impl, "one branch of cond()")
            elif one is not before:
                self._decided[impl] = one

    def apply(self, results: Sequence[Value]) -> None:
        """Make the changes, given the node's results for the `outputs`."""
        for impl, grad in self._decided.items():
            put_grad(impl, grad)
        for impl, value in zip(self._made, results, strict=True):
            put_grad(impl, _as_grad(impl, value))


class LoopGrads:
    """The gradients that a loop changes. `runs` tells whether it makes a trip at least."""

    def __init__(self, name: str, runs: Callable[[], bool]) -> None:
        self._name = name
        self._runs = runs
        self._started: list[TensorImpl] = []

    def start_missing(self, body: Body) -> bool:
        """Give zeros to each tensor to whose gradient of None a body adds. Return whether there is any."""
        count = len(self._started)
        for impl, change in body.grads.items():
            if change.use is GradUse.ADD and change.before is None and change.value:
                _present(impl, GradUse.ADD)
                put_grad(impl, _as_grad(impl, _zeros(impl)))
                self._started.append(impl)
        return len(self._started) > count

    def carried(self, body: Body) -> list[Carried]:
        """Return a carried value for each gradient that the body makes anew."""
        made = [(impl, change.value) for impl, change in body.grads.items() if change.value]
        return [Carried(_zeros(impl), body.parameter(value.type, value), value) for impl, value in made]

    def apply(self, body: Body, results: Iterator[Value]) -> None:
        """Make the changes, given the final values of what is `carried`."""
        for impl, change in body.grads.items():
            if change.use is not GradUse.SET:
                _present(impl, change.use)
                if change.after is not change.before:
                    body.refuse(
                        f"{body.what} reads the .grad of {running_trace().describe(impl)} and then replaces it, so its "
                        "first trip differs from the others; call zero_grad() before the loop, or first in the body"
                    )
                continue
            after = _as_grad(impl, next(results)) if change.value else change.after
            is_certain = self._runs() or (not change.value and after is _present(impl, GradUse.LOOK))
            put_grad(impl, after if is_certain else _undecided(impl, f"{self._name}(), which may make no trip,"))
        for impl in self._started if self._started and not self._runs() else ():
            put_grad(impl, _undecided(impl, f"{self._name}(), which may make no trip,"))
