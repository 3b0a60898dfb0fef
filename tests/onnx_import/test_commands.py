"""ONNX files on the command line, up to real models."""

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from comparing import assert_same
from onnx_models import by_onnxruntime, normal, parsed, relative_error

import gradkiln as gk
from gradkiln.runtime.targets import runnable_targets

ROOT = Path(__file__).parents[2]
HERE = "--target", runnable_targets()[-1]
DIMS = "--dim", "batch=2", "--dim", "past + 1 = 4"


@pytest.fixture
def model():
    text = 'g (float[batch,"past + 1",3] x) => (float[?,?,2] y) { ["/fc/MatMul"] y = MatMul(x, w) }'
    onnx.save(proto := parsed(text, 17, {"w": normal(3, 2)}), "m.onnx")
    onnx.save(parsed("g (float[?] x, int64[2] to) => (float[?,?] y) { y = Reshape(x, to) }"), "shaped.ONNX")
    np.save("x.npy", normal(2, 4, 3))
    np.save("flat.npy", normal(6))
    np.save("to.npy", [3, 2])
    return proto


def test_compile_dump_bench_and_run(run, model):
    assert run("compile", "m.onnx", *DIMS, "-o", "m.gk")[0] == run("run", "m.onnx", "x.npy", "-o", "y.npz")[0] == 0
    results = gk.aot.load("m.gk")(normal(2, 4, 3)), np.load("y.npz")["output"]
    assert_same(results, by_onnxruntime(model, normal(2, 4, 3)) * 2)
    assert run("compile", "m.onnx", "--input", "f32[1,1,3]", "--no-freeze", "-o", "open.gk")[0] == 0
    assert gk.aot.load("m.gk").frozen == tuple(gk.aot.load("open.gk").state_dict()) == ("w",)
    text = run("dump", "m.onnx", *DIMS)[1]
    assert "input %x: f32[2,4,3]" in text and 'in "model.fc.MatMul"' in text
    assert "w@GRAD" in run("dump", "m.onnx", *DIMS, "--backward")[1]
    assert "main: median" in run("bench", "m.onnx", *DIMS, "--seconds", "0")[1]


def test_a_dimension_has_its_range_or_else_stays_symbolic(run, model):
    status, out, _ = run("compile", "m.onnx", "--dim", "batch=1..8", "-o", "m.gk", *HERE)
    assert status == 0 and out.startswith("batch is from 1 to 8\npast + 1 is at least 0\nm.gk: ")
    program = gk.aot.load("m.gk")
    for shape in (1, 1, 3), (8, 50, 3), (3, 0, 3):
        assert_same([program(normal(*shape))], by_onnxruntime(model, normal(*shape)))
    with pytest.raises(ValueError, match="from 1 to 8, but it is 9"):
        program(normal(9, 1, 3))
    assert "input %x: f32[2,past_1,3]" in run("dump", "m.onnx", "--dim", "batch=2")[1]
    assert "main at batch=4, past + 1=64: median" in run("bench", "m.onnx", "--seconds", "0")[1]


def test_a_file_is_the_example_for_a_range(run, model):
    assert run("run", "m.onnx", "x.npy", "--dim", "batch=1..", "-o", "y.npz", "--save", "m.gk")[0] == 0
    assert_same([np.load("y.npz")["output"]], by_onnxruntime(model, normal(2, 4, 3)))
    assert_same([gk.aot.load("m.gk")(normal(7, 4, 3))], by_onnxruntime(model, normal(7, 4, 3)))


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        # Sizes without names, which the model ties or leaves apart.
        ("(float[?,?] a, float[?,?] b) => (y) { y = Concat<axis=1>(a, b) }", [[(2, 3), (2, 5)], [(1, 0), (1, 2)]]),
        # A mask that covers two lengths.
        (
            "(float[b,t] a, float[b,past] c, float[b,all] m) => (y) { k = Concat<axis=1>(c, a) y = Add(k, m) }",
            [[(2, 3), (2, 5), (2, 8)], [(1, 1), (1, 0), (1, 1)]],
        ),
        # The usual side of an image is no multiple of 64.
        ("(float[b,1,h,w] x) => (y) { y = SpaceToDepth<blocksize=64>(x) }", [[(1, 1, 64, 128)], [(2, 1, 192, 64)]]),
    ],
)
def test_example_sizes_are_found_that_the_model_accepts(run, text, calls):
    onnx.save(model := parsed(f"g {text}"), "m.onnx")
    assert run("compile", "m.onnx", "-o", "m.gk", *HERE)[::2] == (0, "")
    for shapes in calls:
        inputs = [normal(*shape) for shape in shapes]
        assert_same([gk.aot.load("m.gk")(*inputs)], by_onnxruntime(model, *inputs))


@pytest.mark.parametrize(
    ("nodes", "dims", "message"),
    [
        ("s = Shape(x) row = Slice(table, first, s) y = Add(x, row)", ["n=1..99"], "from 1 to 40; write n=1..40"),
        ("y = Squeeze(x, first)", [], "give a larger example); write n=1"),
        ("y = Reshape(x, to)", [], "other examples fail too; give one that fits"),
        ("y = Reshape(x, to)", ["n=..@35"], "fixes n at 35; write n=35"),
    ],
)
def test_sizes_that_the_model_does_not_hold_for_are_refused(run, nodes, dims, message):
    weights = {"table": normal(40), "first": [0], "to": [5, 7]}
    onnx.save(parsed(f"g (float[n] x) => (y) {{ {nodes} }}", 17, weights), "m.onnx")
    status, out, err = run("compile", "m.onnx", *(f"--dim={dim}" for dim in dims), "-o", "m.gk")
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err and not Path("m.gk").exists()


