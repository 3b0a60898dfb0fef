"""Runs PyTorch's own sample inputs through gradkiln.

Run this file for the counts, with op names for details, or with `--pin` to rewrite the counts that the tests expect.
"""

import collections
import contextlib
import functools
import operator
import random
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

import gradkiln as gk
from gradkiln._ops.complex_numbers import Complex

DTYPES = torch.float32, torch.int64, torch.bool
# Their results are drawn from another generator, or unspecified.
INCOMPARABLE = ("rand", "empty", "dropout", "normal", "bernoulli", "multinomial", "uniform", "exponential")
# `Tensor.gradient` is gradkiln's own, and no relative of `torch.gradient`.
INCOMPARABLE += ("gradient",)
# PyTorch accepts every sample, so any other error is an accident.
REFUSALS = NotImplementedError, gk.CompileError
PYTORCHS_ERRORS = TypeError, RuntimeError, ValueError, IndexError
LARGEST = 100_000
# The tests run so many samples of each op and dtype, and find these counts.
TESTED, PINS = 20, Path(__file__).with_name("opinfo_counts.txt")
COLUMNS = ("eager", "passed"), ("eager", "refused"), ("compiled", "passed"), ("compiled", "refused")


def _named(name):
    """Return gradkiln's function or method of that name, or None."""
    found = getattr(gk.Tensor, name, None)
    function = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), gk)
    return function if callable(function) else found.fget if isinstance(found, property) else found


def _function(info):
    """Return what to call. An entry that rearranges its arguments does so in a lambda, which is pointed at us."""
    if getattr(info.op, "__name__", "") != "<lambda>":
        return _named(info.name)
    scope = {**info.op.__globals__, "torch": gk, "wrapper_set_seed": operator.call}
    return types.FunctionType(info.op.__code__, scope, None, info.op.__defaults__)


def infos():
    """Return the entries of the ops that gradkiln has."""
    comparable = (info for info in op_db if not any(word in info.name for word in INCOMPARABLE))
    return [info for info in comparable if _named(info.name) and info.supported_dtypes("cpu") & set(DTYPES)]


def name_of(info):
    return f"{info.name}-{info.variant_test_name}".strip("-")


def pinned():
    """Return the expected counts of each entry, by its name."""
    rows = (line.split() for line in PINS.read_text(encoding="utf-8").splitlines() if not line.startswith("#"))
    return {name: collections.Counter(dict(zip(COLUMNS, map(int, counts), strict=True))) for name, *counts in rows}


def _pin(names):
    """Count the samples of the named ops again, or of all."""
    lines, known = ["# " + ", ".join(map(" ".join, COLUMNS))], pinned() if names else {}
    for info in sorted(infos(), key=name_of):
        is_kept = info.name not in names and name_of(info) in known
        counts = known[name_of(info)] if is_kept else check(info, TESTED)[0]
        lines.append(f"{name_of(info):56}" + "".join(f"{counts[column]:4}" for column in COLUMNS))
    PINS.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _names_a_missing_format(sample):
    """Whether the sample cannot be written for gradkiln at all, which has no `channels_last`."""
    return str(sample.kwargs.get("memory_format")).startswith("torch.channels_last")


def _is_unspecified(info, sample):
    """Whether the result depends on random numbers, or on the order of ties in a sort that need not be stable."""
    if info.name in ("sort", "argsort", "topk") and not sample.kwargs.get("stable"):
        return sample.input.unique().numel() < sample.input.numel()
    return bool(sample.kwargs.get("dropout_p"))


def _ours(value, memo):
    if isinstance(value, torch.Tensor):
        if id(value) not in memo:
            flat = gk.tensor(torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).numpy())
            strides = [stride * value.element_size() for stride in value.stride()]
            view = np.lib.stride_tricks.as_strided(flat.numpy()[value.storage_offset() :], value.shape, strides)
            memo[id(value)] = gk.from_numpy(view).requires_grad_(value.requires_grad)
        return memo[id(value)]
    if isinstance(value, torch.dtype | torch.memory_format):
        return getattr(gk, str(value).removeprefix("torch."))
    if isinstance(value, dict):
        return {key: _ours(item, memo) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_ours(item, memo) for item in value)
    return str(value) if isinstance(value, torch.device) else value


def _flat(value):
    if isinstance(value, Complex) or (isinstance(value, torch.Tensor) and value.is_complex()):
        return [value.real, value.imag]
    if isinstance(value, dict):
        return _flat(list(value.values()))
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list | tuple) else [value]


def _with_gradients(T, function, args, kwargs):
    """Return the results, followed by the gradients of a weighted sum of them."""
    results = _flat(function(*args, **kwargs))
    tracked = [
        [t for t in _flat(group) if isinstance(t, T.Tensor) and t.requires_grad] for group in (results, [args, kwargs])
    ]
    if not all(tracked):
        return results
    seeds = [T.tensor(np.cos(np.arange(t.numel())).reshape(tuple(t.shape))).to(t.dtype) for t in tracked[0]]
    return results + list(T.autograd.grad(*tracked, seeds, materialize_grads=True))


