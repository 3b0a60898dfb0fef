"""`autocast`: its rules against PyTorch, and its state in compiled and exported code."""

import copy
import functools
import threading

import numpy as np
import pytest
from comparing import tensors_in
from exporting import WIDEST
from layer_table import GROUPS, arguments, floats, forward_and_backward
from op_table import CASES, IMAGES, NETWORKS, PRODUCTS
from samples import SMALL, sample
from toolchains import output, tool

import gradkiln as gk
from gradkiln import nn
from gradkiln.ir.parser import parse_graph
from gradkiln.nn import functional as F

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:LSTM with projections", "ignore:.*weight_norm", "ignore:Mismatch dtype"
)
# A few roundings of bfloat16's 8 bits, against the largest element.
TOLERANCE = 2**-5


def described(results):
    return [(str(x.dtype).rpartition(".")[2], x.detach().double().numpy()) for x in tensors_in(results)]


def assert_alike(got, want, name=""):
    got, want = described(got), described(want)
    assert [dtype for dtype, _ in got] == [dtype for dtype, _ in want], name
    for (_, a), (_, b) in zip(got, want, strict=True):
        largest = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, 0, TOLERANCE * largest, err_msg=name)


def narrowed(T, args, dtype, count):
    """Give the first arguments the region's dtype, as if they came from a product."""
    return [
        x.to(dtype) if getattr(x, "dtype", None) is T.float32 and place < count else x for place, x in enumerate(args)
    ]


def run_case(T, case, dtype, count):
    args = narrowed(T, sample(case, SMALL, "float32").tensors(T), getattr(T, dtype), count)
    with T.autocast("cpu", getattr(T, dtype)):
        return case.function(T, *args)


@pytest.mark.parametrize(("dtype", "count"), [("bfloat16", 0), ("bfloat16", 1), ("bfloat16", 9), ("float16", 1)])
def test_ops_follow_pytorch(torch, dtype, count):
    compared = 0
    for case in (case for case in CASES if case.like_torch and "float32" in case.dtypes):
        try:
            want = run_case(torch, case, dtype, count)
        except RuntimeError:
            # An op without a rule may refuse mixed dtypes.
            assert count
            continue
        assert_alike(run_case(gk, case, dtype, count), want, case.name)
        compared += 1
    assert compared > 0.8 * len(CASES)


def run_layer(T, row, target, count, given=None):
    args, kwargs, leaves = given or arguments(T, row, "float32")

    @T.autocast("cpu")
    def forward(*args, **kwargs):
        return target(*narrowed(T, args, T.bfloat16, count), **kwargs)

    parameters = list(target.parameters()) if isinstance(target, T.nn.Module) else []
    return forward_and_backward(T, forward, args, kwargs, leaves + parameters)


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("group", GROUPS)
def test_layers_and_their_gradients_follow_pytorch(torch, group, count):
    for row in GROUPS[group]:
        theirs, ours = row.build(torch), row.build(gk)
        if isinstance(ours, nn.Module):
            ours.load_state_dict({key: gk.tensor(value.numpy()) for key, value in theirs.state_dict().items()})
            theirs.train(not row.random), ours.train(not row.random)
        assert_alike(run_layer(gk, row, ours, count), run_layer(torch, row, theirs, count), row.name)


@pytest.mark.parametrize("cases", [PRODUCTS, IMAGES, NETWORKS], ids=["products", "images", "networks"])
@pytest.mark.table
def test_compiled_ops_equal_eager(cases):
    cases = [case for case in cases if "float32" in case.dtypes]

    @gk.autocast("cpu")
    def run(inputs):
        return [case.function(gk, *tensors) for case, tensors in zip(cases, inputs, strict=True)]

    got, want = (f([sample(case, SMALL, "float32").tensors(gk) for case in cases]) for f in (gk.compile(run), run))
    for case, a, b in zip(cases, got, want, strict=True):
        assert_alike(a, b, case.name)


@pytest.mark.table
def test_compiled_layers_equal_eager():
    rows = [row for row in (*GROUPS["attention"][:4], *GROUPS["recurrent"][:4]) if not row.random]
    steps = [functools.partial(run_layer, gk, row, row.build(gk), 0, arguments(gk, row, "float32")) for row in rows]
    compiled = gk.compile(lambda: [step() for step in steps])()
    for row, step, got in zip(rows, steps, compiled, strict=True):
        assert_alike(got, step(), row.name)


