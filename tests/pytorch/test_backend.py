"""`torch.compile(backend="gradkiln")` against PyTorch's eager mode: what crosses the boundary, and how."""

import copy
import gc
import logging
import os
import signal
import threading
import warnings
import weakref

import pytest

import gradkiln as gk
from gradkiln._capture.compiled import graph_listeners
from gradkiln._pytorch.operators.record import OPERATORS
from gradkiln.runtime import pool
from gradkiln.runtime.executable import Executable

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from gradkiln._pytorch.dynamo import part  # noqa: E402

F = nn.functional


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    # While pytest's handlers are on this logger, PyTorch formats every graph for them.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def graphs():
    """The graphs that are compiled."""
    found = []
    graph_listeners.append(lambda name, forward, graph, device: found.append(graph))
    yield found
    graph_listeners.pop()


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend="gradkiln", dynamic=dynamic, fullgraph=True, options={"strict": True} | options
    )


def tensors_in(results):
    return [x for x in (results if isinstance(results, tuple | list) else [results]) if isinstance(x, torch.Tensor)]


def check(ours, function, make, **tolerances):
    """Compare the results, their strides and sharing, the inputs afterwards, and the gradients."""
    seen = []
    for each in (ours, function):
        torch.manual_seed(1)
        inputs = make()
        results = each(*inputs)
        outputs, given = tensors_in(results), tensors_in(inputs)
        leaves = [x for x in given if x.requires_grad and x.is_leaf]
        losses = [(x * torch.linspace(1, 2, x.numel()).view(x.shape)).sum() for x in outputs if x.requires_grad]
        grads = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if losses else ()
        storages = [x.untyped_storage().data_ptr() for x in (*given, *outputs) if x.numel()]
        strides = [
            [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in outputs if x.numel()
        ]
        seen.append(((results, given, grads), (list(map(storages.index, storages)), strides)))
    assert_close(seen[0][0], seen[1][0], **tolerances)
    assert seen[0][1] == seen[1][1]


def check_training(model, ours, *batches, **tolerances):
    twin = copy.deepcopy(model)
    for batch in batches:
        results = []
        for module, call in ((model, ours), (twin, twin)):
            module.zero_grad()
            result = call(batch)
            result.float().sin().sum().backward()
            results.append((result, module.state_dict(), [p.grad for p in module.parameters()]))
        assert_close(*results, **tolerances)


# Inputs and outputs.

LAYOUTS = {
    "transposed": lambda: torch.randn(2, 3, 5, 4).mT,
    "gaps and an offset": lambda: torch.randn(3, 3, 4, 12)[1:, :, :, 1:11:2],
    "expanded": lambda: torch.randn(1, 3, 1, 5).expand(2, 3, 4, 5),
    "channels last": lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "windows": lambda: torch.randn(2, 3, 8).unfold(2, 5, 1),
    "negated": lambda: torch.randn(2, 3, 4, 5)._neg_view(),
    "unaligned": lambda: torch.frombuffer(bytearray(481), dtype=torch.float32, offset=1).view(2, 3, 4, 5).normal_(),
    "empty": lambda: torch.randn(2, 0, 4, 5).mT,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_of_any_layout(layout, dynamic):
    def function(x):
        return x * 2, x.sum(1)

    check(compiled(function, dynamic), function, lambda: [LAYOUTS[layout]()])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_training_in_each_dtype(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)
    tolerance = 8 * torch.finfo(dtype).eps
    check_training(model, compiled(model), torch.randn(4, 8, dtype=dtype), atol=tolerance, rtol=tolerance)


def test_autocast():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    with torch.autocast("cpu", torch.bfloat16):
        check_training(model, compiled(model), torch.randn(4, 8), atol=0.06, rtol=0.06)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_views_among_the_outputs_share_memory_as_in_pytorch(requires_grad):
    def function(x):
        y = x.exp()
        return (
            y,
            y.T,
            y[1],
            x[:, ::2],
            x.sin()[1:, 0],
            x.cos().T,
            x.tanh()[:1].expand(5, 4),
            x + 0,
            x + 0,
            x.shape[0] + 1,
        )

    check(compiled(function, True), function, lambda: [torch.randn(3, 4, requires_grad=requires_grad)])


def test_outputs_belong_to_the_caller():
    function, x = compiled(lambda x: x + 1), torch.zeros(1 << 16)
    holders = [lambda y: y, lambda y: y[5:], lambda y: y.untyped_storage(), lambda y: y.numpy()]
    for hold in holders:
        held = hold(function(x))
        for _ in range(3):
            function(x + 7)
        values = torch.empty(0).set_(held) if isinstance(held, torch.UntypedStorage) else torch.as_tensor(held)
        assert (values == 1).all()
    y = function(x)
    assert y.untyped_storage().nbytes() == y.nbytes and y._base is None
    assert y.resize_(1 << 17)[: 1 << 16].sum() == 1 << 16
    function(x).share_memory_()
    assert not any(function(x).is_shared() for _ in range(2))
    assert len({function(x).data_ptr() for _ in range(5)}) == 1


def test_an_output_may_be_written_before_backward():
    x = torch.randn(3, 4, requires_grad=True)
    compiled(lambda x: (x * 3).view(12))(x).mul_(2).sum().backward()
    assert (x.grad == 6).all()


def test_a_graph_may_be_retained():
    x, function = torch.zeros(3, requires_grad=True), compiled(lambda x: (x + 1).exp().log(), True)
    function(x).sum().backward()
    y = function(x).sum()
    y.backward(retain_graph=True)
    y.backward()
    assert_close(x.grad, torch.full((3,), 3.0))


# Sizes and numbers.


def test_one_program_serves_all_sizes(graphs):
    model = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.LayerNorm(6))
    check_training(
        model,
        compiled(model, True),
        *(torch.randn(n, m, 6) for n, m in [(2, 3), (5, 4), (9, 17)]),
        atol=1e-4,
        rtol=1e-4,
    )
    assert len(graphs) == 2


def test_one_program_serves_a_growing_cache_whose_tensors_each_have_a_symbol(graphs):
    def function(new, keys, values):
        keys, values = torch.cat([keys, new], 2), torch.cat([values, new], 2)
        return F.scaled_dot_product_attention(new, keys, values), keys, values

    ours = compiled(function)
    for length in range(3, 7):
        check(ours, function, lambda: [torch.randn(1, 2, n, 8) for n in (1, length, length)])  # noqa: B023
    assert len(graphs) == 2


def test_numbers_are_inputs(graphs):
    def function(x, n, scale):
        return x * scale + n, x.sum() / x.shape[0] ** 0.5

    ours = compiled(function, True)
    for rows, n, scale in [(3, 4, 0.5), (6, 9, -2.5), (7, 2, 1e10)]:
        check(ours, function, lambda: [torch.randn(rows), n, scale])  # noqa: B023
    assert len(graphs) == 1
    for n in (-3, -8, 0, 1 << 50, (1 << 50) + 5, 6):
        check(ours, function, lambda: [torch.randn(5), n, 2.0])  # noqa: B023


def test_a_fact_that_dynamo_does_not_guard_is_checked():
    def function(x, shift):
        return x.roll(shift), F.avg_pool1d(x[None], 2, ceil_mode=True), x.var(correction=3)

    ours = compiled(function, True)
    for size, shift in [(7, 2), (8, 11), (4, -3), (9, 9), (7, 2)]:
        check(ours, function, lambda: [torch.randn(size), shift])  # noqa: B023


# Writes.


@pytest.mark.parametrize("layout", ["transposed", "gaps and an offset", "channels last"])
def test_writes_to_inputs(layout):
    def function(x, y):
        x[1].mul_(2)
        y.copy_(x.sum())
        return x[1], x + 1

    ours = compiled(function, True)
    check(ours, function, lambda: [LAYOUTS[layout](), torch.zeros(3)])
    x = LAYOUTS[layout]()
    version = x._version
    ours(x, torch.zeros(3))
    assert x._version > version


def test_training_updates_buffers_and_keeps_images_channels_last():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))
    check_training(model, compiled(model), *torch.randn(2, 2, 3, 6, 6), atol=1e-4, rtol=1e-4)


