"""Generated programs: eager, the interpreter after each pass, compiled code and PyTorch must all agree."""

import gc
import importlib.util
import os

import pytest
from hypothesis import given, settings
from program_generator import control_program, programs
from programs import check_program

import gradkiln as gk


def test_generated_programs_agree():
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    compared = []

    # Importing PyTorch's samples replaces the default profile.
    @settings(settings.get_profile("seeded"))
    @given(programs())
    def check(program):
        compared.append(check_program(program, torch))

    check()
    assert len(compared) >= settings.get_profile("seeded").max_examples
    # Refusals and overflow end a comparison early, and must stay the exception.
    shares = [sum(map(bool, steps)) / len(steps) for steps in zip(*compared, strict=True)]
    print(f"{len(compared)} programs; compared compiled: {shares[0]:.0%}, with PyTorch: {shares[1]:.0%}")
    assert shares[0] > 0.7 and (not torch or shares[1] > 0.7)


def test_generated_programs_with_branches_and_loops_agree():
    """A long search takes GRADKILN_TEST_EXAMPLES seeds."""
    drawn = map(control_program, range(int(os.environ.get("GRADKILN_TEST_EXAMPLES", "10"))))
    compared = [check_program(program)[0] > 0 for program in drawn if "def " in "".join(program.lines)]
    assert sum(compared) >= len(compared) / 2 > 0


# The differences that the generator has found.


def test_copy_does_not_drop_leading_dimensions():
    with pytest.raises(RuntimeError, match="does not broadcast"):
        gk.zeros(2, 2).copy_(gk.zeros(1, 2, 2))


def test_a_0_d_tensor_takes_one_index():
    with pytest.raises(RuntimeError, match="one index"):
        gk.tensor(1.0).index_select(0, gk.tensor([0, 0, 0]))


def test_callbacks_of_the_cycle_collector_are_no_part_of_a_trace():
    phases, count = [], 2 * gc.get_threshold()[0]
    gc.callbacks.append(lambda phase, info: phases.append(phase))
    try:
        function = gk.compile(lambda x: len([[] for _ in range(count)]) * x)
        function(gk.ones(1))
        gc.collect()
        assert function(gk.ones(1)).item() == count
    finally:
        gc.callbacks.pop()
    assert phases and gk.debug.retrace_reasons(function) == []


def test_backward_reaches_a_leaf_that_stayed_inside_the_call(jit):
    w = gk.ones(2, requires_grad=True)
    jit(lambda x: (x.clone().requires_grad_() * w).sin())(gk.zeros(2) + 2).sum().backward()
    assert gk.allclose(w.grad, 2 * gk.full((2,), 2.0).cos())


def test_history_that_another_view_would_get_is_refused_by_that_name():
    base, w = gk.zeros(2), gk.ones(2, requires_grad=True)
    with pytest.raises(gk.CompileError, match="another view"):
        gk.compile(lambda a, b: (a.add_(w), b.sum().backward()))(base[:], base[:])


def test_index_add_needs_a_source_of_the_same_rank():
    with pytest.raises(RuntimeError, match="does not fit"):
        gk.zeros(1).index_add(0, gk.tensor([0]), gk.tensor(1.0))


def test_a_view_that_a_write_gave_history_is_no_leaf(jit):
    view, w = gk.zeros(6)[::2], gk.ones(2, requires_grad=True)

    def write(view):
        view[1] = w.sum()
        return view.mul_(-1).sum()

    jit(write)(view).backward()
    assert w.grad.tolist() == [-1, -1]


def test_a_view_whose_sibling_was_given_history_is_no_leaf(jit):
    w = gk.ones(2, requires_grad=True)

    def write(base):
        first, second = base[:2], base[2:]
        first.copy_(w)
        return second.mul_(w).sum()

    jit(write)(gk.arange(4.0)).backward()
    assert w.grad.tolist() == [2, 3]


def test_a_gradient_does_not_fit_a_grad_that_was_reshaped_in_place(jit):
    w = gk.ones(3, 2, requires_grad=True)
    w.grad = gk.zeros(3, 2)
    w.grad.unsqueeze_(1)
    with pytest.raises(RuntimeError, match=r"\[3, 2\] does not fit a .grad of shape \[3, 1, 2\]"):
        jit(lambda: w.sum().backward())()
    assert not w.grad.any()


def test_memory_that_was_written_in_another_shape_is_then_read_by_an_overlapping_view(jit):
    base = gk.zeros(12)
    function = jit(lambda a, b: (a.view(3, 2).add_(1), b * 1)[1])
    assert function(base[6:].view(2, 3), base[::2]).tolist() == [0, 0, 0, 1, 1, 1]


def test_a_reduction_is_staged_after_its_axes_were_reordered():
    x = gk.randint(3, (40, 30, 40)).float().permute(1, 2, 0)
    assert gk.equal(gk.compile(lambda x: (x[:, :, :] * 2).permute(2, 0, 1).mT.sum((1, 2)))(x), 2 * x.sum((0, 1)))
