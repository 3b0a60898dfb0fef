"""Tensors cross between PyTorch and gradkiln."""

import gc
import weakref

import numpy as np
import pytest

import gradkiln as gk
from gradkiln._ops.creation import from_pytorch
from gradkiln._ops.exchange import to_pytorch
from gradkiln.ir.types import DTYPES

torch = pytest.importorskip("torch")

VIEWS = {
    "dense": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "gaps": lambda x: x[1:, ::2, 1:3],
    "expanded": lambda x: x[0, :, :1].expand(2, 3, 5),
    "scalar": lambda x: x[1, 1, 1],
    "empty": lambda x: x[:, :0],
}


def numbers(dtype):
    return (torch.arange(24).reshape(2, 3, 4) % 7).to(getattr(torch, dtype.name))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_dtype_and_view_crosses_both_ways_on_the_same_memory(dtype):
    for view in VIEWS.values():
        theirs = view(numbers(dtype))
        capsules = torch.utils.dlpack.to_dlpack(theirs), theirs.__dlpack__()
        for ours in from_pytorch(theirs), gk.from_dlpack(theirs), *map(gk.from_dlpack, capsules):
            assert (ours.dtype, ours.shape, ours.tolist()) == (dtype, theirs.shape, theirs.tolist())
            for back in to_pytorch(ours), torch.from_dlpack(ours):
                torch.testing.assert_close(back, theirs, rtol=0, atol=0)
                if theirs.numel():
                    assert ours.data_ptr() == back.data_ptr() == theirs.data_ptr()
                    assert ours.stride() == back.stride() == theirs.stride()


def test_each_library_sees_the_writes_of_the_other():
    theirs = torch.zeros(2, 3, dtype=torch.bfloat16)
    gk.from_dlpack(torch.utils.dlpack.to_dlpack(theirs.T))[1].add_(2)
    assert theirs.tolist() == [[0, 2, 0]] * 2
    ours = gk.zeros(2, 3, dtype=gk.bfloat16)
    torch.from_dlpack(ours.T)[1].add_(2)
    assert ours.tolist() == [[0, 2, 0]] * 2


def test_memory_lives_as_long_as_the_last_tensor_on_it():
    array = np.arange(4, dtype=np.float32)
    alive = weakref.ref(array)
    last = to_pytorch(from_pytorch(torch.from_numpy(array))[1:])
    del array
    gc.collect()
    assert alive() is not None and last.tolist() == [1, 2, 3]
    del last
    assert alive() is None
