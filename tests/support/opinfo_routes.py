"""Runs PyTorch's own sample inputs through the back end for `torch.compile`, and through `from_torch`.

Each sample's results, writes to its arguments and gradients are compared with eager PyTorch's. Run this file for the
counts, or with the names of entries for details. `--help` lists the options.

A sample is "miscaptured" if it differs from eager mode, but just as it does with PyTorch's own back end `aot_eager`.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import gc
import multiprocessing
import re
import time
import warnings
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import gradkiln as gk

# From best to worst. An entry has the verdict of its worst sample.
VERDICTS = "whole", "partly in PyTorch", "refused", "not captured", "miscaptured", "wrong"
WHOLE, PARTLY, REFUSED, UNCAPTURED, MISCAPTURED, WRONG = VERDICTS
LARGEST = 100_000
# One program for several samples is much quicker to build.
BATCH = 16
# Their elements are unspecified.
ANY_VALUES = re.compile(r".*empty.*|resize_|resize_as_")
# They do not say which of equal elements they choose.
ANY_OF_TIES = "topk", "kthvalue", "mode"
# PyTorch's own formula disagrees with finite differences: it keeps the gradient of the overwritten elements alone.
# The back end is given that formula, but an imported model has the true gradient.
WRONG_GRADIENTS = ("as_strided_scatter",)
# Dynamo raises these before it calls a back end.
NOT_TRACED = torch._dynamo.exc.Unsupported, torch._dynamo.exc.TorchRuntimeError, torch._dynamo.exc.UserError
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class Sample(NamedTuple):
    """A call, as a function of its tensors alone. `expected` is what `observed` gives for eager PyTorch."""

    function: Any
    tensors: list
    expected: list
    has_any_values: bool
    text: str


def name_of(info):
    return f"{info.name}-{info.variant_test_name}".strip("-")


def infos(dtype):
    return [info for info in op_db if dtype in info.supported_dtypes("cpu")]


def _fresh(tensor, dtype=None):
    """Return a copy that keeps the strides, and the elements around it that `as_strided` may reach."""
    plain = tensor.detach()
    if plain.layout is torch.strided:
        whole = torch.empty(0, dtype=plain.dtype).set_(plain.untyped_storage())
        whole = whole.to(dtype if dtype and plain.is_floating_point() else plain.dtype, copy=True)
        plain = whole.as_strided(plain.shape, plain.stride(), plain.storage_offset()).detach()
    return plain.requires_grad_(tensor.requires_grad)


def _of_tensors(info, sample):
    """Return the call as a function from tensors to a flat list, and its tensors."""
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs), is_leaf=_is_size)
    tensors = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())
    places = [next((n for n, tensor in enumerate(tensors) if tensor is leaf), None) for leaf in leaves]
    # An index of a tie is unspecified, and so is the gradient that follows it.
    keeps_values = info.name in ANY_OF_TIES and sample.input.unique().numel() < sample.input.numel()

    def function(*given, precision=None):
        filled = [leaf if place is None else given[place] for leaf, place in zip(leaves, places, strict=True)]
        filled = [precision or x if isinstance(x, torch.dtype) and x.is_floating_point else x for x in filled]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        results = info.op(*args, **kwargs)
        if keeps_values:
            return [results[0].detach()]
        return [result for result in pytree.tree_leaves(results) if result is not None]

    return function, tensors


def _is_size(value):
    return isinstance(value, torch.Size)


def _weights(result):
    weights = torch.arange(result.numel(), dtype=torch.float64).cos().bfloat16()
    return weights.reshape(result.shape).to(result.dtype)


def observed(run, groups, T=torch):
    """Given a function from groups of tensors to a list of results for each, return all that is seen of each call."""
    results = run(groups)
    outputs = [x for each in results for x in each if isinstance(x, T.Tensor) and x.requires_grad]
    inputs = [x for tensors in groups for x in tensors if x.requires_grad]
    grads = [None] * len(inputs)
    if outputs and inputs:
        seeds = [
            _weights(x) if T is torch else gk.from_dlpack(_weights(torch.from_dlpack(x.detach()))) for x in outputs
        ]
        grads = T.autograd.grad(outputs, inputs, seeds, allow_unused=True)
    # Within a batch, a tensor that no gradient reaches may be given zeros.
    found = {id(x): T.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, grads, strict=True)}
    seen = [[*each, *(found.get(id(x), x) for x in tensors)] for each, tensors in zip(results, groups, strict=True)]
    return seen if T is torch else pytree.tree_map_only(gk.Tensor, lambda x: torch.from_dlpack(x.detach()), seen)


def _eagerly(function, tensors, dtype=None):
    return observed(lambda groups: [function(*groups[0], precision=dtype)], [[_fresh(x, dtype) for x in tensors]])[0]


class _Draws(TorchDispatchMode):
    """Notes whether any op draws random numbers, which gradkiln takes from another generator."""

    has_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = op(*args, **kwargs or {})
        self.has_drawn |= torch.Tag.nondeterministic_seeded in op.tags and not before.equal(torch.get_rng_state())
        return result


def sample_of(function, tensors, text, has_any_values=False):
    with _Draws() as draws:
        function(*map(_fresh, tensors))
    return Sample(function, tensors, _eagerly(function, tensors), has_any_values or draws.has_drawn, text)


def _spread(items, most):
    """Put first so many items that lie evenly apart."""
    first = {(2 * n + 1) * len(items) // (2 * most) for n in range(most or 0)}
    return [items[place] for place in sorted(range(len(items)), key=lambda place: place not in first)]


def samples(info, route, dtype, most=None):
    """Return the samples that eager PyTorch accepts, or so many from all over their list."""
    tracks = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu") and dtype.is_floating_point
    tracks = tracks and not (route == "from_torch" and info.name in WRONG_GRADIENTS)
    torch.manual_seed(0)
    accepted = []
    for sample in _spread(list(info.sample_inputs_func(info, "cpu", dtype, tracks)), most):
        if len(accepted) == most:
            break
        function, tensors = _of_tensors(info, sample)
        if any(tensor.numel() > LARGEST for tensor in tensors):
            continue
        shown = pytree.tree_map_only(torch.Tensor, lambda x: list(x.shape), (sample.input, *sample.args, sample.kwargs))
        with contextlib.suppress(TypeError, RuntimeError, ValueError, IndexError, AssertionError):
            accepted.append(sample_of(function, tensors, str(shown)[:200], bool(ANY_VALUES.fullmatch(info.name))))
    return accepted


def _difference(ours, theirs, has_any_values, allowances=None):
    """Say how two lists of results differ by more than rounding, and than an allowance for each."""
    if len(ours) != len(theirs):
        return f"{len(ours)} results instead of {len(theirs)}"
    for place, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if not isinstance(b, torch.Tensor):
            if a != b and (a == a or b == b):
                return f"result {place} is {a}, not {b}"
            continue
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"result {place} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
        a, b = (x.detach().to_dense() for x in (a, b))
        if has_any_values or not b.numel():
            continue
        tolerance = TOLERANCES.get(b.dtype.to_real(), 0)
        floor = tolerance * max(_largest(b) * 1e-2, 0.1) + (allowances[place] if allowances else 0)
        is_close = torch.isclose(_wide(a), _wide(b), tolerance, floor, equal_nan=True) if tolerance else a == b
        if not is_close.all():
            return f"result {place} has {a[~is_close][:4].tolist()}, not {b[~is_close][:4].tolist()}"
    return None


def _wide(tensor):
    return tensor.detach().to_dense().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _largest(tensor):
    return _wide(tensor).abs().nan_to_num(0, 0).max().item() if tensor.numel() else 0


def _mistake(sample, ours):
    """Return how we differ from PyTorch, unless we are as near as it is to its own results in float64."""
    difference = _difference(ours, sample.expected, sample.has_any_values)
    if difference:
        with contextlib.suppress(TypeError, RuntimeError, ValueError, AttributeError):
            pairs = list(zip(_eagerly(sample.function, sample.tensors, torch.float64), sample.expected, strict=True))
            errors = [2 * _largest(_wide(exact) - _wide(rounded)) for exact, rounded in pairs]
            precise = [exact.to(rounded.dtype) for exact, rounded in pairs]
            return _difference(ours, precise, sample.has_any_values, errors) and difference
    return difference


def _joined(batch):
    """Return one function from the tensors of all samples to all their results."""

    def function(*tensors):
        given = iter(tensors)
        return [sample.function(*(next(given) for _ in sample.tensors)) for sample in batch]

    return function


def _call(function, batch, convert=lambda tensor: tensor, T=torch):
    groups = [[convert(_fresh(tensor)) for tensor in sample.tensors] for sample in batch]
    return observed(lambda groups: function(*(tensor for group in groups for tensor in group)), groups, T)


def _compiled(batch, backend, *, whole):
    """Return what is seen of each call, and what was left to PyTorch.

    If it is to be captured `whole`, Dynamo is spared the Python of the samples, which only AOTAutograd then runs.
    """
    torch.compiler.reset()
    inner = torch.compiler.allow_in_graph(_joined(batch)) if whole else batch[0].function

    def outer(*tensors):
        return inner(*tensors) if whole else [inner(*tensors)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = _call(torch.compile(outer, backend=backend, fullgraph=whole, dynamic=False), batch)
    listed = [re.fullmatch("gradkiln cannot compile (.*), so PyTorch.*", str(each.message)) for each in caught]
    return seen, ", ".join(re.sub(r" \(at .*?\)", "", match[1]) for match in listed if match)


def _reason(error):
    return f"{type(error).__name__}: {str(error).strip()[:300]}"


def _alone(sample, *, whole):
    """Judge one sample. What goes wrong in the same way without gradkiln is a fault of PyTorch's capture."""
    try:
        (seen,), lacking = _compiled([sample], "gradkiln", whole=whole)
        mistake = _mistake(sample, seen)
    except Exception as error:
        if whole and isinstance(error, NOT_TRACED):
            return _alone(sample, whole=False)
        seen, lacking, mistake = None, "", _reason(error)
    if not mistake:
        return (PARTLY if lacking else WHOLE) if whole else UNCAPTURED, lacking
    try:
        (theirs,), _ = _compiled([sample], "aot_eager", whole=whole)
    except Exception as error:
        if seen is not None:
            return WRONG, mistake
        return _alone(sample, whole=False) if whole else (UNCAPTURED, _reason(error))
    is_shared = seen is not None and not _mistake(sample._replace(expected=theirs), seen)
    return MISCAPTURED if is_shared else WRONG, mistake


