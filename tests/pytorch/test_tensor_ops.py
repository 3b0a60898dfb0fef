"""What PyTorch's samples leave out of its tensor ops: masks, ties, NaN, extreme values, and sizes that vary."""

import math

import numpy as np
import pytest
import scipy.special

import gradkiln as gk
from gradkiln._pytorch.operators import OPERATORS

torch = pytest.importorskip("torch")
from gradkiln._pytorch.reading.complex_numbers.fourier import TRANSFORMS  # noqa: E402
from gradkiln._pytorch.reading.expansions import expansions  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_gradient(T, function, x):
    """Return the results, and the gradient of a weighted sum of them."""
    x.requires_grad_(x.dtype.is_floating_point)
    results = list(function(x))
    terms = [(y * T.arange(1, y.numel() + 1).reshape(y.shape).cos()).sum() for y in results if y.requires_grad]
    return [y.detach() for y in (*results, *(T.autograd.grad(sum(terms), x) if terms else ()))]


def assert_same(ours, function, x):
    expected = with_gradient(torch, function, x.clone())
    torch.testing.assert_close([torch.from_dlpack(y) for y in ours], expected, equal_nan=True, rtol=1e-4, atol=1e-4)


def put(x, key, values, accumulate=False):
    return torch.ops.aten.index_put(x, key, values, accumulate)


def through_masks(x):
    rows, every_other = x[:, 0] > 0, torch.arange(x.shape[0]) % 2 == 0
    return (
        put(x, [x > 0], x.sum()),
        put(x, [rows], x[0] * 2),
        put(x, [rows], x[:1] * 2, accumulate=True),
        put(x, [None, x[0] > 0], x[:, :1] * 3),
        put(x, [every_other], x[::2] * 3),
        x.masked_scatter(x > 0, x.flip(0) * 2),
        torch.nonzero_static(x > 0, size=5),
    )


def in_order(x):
    return (
        *x.cummax(0),
        *x.cummin(0),
        *x.median(0),
        *x.nanmedian(0),
        *x.max(0),
        *x.sort(dim=0, descending=True, stable=True),
        x.amin(0),
        x.median(),
        torch.searchsorted(x[:, 0].sort().values, x, right=True),
    )


def scattered(x):
    index = (torch.arange(x.shape[0])[:, None] + torch.arange(4)) % 2
    base = torch.cat([x[:2], x[:1]])
    return [
        base.scatter_reduce(0, index, x, how, include_self=own)
        for how in ("amax", "amin", "prod", "mean")
        for own in (False, True)
    ]


def sliced(x):
    return x[1:] * 2, x[:-1].roll(1, 0), x[::2] * 3, torch.slice_scatter(x, x[1:] * 2, 0, None, -1), x[-1] + x.sum([])


def tied(rows, seed):
    return torch.randint(-2, 3, (rows, 4), generator=torch.Generator().manual_seed(seed)).float()


@pytest.mark.parametrize("function", [through_masks, in_order, scattered, sliced], ids=lambda f: f.__name__)
def test_one_trace_serves_every_length(function):
    module = gk.from_torch(Model(function), (tied(9, 0),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC(max=60)},))
    step = gk.compile(lambda x: with_gradient(gk, module, x.clone()))
    for rows in (9, 6, 37):
        x = tied(rows, rows)
        ours = gk.from_dlpack(x)
        gk.mark_dynamic(ours, 0, min=5, max=60)
        assert_same(step(ours), function, x)
    assert len(gk.debug.explain(step).traces) == 1


def test_nan_is_ordered_as_in_pytorch():
    x = tied(9, 0)
    x[2, 0] = x[5, 0] = x[8, 1] = math.nan
    x[0, 2], x[3, 3] = -math.inf, math.inf
    module = gk.from_torch(Model(in_order), (x,))
    assert_same(with_gradient(gk, module, gk.from_dlpack(x.clone())), in_order, x)


@pytest.mark.parametrize("function", [through_masks, scattered], ids=lambda f: f.__name__)
def test_the_back_end_leaves_nothing_of_the_gradient_to_pytorch(function):
    def differentiable(x):
        # PyTorch's formula for the values that a mask assigns has a size that depends on the data.
        return function(x) if function is scattered else [put(x, [x > 0], torch.tensor(2.0)), function(x)[5]]

    compiled = torch.compile(differentiable, backend="gradkiln", options={"strict": True}, fullgraph=True)
    assert_same(with_gradient(torch, compiled, tied(7, 1)), differentiable, tied(7, 1))


