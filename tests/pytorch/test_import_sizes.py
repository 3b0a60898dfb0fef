"""`from_torch`: sizes that vary, and their ranges."""

import pytest
from importing import assert_close, from_file, module_of, ours, seeded_pytorch  # noqa: F401

import gradkiln as gk

torch = pytest.importorskip("torch")
nn, Dim, export = torch.nn, torch.export.Dim, torch.export.export


@pytest.mark.parametrize("dim", [Dim, gk.aot.Dim])
def test_sizes_vary_within_their_ranges(dim, jit):
    model = module_of(lambda self, x, y, n: x.sum(0) * y.shape[0] + y[1::2].sum() * n)
    rows, half = dim("rows", max=9), dim("half", min=3)
    shapes = ({0: rows}, {0: 2 * half + 1, 1: rows}, dim.DYNAMIC)
    imported = gk.from_torch(model.eval(), (torch.ones(4, 2), torch.ones(9, 4), 5), dynamic_shapes=shapes)
    call = jit(imported)
    for count, length, n in [(9, 7, 2), (5, 21, 3), (1, 9, 4), (0, 11, 0)]:
        x, y = torch.randn(count, 2), torch.randn(length, count)
        assert_close(call(ours(x), ours(y), n), model(x, y, n))
    for x, y, message in [
        ((10, 2), (7, 10), r"exported for x.shape\[0\] of at most 9, but it is 10"),
        ((3, 2), (5, 3), r"exported for y.shape\[0\] of at least 7, but it is 5"),
        ((3, 2), (8, 3), r"y.shape\[0\] must be 1 more than a multiple of 2, but is 8"),
        ((3, 2), (7, 4), r"y.shape\[1\] must be 3 to go with x.shape\[0\], but is 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(gk.ones(x), gk.ones(y), 1)


def test_the_model_decides_only_the_ends_that_gradkilns_dim_leaves_open():
    model, args = module_of(lambda self, x: x + self.table[: x.shape[0]], table=torch.ones(8)), (torch.ones(3),)
    imported = gk.from_torch(model, args, dynamic_shapes=({0: gk.aot.Dim("the length")},))
    assert imported(gk.ones(8)).tolist() == [2] * 8
    with pytest.raises(ValueError, match="at most 8, but it is 9"):
        imported(gk.ones(9))
    with pytest.raises(RuntimeError, match=r"n = Dim\('n', max=8\)"):
        gk.from_torch(model, args, dynamic_shapes=({0: gk.aot.Dim("n", max=9)},))


def test_what_pytorch_cannot_prove_for_gradkilns_dim_is_checked_at_each_call():
    def forward(self, x):
        # XLNet's shift of relative positions, for whose strides PyTorch asks that (2n - 1) % n != 0.
        n = x.shape[0]
        shifted = x.repeat(1, 2).reshape(2 * n, n)[1:].reshape(n, 2 * n - 1)
        return shifted * 2 if n % 5 else shifted

    model, n = module_of(forward), gk.aot.Dim("n", max=20)
    imported = gk.from_torch(model, (torch.ones(3, 3),), dynamic_shapes=({0: n, 1: n},))
    for call in (imported, gk.compile(imported, dynamic=True)):
        x = torch.randn(7, 7)
        assert_close(call(ours(x)), model(x))
        with pytest.raises(RuntimeError, match=r"Mod\(.*5\)"):
            call(gk.ones(10, 10))


def test_strided_filters_decide_the_shortest_length():
    model = nn.Sequential(nn.Conv1d(1, 2, 10, 5), nn.Conv1d(2, 2, 3, 2)).eval()
    imported = gk.from_torch(model, (torch.ones(2, 1, 112),), dynamic_shapes=({2: gk.aot.Dim("samples")},))
    x = torch.randn(2, 1, 57)
    assert_close(imported(ours(x)), model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_what_python_decided_from_sizes_is_checked(strict, tmp_path):
    def forward(self, *xs):
        a, b = xs[0].shape[0], xs[1]["k"].shape[0]
        return xs[0] + 1 if a % 3 == 1 and max(a, b) - 2 != 8 and a / b < 1.5 else xs[0]

    args, shapes = (torch.ones(4), {"k": torch.ones(5)}), (({0: Dim.AUTO}, {"k": {0: Dim.AUTO}}),)
    imported = from_file(export(module_of(forward), args, dynamic_shapes=shapes, strict=strict), tmp_path)
    assert imported(gk.ones(7), {"k": gk.ones(9)}).tolist() == [2] * 7
    for a, b in [(5, 9), (7, 10), (7, 4)]:
        with pytest.raises(ValueError, match=rf"exported for (sizes with )?.*shape\[0\].* is {a}"):
            imported(gk.ones(a), {"k": gk.ones(b)})


def test_one_trace_serves_all_sizes_and_exports(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Flatten(0, 1)).eval()
    imported = gk.from_torch(export(model, (torch.ones(2, 5, 3),), dynamic_shapes=({1: Dim("n", max=40)},)))
    compiled = gk.compile(imported, freeze=True, dynamic=True)
    gk.aot.export(imported, (gk.ones(2, 5, 3),), tmp_path / "m.gk", dynamic_shapes={"input": {1: gk.aot.Dim("n")}})
    loaded = gk.aot.load(tmp_path / "m.gk")
    for length in (5, 1, 40):
        x = torch.randn(2, length, 3)
        with gk.no_grad():
            assert_close(compiled(ours(x)), model(x))
        assert_close(loaded(ours(x)), model(x))
    assert len(gk.debug.explain(compiled).traces) == 1


@pytest.mark.parametrize(
    ("forward", "lowest", "reason"),
    [
        (lambda self, x: x * 2 if x.shape[0] > 1 else x * 3, 2, "at 1, the PyTorch model does something else"),
        (lambda self, x: x.mean() if x.shape[0] else x.sum(), 1, "at 0, the PyTorch model does something else"),
        (lambda self, x: x + 1 if x.shape[0] > 1 else x[1], 2, "at 1, the PyTorch model raises IndexError"),
    ],
)
def test_a_small_size_that_the_model_treats_apart_is_refused(forward, lowest, reason, tmp_path):
    model, shapes = module_of(forward).eval(), ({0: Dim("n")},)
    imported = gk.from_torch(model, (torch.zeros(4),), dynamic_shapes=shapes)
    assert_close(imported(gk.ones(lowest)), model(torch.ones(lowest)))
    with pytest.raises(ValueError, match=rf"x.shape\[0\] must be at least {lowest}, but is {lowest - 1}: {reason}"):
        imported(gk.ones(lowest - 1))
    with pytest.raises(gk.aot.ConstraintViolationError, match=f"min={lowest}"):
        gk.aot.export(model, torch.zeros(4), tmp_path / "m.gk", dynamic_shapes=({0: gk.aot.Dim("n", min=0)},))


def test_attention_that_is_causal_only_for_several_queries():
    """That is how transformers has it. One query sees the same keys either way, unless there is a cache."""

    def forward(self, q, k):
        return nn.functional.scaled_dot_product_attention(q, k, k, is_causal=bool(q.shape[1] > 1))

    model, q, k, length = module_of(forward), torch.randn(2, 3, 4), torch.randn(2, 5, 4), {1: Dim("length")}
    plain = gk.from_torch(model, (q, q), dynamic_shapes=(length, length))
    assert_close(plain(ours(q[:, :1]), ours(k[:, :1])), model(q[:, :1], k[:, :1]))
    cached = gk.from_torch(model, (q, k), dynamic_shapes=(length, None))
    with pytest.raises(ValueError, match="must be at least 2"):
        cached(ours(q[:, :1]), ours(k))


def test_sizes_that_must_not_all_be_1():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    x, generator = torch.randn(4, 3, 5), torch.get_rng_state()
    imported = gk.from_torch(model, (x,), dynamic_shapes=({0: Dim("rows"), 2: Dim("length")},))
    assert model[0].num_batches_tracked == 0 and torch.equal(generator, torch.get_rng_state())
    assert imported(gk.ones(1, 3, 2)).shape == (1, 3, 2)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
        imported(gk.ones(1, 3, 1))
    assert imported.eval()(gk.ones(1, 3, 1)).shape == (1, 3, 1)


def test_sizes_that_are_equal_in_the_examples_are_tried_together_and_apart(tmp_path):
    def forward(self, x, y):
        return x.sum() * (2 if x.shape[0] > 1 or y.shape[0] == 1 else 3) + y.sum()

    model, args, n = module_of(forward).eval(), (torch.ones(3), torch.ones(3)), gk.aot.Dim("n", min=1)
    imported = gk.from_torch(model, args, dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO}))
    assert [imported(gk.ones(rows), gk.ones(1)).item() for rows in (1, 4)] == [3, 9]
    with pytest.raises(ValueError, match=r"x.shape\[0\] > 1 or no less than y.shape\[0\]"):
        imported(gk.ones(1), gk.ones(4))
    gk.aot.export(model, args, tmp_path / "m.gk", dynamic_shapes=({0: n}, {0: n}))
    assert gk.aot.load(tmp_path / "m.gk")(gk.ones(1), gk.ones(1)).item() == 3


def test_a_batch_of_1_is_not_lost_to_a_square_example():
    """In PyTorch a mask of one row would be broadcast, which the graph cannot do. But it may go with one row."""

    def forward(self, x, mask):
        return x * (mask if mask.shape[0] == 1 else mask[torch.arange(x.shape[0])])

    x, axes = torch.ones(3, 3), {0: Dim.AUTO, 1: Dim.AUTO}
    imported = gk.from_torch(module_of(forward).eval(), (x, x), dynamic_shapes=(axes, axes))
    assert imported(gk.ones(1, 4), gk.full((1, 4), 2.0)).tolist() == [[2] * 4]
    with pytest.raises(ValueError, match=r"no less than x.shape\[0\] \("):
        imported(gk.ones(2, 4), gk.ones(1, 4))