def _apart(batch, mistake):
    """Judge alone the samples that went wrong among others, which is a mistake even if each is right alone."""
    verdicts = [_alone(sample, whole=True) for sample in batch]
    if all(verdict in (WHOLE, PARTLY) for verdict, _ in verdicts):
        return [(WRONG, f"only among other samples: {mistake}")] * len(batch)
    return verdicts


def through_the_back_end(batch):
    """Return a verdict and a note for each sample."""
    try:
        seen, lacking = _compiled(batch, "gradkiln", whole=True)
    except Exception as error:
        return _apart(batch, _reason(error))
    verdict, mistakes = (PARTLY if lacking else WHOLE, lacking), map(_mistake, batch, seen)
    return [_apart([sample], text)[0] if text else verdict for sample, text in zip(batch, mistakes, strict=True)]


class _Model(torch.nn.Module):
    def __init__(self, batch):
        super().__init__()
        self.function = _joined(batch)

    def forward(self, *tensors):
        return self.function(*tensors)


def _as_gradkiln(tensor):
    return gk.from_dlpack(tensor.detach()).requires_grad_(tensor.requires_grad)


def _runs(program, batch):
    """Whether PyTorch can run what it has exported. It assumes too much of some sizes that come from data."""
    with contextlib.suppress(RuntimeError):
        return bool(_call(program.module(), batch))
    return False


