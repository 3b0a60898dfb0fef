"""What the tensor functions need to know about sizes that vary, and that they mean the same at each size."""

import itertools

import pytest
from comparing import assert_same, outcome
from hardening import interpreted, size_reports

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln.ir.layout import Layout, dense, may_repeat
from gradkiln.ir.sizes import SizeSymbol, minimum, provable, size_of

pytestmark = pytest.mark.filterwarnings("ignore::gradkiln.RetraceWarning")

SHAPES = [(5, 12), (9, 20), (2, 3), (1, 1), (1, 4), (3, 1), (0, 4), (2, 0)]


def traced(function, calls):
    """Compare each call with eager mode, errors and the generator's state included, and return the traces."""
    compiled = gk.compile(function, dynamic=True)
    for number, call in enumerate(calls):
        seen = []
        for form in compiled, function:
            gk.manual_seed(number)
            arguments = [gk.randn(argument) if isinstance(argument, tuple) else argument for argument in call]
            with interpreted():
                result = outcome(form, *arguments)
            seen.append(result if isinstance(result, type) else (result, arguments, gk.get_rng_state()))
        assert_same(*seen, where=f"at {call}")
    reports = size_reports(compiled)
    assert not [report.failure for report in reports if report.failure]
    return reports


def facts(report):
    return [fact for fact, _ in report.facts]


def cases(table):
    return pytest.mark.parametrize("name", table)


