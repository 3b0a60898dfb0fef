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
    "gaps": lambda x: x[:, ::2, 1:3],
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


def test_tensor_copies_and_as_tensor_shares():
    theirs = torch.ones(2, 3, dtype=torch.bfloat16).T
    copy, shared = gk.tensor(theirs), gk.as_tensor(theirs)
    theirs += 1
    assert (copy.dtype, copy.tolist()) == (gk.bfloat16, [[1, 1]] * 3)
    assert (shared.dtype, shared.tolist()) == (gk.bfloat16, [[2, 2]] * 3)
    assert gk.as_tensor(theirs, dtype=gk.int8).dtype is gk.int8
    assert gk.tensor([theirs, theirs]).shape == (2, 3, 2)


def test_a_gradient_is_not_cut_off_in_silence():
    theirs = torch.ones(2, dtype=torch.float64, requires_grad=True)
    assert (gk.tensor(theirs).dtype, gk.tensor(theirs).requires_grad) == (gk.float64, False)
    for convert in gk.as_tensor, gk.from_dlpack:
        with pytest.raises((RuntimeError, BufferError), match="detach"):
            convert(theirs)


def test_lazy_negations_and_zeros_are_applied():
    assert gk.tensor(torch._efficientzerotensor(300)).tolist() == [0] * 300
    theirs = torch.tensor([1 + 2j]).conj().imag
    assert gk.tensor(theirs).tolist() == gk.as_tensor(theirs).tolist() == [-2]
    with pytest.raises(BufferError, match="resolve_neg"):
        gk.from_dlpack(theirs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64), "is of complex64"),
        (lambda: torch.ones(2).to_sparse(), "sparse_coo; pass a dense one"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
    ],
)
def test_a_tensor_that_gradkiln_cannot_hold_is_refused(make, message):
    with pytest.raises(TypeError, match=message):
        gk.tensor(make())


def test_pytorch_gets_a_copy_of_read_only_memory():
    array = np.ones(2, np.float32)
    array.flags.writeable = False
    to_pytorch(gk.from_numpy(array)).zero_()
    assert array.tolist() == [1, 1]


def network(T):
    return T.nn.Sequential(T.nn.Linear(3, 2), T.nn.BatchNorm1d(2))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("assign", [False, True])
def test_a_module_loads_pytorchs_state(dtype, assign):
    theirs, ours = network(torch).to(getattr(torch, dtype)), network(gk)
    ours.load_state_dict(theirs.state_dict(keep_vars=True), assign=assign)
    for name, tensor in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[name].tolist(), tensor.tolist(), rtol=0 if assign else 1e-7)
    weight = ours[0].weight
    assert weight.dtype.name == (dtype if assign else "float32")
    assert isinstance(weight, gk.nn.Parameter) and weight.requires_grad
    assert (weight.data_ptr() == theirs[0].weight.data_ptr()) == assign


def test_an_optimizer_continues_from_pytorchs_state():
    def step(weight, optimizer):
        optimizer.zero_grad()
        (weight**3).sum().backward()
        optimizer.step()

    theirs = torch.tensor([1.0, -2.0], requires_grad=True)
    their_optimizer = torch.optim.Adam([theirs], torch.tensor(0.1))
    step(theirs, their_optimizer)
    ours = gk.tensor(theirs, requires_grad=True)
    optimizer = gk.optim.Adam([ours])
    optimizer.load_state_dict(their_optimizer.state_dict())
    for _ in range(2):
        step(ours, optimizer)
        step(theirs, their_optimizer)
    np.testing.assert_allclose(ours.tolist(), theirs.tolist(), rtol=1e-6)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.full((2,), i / 2, dtype=torch.bfloat16), torch.tensor(i)) for i in range(5))


@pytest.mark.parametrize("batch_size", [2, None])
def test_a_loader_gives_pytorchs_batches_as_gradkilns_tensors(batch_size):
    columns = [torch.stack(column) for column in zip(*Stream(), strict=True)]
    rows = torch.utils.data.TensorDataset(*columns)
    expected = [[x.tolist() for x in batch] for batch in torch.utils.data.DataLoader(rows, batch_size)]
    subset = torch.utils.data.Subset(rows, range(5))
    for dataset in Stream(), rows, subset, list(Stream()), gk.utils.data.TensorDataset(*columns):
        batches = list(gk.utils.data.DataLoader(dataset, batch_size))
        assert [[x.tolist() for x in batch] for batch in batches] == expected
        assert all(x.dtype is gk.bfloat16 and y.dtype is gk.int64 for x, y in batches)


def test_weights_may_start_at_any_byte_of_a_file():
    weight = torch.frombuffer(
        bytearray(b"\0" + np.arange(6, dtype=np.float32).tobytes()), dtype=torch.float32, offset=1
    )
    theirs, ours = torch.nn.Linear(3, 2, bias=False), gk.nn.Linear(3, 2, bias=False)
    theirs.weight = torch.nn.Parameter(weight.view(2, 3))
    ours.load_state_dict(theirs.state_dict())
    imported = gk.from_torch(torch.export.export(theirs, (torch.ones(1, 3),)))
    assert ours(gk.ones(1, 3)).tolist() == imported(gk.ones(1, 3)).tolist() == [[3, 12]]