def through_from_torch(batch):
    """Return a verdict and a note for each sample. Nothing runs in PyTorch here, so what is lacking is refused."""
    program = None
    try:
        program = torch.export.export(_Model(batch), tuple(_fresh(x) for sample in batch for x in sample.tensors))
        seen = _call(gk.from_torch(program), batch, _as_gradkiln, gk)
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError)
        if len(batch) > 1:
            return [through_from_torch([sample])[0] for sample in batch]
        if program is None or not (is_refusal or _runs(program, batch)):
            return [(UNCAPTURED, _reason(error))]
        return [(REFUSED if is_refusal else WRONG, _reason(error))]
    return [(WRONG, text) if (text := _mistake(s, ours)) else (WHOLE, "") for s, ours in zip(batch, seen, strict=True)]


ROUTES = {"backend": through_the_back_end, "from_torch": through_from_torch}


class Outcome(NamedTuple):
    """An entry's verdict, which is None if it has no sample, how many samples had each, and notes by verdict."""

    verdict: str | None
    counts: collections.Counter
    notes: dict


def check(name, route, dtype, most=None):
    (info,) = (info for info in op_db if name_of(info) == name)
    counts, notes = collections.Counter(), collections.defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chosen = samples(info, route, dtype, most)
        for batch in (chosen[start : start + BATCH] for start in range(0, len(chosen), BATCH)):
            for sample, (verdict, note) in zip(batch, ROUTES[route](batch), strict=True):
                counts[verdict] += 1
                notes[verdict].append(f"{sample.text}: {note}" if verdict in (WRONG, MISCAPTURED) else note)
    worst = next((verdict for verdict in reversed(VERDICTS) if counts[verdict]), None)
    return Outcome(worst, counts, dict(notes))