NEED_NO_FACT = {
    "slices": lambda x: (x[1:] - x[:-1], x[-3:] + x[:3], x[1:-1] * 1, x[:, 2:5] * 1, x[:, -4:-1:2] * 1, x[7:2] * 1),
    "halves": lambda x: (x[: len(x) // 2] * 1, x.narrow(1, x.size(1) // 3, x.size(1) // 2) * 1),
    "ranges": lambda x: (gk.arange(len(x), 0, -2), gk.arange(0.0, x.size(1), 0.25), gk.linspace(-1, 1, x.size(1))),
    "matrices": lambda x: (gk.eye(*x.shape), x.tril(len(x) - 2), gk.diag(x.sum(0), 1), x.trace()),
    "sizes as tensors": lambda x: (gk.tensor(len(x)), gk.tensor(x.shape), gk.tensor([[x.numel(), 0.5]])),
    "counts": lambda x: (x.mean(0), x.var(0), x.var(1, unbiased=False), x.std(correction=0.5)),
    "padding to a multiple": lambda x: F.pad(x, (0, -x.size(1) % 8)).view(len(x), (x.size(1) + 7) // 8, 8).sum(2),
    "rolling by a size": lambda x: (x.roll(len(x) - 3, 1), x.roll(5)),
    "draws": lambda x: (gk.rand_like(x), gk.randn(len(x)), gk.randint(len(x) + 1, x.shape), gk.randperm(len(x))),
    "an expanded mask": lambda x: F.scaled_dot_product_attention(
        *[x[..., None] * gk.arange(3)] * 3, gk.ones(x.size(1), x.size(1)).tril().bool().expand(len(x), -1, -1)
    ),
    "filling what repeats": lambda x: gk.zeros(3).expand(len(x), 3).fill_(2).sum(0) + x.sum(),
}


@cases(NEED_NO_FACT)
def test_these_need_no_fact(name):
    (report,) = traced(NEED_NO_FACT[name], [(shape,) for shape in SHAPES])
    assert not report.facts


# Each raises at some sizes, and is otherwise served by one trace.
SOMETIMES_RAISE = {
    "last row": lambda x: x[-1] * 1,
    "a row by the other size": lambda x: x[x.size(1) // 3] * 1,
    "inferred size": lambda x: x.view(len(x), -1, 4).sum(1),
    "maximum": lambda x: (x.amax(0), x.argmax()),
    "topk": lambda x: x.topk(3).indices,
    "reflection": lambda x: (F.pad(x, (2, 1), "reflect"), F.pad(x, (1, -1), "replicate")),
    "cropping": lambda x: F.pad(x, (-1, -2)),
    "windows": lambda x: x.unfold(1, 3, 2).sum(2),
    "uneven sections": lambda x: x.split([2, x.size(1) - 2], 1)[1] * 1,
    "samples": lambda x: x.abs().multinomial(len(x), replacement=True),
}


@cases(SOMETIMES_RAISE)
def test_a_call_raises_where_eager_mode_does(name):
    function = SOMETIMES_RAISE[name]
    assert any(isinstance(outcome(function, gk.ones(shape)), type) for shape in SHAPES)
    assert len(traced(function, [(shape,) for shape in SHAPES])) == 1


def written_after_expanding(x):
    base = gk.zeros(3)
    base.expand(len(x), 3).fill_(2)
    return base


CHANGE_THEIR_MEANING = {
    "squeeze": lambda x: x.squeeze() * 1,
    "is_contiguous": lambda x: (
        x.T.is_contiguous(),
        x[:, :3].is_contiguous(),
        x[None].expand(2, -1, -1).is_contiguous(),
    ),
    "view": lambda x: (x.T * 1).view(x.numel()),
    "a write through a reshape": lambda x: x.T.reshape(x.numel()).add_(1) * 1,
    "an empty vector in cat": lambda x: gk.cat([x, x.sum(1)]),
    "the number of pieces": lambda x: [piece.sum() for piece in (*x.split(4, 1), *x.chunk(3), *x)],
    "a write to what may repeat": lambda x: x.sum(0).expand(len(x), -1).add_(1) * 1,
    "a fill of no rows": written_after_expanding,
}


@cases(CHANGE_THEIR_MEANING)
@pytest.mark.parametrize("first", [0, 3], ids=["traced large", "traced at 1"])
def test_what_depends_on_a_size_is_eager_modes_at_each(name, first):
    traced(CHANGE_THEIR_MEANING[name], [(shape,) for shape in SHAPES[first:] + SHAPES[:first]])


def test_broadcasting_ties_equal_sizes_and_fixes_only_the_one_that_is_1():
    calls = [((3, 4), (1, 4)), ((7, 2), (1, 2)), ((1, 1), (1, 1)), ((3, 4), (3, 4)), ((3, 4), (2, 4))]
    first, second = traced(lambda x, y: x + y, calls)
    assert facts(first) == ["y.shape[0] == 1", "y.shape[1] == x.shape[1]"]
    assert facts(second) == ["y.shape[0] == x.shape[0]", "y.shape[1] == x.shape[1]"]


def test_a_split_fixes_the_number_of_pieces_and_not_the_size():
    assert len(traced(lambda x: [piece * 1 for piece in x.split(4)], [((n,),) for n in (10, 9, 12, 11)])) == 1
    assert len(traced(lambda x: [piece * 1 for piece in x.chunk(3)], [((n,),) for n in (9, 5, 7, 100)])) == 1


def test_a_slice_that_fits_has_the_length_that_was_asked_for():
    def step(cache, new, start):
        cache[start : start + len(new)] = new
        return cache[: start + len(new)].sum(0) + gk.arange(16.0)[: len(new)] @ new

    assert len(traced(step, [((16, 3), (t, 3), start) for t, start in [(16, 0), (1, 5), (4, 12), (0, 16)]])) == 1


def test_slices_by_arguments_clip_as_pythons_do():
    calls = [((5,), start, stop) for start, stop in itertools.product((2, 0, 9, -1, -9), (4, 0, -2))]
    assert len(traced(lambda x, start, stop: x[start:stop:2] * 1, calls)) < len(calls)


def test_a_failed_check_names_the_size_of_that_call():
    compiled = gk.compile(lambda x, index: x[index], dynamic=True)
    for size in (3, 11, 0):
        with pytest.raises(IndexError, match=rf"index 20 is out of bounds for dimension 0 with size {size}\b"):
            compiled(gk.ones(size, 2), gk.tensor([20]))
    assert len(size_reports(compiled)) == 1


def test_a_gradient_from_elsewhere_is_tied_to_its_tensor():
    class Replaced(gk.autograd.Function):
        @staticmethod
        def forward(ctx, x, other):
            ctx.save_for_backward(other)
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return gk.stack([ctx.saved_tensors[0]] * 2), None

    def gradient(x, seed, hooked, other):
        leaf = x.clone().requires_grad_()
        (middle := leaf * 2).register_hook(lambda grad: grad + hooked)
        Replaced.apply(middle, other).backward(seed)
        return leaf.grad

    calls = [((n,),) * 4 for n in (3, 1, 0, 20)] + [((3,), (4,), (3,), (3,)), ((3,), (3,), (3,), (4,))]
    assert len(traced(gradient, calls)) == 1


def test_what_holds_of_an_index_is_provable_of_its_offset():
    n, m = (size_of(SizeSymbol(name, lowest, 1000, 5)) for name, lowest in (("n", 1), ("m", 0)))
    assert provable(dense((n, m)).sliced(0, n // 3, 1).span()[1] <= n * m)
    assert not provable(dense((n, m)).sliced(0, (n + 2) // 3, 1).span()[1] <= n * m)


def test_a_common_factor_does_not_change_the_form_of_a_quotient():
    n = size_of(SizeSymbol("n", 0, 1000, 5))
    assert (4 * (n // 3) + 4) // 8 == (n // 3 + 1) // 2


def test_a_diagonal_of_any_sizes_provably_lies_within_and_does_not_repeat():
    a, b, c = (size_of(SizeSymbol(name, 0, 1000, 5)) for name in "abc")
    diagonal = Layout((b, minimum(a, c)), (c, b * c + 1))
    assert provable(diagonal.span()[1] <= dense((a, b, c)).numel) and not may_repeat(diagonal)
    assert not provable(diagonal.span()[1] < a * b * c) and may_repeat(diagonal._replace(shape=(b + 2, a)))
