"""Runs the node tests of the onnx package through compiled code. As a script, it prints the count."""

import collections
import functools
import sys
import warnings

import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import gradkiln as gk
from gradkiln.onnx import backend


@functools.cache
def cases():
    # The package computes its expected results as it is imported, some from invalid data.
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def outcome(case):
    """Return "passed" or "refused". A wrong result, by the package's own comparison, or any other error raises."""
    try:
        prepared = backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            runs = gk.debug.counters()["runs"]
            outputs = prepared.run(_arrays(inputs))
            assert gk.debug.counters()["runs"] == runs + 1
            Runner.assert_similar_outputs(_arrays(expected), outputs, case.rtol, case.atol)
    except gk.onnx.UnsupportedError:
        return "refused"
    return "passed"


def tally(chosen):
    """Count the outcomes, and return them with what went wrong."""
    counts, failures = collections.Counter(), {}
    for case in chosen:
        try:
            counts[outcome(case)] += 1
        except Exception as error:
            failures[case.name] = f"{type(error).__name__}: {error}"
    return counts, failures


if __name__ == "__main__":
    counts, failures = tally([case for case in cases() if any(word in case.name for word in sys.argv[1:] or [""])])
    for name, problem in failures.items():
        print(name, " ".join(problem.split())[:400])
    print(f"onnx {onnx.__version__}: {counts['passed']} passed, {counts['refused']} refused, {len(failures)} failed")
    sys.exit(bool(failures))