SHARING = [(0, 6), (0, 2), (3, 1), (6, 0), (2, 2)]


@pytest.mark.parametrize("order", [SHARING, SHARING[1::-1] + SHARING[2:3]])
def test_inputs_that_overlap_only_in_some_calls(order):
    def function(x, y):
        x.add_(1)
        return x * y

    ours = compiled(function, False)
    for first, second in order:
        check(ours, function, lambda: [(base := torch.randn(12))[first : first + 4], base[second : second + 4]])  # noqa: B023


def test_interleaved_inputs_are_both_written():
    def function(x, y):
        x.add_(1)
        y.mul_(x)

    check(compiled(function), function, lambda: list(torch.randn(5, 2).unbind(1)))


def test_overlap_that_autograd_cannot_see_runs_in_pytorch():
    def function(x, y):
        x.add_(1)
        return x * y

    with pytest.warns(UserWarning, match="another storage"):
        check(compiled(function), function, lambda: [x := torch.randn(4), torch.from_numpy(x.numpy())])


def test_a_bad_index_raises_and_writes_nothing():
    def function(count, table, indices):
        count.add_(1)
        return F.embedding(indices, table)

    count = torch.zeros(())
    with pytest.raises(IndexError):
        compiled(function)(count, torch.randn(3, 2), torch.tensor([1, 3]))
    assert count == 0