def test_a_mask_that_selects_another_number_of_rows_raises():
    module = gk.from_torch(Model(lambda x: put(x, [x[:, 0] > 0], x[:2])), (torch.ones(2, 4),))
    with pytest.raises(RuntimeError, match="not as many as the mask selects"):
        module(gk.tensor([[1.0] * 4, [-1.0] * 4]))


@pytest.mark.parametrize("ends", [[3, 3, 9, 11], [0, 0, 0, 11], [1, 2, 3, 4], [11, 11, 11, 11], [0, 0, 0, 0]], ids=str)
def test_groups_of_rows_meet_their_own_matrices(ends):
    x, matrices, grad = (gk.randn(*shape, requires_grad=True) for shape in ((11, 5), (4, 5, 3), (11, 3)))
    pieces = [x[start:end] @ matrix for start, end, matrix in zip([0, *ends], ends, matrices, strict=False)]
    expected = gk.cat([*pieces, gk.zeros(11 - ends[-1], 3)])
    offsets = gk.tensor(ends, dtype=gk.int32)
    result = OPERATORS["transformers.grouped_mm_fallback"].translate(x, matrices, offsets)
    by_formula = OPERATORS["transformers.grouped_mm_fallback_backward"].translate(x, matrices, offsets, grad)
    by_autodiff, right = (gk.autograd.grad(y, (x, matrices), grad) for y in (result, expected))
    for ours, theirs in zip((result, *by_formula, *by_autodiff), (expected, *right, *right), strict=True):
        assert gk.allclose(ours, theirs, atol=1e-5)


def test_einsum_promotes_factors_that_it_does_not_contract():
    def angles(x):
        return [torch.einsum("i,j->ij", torch.arange(3), x[0])]

    module = gk.from_torch(Model(angles), (tied(2, 0),))
    assert_same(with_gradient(gk, module, gk.from_dlpack(tied(2, 0))), angles, tied(2, 0))


def test_every_core_op_is_translated_or_decomposed():
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::"))
    named = {f"{schema.name[6:]}.{schema.overload_name}".rstrip("."): schema for schema in schemas}
    ops = {
        name: getattr(getattr(torch.ops.aten, s.name[6:]), s.overload_name or "default") for name, s in named.items()
    }
    core = {name: op for name, op in ops.items() if torch.Tag.core in op.tags and not name.startswith("sym_")}
    assert len(core) > 150
    assert not {name for name, op in core.items() if name not in OPERATORS | TRANSFORMS and not any(expansions(op))}


@pytest.mark.parametrize("source", ["uint8", "int16", "float32", "int64", "float64"])
def test_a_view_of_another_dtype_has_the_same_bytes(source):
    bits = np.random.default_rng(0).integers(256, size=(3, 16), dtype=np.uint8)
    dtypes = gk.uint8, gk.int8, gk.int16, gk.int32, gk.int64, gk.float32, gk.float64

    def views(x):
        return [OPERATORS["view.dtype"].translate(x, dtype) for dtype in dtypes]

    for function in (views, gk.compile(views)):
        for dtype, view in zip(dtypes, function(gk.tensor(bits.view(source))), strict=True):
            assert view.dtype is dtype and view.numpy().view(np.uint8).tolist() == bits.tolist()


@pytest.mark.parametrize(("rows", "unit"), [(1, False), (37, False), (64, True)])
def test_a_triangular_solve_is_as_precise_as_substitution(rows, unit):
    generator = torch.Generator().manual_seed(0)
    matrix, sides = (torch.randn(2, rows, columns, generator=generator) for columns in (rows, 5))
    matrix = (matrix + torch.eye(rows) * 3).masked_fill(torch.ones(rows, rows).triu(1) > 0, math.nan)
    options = {"upper": False, "left": True, "unitriangular": unit}
    exact = torch.linalg.solve_triangular(matrix.double(), sides.double(), **options)
    ours = OPERATORS["linalg_solve_triangular"].translate(*map(gk.from_dlpack, (matrix, sides)), **options)
    errors = [
        (found - exact).abs().max()
        for found in (torch.from_dlpack(ours), torch.linalg.solve_triangular(matrix, sides, **options))
    ]
    assert errors[0] <= 4 * errors[1] + 1e-7 * exact.abs().max()


