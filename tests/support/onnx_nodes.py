"""Runs the node tests of the onnx package through compiled code. As a script, it takes words of their names."""

import functools
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import gradkiln as gk
from gradkiln.onnx import backend

# No right result can pass these, so they are not counted, and other tests cover their operators. The first expect
# NumPy's own random draws. The others expect 2e-7, the rounding of NumPy's FFT, where the result is 0.
UNSOUND = ("test_bernoulli", "test_dft_inverse")


@functools.cache
def cases():
    # The package computes its expected results as it is imported, some from invalid data.
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _flat(values):
    """Give each sequence as its length and its elements. The package's comparison skips the length."""
    return [x for value in values for x in ([np.array(len(value)), *value] if isinstance(value, list) else [value])]


def run(case):
    """Raise for a refusal, for a result that is wrong by the package's own comparison, or for any other error."""
    prepared = backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        runs = gk.debug.counters()["runs"]
        outputs = prepared.run(_arrays(inputs))
        assert gk.debug.counters()["runs"] == runs + 1
        Runner.assert_similar_outputs(_flat(_arrays(expected)), _flat(outputs), case.rtol, case.atol)


def tally(chosen):
    """Return the names of the cases that pass, and what was said of those that are refused and of those that fail."""
    passed, refusals, failures = set(), {}, {}
    for case in chosen:
        if case.name.startswith(UNSOUND):
            continue
        try:
            run(case)
            passed.add(case.name)
        except gk.onnx.UnsupportedError as error:
            refusals[case.name] = f"refused: {error}"
        except Exception as error:
            failures[case.name] = f"{type(error).__name__}: {error}"
    return passed, refusals, failures


def quarters():
    return [cases()[part::4] for part in range(4)]


def _report(words):
    chosen = [case for case in cases() if any(word.lower() in case.name.lower() for word in words or [""])]
    if not chosen:
        sys.exit(f"no test's name contains {' or '.join(words)}")
    passed, refusals, failures = tally(chosen)
    for name, problem in ((refusals if words else {}) | failures).items():
        print(name, " ".join(problem.split())[:400])
    print(f"onnx {onnx.__version__}: {len(passed)} passed, {len(refusals)} refused, {len(failures)} failed")
    print("left out:", *(case.name for case in chosen if case.name.startswith(UNSOUND)))
    print("passed in each quarter:", tuple(sum(case.name in passed for case in part) for part in quarters()))
    sys.exit(bool(failures))


if __name__ == "__main__":
    _report(sys.argv[1:])