def test_saved_tensors_that_a_hook_lays_out_anew():
    def function(x, y):
        return (x.T * y).sin()

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
        check(compiled(function), function, lambda: [torch.randn(3, 4).T.requires_grad_(), torch.randn(4).expand(3, 4)])


def test_gradients_come_in_the_strides_of_their_parameters():
    weight = torch.randn(4, 5).T.requires_grad_()
    addresses = []
    weight.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    compiled(lambda x: x @ weight)(torch.randn(3, 5)).sum().backward()
    assert addresses == [weight.grad.data_ptr()]


# Random numbers.


def test_dropout_follows_the_seed_of_pytorch():
    function, x, state = compiled(lambda x: (F.dropout(x), F.dropout(x))), torch.ones(1000), gk.get_rng_state()
    draws = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        draws.append(torch.stack([*function(x), *function(x)]))
    assert torch.equal(draws[0], draws[2])
    assert len(torch.cat(draws[:2]).unique(dim=0)) == 8 and abs(draws[0].mean() - 1) < 0.1
    assert gk.equal(gk.get_rng_state(), state)


@pytest.mark.parametrize("where", ["inside", "outside", "reentrant"])
def test_a_checkpoint_sees_the_same_mask_again(where):
    def block(x):
        return F.dropout(x * x) * x

    x = torch.ones(200, requires_grad=True)
    if where == "inside":
        y = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    else:
        y = checkpoint(compiled(block), x, use_reentrant=where == "reentrant")
    y.sum().backward()
    assert set(y.tolist()) == {0, 2}
    assert_close(x.grad, 3 * y)


def test_checkpoints_save_only_what_enters_each():
    def function(x):
        for _ in range(3):
            x = checkpoint(lambda x: (x @ x).sin() @ x, x, use_reentrant=False)
        return x

    ours, saved = compiled(function), []
    check(ours, function, lambda: [(torch.randn(4, 4) / 2).requires_grad_()])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(torch.randn(4, 4, requires_grad=True))
    assert len(saved) == 3


# Frozen weights.


