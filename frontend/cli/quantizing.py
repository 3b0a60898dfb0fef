"""`gradkiln compile --quantize`: traces a quantised copy of the model, and says what that saves and what it costs."""

from __future__ import annotations

import copy
import functools
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import gradkiln as gk
from gradkiln._core.pytorch import is_pytorch
from gradkiln._core.pytree import tree_map
from gradkiln.aot._export import traced
from gradkiln.aot._keywords import ByKeyword, plain_call
from gradkiln.aot._plan import Plan
from gradkiln.aot._pytorch_models import entry_specs
from gradkiln.aot._tracing import EntrySpec
from gradkiln.aot._trees import flatten
from gradkiln.cli.errors import CommandError
from gradkiln.cli.loading import PythonTarget
from gradkiln.cli.python_objects import users_code
from gradkiln.ir.printer import printable
from gradkiln.ir.types import Array


def check_quantizing(options: Namespace, found: object) -> None:
    """Refuse options that would be ignored."""
    if not options.quantize:
        if options.activations or options.skip:
            raise CommandError("--activations and --skip are for --quantize")
        return
    obj = found.obj if isinstance(found, PythonTarget) else None
    if not (isinstance(obj, gk.nn.Module) or is_pytorch(obj, "nn.Module")):
        advice = "or call gradkiln.quantize in your own code"
        raise CommandError(f"--quantize needs a module or an ONNX or .pt2 file, but got {options.target}; {advice}")


def _state_bytes(module: gk.nn.Module) -> int:
    tied = {tensor.data_ptr(): tensor for tensor in module.state_dict().values()}
    return sum(tensor.numel() * tensor.element_size() for tensor in tied.values())


def _stand_ins(found: PythonTarget, spec: EntrySpec) -> dict[int, gk.Tensor]:
    """Return numbers for the examples that have only a type, by their `id`. Their zeros would hide any error."""
    given = [x.elements for x in found.inputs.arguments if x.elements is not None]
    generator, stand_ins = np.random.default_rng(0), {}
    for (_, example), original in zip(spec.inputs, spec.originals, strict=True):
        if isinstance(example, gk.Tensor) and not any(np.may_share_memory(original.numpy(), x) for x in given):
            numbers = (generator.standard_normal if example.is_floating_point() else np.ones)(tuple(example.shape))
            stand_ins[id(example)] = gk.tensor(numbers).to(example.dtype)
    return stand_ins


def _outputs(spec: EntrySpec, stand_ins: Mapping[int, gk.Tensor]) -> dict[str, Array]:
    """Run on copies, and put the generator back, so that the state which is exported stays as it is."""
    examples = tree_map(lambda x: stand_ins.get(id(x), x).clone() if isinstance(x, gk.Tensor) else x, spec.examples)
    model, args, kwargs = plain_call(spec.function, examples)
    state, outputs = gk.get_rng_state(), list[tuple[str, Any]]()
    with gk.no_grad():
        flatten(copy.deepcopy(model)(*args, **kwargs), "output", outputs)
    gk.set_rng_state(state)
    return {name: gk.as_tensor(output).numpy(force=True) for name, output in outputs}


def _difference(ours: Array, exact: Array) -> str:
    if exact.dtype.kind in "biu":
        return f"{np.count_nonzero(ours != exact):,} of {exact.size:,} elements differ"
    ours, exact = ours.astype(np.float64), exact.astype(np.float64)
    with np.errstate(all="ignore"):
        # Infinities that agree, such as those of a mask, are no error.
        errors = np.where(ours == exact, 0, np.abs(ours - exact))
        share = np.linalg.norm(errors) / np.linalg.norm(exact[np.isfinite(exact)]) if errors.any() else 0
    return f"{share:.2%} of its norm, and at most {errors.max(initial=0):.3g}"


def _errors(found: PythonTarget, before: EntrySpec, after: EntrySpec) -> Iterator[str]:
    stand_ins = _stand_ins(found, before)
    inputs = "made-up inputs" if stand_ins else "the given inputs"
    try:
        with users_code(found.file):
            exact, ours = _outputs(before, stand_ins), _outputs(after, stand_ins)
    except CommandError as error:
        yield f"The error is unknown, since the model fails on {inputs}: {error}"
        return
    for name in exact:
        yield printable(f"error of {name} on {inputs}: {_difference(ours[name], exact[name])}")


def traced_quantized(found: PythonTarget, options: Namespace) -> Plan:
    """Return the program of the quantised model, and print its size and its error beside the original's."""

    @functools.cache
    def quantized(model: gk.nn.Module) -> gk.nn.Module:
        try:
            small = gk.quantize(model, options.quantize, options.activations, skip=options.skip)
        except ValueError as error:
            raise CommandError(error) from None
        if small.state_dict().keys() == model.state_dict().keys():
            reason = "its weights are skipped, already quantised, or no parameters with two or more axes"
            raise CommandError(f"--quantize finds nothing to do in {options.target}: {reason}")
        return small

    # Only a module of PyTorch's has to wait, since it is imported anew for each example that is tried.
    if isinstance(found.obj, gk.nn.Module):
        quantized(found.obj)

    def trace(entries: Mapping[str, Any]) -> tuple[Plan, EntrySpec, EntrySpec]:
        (before,) = entry_specs(entries)
        call, small = before.function, quantized(plain_call(before.function, before.examples)[0])
        after = before._replace(
            function=ByKeyword(small, call.names, call.fixed) if isinstance(call, ByKeyword) else small
        )
        return traced({after.name: after}, freeze=options.freeze is not False), before, after

    plan, *specs = found.traced(trace)
    old, new = (_state_bytes(plain_call(spec.function, spec.examples)[0]) for spec in specs)
    print(f"weights: {old:,} bytes, and {new:,} in {options.quantize}", *_errors(found, *specs), sep="\n")
    return plan
