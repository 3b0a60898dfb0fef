"""Records PyTorch's own derivative of an op, from which that of its decomposition may differ at the edges."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from gradkiln._pytorch.graph import Value, leaves, values_in
from gradkiln._pytorch.reading.plain import Lacking
from gradkiln._pytorch.reading.sandbox import Call, Recorder, Recording, Sandbox

# The key in a node's `meta` of the custom `autograd.Function` whose results it copies.
FUNCTION = "gradkiln_function"


class Derivative(NamedTuple):
    """For each tensor that an op takes, its backward pass, None if it has none, or why that cannot be recorded.

    `grads` are the values from which those start, by the places of the results that they are the gradients of.
    """

    by_input: list[Recording | str | None]
    grads: dict[int, Value]


def _backward(call: Call, place: int, grads: dict[int, Value], recomputes: bool, recorder: Recorder) -> Any:
    """Run an op, and record the backward pass to one of its tensors. Add to `grads` those that it starts from."""
    args, kwargs = recorder.fake(list(call.args)), {name: recorder.fake(arg) for name, arg in call.kwargs.items()}
    inputs = [x for x in leaves((*args, *kwargs.values())) if isinstance(x, torch.Tensor)]
    input = inputs[place].requires_grad_()
    with recorder if recomputes else recorder.sandbox.inferring():
        results = torch.utils._pytree.tree_leaves(call.op(*args, **kwargs))
    recorder.name(results, call.results)
    places = [index for index, result in enumerate(results) if getattr(result, "requires_grad", False)]
    if not places:
        return None
    given = [recorder.fake(grads.setdefault(index, _like(call.results[index]))) for index in places]
    versions = [x._version for x in (*inputs, *results, *given)]
    with recorder:
        (found,) = torch.autograd.grad([results[index] for index in places], input, given, allow_unused=True)
    # The pass runs once for each input, which must not show.
    if versions != [x._version for x in (*inputs, *results, *given)]:
        raise Lacking("its backward pass writes to what it is given")
    if any(torch.Tag.nondeterministic_seeded in inner.op.tags for inner in recorder.calls):
        raise Lacking("it draws random numbers")
    return found


def _recording(call: Call, place: int, grads: dict[int, Value], sandbox: Sandbox) -> Recording:
    """A Function may save more than its inputs and results, and then its forward pass is run again."""
    try:
        return sandbox.record(functools.partial(_backward, call, place, grads, False))
    except Lacking:
        if isinstance(call.op, torch._ops.OpOverload):
            raise
    return sandbox.record(functools.partial(_backward, call, place, grads, True))


def _like(result: Value) -> Value:
    return Value(result.dtype, result.shape, result.strides)


def derivative_of(call: Call, sandbox: Sandbox) -> Derivative:
    """Record a backward pass for each tensor apart, since PyTorch may have a formula for only some of them."""
    by_input, grads = list[Recording | str | None](), dict[int, Value]()
    for place, input in enumerate(values_in((*call.args, *call.kwargs.values()))):
        if not input.dtype.is_floating_point:
            by_input.append(None)
            continue
        try:
            recording = _recording(call, place, grads, sandbox)
        except Lacking as error:
            by_input.append(str(error) or str(error.__cause__).partition("\n")[0])
            # The results need history for the refusal to be reached.
            for index, result in enumerate(call.results):
                if type(result) is Value and result.dtype.is_floating_point:
                    grads.setdefault(index, _like(result))
        else:
            # The engine has switched history off, which is for whoever runs these calls to decide.
            calls = [inner._replace(grad_enabled=None) for inner in recording.calls]
            by_input.append(None if recording.returned is None else recording._replace(calls=calls))
    return Derivative(by_input, grads)