def _difference(ours, theirs):
    if len(ours) != len(theirs):
        return f"{len(ours)} results instead of {len(theirs)}"
    for place, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        tolerance = 1e-4
        if isinstance(b, torch.Tensor):
            if not isinstance(a, gk.Tensor) or str(a.dtype).partition(".")[2] != str(b.dtype).partition(".")[2]:
                return f"result {place} is {a!r}, not of {b.dtype}"
            tolerance = 1e-2 if b.element_size() == 2 else tolerance
            a, b = (t.detach().double().numpy() if t.is_floating_point() else t.numpy() for t in (a, b))
        a, b = np.asarray(a), np.asarray(b)
        scale = max(np.abs(b[np.isfinite(b)]).max(initial=0) * 1e-2, 0.1) if b.dtype.kind == "f" else 0
        if a.shape != b.shape or not (
            np.allclose(a, b, tolerance, tolerance * scale, True) if scale else (a == b).all()
        ):
            return f"result {place} is {a.ravel()[:6]} {a.shape}, not {b.ravel()[:6]} {b.shape}"
    return None


def _precise(value):
    if isinstance(value, torch.Tensor) and value.dtype is torch.float32:
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def _samples(info, most):
    """Yield samples that PyTorch accepts, at most so many of each dtype, with PyTorch's results."""
    for dtype in (dtype for dtype in DTYPES if dtype in info.supported_dtypes("cpu")):
        tracks = info.supports_autograd and dtype.is_floating_point
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=tracks))
        for sample in random.Random(0).sample(samples, min(len(samples), most)):
            args = (sample.input, *sample.args)
            small = all(leaf.numel() <= LARGEST for leaf in _flat(args) if isinstance(leaf, torch.Tensor))
            if small and not _is_unspecified(info, sample) and not _names_a_missing_format(sample):
                with contextlib.suppress(*PYTORCHS_ERRORS):
                    yield args, sample.kwargs, _with_gradients(torch, info.op, args, sample.kwargs)


def _mistake(info, args, kwargs, ours, theirs):
    """Return how we differ from PyTorch, unless it is PyTorch's rounding: then we agree with it in float64."""
    if difference := _difference(ours, theirs):
        with contextlib.suppress(*PYTORCHS_ERRORS):
            precise = _with_gradients(torch, info.op, list(map(_precise, args)), kwargs)
            return _difference(ours, [a.to(b.dtype) for a, b in zip(precise, theirs, strict=True)]) and difference
    return difference


def check(info, most=sys.maxsize):
    """Return the counts of samples that passed and were refused, eager and compiled, and what was wrong or refused."""
    function, counts, notes, accepted = _function(info), collections.Counter(), collections.defaultdict(list), []
    call = functools.partial(_with_gradients, gk, function)

    def judge(mode, run, args, kwargs, expected):
        text = str([tuple(a.shape) if isinstance(a, torch.Tensor) else a for a in (*args, kwargs)])[:200]
        try:
            results = run()
        except REFUSALS as error:
            counts[mode, "refused"] += 1
            notes["refused"].append(f"{mode} {info.name}: {type(error).__name__}: {error}")
            return False
        except Exception as error:
            counts[mode, "wrong"] += 1
            notes["wrong"].append(f"{mode} {info.name}{text}: {type(error).__name__}: {error}")
            return False
        difference = _mistake(info, args, kwargs, results, expected)
        counts[mode, "wrong" if difference else "passed"] += 1
        notes["wrong"] += [f"{mode} {info.name}{text}: {difference}"] * bool(difference)
        return True

    for case in _samples(info, most):
        if judge("eager", lambda case=case: call(*_ours(case[:2], {})), *case):
            accepted.append(case)
        else:
            counts["compiled", "refused"] += 1
    # One program for many samples is much quicker to build. If it is refused, each sample is tried alone.
    for batch in (accepted[start : start + 50] for start in range(0, len(accepted), 50)):
        samples = [_ours(case[:2], {}) for case in batch]
        try:
            together = gk.compile(lambda samples: [call(*sample) for sample in samples])(samples)
            runs = [functools.partial(together.__getitem__, place) for place in range(len(batch))]
        except gk.CompileError:
            runs = [functools.partial(gk.compile(call), *sample) for sample in samples]
        for run, case in zip(runs, batch, strict=True):
            judge("compiled", run, *case)
    return counts, notes


def _report(names):
    chosen, total = [info for info in infos() if info.name in names or not names], collections.Counter()
    for entry in chosen:
        found, details = check(entry)
        total += found
        for line in details["wrong"][:3] + sorted(set(details["refused"]))[: 3 if names else 0]:
            print(line, flush=True)
    print(f"{len(chosen)} entries:", dict(sorted(total.items())))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--pin"]:
        _pin(sys.argv[2:])
    else:
        _report(sys.argv[1:])
