"""The inline float32 functions keep the bounds on their error that docs/architecture.md states."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import gradkiln as gk
from gradkiln.codegen.cpu.maths import INLINE
from gradkiln.runtime.targets import runnable_targets

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")


def stated_bound(name):
    return float(re.search(rf"^\|[^|]*`{name}`[^|]*\| *([\d.]+) *\|", PAGE, re.MULTILINE)[1])


@pytest.mark.parametrize(("name", "target"), [*itertools.product(INLINE, runnable_targets()), ("erf", "eager")])
def test_error_in_units_of_the_last_place(name, target, monkeypatch):
    monkeypatch.setenv("GRADKILN_TARGET", target)
    every_exponent = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    x = np.concatenate(
        [every_exponent, np.linspace(-105, 105, 2**19, dtype=np.float32), np.linspace(-4, 4, 2**19, dtype=np.float32)]
    )
    function = getattr(gk, name)
    got = (function if target == "eager" else gk.compile(function))(gk.tensor(x)).numpy()
    with np.errstate(all="ignore"):
        exact = getattr(scipy.special if name == "erf" else np, name)(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    errors = np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert errors.max() <= stated_bound(name)
