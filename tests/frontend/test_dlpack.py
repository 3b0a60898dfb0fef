"""DLPack's capsules, with NumPy as the other library."""

import datetime
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import gradkiln as gk
from gradkiln._ops.dlpack import capsule_of

VERSIONS = pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}], ids=["legacy", "versioned"])


@VERSIONS
def test_a_capsule_is_consumed_once_and_its_memory_freed_after_the_tensor(options):
    array = np.zeros((2, 3), np.float32)
    capsule, alive = array.T.__dlpack__(**options), weakref.ref(array)
    tensor = gk.from_dlpack(capsule)
    tensor[1] = 4
    assert array.tolist() == [[0, 4, 0]] * 2
    with pytest.raises(RuntimeError, match="has been consumed"):
        gk.from_dlpack(capsule)
    del array, capsule
    assert alive() is not None
    del tensor
    assert alive() is None


@VERSIONS
def test_bfloat16_comes_back_as_it_left(options):
    x = gk.tensor([[1.5, -2], [3e38, 0]], dtype=gk.bfloat16).T
    y = gk.from_dlpack(x.__dlpack__(**options))
    assert (y.dtype, y.data_ptr(), y.stride(), y.tolist()) == (gk.bfloat16, x.data_ptr(), x.stride(), x.tolist())
    with pytest.raises((RuntimeError, BufferError), match="dtype"):
        np.from_dlpack(x)


def test_read_only_memory_stays_so():
    array = np.ones(2)
    array.flags.writeable = False
    tensor = gk.from_dlpack(gk.from_dlpack(array))
    with pytest.raises(ValueError, match="read-only"):
        tensor.zero_()
    assert not np.from_dlpack(tensor).flags.writeable


def test_a_producer_from_before_versions_serves():
    array = np.ones(2)
    gk.from_dlpack(SimpleNamespace(__dlpack__=lambda stream=None: array.__dlpack__())).zero_()
    assert not array.any()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [1], TypeError, "capsule or an object with __dlpack__, but got list"),
        (lambda: datetime.datetime_CAPI, TypeError, "expected a DLPack capsule"),
        (lambda: np.ones(2, np.complex64), TypeError, "complex64 is not supported"),
        (lambda: np.ones(2)[::-1], ValueError, "negative"),
        (lambda: capsule_of(np.ones(2), device=8), BufferError, r"device \(8, 0\)"),
    ],
)
def test_what_cannot_be_shared_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        gk.from_dlpack(make())