def test_what_is_left_alone_and_what_is_promoted(torch):
    def results(T):
        x, index = T.tensor(floats(3, 3).astype("float32")), T.tensor([1])
        low = x.bfloat16()
        with T.autocast("cpu"):
            untouched = x.double() @ x.double(), x.long() @ x.long(), x.clone().addmm_(x, x), x.mv(x[0])
            chosen = low.prod(dtype=T.float64), low.prod(), low.trace(), T.mm(mat2=x, input=x)
            promoted = low.index_copy(0, index, x[:1]), low.index_copy(0, index, low[:1]), T.cat([low, x])
            sums = T.einsum("ij,jk", x, low), T.einsum("ij,ij->ij", x, low), T.einsum("ij->i", x)
            pads = [T.nn.functional.pad(low, (1, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")]
        return untouched, chosen, promoted, sums, pads

    assert_alike(results(gk), results(torch))


def test_a_spectral_norm_is_estimated_in_float32():
    layer, x = nn.utils.spectral_norm(nn.Linear(16, 16)), gk.randn(2, 16)
    twin = copy.deepcopy(layer)
    layer(x)
    with gk.autocast("cpu"):
        twin(x)
    assert gk.equal(twin.weight_u, layer.weight_u) and gk.equal(twin.weight, layer.weight)


def test_regions_nest(torch):
    def states(T):
        def state():
            return (
                T.is_autocast_enabled("cpu"),
                T.is_autocast_enabled(),
                str(T.get_autocast_dtype("cpu"))[-8:].strip("."),
            )

        seen = [state()]
        with T.autocast("cpu", T.float16):
            for device, enabled in (("cpu", True), ("cpu", False), ("cuda", False)):
                with T.autocast(device, enabled=enabled):
                    seen.append(state())
            with pytest.raises(ZeroDivisionError), T.autocast("cpu", T.bfloat16):
                seen.append(state())
                raise ZeroDivisionError
            seen.append(state())
        return [*seen, state()]

    assert states(gk) == states(torch)


def test_a_region_belongs_to_its_thread():
    x, seen = gk.ones(2, 2), []
    with gk.autocast("cpu"):
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
        assert [*seen, (x @ x).dtype] == [gk.float32, gk.bfloat16]


def test_what_is_unsupported_says_so():
    for make in (lambda: gk.autocast("cuda"), gk.cuda.amp.autocast, gk.amp.GradScaler):
        with pytest.raises(NotImplementedError, match="enabled=False"):
            make()
    with pytest.raises(RuntimeError, match="device_type 'cpu:0'"):
        gk.autocast("cpu:0")
    with pytest.warns(UserWarning, match="disabled"), gk.autocast("cpu", gk.float32):
        assert not gk.is_autocast_enabled("cpu")
    with pytest.raises(gk.CompileError, match="reaches beyond"):
        gk.compile(lambda: gk.autocast("cpu").__enter__())()
    with gk.cuda.amp.autocast(enabled=False), gk.autocast("cpu", gk.float32, enabled=False):
        assert not gk.is_autocast_enabled("cpu")


def test_a_compiled_function_is_guarded_on_the_region():
    regions, x = [gk.autocast("cpu", enabled=False)], gk.ones(2, 2)

    @gk.compile
    def products(x):
        with regions[0]:
            inner = x @ x
        return x @ x, inner

    for _ in range(2):
        assert [y.dtype for y in products(x)] == [gk.float32, gk.float32]
        for dtype in (gk.bfloat16, gk.float16):
            with gk.autocast("cpu", dtype):
                assert [y.dtype for y in products(x)] == [dtype, gk.float32]
    explanation = gk.debug.explain(products)
    assert len(explanation.traces) == 3
    assert "autocast has changed; it was on (bfloat16) and is now on (float16)" in str(explanation)
    regions[0] = gk.autocast("cpu")
    assert [y.dtype for y in products(x)] == [gk.float32, gk.bfloat16]


def test_a_cached_function_is_called_again_in_its_region():
    x = gk.ones(2, 2)
    table = functools.cache(lambda: x @ x)
    function = gk.compile(gk.autocast("cpu")(lambda: table() + 1))
    for _ in range(2):
        assert function().dtype is gk.bfloat16
        table.cache_clear()


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_outside_recomputes_a_checkpoint_in_its_region(dynamic):
    net, x = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 4)), gk.randn(5, 6)

    def gradients(forward):
        with gk.autocast("cpu"):
            y = forward(x)
        return y, gk.autograd.grad(y.float().square().sum(), list(net.parameters()))

    compiled = gk.compile(lambda x: gk.utils.checkpoint.checkpoint(net, x), dynamic=dynamic)
    assert_alike(gradients(compiled), gradients(net))


def test_the_products_of_a_training_step_are_narrow_and_stacked(tmp_path, monkeypatch):
    layer, x = nn.Linear(64, 64), gk.randn(16, 64)

    def step(x):
        with gk.autocast("cpu"):
            loss = F.mse_loss(layer(layer(layer(x).tanh()).tanh()), x)
        return gk.autograd.grad(loss * x.numel(), list(layer.parameters()))

    monkeypatch.setenv("GRADKILN_DUMP", str(tmp_path))
    assert_alike(gk.compile(step)(x), step(x))
    (path,) = tmp_path.glob("*/*simplify.ir")
    nodes = parse_graph(path.read_text()).nodes
    # Three forward, two for the activations' gradients, and one for the weight's.
    assert [node.inputs[0].type.dtype for node in nodes if node.op.name == "contract"] == [gk.bfloat16] * 6
    widened = {node.outputs[0] for node in nodes if node.op.name == "cast" and node.types[0].dtype is gk.float32}
    assert not any(node.op.name == "cast" and node.inputs[0] in widened for node in nodes)


@pytest.mark.parametrize("jit", [lambda f: f, gk.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("cast", [False, True])
def test_custom_functions(torch, jit, cast):
    def results(T, jit):
        class Product(T.autograd.Function):
            @staticmethod
            @T.amp.custom_fwd(device_type="cpu", cast_inputs=T.float32 if cast else None)
            def forward(ctx, a, b):
                ctx.save_for_backward(b)
                return a @ b

            @staticmethod
            @T.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                return grad @ ctx.saved_tensors[0].T, None

        x = T.tensor(floats(3, 3).astype("float32"), requires_grad=True)
        with T.autocast("cpu"):
            y = jit(lambda x: Product.apply(x.bfloat16(), x.detach()))(x)
        return y, T.autograd.grad(y.sum(), x)

    assert_alike(results(gk, jit), results(torch, lambda f: f))


@pytest.mark.parametrize("activations", [None, "int8"])
def test_quantised_weights_keep_their_meaning(activations):
    small, x = gk.quantize(nn.Linear(64, 64, bias=False), "int4", activations), gk.randn(3, 64).bfloat16()
    want = small(x.float()).bfloat16()
    with gk.autocast("cpu"):
        assert gk.equal(small(x), want)
        assert_alike(gk.compile(small, freeze=True)(x), want)


def test_export(tmp_path):
    net, x = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 4)).eval(), gk.randn(5, 6)
    with gk.no_grad(), gk.autocast("cpu"):
        want = net(x)
        gk.aot.export(net, (x,), tmp_path / "net.gk")
    assert_alike(gk.aot.load(tmp_path / "net.gk")(x), want)


def test_a_training_step_runs_in_c(run):
    cc, net, x = tool("cc"), nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)), gk.randn(5, 6)
    optimizer = gk.optim.SGD(net.parameters(), 1)

    def step(x):
        optimizer.zero_grad()
        with gk.autocast("cpu"):
            F.mse_loss(net(x), x).backward()
            optimizer.step()
            return net(x)

    gk.aot.export(step, (x,), "step.gk", targets=WIDEST)
    assert run("compile", "step.gk", "--emit", "c", "--target", WIDEST, "-o", ".")[0] == 0
    x.numpy().tofile("x.bin")
    output(cc, "main.c", "model.o", "-lm", "-pthread", "-o", "main")
    label, numbers = output("./main", "model.safetensors", "main", "x.bin").split(":")
    assert "bfloat16" in label
    assert_alike(gk.tensor(list(map(float, numbers.split()))).bfloat16(), step(x).flatten()[:8])


def test_imported_models_keep_their_dtypes_and_say_so(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("onnx")
    from onnx_models import loaded, parsed

    x = gk.randn(3, 3)
    square = loaded(parsed("g (float[3,3] x) => (float[3,3] y) { y = MatMul(x, x) }"))
    for model in (square, gk.from_torch(torch.nn.Linear(3, 3), (torch.ones(3, 3),))):
        with pytest.warns(UserWarning, match="autocast has no effect"), gk.autocast("cpu"):
            y = model(x)
        assert y.dtype is gk.float32 and gk.equal(y, model(x))