def test_an_input_that_decides_a_shape_is_fixed(run, model):
    assert run("compile", "shaped.ONNX", "--input", "f32[6]", "--input", "to.npy", "-o", "m.gk")[0] == 0
    assert "f32[3,2]" in run("run", "m.gk", "flat.npy")[1] == run("run", "shaped.ONNX", "flat.npy", "to.npy")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["dump", "m.onnx", "--dim", "batch=1..4", "--dim", "batch=1..5"],
            "two sizes or ranges, batch=1..4 and batch=1..5",
        ),
        (["run", "m.onnx", "x.npy", "--dim", "batch=3..4"], "'x' has the size 2, outside --dim batch=3..4"),
        (["dump", "m.onnx", "--dim", "bach=1"], "no dimension 'bach'; it has batch, past + 1"),
        (["dump", "m.onnx", *DIMS, "--dim", "batch=3"], "two sizes"),
        (["dump", "m.onnx", *DIMS[2:], "--dim", "batch=999999999999"], "larger than 4 GiB"),
        (["dump", "m.onnx", *DIMS, "--input", "x.npy"], "leave out --dim"),
        (["dump", "m.onnx", "--input", "f32[2,4]"], "expected the input 'x' to be float32[batch, past + 1, 3]"),
        (["dump", "shaped.ONNX"], "'to', int64[2], decides a shape; give one --input for each of (x, to)"),
        (["dump", "shaped.ONNX", "--input", "f32[6]", "--input", "i64[2]"], "with a .npy file for to"),
        (["dump", "absent.onnx"], "absent.onnx: No such file"),
        (["dump", "x.npy", *DIMS], "--dim is for a file named .onnx"),
        (["compile", "m.onnx", *DIMS, "-o", "m.onnx"], "would destroy an input"),
        (["run", "m.onnx", "x.npy", "--save", "m.onnx"], "would destroy an input"),
    ],
)
def test_a_mistake_gets_one_line(run, model, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_minilm_matches_onnx_runtime_and_embeds_sentences(run):
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert run("compile", path, "--dim", "sequence_length=1..512", "-o", "minilm.gk", *HERE)[0] == 0
    program, session = gk.aot.load("minilm.gk"), onnxruntime.InferenceSession(path)
    for lengths in [1], [90, 128], [7, 2, 19]:
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        inputs = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask, mask, 0 * mask
        feed = {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)}
        assert relative_error(program(*inputs), session.run(None, feed)[0]) < 1e-4
    assert run("dump", "minilm.gk")[1].count("= attend(") == 6
    recognised = run("dump", path, "--after", "recognise")[1]
    assert (recognised.count("= normalize("), recognised.count("= gelu(")) == (13, 6)
    sentences = "A dog runs on the beach.", "Interest rates rose again.", "A puppy plays by the sea."
    command = [sys.executable, ROOT / "examples" / "embed.py", "--artifact", "minilm.gk", *sentences]
    best, worst = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert best.endswith(sentences[2]) and float(best.split()[0]) > 0.4 > 0.2 > float(worst.split()[0])


def test_minilm_after_the_optimiser_matches_the_plain_file():
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    optimised = pytest.importorskip("onnxruntime.transformers.optimizer").optimize_model(path, opt_level=0)
    assert {"Attention", "EmbedLayerNormalization", "BiasGelu"} < {node.op_type for node in optimised.nodes()}
    optimised.save_model_to_file("fused.onnx")
    mask = (np.arange(19) < np.array([[7], [19]])).astype(np.int64)
    inputs = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask, mask, 0 * mask
    with gk.no_grad():
        assert relative_error(gk.onnx.load("fused.onnx")(*inputs), by_onnxruntime(path, *inputs)[0]) < 1e-4


def test_a_piper_voice_is_compiled_once_for_any_length_and_speaks(run):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    assert run("compile", path, "--dim", "batch_size=1", "-o", "voice.gk", *HERE)[0] == 0
    subprocess.run([sys.executable, ROOT / "examples" / "speak.py"], check=True)
    with wave.open("speech.wav") as file:
        assert 3 < file.getnframes() / file.getframerate() < 7
    program = gk.aot.load("voice.gk")
    for length, slowness in (5, 1), (41, 1.5):
        # The first and the last scale are those of the noise.
        inputs = np.arange(14, 14 + length)[None], np.int64([length]), np.float32([0, slowness, 0])
        assert relative_error(program(*inputs), by_onnxruntime(path, *inputs)[0]) < 1e-3


def test_an_input_that_decides_a_branch_or_a_selection_needs_no_file(run):
    onnx.save(parsed("g (float[n] x) => (int64[1,?] y) { y = NonZero(x) }"), "m.onnx")
    assert run("compile", "m.onnx", "-o", "m.gk", *HERE)[0] == 0
    assert gk.aot.load("m.gk")(np.float32([0, 2, 0, 1])).tolist() == [[1, 3]]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_resnet18_from_pytorch_matches_onnx_runtime(run):
    torch, scope, x = pytest.importorskip("torch"), {"__name__": "with_pytorch"}, normal(1, 3, 224, 224)
    pytest.importorskip("onnxscript")
    exec((ROOT / "examples" / "classify.py").read_text(encoding="utf-8").replace("gradkiln", "torch"), scope)
    torch.manual_seed(0)
    torch.onnx.export(scope["ResNet18"]().eval(), (torch.tensor(x),), "resnet.onnx", verbose=False)
    np.save("x.npy", x)
    assert run("run", "resnet.onnx", "x.npy", "-o", "y.npz")[0] == 0
    assert relative_error(np.load("y.npz")["output"], by_onnxruntime("resnet.onnx", x)[0]) < 1e-4