def sweep(names, route, dtype, most=None):
    """Check entries in a process that is replaced if it dies. Print each and the counts, and return the outcomes."""
    start_worker = functools.partial(concurrent.futures.ProcessPoolExecutor, 1, multiprocessing.get_context("fork"))
    worker, outcomes = start_worker(), {}
    for name in names:
        started = time.monotonic()
        try:
            outcome = worker.submit(check, name, route, dtype, most).result()
        except concurrent.futures.process.BrokenProcessPool:
            outcome, worker = Outcome(WRONG, collections.Counter(), {WRONG: ["the process died"]}), start_worker()
        outcomes[name] = outcome
        print(f"{name}: {outcome.verdict} {dict(outcome.counts)} {time.monotonic() - started:.1f} s", flush=True)
        for note in [note for note in dict.fromkeys(outcome.notes.get(outcome.verdict, ())) if note][:3]:
            print("    " + note.replace("\n", "\n        "), flush=True)
    worker.shutdown()
    entries = collections.Counter(outcome.verdict for outcome in outcomes.values() if outcome.verdict)
    total = sum((outcome.counts for outcome in outcomes.values()), collections.Counter())
    print(f"{route}, {dtype}: {entries.total()} entries {dict(entries)}; {total.total()} samples {dict(total)}")
    return outcomes


def main(arguments=None):
    # Collecting among PyTorch's tables would take much of the time.
    gc.freeze()
    gc.set_threshold(50_000)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries, such as div-floor_rounding; by default all")
    parser.add_argument("--route", choices=ROUTES, default="backend")
    parser.add_argument("--dtype", type=functools.partial(getattr, torch), nargs="+", default=[torch.float32])
    parser.add_argument("--most", type=int, help="samples of each entry; by default all")
    options = parser.parse_args(arguments)
    for each in options.dtype:
        known = [name for name in map(name_of, infos(each)) if name in options.names or not options.names]
        sweep(known, options.route, each, options.most)


if __name__ == "__main__":
    main()