def test_frozen_weights_are_never_stale(graphs):
    def new():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()

    def replace_data(model):
        model[0].bias.data = torch.randn(8)

    def train(model):
        model[1].train()(x)
        model.eval()

    changes = [
        lambda model: model[0].weight[2, 3].add_(1),
        lambda model: model[1].weight.data.mul_(2),
        lambda model: setattr(model[1], "bias", nn.Parameter(torch.randn(8))),
        replace_data,
        train,
    ]
    x, first, second = torch.randn(4, 8), new(), new()
    ours = compiled(lambda model, x: model(x), freeze=True)
    with torch.no_grad():
        for model in (first, second, first, second):
            assert_close(ours(model, x), model(x))
        assert [len(graph.inputs) for graph in graphs] == [1, 1]
        for change in changes:
            change(first)
            assert_close(ours(first, x), first(x))
        graphs.clear()
        for _ in range(5):
            changes[0](first)
            assert_close(ours(first, x), first(x))
        assert [len(graph.inputs) for graph in graphs] == [2]


def test_packed_weights_are_shared_and_go_with_the_model(monkeypatch):
    constants = []
    monkeypatch.setattr(
        part, "Executable", lambda p: constants.append(list(map(weakref.ref, p.constants))) or Executable(p)
    )
    model, ours = nn.Linear(128, 256, bias=False), compiled(lambda model, x: model(x), freeze=True)
    with torch.no_grad():
        for x in (torch.randn(rows, 128) for rows in (9, 23, 70)):
            assert_close(ours(model, x), model(x))
    (static,), (dynamic,) = constants
    assert static() is dynamic() and static().ctypes.data != model.weight.data_ptr()
    del model
    gc.collect()
    assert static() is None


def test_freezing_leaves_alone_what_is_trained():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 2))
    check_training(model, compiled(model, freeze=True), *torch.randn(2, 5, 4), atol=1e-4, rtol=1e-4)


# What gradkiln lacks.


@torch.library.custom_op("gradkiln_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    # Not in the strides that it promises.
    return (x * 2).T.contiguous().T


twice.register_fake(torch.empty_like)


def test_a_lacking_op_runs_in_pytorch_between_few_parts(graphs):
    def function(x, state):
        a, b = twice(x.sin()), twice(x.cos().T)
        old = twice(state)
        state.add_(1)
        return old.sum() + (a.exp() + b.T).flatten()

    ours = compiled(function, strict=False)
    with pytest.warns(UserWarning, match=r"twice.*test_backend\.py") as caught:
        for rows in (3, 5, 6):
            check(ours, function, lambda: [torch.randn(rows, 4), torch.randn(rows, 4)])  # noqa: B023
    assert len(caught) == 1 and len(graphs) == 4


def test_strict_lists_all_that_is_lacking_in_both_directions():
    with pytest.raises(RuntimeError, match=r"_fft_r2c.*twice.*_fft_c2c"):
        compiled(lambda x: torch.fft.rfft(x).abs() * twice(x.detach()).sum())(torch.randn(3, 4, requires_grad=True))


@pytest.mark.filterwarnings("ignore:gradkiln cannot compile")
def test_sizes_and_numbers_that_come_from_data():
    def function(x):
        picked = x.exp()[x > 0]
        return torch.cat([picked, picked]).sin() * x.sum().item(), x.new_ones((x > 0).sum().item() + 1)

    ours = compiled(function, strict=False)
    for values in ([1.0, -2, 3, 4], [-1.0, -1, -1, -2], [-1.0, 2, -3, -4], [1.0, 2, 3, 4]):
        check(ours, function, lambda: [torch.tensor(values, requires_grad=True)])  # noqa: B023


def test_a_part_that_is_refused_while_it_is_recorded(monkeypatch):
    def refuse(x):
        raise NotImplementedError("not at these sizes")

    monkeypatch.setitem(OPERATORS, "sin", OPERATORS["sin"]._replace(translate=refuse))
    with pytest.warns(UserWarning, match="sin.*not at these sizes"):
        check(
            compiled(lambda x: x.sin() * x.shape[0], True, strict=False),
            lambda x: x.sin() * 3,
            lambda: [torch.randn(3)],
        )
    with pytest.raises(NotImplementedError, match="not at these sizes"):
        compiled(lambda x: x.sin() + 1)(torch.randn(3))


@pytest.mark.filterwarnings("ignore:gradkiln cannot compile")
def test_control_flow_and_custom_ops_that_write():
    @torch.library.custom_op("gradkiln_tests::halve_", mutates_args=["x"])
    def halve_(x: torch.Tensor) -> None:
        x.div_(2)

    def function(x):
        before = x + 1
        halve_(x)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (before,)) * x

    ours = compiled(function, strict=False)
    for sign in (1, -1):
        x = torch.full((3,), 2.0 * sign)
        assert_close(ours(x), sign * (torch.sin if sign > 0 else torch.cos)(torch.full((3,), 2.0 * sign + 1)))
        assert (x == sign).all()


