"""A loaded model as a module: its inputs, its weights, and compiling, exporting and fine-tuning it."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from comparing import assert_same
from onnx_models import by_onnxruntime, loaded, normal, parsed

import gradkiln as gk
from gradkiln._capture.entry import capture_call

TWO = """g (float[n,3] x, int64[n] "at.1") => (float[n,2] y, float[n,3] z) {
    [first] h = MatMul(x, "fc.weight") y = Add(h, half) ["/pick/Gather"] z = Gather(table, "at.1") }"""
WEIGHTS = {"fc.weight": normal(3, 2), "half": np.float32(0.5), "table": normal(4, 3)}
ARGS = normal(2, 3), np.int64([3, -1])


def two():
    return loaded(parsed(TWO, 17, WEIGHTS))


def test_inputs_go_by_position_or_name(jit):
    model, expected = two(), by_onnxruntime(parsed(TWO, 17, WEIGHTS), *ARGS)
    x, at = map(gk.tensor, ARGS)
    assert (model.input_names, model.output_names) == (("x", "at.1"), ("y", "z")) and "x: float32[n, 3]" in repr(model)
    for twin in (jit(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(twin(x, at), tuple)
        assert_same([twin(x, at), twin(**{"at.1": at, "x": x}), twin(ARGS[0], **{"at.1": [3, -1]})], [expected] * 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x, at: m(x), TypeError, r"inputs are \(x, at.1\), but 'at.1' is missing"),
        (lambda m, x, at: m(x, at, x=x, y=x), TypeError, "'x' was given twice and 'y' is none of them"),
        (lambda m, x, at: m(x, at, at), TypeError, "3 were given"),
        (lambda m, x, at: m(x.double(), at), TypeError, r"'x' to be float32\[n, 3\], but got float64\[2, 3\]"),
        (lambda m, x, at: m(x.T, at), ValueError, r"but got float32\[3, 2\]"),
        (lambda m, x, at: m(x, [0.5, 1]), TypeError, "but got float64"),
        (lambda m, x, at: m(x, at + 1), IndexError, r"(?s)(?=.*pick.Gather)(?=.*index 4 is out of bounds)"),
        (lambda m, x, at: m.half()(x, at), RuntimeError, "needs its weight 'fc.weight', as float32"),
    ],
)
def test_a_wrong_call_says_why(jit, call, error, message):
    with pytest.raises(error, match=message):
        call(jit(two()), *map(gk.tensor, ARGS))


def test_a_compiled_model_follows_its_weights():
    model, args = two(), list(map(gk.tensor, ARGS))
    compiled = gk.compile(model, freeze=True)
    with gk.no_grad():
        compiled(*args)
        model.fc.weight.zero_()
        model.table = gk.nn.Parameter(gk.ones(4, 3))
        assert [x.tolist() for x in compiled(*args)] == [[[0.5] * 2] * 2, [[1] * 3] * 2]


def test_an_artifact_has_the_names_of_the_file():
    gk.aot.export(model := two(), ARGS, "two.gk")
    program = gk.aot.load("two.gk")
    assert "main(x: f32[2,3], at.1: i64[2])" in repr(program) and set(program.state_dict()) == {"fc.weight", "table"}
    assert_same(program(*ARGS), model(*ARGS))


def test_only_weights_are_trained():
    nodes = """a = BatchNormalization(x, training, "a..b", mean, var) b = Resize(a, "", scales) c = Add(b, mask)
        d = Pow(c, two) e = Mul(d, val_3) y = Reshape(e, shape)"""
    weights = {name: np.ones(2, np.float32) for name in ("training", "a..b", "mean", "var", "val_3")}
    weights |= {"scales": np.float32([1, 1, 2]), "mask": np.float32([0, -1e4]), "two": np.float32([2]), "shape": [-1]}
    model = loaded(parsed(f"g (float[1,2,1] x) => (float[4] y) {{ {nodes} }}", 17, weights))
    assert [name for name, _ in model.named_parameters()] == ["training_", "a._.b"] and model.training is False
    assert [name for name, _ in model.named_buffers()] == ["mean", "var", "val_3", "mask", "two"]
    assert gk.compile(model)(gk.ones(1, 2, 1))[0].item() == 1


def test_a_guarded_softmax_of_nothing_has_a_gradient(jit):
    nodes = "s = Softmax(x) lost = IsNaN(s) y = Where(lost, zero, s)"
    model = loaded(parsed(f"g (float[2,2] x) => (float[2,2] y) {{ {nodes} }}", 17, {"zero": np.float32(0)}))
    x = gk.tensor([[-np.inf, -np.inf], [0, 0]], requires_grad=True)
    (y := jit(model)(x))[:, 0].sum().backward()
    assert y.tolist() == [[0, 0], [0.5, 0.5]] and x.grad.tolist() == [[0, 0], [0.25, -0.25]]


def test_lists_take_the_declared_type_if_they_fit_it():
    model = loaded(
        parsed("g (uint8[1] x) => (uint8[1] y, uint8[1] z) { y = Identity(x) z = Add(x, k) }", 17, {"k": [1]})
    )
    with pytest.raises(OverflowError, match="300"):
        model([300])
    with pytest.raises(RuntimeError, match="the Add node 'z' needs inputs of one type"):
        model([5])


def test_shape_arithmetic_leaves_nothing_in_the_trace():
    nodes = """s = Shape(x) n = Gather(s, zero) f = Cast<to=1>(n) r = Sqrt(f) k = Cast<to=7>(r) big = Greater(n, zero)
        ks = Unsqueeze(k, axes) shape = Concat<axis=0>(ks, rest)
        y = If(big) <then_branch = t () => (a) { a = Reshape(x, shape) }, else_branch = e () => (b) { b = Neg(x) }>"""
    model = loaded(
        parsed(f"g (float[n] x) => (float[?,?] y) {{ {nodes} }}", 17, {"zero": 0, "axes": [0], "rest": [-1]})
    )
    assert {node.op.name for node in capture_call(model, (gk.ones(9),)).graph.nodes} <= {"view"}
    assert [gk.compile(model)(gk.ones(n)).shape for n in (9, 6)] == [(3, 3), (2, 3)]


def test_an_input_that_decides_a_shape_is_a_value_or_data():
    model = loaded(parsed("g (float[6] x, int64[2] to) => (float[?,?] y) { [fold] y = Reshape(x, to) }"))
    compiled, x = gk.compile(model), gk.ones(6)
    assert model(x, gk.tensor([2, 3])).shape == compiled(x, [2, -1]).shape == compiled(x, np.int64([3, 2])).T.shape
    assert [compiled(x, gk.tensor(shape)).shape for shape in ([2, 3], [1, 6])] == [(2, 3), (1, 6)]
    with pytest.raises(RuntimeError, match="as many elements"):
        compiled(x, gk.tensor([2, 4]))
    with pytest.raises(RuntimeError, match=r"the Reshape node 'fold': .*\[4, 4\]"):
        model(x, [4, 4])


@pytest.mark.parametrize("op", ["CumSum", "ReduceSum", "Unsqueeze"])
def test_an_input_that_is_an_axis_compiles_only_as_a_value(op):
    compiled = gk.compile(loaded(parsed(f"g (float[2,2] x, int64[1] to) => (y) {{ [fold] y = {op}(x, to) }}")))
    assert compiled(gk.ones(2, 2), [1]).sum() in (4, 6)
    with pytest.raises(gk.CompileError, match=r"node 'fold' lets 'to' decide.* give 'to' as NumPy arrays"):
        compiled(gk.ones(2, 2), gk.tensor([1]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_fine_tuning_follows_pytorch(jit):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    # The norms start alike, and so the exporter stores them once.
    layers = nn.Conv1d(2, 4, 3), nn.LayerNorm(8), nn.GELU(), nn.LayerNorm(8), nn.MaxPool1d(2), nn.Flatten()
    theirs, x = nn.Sequential(*layers, nn.Linear(16, 3)), normal(5, 2, 10)
    torch.onnx.export(theirs, (torch.tensor(x),), "model.onnx", dynamo=False, opset_version=12)
    ours = gk.onnx.load("model.onnx")
    for T, model, wrap in ((torch, theirs, lambda f: f), (gk, ours, jit)):
        optimizer = T.optim.SGD(model.parameters(), lr=0.1)

        def step(x, T=T, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            T.nn.functional.cross_entropy(model(x), T.tensor([0, 1, 2, 1, 0])).backward()
            optimizer.step()

        run = wrap(step)
        for _ in range(3):
            run(T.tensor(x))
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))


def test_a_model_that_version_0_1_0_pickled_loads():
    model = pickle.loads((Path(__file__).parent / "stored/0.1.0.pickle").read_bytes())
    assert model(gk.ones(2, 3)).tolist() == [[3, 3, 3]] * 2