def test_the_sign_of_nan_is_seen():
    x = gk.tensor([math.nan, -math.nan, 0.0, -0.0])
    assert OPERATORS["signbit"].translate(x).tolist() == [False, True, False, True]


def test_shifts_of_any_length_are_pytorchs():
    def shifted(x):
        places = torch.tensor([-1, 0, 1, 6, 7, 8, 31, 62, 63, 64])
        pairs = [(x.to(dtype), places.to(dtype)) for dtype in (torch.int64, torch.int8, torch.uint8)]
        return [y for a, b in pairs for y in (a << b, a >> b)]

    x = torch.tensor([-(2**63), -129, -128, -5, -1, 0, 5, 200, 2**63 - 1])[:, None]
    ours = gk.compile(gk.from_torch(Model(shifted), (x,)))(gk.from_dlpack(x))
    assert [y.tolist() for y in ours] == [y.tolist() for y in shifted(x)]


def test_a_running_logsumexp_keeps_terms_far_below_the_largest():
    def running(x):
        return [x.logcumsumexp(0)]

    x = torch.tensor([-2000.0, -2001, -math.inf, 0, 3000, 5], dtype=torch.float64)
    assert_same(with_gradient(gk, gk.from_torch(Model(running), (x,)), gk.from_dlpack(x.clone())), running, x)


def test_random_ops_follow_their_distributions():
    def drawn(x):
        return (
            torch.rand_like(x),
            torch.randn(x.shape) * 2 + 1,
            x.clone().uniform_(2, 4),
            x.clone().exponential_(0.5),
            torch.bernoulli(x + 0.25),
            torch.randint_like(x, 2, 6),
            torch.normal(x + 3, 0.5),
        )

    moments = [(0.5, 12**-0.5), (1, 2), (3, 3**-0.5), (2, 2), (0.25, 3**0.5 / 4), (3.5, 1.25**0.5), (3, 0.5)]
    module = gk.from_torch(Model(drawn), (torch.zeros(20_000),))
    for draws, expected in zip(module(gk.zeros(20_000)), moments, strict=True):
        assert (draws.mean().item(), draws.std().item()) == pytest.approx(expected, rel=0.05)


_RANDOM = np.random.default_rng(0)
_LINE = [*_RANDOM.normal(0, 3, 300), *10 ** _RANDOM.uniform(-20, 20, 100), 0, 1, 2, -1, math.inf, math.nan]
_UNIT = [*_RANDOM.uniform(-1, 1, 300), *10 ** _RANDOM.uniform(-30, 0, 50), *1 - 10 ** _RANDOM.uniform(-16, 0, 50), 1, 2]
SPECIAL = {
    "asinh": (np.arcsinh, _LINE),
    "acosh": (np.arccosh, _LINE),
    "atanh": (np.arctanh, _UNIT),
    "erfc": (scipy.special.erfc, _LINE),
    "erfinv": (scipy.special.erfinv, _UNIT),
    "lgamma": (scipy.special.gammaln, _LINE),
    "digamma": (scipy.special.digamma, _LINE),
    "special_erfcx": (scipy.special.erfcx, _LINE),
    "special_ndtri": (scipy.special.ndtri, _UNIT),
    "special_i0e": (scipy.special.i0e, _LINE),
    "special_i1e": (scipy.special.i1e, _LINE),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 5e-7)])
@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_keep_their_digits_over_the_whole_range(name, dtype, tolerance):
    oracle, points = SPECIAL[name]
    x = np.array(points, dtype)
    with np.errstate(all="ignore"):
        expected = oracle(x.astype(np.float64)).astype(dtype)
    ours = OPERATORS[name].translate(gk.tensor(x)).numpy()
    np.testing.assert_allclose(ours, expected, tolerance, np.finfo(dtype).tiny)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop])
def test_an_optimizer_that_works_on_lists_compiles_whole(optimizer):
    def trained(wrap):
        torch.manual_seed(0)
        weights = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (5,))]
        chosen = optimizer(weights, lr=0.1, foreach=True)

        def update():
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            chosen.step()

        step = wrap(update)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return weights

    ours = trained(torch.compile(backend="gradkiln", options={"strict": True}))
    torch.testing.assert_close(ours, trained(lambda update: update))