def test_other_devices_and_subclasses():
    from torch.testing._internal.two_tensor import TwoTensor

    with pytest.warns(UserWarning, match="meta"):
        y, z = compiled(lambda x, y: (x + 1, y + 1), strict=False)(torch.ones(3, device="meta"), torch.ones(3))
    assert y.is_meta and z.tolist() == [2, 2, 2]
    pair = compiled(lambda x: x * 2)(TwoTensor(torch.ones(2), torch.zeros(2)))
    assert (pair.a.tolist(), pair.b.tolist()) == ([2, 2], [0, 0])


def test_options_and_modes():
    x = torch.ones(2)
    assert torch.compile(lambda x: x + 1, backend="gradkiln", mode="max-autotune")(x).tolist() == [2, 2]
    for settings, message in [
        ({"mode": "fastest"}, "mode 'fastest'"),
        ({"options": {"freezing": True}}, "no option 'freezing'.*freeze and strict"),
        ({"options": {"freeze": "no"}}, "True or False"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch.compile(lambda x: x + 2, backend="gradkiln", **settings)(x)


# The process.


def test_threads_and_fork():
    function, x = compiled(lambda x: (x @ x).tanh()), torch.randn(256, 256) / 16
    expected, threads = function(x), torch.get_num_threads()
    assert_close(expected, (x @ x).tanh())
    results = []
    workers = [threading.Thread(target=lambda: results.extend(function(x) for _ in range(10))) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    try:
        torch.set_num_threads(3)
        results.append(function(x))
    finally:
        torch.set_num_threads(threads)
    assert len(results) == 31 and all(torch.equal(result, expected) for result in results)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(int((function(x).numpy() != expected.numpy()).any()))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_pytorch_decides_the_number_of_threads_unless_gradkiln_has_been_told(monkeypatch):
    monkeypatch.setattr(pool._process, "threads", None)
    monkeypatch.setattr(pool._process, "pool", None)
    function, x, threads = compiled(lambda x: x @ x), torch.ones(256, 256), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        assert (function(x) == 256).all() and pool._process.pool is None
        gk.set_num_threads(2)
        assert (function(x) == 256).all() and pool._process.pool is not None
    finally:
        torch.set_num_threads(threads)


def test_ctrl_c_leaves_the_state_and_the_function_whole(monkeypatch):
    def function(count, x):
        count.add_((x @ x).sum())

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)

    ours, count, x = compiled(function), torch.zeros(()), torch.ones(4, 4)
    for owner, name in [(part, "run_passes"), (Executable, "_run_steps")]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, interrupted)
            ours(count, x)
    ours(count, x)
    assert count == 64 and gc.isenabled()


def test_the_debugging_tools(tmp_path, monkeypatch):
    def logarithm(x):
        return x.log() + 1

    monkeypatch.setenv("GRADKILN_DUMP", str(tmp_path))
    function, before = compiled(logarithm), gk.debug.counters()
    for _ in range(2):
        function(torch.ones(3))
    with gk.debug.eager():
        function(torch.ones(3))
    assert gk.debug.counters() == {"traces": before["traces"] + 1, "runs": before["runs"] + 2}
    assert "test_backend.py" in (tmp_path / "000-logarithm" / "00-trace.ir").read_text()
    with gk.debug.find_nans():
        assert function(torch.ones(3)).tolist() == [1, 1, 1]
        with pytest.raises(FloatingPointError, match=r"log.*test_backend\.py"):
            function(-torch.ones(3))
