"""Recurrent layers as loops, and packed sequences, against PyTorch."""

import contextlib

import numpy as np
import pytest
from comparing import assert_same
from hardening import interpreted

import gradkiln as gk
from gradkiln import nn
from gradkiln._capture.entry import capture_call
from gradkiln.nn.utils import rnn
from gradkiln.passes.pipeline import run_passes

RNG = np.random.default_rng(0)
PADDED = RNG.standard_normal((5, 3, 4), dtype=np.float32)


def twins(torch, kind, *args, **options):
    theirs, ours = (getattr(T.nn, kind)(*args, **options) for T in (torch, gk))
    ours.load_state_dict({name: gk.tensor(value.numpy()) for name, value in theirs.state_dict().items()})
    return theirs, ours


def with_gradients(T, layer, x, results):
    loss = sum((result * result.detach().cos()).sum() for result in results)
    return results, T.autograd.grad(loss, [x, *layer.parameters()])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_one_trace_trains_on_every_length(torch, kind):
    def step(T, layer, x):
        return with_gradients(T, layer, x, [layer(x)[0]])

    theirs, ours = twins(torch, kind, 4, 3, 2, bidirectional=True)
    compiled = gk.compile(lambda x: step(gk, ours, x), dynamic=True)
    for length in (5, 1, 70):
        x = RNG.standard_normal((length, 2, 4), dtype=np.float32)
        expected = step(torch, theirs, torch.tensor(x, requires_grad=True))
        assert_same(compiled(gk.tensor(x, requires_grad=True)), expected)
    assert len(gk.debug.explain(compiled).traces) == 1


def test_a_long_sequence_makes_no_larger_program_than_a_short_one():
    layer = nn.LSTM(4, 3, 2)

    def nodes(length):
        graph = capture_call(lambda x: layer(x)[0].sum().backward(), (gk.ones(length, 2, 4),)).graph
        return sum(node.op.is_control for node in run_passes(graph).nodes), len(list(graph.walk()))

    assert nodes(4000) == nodes(40)
    assert nodes(40)[0] == 4


def test_a_compiled_layer_has_second_derivatives(torch, tmp_path):
    def penalty(T, layer, x):
        (slope,) = T.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
        return T.autograd.grad(slope.square().sum(), list(layer.parameters()))

    theirs, ours = twins(torch, "GRU", 4, 3)
    expected = penalty(torch, theirs, torch.tensor(PADDED, requires_grad=True))
    assert_same(gk.compile(lambda x: penalty(gk, ours, x))(gk.tensor(PADDED, requires_grad=True)), expected)
    gk.aot.export(lambda x: penalty(gk, ours, x.detach().requires_grad_()), (gk.tensor(PADDED),), tmp_path / "a.gk")
    assert_same(gk.aot.load(tmp_path / "a.gk")(gk.tensor(PADDED)), expected)


def test_a_second_derivative_raises_nothing_that_the_function_could_catch():
    layer = nn.RNN(4, 3)

    def slope(x):
        with contextlib.suppress(RuntimeError):
            return gk.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0].detach()

    x = gk.tensor(PADDED, requires_grad=True)
    with interpreted():
        assert_same(gk.compile(slope)(x), slope(x))


def test_autocast_keeps_a_narrow_cell_state_beside_a_wide_hidden_one():
    layer, state = nn.LSTM(4, 3, proj_size=2), (gk.ones(1, 3, 2), gk.ones(1, 3, 3, dtype=gk.bfloat16))
    with gk.autocast("cpu"), interpreted():
        for run in (layer, gk.compile(layer)):
            assert [part.dtype for part in run(gk.tensor(PADDED), state)[1]] == [gk.bfloat16] * 2


def test_a_projection_that_only_a_second_step_would_read_gets_no_gradient():
    layer = nn.LSTM(4, 3, proj_size=2)
    with interpreted():
        gk.compile(lambda x: layer(x)[1][1].sum().backward())(gk.tensor(PADDED[:1]))
    assert [name for name, parameter in layer.named_parameters() if parameter.grad is None] == ["weight_hr_l0"]


@pytest.mark.parametrize(
    ("kind", "options", "lengths"),
    [("LSTM", {"bidirectional": True, "num_layers": 2}, [2, 4, 1]), ("GRU", {}, [5, 3, 3])],
)
def test_packed_sequences_end_at_their_own_lengths(torch, jit, kind, options, lengths):
    def step(T, layer, x, lengths):
        functions, is_sorted = T.nn.utils.rnn, kind == "GRU"
        start = T.arange(9.0).view(1, 3, 3) / 9 if is_sorted else None
        packed, final = layer(functions.pack_padded_sequence(x, lengths, enforce_sorted=is_sorted), start)
        padded, found = functions.pad_packed_sequence(packed, True, -1.0, total_length=6)
        return with_gradients(T, layer, x, [packed.data, padded, *final]), found, packed.batch_sizes

    theirs, ours = twins(torch, kind, 4, 3, **options)
    run = jit(lambda x, lengths: step(gk, ours, x, lengths))
    for each in (lengths, [1, 1, 1]):
        expected = step(torch, theirs, torch.tensor(PADDED, requires_grad=True), torch.tensor(each))
        assert_same(run(gk.tensor(PADDED, requires_grad=True), gk.tensor(each)), expected)


def test_a_packed_sequence_may_be_an_argument_and_a_result(torch):
    theirs, ours = twins(torch, "LSTM", 4, 3)
    expected = theirs(torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(PADDED), [3, 5, 2], enforce_sorted=False))
    found = gk.compile(ours)(rnn.pack_padded_sequence(gk.tensor(PADDED), [3, 5, 2], enforce_sorted=False))
    assert isinstance(found[0], rnn.PackedSequence)
    assert_same((tuple(found[0]), found[1]), (tuple(expected[0]), expected[1]))


def test_lists_of_sequences_are_packed_and_unpacked(torch):
    def round_trip(T):
        functions = T.nn.utils.rnn
        sequences = [T.arange(2 * length).view(length, 2) + 10 * length for length in (1, 3, 2)]
        packed = functions.pack_sequence(sequences, enforce_sorted=False)
        return tuple(packed), packed.double().data, functions.unpack_sequence(packed)

    assert_same(round_trip(gk), round_trip(torch))


@pytest.mark.parametrize(
    ("lengths", "problem"),
    [
        ([3, 2, 0], "at least 1"),
        ([6, 2, 1], "at most the number of steps"),
        ([1, 2, 3], "decreasing"),
        ([2], "each of 3"),
    ],
)
def test_lengths_that_do_not_fit_are_refused(jit, lengths, problem):
    with pytest.raises(RuntimeError, match=problem):
        jit(rnn.pack_padded_sequence)(gk.tensor(PADDED), gk.tensor(lengths))


def test_a_total_length_cannot_cut_a_sequence():
    with pytest.raises(ValueError, match="total_length is less than the length of the longest sequence, which is 4"):
        rnn.pad_packed_sequence(rnn.pack_padded_sequence(gk.tensor(PADDED), [4, 2, 1]), total_length=3)
